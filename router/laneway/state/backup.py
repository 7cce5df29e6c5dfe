"""Writes and reads backups. A backup is a SQLite database, followed by its checksum.

SQLite ignores what follows its last page, so any of its tools can open a backup.
"""

import hashlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from sqlalchemy import Connection, MetaData, inspect

from laneway.core.errors import SetupError
from laneway.state import engines
from laneway.state.checking import SQLITE_MAGIC, damage_of, read_header
from laneway.state.copying import copy_job_sequence, copy_rows
from laneway.state.tables import schema
from laneway.state.versions import migrate, schema_version

_CHECKSUM_LABEL = b"laneway backup sha256 "
_CHECKSUM_BYTES = len(_CHECKSUM_LABEL) + 64


def back_up(state: str, out: Path) -> None:
    """Writes a snapshot of a state that may be in use. It does not migrate the state."""
    file = engines.sqlite_file(state)
    with explained("no backup was written"):
        _check_destination(out, file)
    with explained("no backup was written"), scratch_file(out.parent) as copy:
        if file:
            _snapshot_sqlite(file, copy)
        else:
            _snapshot_postgres(state, copy)
        with copy.open("ab") as opened:
            opened.write(_checksum(copy))
        move_into_place(copy, out)


def unpack(backup: Path, copy: Path) -> None:
    """Copies a backup, and refuses it unless it is whole. A plain SQLite file has no checksum."""
    if not backup.is_file():
        raise SetupError(f"{backup}: there is no such file")
    if not (header := read_header(backup)).startswith(SQLITE_MAGIC):
        raise SetupError(f"{backup}: this is not a backup; if it is compressed, unpack it first")
    shutil.copyfile(backup, copy)
    log = engines.beside(backup, "-wal")
    page_bytes = int.from_bytes(header[16:18])
    length = int.from_bytes(header[28:32]) * (65_536 if page_bytes == 1 else page_bytes)
    extra, damage = copy.stat().st_size - length, ""
    if extra == _CHECKSUM_BYTES:
        with copy.open("r+b") as opened:
            opened.seek(length)
            checksum = opened.read()
            opened.truncate(length)
        damage = "" if checksum == _checksum(copy) else "its checksum does not match"
    elif read_header(log):  # This is a copy of a state's folder, whose log has the latest writes.
        shutil.copyfile(log, engines.beside(copy, "-wal"))
    elif extra or not length:
        damage = "it has been cut short or added to"
    if damage := damage or damage_of(copy):
        raise SetupError(f"{backup}: this backup is damaged: {damage}")


@contextmanager
def explained(outcome: str) -> Iterator[None]:
    """Turns a database error into a `SetupError` whose message begins with `outcome`."""
    try:
        yield
    except engines.FAULTS as error:
        raise SetupError(f"{outcome}: {engines.cause_of(error)}") from None


@contextmanager
def scratch_file(folder: Path | None) -> Iterator[Path]:
    """Yields an empty private file, which is removed with whatever SQLite has put beside it."""
    with tempfile.TemporaryDirectory(prefix=f"{engines.FILE_NAME}.partial-", dir=folder) as name:
        (file := Path(name, engines.FILE_NAME)).touch(mode=0o600)
        yield file


@contextmanager
def writing(file: Path) -> Iterator[Connection]:
    """Opens a transaction on a scratch file, and leaves it whole with no log beside it."""
    with engines.plain_sqlite_engine(file, writes=True).begin() as db:
        db.exec_driver_sql("PRAGMA journal_mode = delete").all()
        db.exec_driver_sql("PRAGMA auto_vacuum = incremental")
        db.exec_driver_sql("BEGIN")
        yield db


def move_into_place(file: Path, destination: Path) -> None:
    """Renames a file durably: after a power cut, the destination is the old or the new file."""
    _sync(file)
    file.replace(destination)
    _sync(destination.parent)


def _check_destination(out: Path, file: Path | None) -> None:
    if not out.parent.is_dir():
        raise SetupError(f"{out.parent}: there is no such folder")
    if file and out.resolve() in (engines.beside(file.resolve(), s) for s in ("", "-wal", "-shm")):
        raise SetupError(f"{out}: that is the state itself; name another file")
    if out.exists() and not (out.is_file() and _is_backup_or_empty(out)):
        raise SetupError(f"{out}: it exists and is not a backup; name another file")


def _is_backup_or_empty(file: Path) -> bool:
    """A SQLite file with no checksum may be another state, or another program's database."""
    with file.open("rb") as opened:
        opened.seek(max(0, file.stat().st_size - _CHECKSUM_BYTES))
        return opened.read(len(_CHECKSUM_LABEL)) in (b"", _CHECKSUM_LABEL)


def _snapshot_sqlite(file: Path, copy: Path) -> None:
    if damage := damage_of(file):  # A damaged copy must not replace the last good backup.
        raise SetupError(f"no backup was written: {file} is damaged: {damage}")
    if not read_header(file):
        raise SetupError(f"nothing is stored in {file.parent}; name the state with --config")
    with engines.plain_sqlite_engine(file, writes=False).connect() as db:
        if not schema_version(db):
            raise SetupError(f"nothing is stored in {file.parent}")
        db.exec_driver_sql("VACUUM INTO ?", (str(copy),))


def _snapshot_postgres(state: str, copy: Path) -> None:
    engine = engines.postgres_engine(state)
    import psycopg

    try:
        with engine.connect() as source, writing(copy) as target:
            source.execution_options(isolation_level="REPEATABLE READ", postgresql_readonly=True)
            if not (version := schema_version(source)):
                raise SetupError("nothing is stored in that database")
            migrate(target, version)
            present = inspect(source).get_table_names()
            # A state that was rolled back still has the tables of later versions.
            schema.create_all(target, [t for t in schema.sorted_tables if t.name in present])
            (tables := MetaData()).reflect(target)
            for table in tables.sorted_tables:
                if table.name in present and table.name != "alembic_version":
                    copy_rows(source, target, table)
            copy_job_sequence(source, target)
    except psycopg.Error as error:
        raise SetupError(f"no backup was written: {error}") from None
    finally:
        engine.dispose()


def _checksum(file: Path) -> bytes:
    with file.open("rb") as opened:
        return _CHECKSUM_LABEL + hashlib.file_digest(opened, "sha256").hexdigest().encode()


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
