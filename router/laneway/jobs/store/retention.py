"""Removes what has expired or been deleted, a little at a time so that no lock is held for long."""

from typing import Any

from sqlalchemy import Column, Connection, delete, exists, select

from laneway.jobs.job import State
from laneway.state.tables import chunks, files, jobs, lines, results

ROWS_PER_STEP = 2000
CHUNKS_PER_STEP = 4
# A deleted job's or file's row is kept this long, since a listing may use it as its cursor.
TOMBSTONE_S = 3600.0


def purge_some(db: Connection, now: float) -> bool:
    """Removes a little of what has expired, and returns whether there may be more."""
    awaited = select(jobs.c.file_id).where(
        jobs.c.ended_at.is_(None), jobs.c.state == State.VALIDATING
    )
    unwanted = select(files.c.id).where(files.c.expires_at <= now, files.c.id.not_in(awaited))
    over = select(jobs.c.key).where(jobs.c.ended_at + jobs.c.keep_results_s <= now)
    for owners, column, rows in (
        (unwanted, chunks.c.file_id, CHUNKS_PER_STEP),
        (over, lines.c.job_key, ROWS_PER_STEP),
        (over, results.c.job_key, ROWS_PER_STEP),
    ):
        # A file's row is locked, so that no job can be made from it meanwhile.
        with_rows = owners.where(exists().where(column == owners.selected_columns[0]))
        if (owner := db.scalar(with_rows.limit(1).with_for_update(skip_locked=True))) is not None:
            _remove(db, column, owner, rows)
            return True
    long_ago = now - TOMBSTONE_S
    emptied = ~exists().where(chunks.c.file_id == files.c.id)
    db.execute(delete(files).where(files.c.expires_at < long_ago, emptied))
    db.execute(
        delete(jobs).where(
            jobs.c.ended_at + jobs.c.keep_s < long_ago,
            jobs.c.folder.is_(None),
            *(~exists().where(table.c.job_key == jobs.c.key) for table in (lines, results)),
        )
    )
    if (
        db.dialect.name == "sqlite"
        and db.exec_driver_sql("PRAGMA freelist_count").scalar_one() > 5000
    ):
        # The driver takes only one step of a statement with no rows, and each step frees a page.
        for _ in range(500):
            db.exec_driver_sql("PRAGMA incremental_vacuum(1)")
        return True
    return False


def _remove(db: Connection, column: Column[Any], owner: object, rows: int) -> None:
    table = column.table
    first = select(table.c.number).where(column == owner).order_by(table.c.number).limit(rows)
    last = db.scalars(first).all()[-1:]
    db.execute(delete(table).where(column == owner, table.c.number <= max(last, default=-1)))
