"""Stores the lines that have no result yet, and the workers' leases on them.

A lease only avoids repeated work. `results.save` alone ensures that each line gets one result.
"""

from collections.abc import Collection, Iterable, Sequence
from itertools import accumulate

from sqlalchemy import Connection, delete, func, insert, select, update

from laneway.jobs.job import Line
from laneway.state.tables import jobs, lines, workers

LEASE_S = 10.0
PAGE_ROWS = 256
SAMPLE_ROWS = 64
PAGE_BYTES = 1 << 20
#: The memory that a page of lines or a chunk of a file takes, including its copies.
PAGE_MEMORY_BYTES = 4 * PAGE_BYTES

# After a model's key, this sorts past every line for that model.
_PAST_ALL = b"\xff" * 256
_LINE = [lines.c[name] for name in Line._fields]


def rows_in_a_page(sizes: Iterable[int]) -> int:
    """Counts the rows that fit in a page: at least one, if there are any."""
    return sum(before < PAGE_BYTES for before in list(accumulate(sizes, initial=0))[:-1])


def renew(db: Connection, worker: int, now: float) -> None:
    """Extends all of a worker's leases, by recording that it is alive."""
    db.execute(
        delete(workers).where((workers.c.id == worker) | (workers.c.alive_until < now - 600))
    )
    db.execute(insert(workers), {"id": worker, "alive_until": now + LEASE_S})


def release_leases(db: Connection, worker: int) -> None:
    db.execute(delete(workers).where(workers.c.id == worker))


def claim_job(db: Connection, job_key: int, worker: int, now: float) -> bool:
    """Makes the worker a job's only owner, unless a live worker has it."""
    alive = select(workers.c.id).where(workers.c.alive_until > now, workers.c.id != worker)
    unowned = update(jobs).where(jobs.c.key == job_key, jobs.c.owner.not_in(alive))
    return bool(db.execute(unowned.values(owner=worker)).rowcount)


def claim(
    db: Connection, job_key: int, worker: int, skipped_models: Collection[bytes] = ()
) -> list[Line]:
    """Leases the next page of free lines, except those for `skipped_models`."""
    of_job, skipped = lines.c.job_key == job_key, sorted(skipped_models)
    starts, ends = [b"", *(key + _PAST_ALL for key in skipped)], [*skipped, _PAST_ALL]
    for start, end in zip(starts, ends, strict=True):  # Each range is one seek in the index.
        if waiting := db.execute(
            select(lines.c.number, lines.c.bytes)
            .where(of_job, lines.c.owner == 0, lines.c.sort_key >= start, lines.c.sort_key < end)
            .order_by(lines.c.sort_key, lines.c.number)
            .limit(PAGE_ROWS)
            .with_for_update(skip_locked=True)
        ).all():
            break
    numbers = [row.number for row in waiting[: rows_in_a_page(row.bytes for row in waiting)]]
    if not numbers:
        return []
    taken = update(lines).where(of_job, lines.c.number.in_(numbers)).values(owner=worker)
    claimed = map(Line._make, db.execute(taken.returning(*_LINE)))
    return sorted(claimed, key=lambda line: (line.sort_key, line.number))


def sample(db: Connection, job_key: int, drawn: Sequence[int]) -> list[Line]:
    """Reads a page of the first drawn lines that have no result, or else any one that has none."""
    of_job = lines.c.job_key == job_key
    left = select(lines.c.number, lines.c.bytes).where(of_job)
    rows = db.execute(left.where(lines.c.number.in_(drawn))).all()
    sizes = {row.number: row.bytes for row in rows}
    numbers = [number for number in drawn if number in sizes][:SAMPLE_ROWS]
    numbers = numbers[: rows_in_a_page(sizes[number] for number in numbers)]
    page = select(*_LINE).where(of_job)
    page = page.where(lines.c.number.in_(numbers)) if numbers else page.limit(1)
    return list(map(Line._make, db.execute(page)))


def give_back(db: Connection, job_key: int, worker: int, numbers: Sequence[int]) -> None:
    own = lines.c.job_key == job_key, lines.c.owner == worker, lines.c.number.in_(numbers)
    db.execute(update(lines).where(*own).values(owner=0))


def free(db: Connection, job_key: int, idle_worker: int, now: float, paced: bool = False) -> None:
    """Frees the lines of dead workers, and any lines that `idle_worker` has lost track of."""
    alive = select(workers.c.id).where(workers.c.alive_until > now, workers.c.id != idle_worker)
    if paced:  # A worker that lost the job while its lease had lapsed may be alive again.
        alive = alive.where(workers.c.id.in_(select(jobs.c.owner).where(jobs.c.key == job_key)))
    stranded = (
        select(lines.c.number)
        .where(lines.c.job_key == job_key, lines.c.owner > 0, lines.c.owner.not_in(alive))
        .with_for_update(skip_locked=True)
    )
    if numbers := db.scalars(stranded.limit(10_000)).all():
        those = update(lines).where(lines.c.job_key == job_key, lines.c.number.in_(numbers))
        db.execute(those.values(owner=0))


def last_number(db: Connection, job_key: int) -> int:
    return db.scalar(select(func.max(lines.c.number)).where(lines.c.job_key == job_key)) or 0


def add(db: Connection, job_key: int, new: Sequence[Line]) -> None:
    if new:
        own = {"job_key": job_key, "owner": 0}
        db.execute(
            insert(lines), [line._asdict() | own | {"bytes": len(line.body)} for line in new]
        )


def refresh_statistics(db: Connection) -> None:
    """Updates PostgreSQL's statistics, or it would scan all of a new job's lines per page."""
    if db.dialect.name == "postgresql":
        db.exec_driver_sql("ANALYZE lines (job_key, number, owner)")


def first_duplicate(db: Connection, job_key: int) -> tuple[str, int, int] | None:
    """Returns the first repeated id, with two lines that have it."""
    row = db.execute(
        select(lines.c.custom_id, func.min(lines.c.line), func.max(lines.c.line))
        .where(lines.c.job_key == job_key)
        .group_by(lines.c.custom_id)
        .having(func.count() > 1)
        .order_by(func.min(lines.c.number))
        .limit(1)
    ).first()
    return (row[0], row[1], row[2]) if row else None
