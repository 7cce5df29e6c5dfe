"""Copies into a restored state what a restore must not undo, such as revocations."""

import time
from contextlib import suppress
from dataclasses import dataclass, field

from sqlalchemy import Connection, delete, func, insert, inspect, select, update
from sqlalchemy.exc import DBAPIError

from laneway.state.tables import api_keys, drains, jobs, key_outlasts, spending, tenants, upsert
from laneway.state.tenants import read_tenants


@dataclass(slots=True)
class Carried:
    """What the replaced state knew and the backup did not."""

    #: Whether the replaced state had anything, and all of it could be read.
    is_complete: bool = False
    #: The ids of the keys in the replaced state.
    known_keys: set[str] = field(default_factory=set)
    ended_keys: list[str] = field(default_factory=list)
    #: The keys that were issued after the backup, and so are lost.
    lost_keys: list[str] = field(default_factory=list)
    removed_tenants: list[str] = field(default_factory=list)
    cancelled_jobs: list[str] = field(default_factory=list)


def carry_over(old: Connection, new: Connection, is_damaged: bool) -> Carried:
    """Copies from `old`, of any schema version. If it is damaged, bad tables are skipped."""
    carried = Carried(is_complete=not is_damaged)
    steps = {api_keys: _keys, drains: _drains, spending: _spending, jobs: _cancellations}
    for table, step in (steps | {tenants: _removed_tenants}).items():
        with suppress(*(DBAPIError,) if is_damaged else ()):
            if inspect(old).has_table(table.name):
                step(old, new, carried)
    return carried


def _keys(old: Connection, new: Connection, carried: Carried) -> None:
    restored, now = set(new.scalars(select(api_keys.c.id))), time.time()
    for name, revoked, ends_at in old.execute(
        select(api_keys.c.id, api_keys.c.revoked, api_keys.c.ends_at)
    ):
        carried.known_keys.add(name)
        if name not in restored:
            if not revoked and (ends_at is None or ends_at > now):
                carried.lost_keys.append(name)
        elif ends_at is not None:
            ending = update(api_keys).where(api_keys.c.id == name, key_outlasts(ends_at))
            if new.execute(ending.values(ends_at=ends_at, revoked=revoked)).rowcount:
                carried.ended_keys.append(name)


def _removed_tenants(old: Connection, new: Connection, carried: Carried) -> None:
    """Marks tenants as removed, so that a later tenant of the same name inherits nothing."""
    restored = read_tenants(new)
    for now in old.execute(select(tenants)):
        then = restored.get(now.name)
        if then and not then.removed and (now.removed or now.generation > then.generation):
            restored[now.name] = then._replace(removed=True, missing_since=None)
            carried.removed_tenants.append(now.name)
    if carried.removed_tenants:
        new.execute(delete(tenants))
        new.execute(insert(tenants), [row._asdict() for row in restored.values()])


def _drains(old: Connection, new: Connection, _: Carried) -> None:
    for row in old.execute(select(drains)):
        new.execute(upsert(new, drains).on_conflict_do_nothing(), row._asdict())


def _spending(old: Connection, new: Connection, _: Carried) -> None:
    more = upsert(new, spending)
    larger = {"amount": func.max(spending.c.amount, more.excluded.amount)}
    merge = more.on_conflict_do_update(index_elements=["cap", "entry"], set_=larger)
    for rows in old.execute(select(spending)).mappings().partitions(1000):
        new.execute(merge, [dict(row) for row in rows])


def _cancellations(old: Connection, new: Connection, carried: Carried) -> None:
    """Cancels in the restored state each job that was cancelled after the backup."""
    cancelled = jobs.c.state.in_(("cancelling", "cancelled"))
    for name, at in old.execute(select(jobs.c.id, jobs.c.stopping_at).where(cancelled)):
        ended = {"state": "cancelled", "ended_at": at, "keep_results_s": 0, "tuned_model": None}
        for state, values in (("running", {"state": "cancelling"}), ("validating", ended)):
            job = update(jobs).where(jobs.c.id == name, jobs.c.state == state)
            if new.execute(job.values(stopping_at=at, **values)).rowcount:
                carried.cancelled_jobs.append(name)
