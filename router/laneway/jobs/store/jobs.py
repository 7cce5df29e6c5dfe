"""Jobs as their tenants see them, and the changes of a job's state."""

from typing import Any

import msgspec
from msgspec.structs import asdict, replace
from sqlalchemy import Connection, Row, Select, func, insert, or_, select, update

from laneway.core.errors import Conflict, NotFound, quote
from laneway.jobs.job import File, Job, State
from laneway.jobs.store import files
from laneway.jobs.store.quota import Quota, check_job_count, check_room, check_tuned_name
from laneway.state.tables import files as files_table
from laneway.state.tables import jobs

_AS_JSON = ("spec", "metadata", "tuning")
_FOR_GOOD_S = 1e12


def create(db: Connection, job: Job, quota: Quota, takes_file: bool) -> Job:
    """Inserts a job. With `takes_file`, its file is deleted once it has been read."""
    now = job.created_at
    if db.dialect.name == "postgresql":  # SQLite has one writer anyway.
        db.execute(select(func.pg_advisory_xact_lock(1, func.hashtext(job.tenant))))
    files.get(db, job.tenant, job.file_id, now, lock=True)
    if takes_file:
        files.abandon(db, job.file_id)
    if job.idempotency_key and (
        same := by_idempotency_key(db, job.tenant, job.idempotency_key, now)
    ):
        return same
    check_job_count(db, quota, now)
    if job.tuned_model:
        check_tuned_name(db, job.tenant, job.tuned_model)
    check_room(db, quota, job.file_bytes, now)
    if job.idempotency_key:  # A job that has expired, but is not yet purged, may still hold it.
        held = (jobs.c.tenant == job.tenant) & (jobs.c.idempotency_key == job.idempotency_key)
        expired = jobs.c.ended_at + jobs.c.keep_s <= now
        db.execute(update(jobs).where(held, expired).values(idempotency_key=None))
    values = asdict(job)
    del values["key"]
    values |= {name: msgspec.json.encode(values[name]).decode() for name in _AS_JSON}
    return replace(job, key=db.execute(insert(jobs).returning(jobs.c.key), values).scalar_one())


def get(db: Connection, tenant: str, job_id: str, now: float) -> Job:
    if row := db.execute(_visible(tenant, now).where(jobs.c.id == job_id)).first():
        return from_row(row)
    raise NotFound(f"there is no job {quote(job_id)}")


def by_idempotency_key(db: Connection, tenant: str, idempotency_key: str, now: float) -> Job | None:
    row = db.execute(_visible(tenant, now).where(jobs.c.idempotency_key == idempotency_key)).first()
    return from_row(row) if row else None


def page(db: Connection, tenant: str, after: str, limit: int, prefix: str, now: float) -> list[Job]:
    """Returns a page of the jobs whose ids have the prefix, newest first."""
    query = _visible(tenant, now).where(jobs.c.id.startswith(prefix))
    query = query.order_by(jobs.c.key.desc()).limit(limit)
    if after:
        key = db.scalar(select(jobs.c.key).where(jobs.c.id == after, jobs.c.tenant == tenant))
        if key is None:
            raise NotFound(f"there is no job {quote(after)}")
        query = query.where(jobs.c.key < key)
    return [from_row(row) for row in db.execute(query)]


def active(db: Connection) -> list[Job]:
    return [from_row(row) for row in db.execute(select(jobs).where(jobs.c.ended_at.is_(None)))]


def by_key(db: Connection, key: int, lock: bool = False) -> Job | None:
    """Reads a job. With `lock`, its row stays locked until the transaction ends."""
    query = select(jobs).where(jobs.c.key == key)
    row = db.execute(query.with_for_update() if lock else query).first()
    return from_row(row) if row else None


def change(db: Connection, job: Job, **values: Any) -> Job:
    stored = {k: msgspec.json.encode(v).decode() if k in _AS_JSON else v for k, v in values.items()}
    db.execute(update(jobs).where(jobs.c.key == job.key).values(stored))
    return replace(job, **values)


def cancel(db: Connection, tenant: str, job_id: str, now: float) -> Job:
    """Cancels a job, unless it has ended or is already stopping."""
    job = get(db, tenant, job_id, now)
    job = by_key(db, job.key, lock=True) or job
    if job.state is State.VALIDATING:
        return end(db, change(db, job, stopping_at=now), State.CANCELLED, now)
    if job.state is State.RUNNING:
        return change(db, job, state=State.CANCELLING, stopping_at=now)
    return job


def expire(db: Connection, key: int, now: float) -> None:
    if (job := by_key(db, key, lock=True)) and job.state is State.RUNNING:
        change(db, job, state=State.EXPIRING, stopping_at=now)
    elif job and job.state is State.VALIDATING:
        end(db, change(db, job, problem="its file could not be read in time"), State.FAILED, now)


def end(db: Connection, job: Job, state: State, now: float) -> Job:
    for succeeded, size in ((True, job.output_bytes), (False, job.error_bytes)):
        if size:
            file = File(
                id=job.result_file_id(succeeded),
                tenant=job.tenant,
                name=f"{job.id}_{'output' if succeeded else 'error'}.jsonl",
                purpose="batch_output",
                bytes=size,
                created_at=now,
                expires_at=now + job.keep_results_s,
                whole=True,
                job_key=job.key,
                shows_errors=not succeeded,
            )
            db.execute(insert(files_table), asdict(file))
    # A job that ends with no result may have left lines behind, which can be removed at once.
    keep_results_s = job.keep_results_s if job.answered else 0.0
    if job.tuned_model and state is State.COMPLETED:  # The job is kept as long as its model.
        job = change(db, job, keep_s=_FOR_GOOD_S)
    elif job.tuned_model:
        job = change(db, job, tuned_model=None)
    return change(db, job, state=state, ended_at=now, keep_results_s=keep_results_s)


def delete(db: Connection, tenant: str, job_id: str, now: float) -> None:
    job = get(db, tenant, job_id, now)
    if job.ended_at is None:
        raise Conflict(f"job {job.id} is still {job.state}; cancel it first")
    change(db, job, keep_s=0.0, keep_results_s=0.0, tuned_model=None)
    for succeeded in (True, False):
        files.abandon(db, job.result_file_id(succeeded))


def _visible(tenant: str, now: float) -> Select[Any]:
    kept = or_(jobs.c.ended_at.is_(None), jobs.c.ended_at + jobs.c.keep_s > now)
    return select(jobs).where(jobs.c.tenant == tenant, kept)


def from_row(row: Row[Any]) -> Job:
    values = {str(name): value for name, value in row._asdict().items()}
    values |= {name: msgspec.json.decode(values[name]) for name in _AS_JSON}
    return msgspec.convert(values, Job)
