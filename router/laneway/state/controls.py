"""What the admin has set: issued keys and drained backends, and the tenants that they are for."""

import time
from typing import NamedTuple

from sqlalchemy import Connection, delete, func, insert, select, update

from laneway.core.errors import NotFound, OverQuota, quote
from laneway.state.tables import api_keys, counters, drains, key_outlasts, upsert
from laneway.state.tenants import Change, ReplicaView, TenantRow, apply_changes, read_tenants

MAX_KEYS = 10_000
#: A key that has ended is listed for this long.
KEPT_S = 90 * 86_400

_REVISION = "controls"


class KeyRow(NamedTuple):
    id: str
    tenant: str
    name: str
    hash: bytes
    created_at: float
    revoked: bool
    ends_at: float | None
    #: A JSON object with the keys of `Limits`, if it has any of its own.
    limits: str | None = None


class Stored(NamedTuple):
    revision: int
    keys: list[KeyRow]
    #: Maps each drained backend to the time when it was drained.
    drains: dict[str, float]
    tenants: dict[str, TenantRow]


def read_if_changed(db: Connection, known_revision: int) -> Stored | None:
    revision = db.scalar(select(counters.c.value).where(counters.c.name == _REVISION)) or 0
    if revision == known_revision:
        return None
    keys = [KeyRow(*row) for row in db.execute(select(api_keys).order_by(api_keys.c.created_at))]
    drained = {row.backend: row.since for row in db.execute(select(drains))}
    return Stored(revision, keys, drained, read_tenants(db))


def record_tenants(db: Connection, view: ReplicaView) -> list[Change]:
    _revise(db, time.time())
    return apply_changes(db, view, time.time())  # The time after any wait for the lock.


def add_key(db: Connection, key: KeyRow) -> None:
    _revise(db, now := key.created_at)
    db.execute(delete(api_keys).where(api_keys.c.ends_at < now - KEPT_S))
    if db.execute(select(func.count()).select_from(api_keys)).scalar_one() >= MAX_KEYS:
        ended = select(api_keys.c.id).where(api_keys.c.ends_at < now).order_by(api_keys.c.ends_at)
        if not db.execute(delete(api_keys).where(api_keys.c.id.in_(ended.limit(1)))).rowcount:
            raise OverQuota(f"at most {MAX_KEYS:,} keys may be active")
    db.execute(insert(api_keys), key._asdict())


def end_key(db: Connection, key_id: str, now: float, delay_s: float) -> KeyRow:
    """Revokes a key, or with a delay, has it expire. It never makes one last longer."""
    _revise(db, now)
    own, ends_at = api_keys.c.id == key_id, now + delay_s
    ending = update(api_keys).where(own, key_outlasts(ends_at))
    db.execute(ending, {"ends_at": ends_at, "revoked": not delay_s})
    if not (row := db.execute(select(api_keys).where(own)).first()):
        raise NotFound(f"no issued key has the id {quote(key_id)}", field="id")
    return KeyRow(*row)


def drain(db: Connection, backend: str, now: float) -> None:
    _revise(db, now)
    db.execute(upsert(db, drains).on_conflict_do_nothing(), {"backend": backend, "since": now})


def resume(db: Connection, backend: str, now: float) -> None:
    _revise(db, now)
    db.execute(delete(drains).where(drains.c.backend == backend))


def _revise(db: Connection, now: float) -> None:
    """Increments the revision that readers poll. Its row lock also serialises writers."""
    first = upsert(db, counters).values(name=_REVISION, value=1, updated_at=now)
    db.execute(
        first.on_conflict_do_update(index_elements=["name"], set_={"value": counters.c.value + 1})
    )
