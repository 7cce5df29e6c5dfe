"""Results: stored exactly once, and read back in pages."""

from collections.abc import Sequence
from typing import NamedTuple

from sqlalchemy import Connection, delete, insert, select

from laneway.core.events import Usage
from laneway.jobs.job import Job, Result, State
from laneway.jobs.store import jobs
from laneway.jobs.store.lines import rows_in_a_page
from laneway.state.tables import lines, results

PAGE_ROWS = 500

_RESULT = [results.c[name] for name in Result._fields]
_TOKEN_COUNTS = ("prompt_tokens", "completion_tokens", "cached_tokens", "reasoning_tokens")
_ENDS = {
    State.RUNNING: State.COMPLETED,
    State.CANCELLING: State.CANCELLED,
    State.EXPIRING: State.EXPIRED,
}


class Answer(NamedTuple):
    """A result, with what it adds to its job's totals."""

    result: Result
    usage: Usage | None = None


def save(
    db: Connection, job_key: int, answers: Sequence[Answer], dollars: float, now: float
) -> None:
    """Stores results. Only the transaction that removes a line stores its result, so it is once.

    `dollars` is added to the job's cost in any case: an attempt is paid for, whether or not it
    gave the result that is kept.
    """
    if (job := jobs.by_key(db, job_key, lock=True)) and dollars:
        job = jobs.change(db, job, cost_dollars=job.cost_dollars + dollars)
    if not job or job.ended_at:
        return
    by_number = {answer.result.number: answer for answer in answers}
    removal = delete(lines).where(lines.c.job_key == job_key, lines.c.number.in_(by_number))
    if db.execute(removal).rowcount < len(by_number):
        stored = select(results.c.number).where(results.c.job_key == job_key)
        for number in db.scalars(stored.where(results.c.number.in_(by_number))).all():
            del by_number[number]
    if not (new := list(by_number.values())):
        return
    db.execute(
        insert(results),
        [
            result._asdict() | {"job_key": job_key, "arrival": arrival, "bytes": len(result.json)}
            for arrival, (result, _) in enumerate(new, start=job.answered + 1)
        ],
    )
    good = [len(result.json) + 1 for result, _ in new if result.succeeded]
    bad = [len(result.json) + 1 for result, _ in new if not result.succeeded]
    usages = [answer.usage for answer in new if answer.usage]
    job = jobs.change(
        db,
        job,
        succeeded=job.succeeded + len(good),
        failed=job.failed + len(bad),
        output_bytes=job.output_bytes + sum(good),
        error_bytes=job.error_bytes + sum(bad),
        **{
            name: getattr(job, name) + sum(getattr(usage, name) for usage in usages)
            for name in _TOKEN_COUNTS
        },
    )
    if job.answered == job.total:
        jobs.end(db, job, _ENDS[job.state], now)


def page(db: Connection, job_key: int, skip: int, by_arrival: bool) -> list[Result]:
    """Returns the results after the first `skip`, up to the first gap."""
    place = results.c.arrival if by_arrival else results.c.number
    of_job = results.c.job_key == job_key
    near = select(place, results.c.bytes).where(of_job, place.between(skip + 1, skip + PAGE_ROWS))
    rows = enumerate(db.execute(near.order_by(place)), start=skip + 1)
    count = rows_in_a_page(size for expected, (number, size) in rows if number == expected)
    wanted = select(*_RESULT).where(of_job, place.between(skip + 1, skip + count))
    return list(map(Result._make, db.execute(wanted.order_by(place))))


def are_kept(job: Job, now: float) -> bool:
    return job.ended_at is None or not job.answered or job.ended_at + job.keep_results_s > now
