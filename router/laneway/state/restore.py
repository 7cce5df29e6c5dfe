"""Replaces a state with a backup, all at once or not at all.

The backup is checked, migrated and completed in a scratch file. Only then is the state touched.
"""

import os
import shutil
import sqlite3
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from sqlalchemy import (
    ColumnElement,
    Connection,
    Table,
    func,
    inspect,
    literal,
    select,
    table,
    text,
)
from sqlalchemy.exc import DBAPIError

from laneway.core.errors import SetupError
from laneway.state import engines, tables
from laneway.state.backup import explained, move_into_place, scratch_file, unpack, writing
from laneway.state.carrying import Carried, carry_over
from laneway.state.checking import damage_of, is_corruption, read_header
from laneway.state.copying import copy_job_sequence, copy_rows
from laneway.state.versions import migrate, schema_version

# A gateway writes these by itself, before it has been asked for anything.
_BOOKKEEPING = frozenset({"alembic_version", "workers", "counters", "hardware_costs", "tenants"})
_IN_USE = "nothing was restored: the state is in use; stop every gateway that has it, and try again"
_OTHER_CLIENTS = """
    SELECT application_name = current_setting('application_name') FROM pg_stat_activity
    WHERE datname = current_database() AND pid <> pg_backend_pid() AND usename IS NOT NULL
"""


@dataclass(slots=True)
class Restored:
    """What a state holds once it is restored."""

    carried: Carried
    files: int
    jobs: int
    unfinished_jobs: int
    responses: int
    #: The id and the tenant of each issued key that works.
    active_keys: list[tuple[str, str]]
    drains: list[str]
    #: Where the files of a damaged state were put.
    set_aside: Path | None = None


def restore(state: str, backup: Path, force: bool) -> Restored:
    """Restores a backup. With `force`, it replaces a state that is not empty."""
    file = engines.sqlite_file(state)
    with explained("nothing was restored"):
        if file:
            engines.make_private(file)
        with scratch_file(file.parent if file else None) as copy:
            unpack(backup, copy)
            with writing(copy) as db:
                if not schema_version(db):
                    raise SetupError(f"{backup}: this database is not a backup of Laneway's state")
                migrate(db)
                if missing := tables.schema.tables.keys() - inspect(db).get_table_names():
                    raise SetupError(f"{backup}: this backup has no table {min(missing)}")
            return _into_sqlite(file, copy, force) if file else _into_postgres(state, copy, force)


def _into_sqlite(file: Path, copy: Path, force: bool) -> Restored:
    if damage := damage_of(file):
        _check_may_replace(force, f"the state is damaged ({damage})")
    set_aside = _set_aside(file) if damage else None
    with _alone_with(file) as old:
        if has_data := bool(old and not damage and _has_data(old)):
            _check_may_replace(force, "the state is not empty")
        restored = _complete(copy, old if has_data or damage else None, bool(damage))
        if os.geteuid() == 0:  # Under sudo, the gateway's user must still be able to open it.
            owner = (file if file.exists() else file.parent).stat()
            os.chown(copy, owner.st_uid, owner.st_gid)
        if old and not damage:  # Merge the log, so the old state survives a later failure.
            old.exec_driver_sql("PRAGMA journal_mode = delete").all()
        elif old:
            old.close()
        for suffix in ("-wal", "-shm", "-journal"):
            engines.beside(file, suffix).unlink(missing_ok=True)
        move_into_place(copy, file)
    restored.set_aside = set_aside
    return restored


def _set_aside(file: Path) -> Path:
    """Copies a damaged state into a folder beside it, before any connection can change it."""
    folder = Path(tempfile.mkdtemp(prefix=f"{file.name}.damaged-", dir=file.parent))
    for each in (file, engines.beside(file, "-wal")):
        if each.exists():
            shutil.copy(each, folder)
    return folder


@contextmanager
def _alone_with(file: Path) -> Iterator[Connection | None]:
    """Yields a connection that shuts all others out, or None if there is nothing to read."""
    if not read_header(file):
        yield None
        return
    with engines.plain_sqlite_engine(file, writes=True).connect() as db:
        try:  # Every connection to a database with a log holds a lock on it, even when idle.
            db.exec_driver_sql("PRAGMA busy_timeout = 1000")
            db.exec_driver_sql("PRAGMA locking_mode = exclusive")
            db.exec_driver_sql("BEGIN EXCLUSIVE")
            db.exec_driver_sql("COMMIT")
        except DBAPIError as error:
            if getattr(error.orig, "sqlite_errorcode", 0) == sqlite3.SQLITE_BUSY:
                raise SetupError(_IN_USE) from None
            if not is_corruption(error):
                raise
        yield db


def _into_postgres(state: str, copy: Path, force: bool) -> Restored:
    engine = engines.postgres_engine(state)
    try:
        with engine.begin() as db:
            _check_unused(db)
            migrate(db)  # Its lock also holds back a gateway that starts meanwhile.
            if has_data := _has_data(db):
                _check_may_replace(force, "the state is not empty")
            restored = _complete(copy, db if has_data else None, is_damaged=False)
            quoted = db.dialect.identifier_preparer.format_table
            db.exec_driver_sql(f"TRUNCATE {', '.join(map(quoted, tables.schema.sorted_tables))}")
            with engines.plain_sqlite_engine(copy, writes=False).connect() as source:
                for each in tables.schema.sorted_tables:
                    copy_rows(source, db, each)
                copy_job_sequence(source, db)
    finally:
        engine.dispose()
    return restored


def _check_unused(db: Connection) -> None:
    """Finds a gateway by its connection's name, or else by the lease of its job worker."""
    same_names = db.scalars(text(_OTHER_CLIENTS)).all()
    leased = select(tables.workers.c.id).where(tables.workers.c.alive_until > time.time())
    if any(same_names) or (same_names and schema_version(db) and db.scalar(leased.limit(1))):
        raise SetupError(_IN_USE)


def _check_may_replace(force: bool, obstacle: str) -> None:
    if not force:
        raise SetupError(f"nothing was restored: {obstacle}; add --force to replace it")


def _has_data(db: Connection) -> bool:
    names = set(inspect(db).get_table_names()) - _BOOKKEEPING
    if db.dialect.name == "postgresql":  # Other programs' tables are left as they are.
        names &= tables.schema.tables.keys()
    return any(db.scalar(select(literal(1)).select_from(table(name)).limit(1)) for name in names)


def _complete(copy: Path, old: Connection | None, is_damaged: bool) -> Restored:
    """Adds to the backup's copy what must outlast the old state, and returns what it then holds."""
    with writing(copy) as db:

        def count(of: Table, *conditions: ColumnElement[bool]) -> int:
            return db.scalar(select(func.count()).select_from(of).where(*conditions)) or 0

        carried, keys = carry_over(old, db, is_damaged) if old else Carried(), tables.api_keys.c
        works = ~keys.revoked & tables.key_outlasts(time.time())
        return Restored(
            carried,
            files=count(tables.files, tables.files.c.expires_at > time.time()),
            jobs=count(tables.jobs),
            unfinished_jobs=count(tables.jobs, tables.jobs.c.state.in_(("validating", "running"))),
            responses=count(tables.responses),
            active_keys=[(key.id, key.tenant) for key in db.execute(select(*keys).where(works))],
            drains=list(db.scalars(select(tables.drains.c.backend))),
        )
