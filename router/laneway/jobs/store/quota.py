"""What a tenant may keep in the store."""

from typing import NamedTuple

from sqlalchemy import Connection, func, or_, select

from laneway.core.errors import Conflict, OverQuota
from laneway.state.disk import free_bytes
from laneway.state.tables import files, jobs

MAX_FILES = 10_000
MAX_JOBS = 10_000
MAX_TUNED_MODELS = 64


class Quota(NamedTuple):
    tenant: str
    bytes: int
    active_jobs: int


def check_room(db: Connection, quota: Quota, more_bytes: int, now: float) -> None:
    """Refuses bytes over the quota. Results count but are never refused, so a job can end."""
    uploads = select(func.sum(files.c.bytes)).where(
        files.c.tenant == quota.tenant, files.c.expires_at > now, files.c.job_key.is_(None)
    )
    own = jobs.c.tenant == quota.tenant
    inputs = select(func.sum(jobs.c.file_bytes)).where(own, jobs.c.ended_at.is_(None))
    outputs = select(func.sum(jobs.c.output_bytes + jobs.c.error_bytes)).where(
        own, or_(jobs.c.ended_at.is_(None), jobs.c.ended_at + jobs.c.keep_results_s > now)
    )
    used = sum(int(db.scalar(query) or 0) for query in (uploads, inputs, outputs))
    if used + more_bytes > quota.bytes:
        raise OverQuota(
            f"this would pass the storage quota of {quota.bytes / 2**20:,.1f} MiB, of which "
            f"{used / 2**20:,.1f} MiB is in use; delete files or ended jobs"
        )
    # This leaves room for other tenants, and for a job's lines, which are a copy of its file.
    if used + more_bytes > free_bytes(db) - more_bytes:
        raise OverQuota(
            "a tenant may keep no more than the gateway's disk has free; delete some files"
        )


def check_file_count(db: Connection, quota: Quota, now: float) -> None:
    kept = select(func.count()).where(files.c.tenant == quota.tenant, files.c.expires_at > now)
    if (db.scalar(kept) or 0) >= MAX_FILES:
        raise OverQuota(f"a tenant may keep at most {MAX_FILES:,} files; delete some")


def check_job_count(db: Connection, quota: Quota, now: float) -> None:
    own = select(func.count()).where(jobs.c.tenant == quota.tenant)
    active = db.scalar(own.where(jobs.c.ended_at.is_(None))) or 0
    if active >= quota.active_jobs:
        raise OverQuota(f"a tenant may have at most {quota.active_jobs} jobs that have not ended")
    if active + (db.scalar(own.where(jobs.c.ended_at + jobs.c.keep_s > now)) or 0) >= MAX_JOBS:
        raise OverQuota(f"a tenant may keep at most {MAX_JOBS:,} jobs; delete some")


def check_tuned_name(db: Connection, tenant: str, name: str) -> None:
    held = select(jobs.c.tuned_model, jobs.c.id).where(
        jobs.c.tenant == tenant, jobs.c.tuned_model.is_not(None)
    )
    holders = {row.tuned_model: row.id for row in db.execute(held)}
    if name in holders:
        raise Conflict(f"the job {holders[name]} has the name {name}; delete it, or choose another")
    if len(holders) >= MAX_TUNED_MODELS:
        raise OverQuota(f"a tenant may keep at most {MAX_TUNED_MODELS} fine-tuned models")
