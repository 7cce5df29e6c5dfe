"""Stores files in chunks, so that no file is ever whole in memory. Expired files are hidden."""

from msgspec.structs import asdict
from sqlalchemy import Connection, insert, select, tuple_, update

from laneway.core.errors import NotFound, Unavailable, quote
from laneway.jobs.job import File
from laneway.jobs.store.quota import Quota, check_file_count, check_room
from laneway.state.tables import chunks, files, jobs

# An upload whose gateway has died is forgotten this long after its last chunk.
ABANDONED_S = 600.0


def begin(db: Connection, file: File, quota: Quota) -> None:
    check_file_count(db, quota, file.created_at)
    db.execute(insert(files), asdict(file) | {"expires_at": file.created_at + ABANDONED_S})


def append(
    db: Connection, file_id: str, number: int, data: bytes, quota: Quota, now: float
) -> None:
    check_room(db, quota, len(data), now)
    change(db, file_id, now, bytes=files.c.bytes + len(data), expires_at=now + ABANDONED_S)
    db.execute(insert(chunks), {"file_id": file_id, "number": number, "data": data})


def change(db: Connection, file_id: str, now: float, **values: object) -> None:
    alive = update(files).where(files.c.id == file_id, files.c.expires_at > now)
    if not db.execute(alive.values(values)).rowcount:
        raise Unavailable("the upload stalled for too long; send it again")


def finish(db: Connection, file: File, now: float) -> None:
    values = {"name": file.name, "purpose": file.purpose, "expires_at": file.expires_at}
    change(db, file.id, now, whole=True, **values)


def abandon(db: Connection, file_id: str) -> None:
    db.execute(update(files).where(files.c.id == file_id).values(expires_at=0))


def get(db: Connection, tenant: str, file_id: str, now: float, lock: bool = False) -> File:
    query = select(files).where(
        files.c.id == file_id, files.c.tenant == tenant, files.c.whole, files.c.expires_at > now
    )
    if row := db.execute(query.with_for_update() if lock else query).first():
        return File(**row._asdict())
    raise NotFound(f"there is no file {quote(file_id)}")


def page(
    db: Connection, tenant: str, purpose: str, after: str, newest: bool, limit: int, now: float
) -> list[File]:
    query = select(files).where(files.c.tenant == tenant, files.c.whole, files.c.expires_at > now)
    order = files.c.created_at, files.c.id
    if purpose:
        query = query.where(files.c.purpose == purpose)
    if after:  # The file `after` may have been deleted since the previous page was read.
        last = db.execute(
            select(*order).where(files.c.id == after, files.c.tenant == tenant)
        ).first()
        if not last:
            raise NotFound(f"there is no file {quote(after)}")
        query = query.where(
            tuple_(*order) < tuple(last) if newest else tuple_(*order) > tuple(last)
        )
    query = query.order_by(*(column.desc() if newest else column for column in order))
    return [File(**row._asdict()) for row in db.execute(query.limit(limit))]


def delete(db: Connection, tenant: str, file_id: str, now: float) -> None:
    """Deletes a file. A job's results go with the last of the files that show them."""
    job_key = get(db, tenant, file_id, now).job_key
    if job_key is not None:  # Lock the job first, as its deletion does, to avoid a deadlock.
        db.execute(select(jobs.c.key).where(jobs.c.key == job_key).with_for_update())
    db.execute(update(files).where(files.c.id == file_id).values(expires_at=now))
    others = select(files.c.id).where(
        files.c.tenant == tenant, files.c.job_key == job_key, files.c.expires_at > now
    )
    if job_key is not None and not db.scalar(others):
        db.execute(update(jobs).where(jobs.c.key == job_key).values(keep_results_s=0))


def chunk(db: Connection, file_id: str, number: int) -> bytes:
    """Returns one chunk of a file, or nothing past the end."""
    query = select(chunks.c.data).where(chunks.c.file_id == file_id, chunks.c.number == number)
    return db.scalar(query) or b""
