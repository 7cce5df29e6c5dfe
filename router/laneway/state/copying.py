"""Copies a table's rows between SQLite and PostgreSQL, in bounded memory."""

from collections.abc import Iterable, Sequence
from typing import Any

from sqlalchemy import Connection, Table, insert, select, text

BATCH_ROWS, BATCH_BYTES = 1000, 8 << 20

_SEQUENCE = "pg_get_serial_sequence('jobs', 'key')"


def copy_rows(source: Connection, target: Connection, table: Table) -> None:
    names = table.c.keys()
    batch: list[dict[str, Any]] = []
    size = 0
    for row in _rows(source, table):
        batch.append(dict(zip(names, row, strict=True)))
        size += sum(len(value) for value in row if isinstance(value, bytes | str))
        if len(batch) >= BATCH_ROWS or size >= BATCH_BYTES:
            target.execute(insert(table), batch)
            batch, size = [], 0
    if batch:
        target.execute(insert(table), batch)


def copy_job_sequence(source: Connection, target: Connection) -> None:
    """Sets the target's next job key past every key that either database has used."""
    last = {"last": max(_last_job_key(source), _last_job_key(target))}
    if target.dialect.name == "sqlite":
        target.execute(text("DELETE FROM sqlite_sequence WHERE name = 'jobs'"))
        target.execute(text("INSERT INTO sqlite_sequence VALUES ('jobs', :last)"), last)
    elif last["last"]:
        target.execute(text(f"SELECT setval({_SEQUENCE}, :last)"), last)


def _last_job_key(db: Connection) -> int:
    query = "SELECT seq FROM sqlite_sequence WHERE name = 'jobs'"
    if db.dialect.name == "postgresql":
        query = f"SELECT pg_sequence_last_value({_SEQUENCE}::regclass)"
    return int(db.exec_driver_sql(query).scalar() or 0)


def _rows(db: Connection, table: Table) -> Iterable[Sequence[Any]]:
    if db.dialect.name == "sqlite":
        return db.execute(select(table))
    # A row can be tens of megabytes, so they are taken one at a time, with no round trip for each.
    cursor: Any = db.connection.cursor()
    rows: Iterable[Sequence[Any]] = cursor.stream(str(select(table).compile(db)), binary=True)
    return rows
