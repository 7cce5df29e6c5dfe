"""Records each configured tenant, so that a later one of the same name inherits nothing.

Replicas may hold different files for a while, so one replica's lack of a tenant proves little:

| a replica | does |
|---|---|
| served the tenant, and has reloaded without it | removes it |
| lacks the tenant, and never served it | marks it as missing, and removes it after `ROLLOUT_S` |
| has served the tenant all along | clears that mark |
| gains a tenant that is marked | waits `ANSWER_S` for the mark to be cleared, or adds it anew |
"""

import time
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

from sqlalchemy import Connection, select, union, update

from laneway.policy.tenants import is_certificate_name
from laneway.state.tables import api_keys, files, jobs, key_outlasts, responses, tenants, upsert

#: The time within which every running replica has read a mark and answered it.
ANSWER_S = 3.0
#: The time within which a new file is taken to reach every replica.
ROLLOUT_S = 600.0
MAX_KEY_IDS = 256

_OWNED = files, jobs, responses


class TenantRow(NamedTuple):
    name: str
    #: This is incremented each time that the name is added again.
    generation: int = 0
    #: The ids of the keys that the tenant has had in files or variables, separated by spaces.
    key_ids: str = ""
    removed: bool = False
    #: This is 0 if the tenant is known only from its stored data.
    added_at: float = 0.0
    missing_since: float | None = None

    @property
    def is_present(self) -> bool:
        return not self.removed and self.missing_since is None


class ReplicaView(NamedTuple):
    """What one replica knows of the tenants."""

    #: The key ids of each tenant in its file.
    configured: Mapping[str, list[str]]
    #: The tenants that it serves and has stopped serving, as recorded when it began to.
    served: Mapping[str, TenantRow]
    dropped: Mapping[str, TenantRow]
    started_at: float
    #: The tenants whose absence from its file does not count as a removal.
    spared: Collection[str]


class Change(NamedTuple):
    row: TenantRow
    #: `removed`, `added again`, or empty if only the record changes.
    event: str = ""
    #: The name to which the previous tenant's files, jobs and responses are moved, if any.
    data_moved_to: str = ""


def read_tenants(db: Connection) -> dict[str, TenantRow]:
    """Reads the recorded tenants. If there are none, they are inferred from stored data."""
    if rows := db.execute(select(tenants)).all():
        return {row.name: TenantRow(*row) for row in rows}
    owners = union(*(select(table.c.tenant) for table in (api_keys, *_OWNED)))
    names = (name for name in db.scalars(owners) if name and not is_certificate_name(name))
    return {name: TenantRow(name) for name in names}


def find_changes(rows: Mapping[str, TenantRow], view: ReplicaView, now: float) -> Iterator[Change]:
    for name in rows.keys() | view.configured.keys() | view.dropped.keys():
        if not (row := rows.get(name)):
            added = TenantRow(name, 0, _with_ids("", view.configured.get(name, [])), False, now)
            yield Change(row := view.dropped.get(name, added))
        if (dropped := view.dropped.get(name)) and not row.removed:
            if dropped.generation == row.generation:
                key_ids = _with_ids(row.key_ids, dropped.key_ids.split())
                row = row._replace(key_ids=key_ids, removed=True, missing_since=None)
                yield Change(row, "removed")
            else:  # Another replica has removed it already, and added it anew.
                yield Change(row := row._replace(missing_since=row.missing_since or now))
        if (change := _next(row, view, now)).row != row:
            yield change


def apply_changes(db: Connection, view: ReplicaView, now: float) -> list[Change]:
    """Makes a replica's changes. The caller holds the lock that makes writers take turns."""
    rows = read_tenants(db)
    made = list(find_changes(rows, view, now))
    for row, event, moved_to in made:
        rows[row.name] = row
        if event:
            keys = update(api_keys).where(api_keys.c.tenant == row.name, key_outlasts(now))
            db.execute(keys.values(revoked=True, ends_at=now))
        for table in _OWNED if moved_to else ():
            db.execute(update(table).where(table.c.tenant == row.name).values(tenant=moved_to))
    if made:
        is_first = not db.execute(select(tenants.c.name).limit(1)).first()
        names = rows.keys() if is_first else {each.row.name for each in made}
        write = upsert(db, tenants)
        columns = {name: write.excluded[name] for name in TenantRow._fields[1:]}
        write = write.on_conflict_do_update(index_elements=["name"], set_=columns)
        db.execute(write, [rows[name]._asdict() for name in names])
    return made


def _next(row: TenantRow, view: ReplicaView, now: float) -> Change:
    key_ids, served = view.configured.get(row.name), view.served.get(row.name)
    missing_s = 0.0 if row.missing_since is None else now - row.missing_since
    if key_ids is None:
        # Running a gateway with no tenants on a state does not remove the stored ones.
        if row.name in view.spared or not (row.added_at or view.configured):
            return Change(row)
        if missing_s > ROLLOUT_S:
            return Change(row._replace(removed=True, missing_since=None), "removed")
        # A tenant that was added since this replica started is likely in a file that is on its way.
        if row.is_present and row.added_at < max(view.started_at, now - ROLLOUT_S):
            return Change(row._replace(missing_since=now))
    elif served:
        if served.generation == row.generation and not row.removed:
            row = row._replace(
                key_ids=_with_ids(row.key_ids, key_ids), added_at=row.added_at or now
            )
        return Change(row._replace(missing_since=None))
    elif row.removed or missing_s > ANSWER_S:
        is_same = not set(key_ids).isdisjoint(row.key_ids.split())
        stamp = time.strftime("%Y%m%d-%H%M%S", time.gmtime(now))
        moved_to = "" if is_same else f"{row.name[:34]}.removed-{stamp}-{row.generation}"
        added = TenantRow(row.name, row.generation + 1, _with_ids("", key_ids), False, now)
        return Change(added, "added again", moved_to)
    return Change(row)


def _with_ids(known: str, key_ids: list[str]) -> str:
    """Adds a tenant's first few key ids to those that are known, and forgets the oldest."""
    return " ".join(list(dict.fromkeys([*known.split(), *key_ids[:16]]))[-MAX_KEY_IDS:])
