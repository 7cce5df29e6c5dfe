"""The rows of stored responses, in which each turn of a conversation links to the one before.

A row is removed only when no other follows it, so a conversation never loses its earlier turns.
"""

import math
from collections.abc import Collection
from typing import NamedTuple

from sqlalchemy import (
    ColumnElement,
    Connection,
    delete,
    exists,
    func,
    insert,
    literal,
    select,
    update,
)

from laneway.core.errors import InvalidRequest, NotFound, OverQuota
from laneway.core.request import MAX_REQUEST_BYTES
from laneway.state.tables import responses

ROWS_PER_STEP = 200
#: The `created_at` of a deleted response that is kept for those that follow it.
DELETED_AT = 0.0

_later = responses.alias("later")
_IS_LAST = ~exists().where(_later.c.previous_id == responses.c.id)


class StoredResponse(NamedTuple):
    id: str
    previous_id: str | None
    #: As JSON: the request's own items, the output items, and the response without its output.
    input: bytes
    output: bytes
    response: bytes

    @property
    def size(self) -> int:
        return len(self.input) + len(self.output) + len(self.response)


def visible(tenant: str, expired_until: float) -> ColumnElement[bool]:
    """Selects the responses that a tenant may name: its own, unless expired or deleted."""
    is_fresh = responses.c.created_at > max(expired_until, DELETED_AT)
    return (responses.c.tenant == tenant) & is_fresh


def add(db: Connection, tenant: str, stored: StoredResponse, storage: int, now: float) -> None:
    total = stored.size
    if stored.previous_id:
        previous = select(responses.c.conversation_bytes).where(
            responses.c.id == stored.previous_id, visible(tenant, DELETED_AT)
        )
        if (earlier := db.scalar(previous.with_for_update(read=True))) is None:
            raise NotFound("the response that it follows was removed meanwhile")
        total += earlier
    if total > storage:
        raise OverQuota("its conversation is larger than responses.storage")
    row = {"tenant": tenant, "created_at": now, "bytes": stored.size, "conversation_bytes": total}
    db.execute(insert(responses), row | stored._asdict())


def response(db: Connection, kept: ColumnElement[bool], name: str) -> tuple[bytes, bytes] | None:
    """Returns a response without its output, and the output."""
    parts = select(responses.c.response, responses.c.output).where(kept, responses.c.id == name)
    return (row.response, row.output) if (row := db.execute(parts).first()) else None


def outputs(db: Connection, kept: ColumnElement[bool], ids: Collection[str]) -> list[bytes]:
    wanted = kept & responses.c.id.in_(ids)
    size = db.scalar(select(func.sum(func.length(responses.c.output))).where(wanted)) or 0
    if size > MAX_REQUEST_BYTES:
        cause = f"the responses that it refers to are over {MAX_REQUEST_BYTES >> 20} MiB"
        raise InvalidRequest(cause, field="input")
    return list(db.scalars(select(responses.c.output).where(wanted)))


def items(db: Connection, kept: ColumnElement[bool], name: str, with_output: bool) -> bytes | None:
    """Returns a JSON array of a conversation's items, up to the response that is named."""
    columns = responses.c.id, responses.c.previous_id
    chain = (
        select(*columns, literal(0).label("age"))
        .where(kept, responses.c.id == name)
        .cte("chain", recursive=True)
    )
    chain = chain.union_all(
        select(*columns, chain.c.age + 1).where(responses.c.id == chain.c.previous_id)
    )
    query = select(chain.c.age, chain.c.previous_id, responses.c.input, responses.c.output)
    # Sorted here, since the database would write the large rows to a file to sort them.
    turns = sorted(db.execute(query.where(responses.c.id == chain.c.id)), key=lambda row: -row.age)
    if not turns or turns[0].previous_id:
        return None
    arrays = [array for turn in turns for array in (turn.input, turn.output)]
    if not with_output:
        arrays.pop()
    return b"[%b]" % b",".join(memoryview(array)[1:-1] for array in arrays if array != b"[]")


def delete_one(db: Connection, kept: ColumnElement[bool], name: str) -> list[str] | None:
    """Deletes a response. Returns some ids that follow it, or None if it does not exist."""
    hidden = update(responses).where(kept, responses.c.id == name)
    if not db.execute(hidden.values(created_at=DELETED_AT, response=b"")).rowcount:
        return None
    last: str | None = name
    while last:
        last, _ = _remove_if_last(db, last, DELETED_AT)
    followers = select(responses.c.id).where(responses.c.previous_id == name)
    return list(db.scalars(followers.order_by(responses.c.created_at).limit(100)))


def used_bytes(db: Connection, tenant: str) -> int:
    return int(
        db.scalar(select(func.sum(responses.c.bytes)).where(responses.c.tenant == tenant)) or 0
    )


def evict_some(db: Connection, tenant: str, excess_bytes: int, spared_id: str) -> int:
    """Removes the tenant's conversations that have been idle longest. Returns the bytes freed."""
    others = (responses.c.tenant == tenant) & (responses.c.id != spared_id)
    return _remove_some(db, others, math.inf, excess_bytes)


def take_eviction_turn(db: Connection, tenant: str) -> bool:
    """Takes the tenant's eviction lock, or returns False if another writer holds it."""
    if db.dialect.name == "sqlite":
        return True
    return bool(db.scalar(select(func.pg_try_advisory_xact_lock(func.hashtext(tenant)))))


def purge_some(db: Connection, expired_until: float) -> int:
    """Removes some expired responses that no other follows. Returns the bytes freed."""
    until = max(expired_until, DELETED_AT)
    return _remove_some(db, responses.c.created_at <= until, until, math.inf)


def _remove_some(db: Connection, among: ColumnElement[bool], until: float, wanted: float) -> int:
    """Removes conversations from their last turn backwards, the oldest conversation first."""
    ends = select(responses.c.id).where(among, _IS_LAST).order_by(responses.c.created_at)
    waiting, freed = [*reversed(db.scalars(ends.limit(ROWS_PER_STEP)).all())], 0
    for _ in range(ROWS_PER_STEP):
        if not waiting or freed >= wanted:
            break
        previous_id, size = _remove_if_last(db, waiting.pop(), until)
        freed += size
        if previous_id:
            waiting.append(previous_id)
    return freed


def _remove_if_last(db: Connection, name: str, until: float) -> tuple[str | None, int]:
    """Removes a response made by `until` that no other follows. Returns its link and its size."""
    own = responses.c.id == name
    # The lock waits for a turn that is being added, which the next statement then sees.
    db.execute(select(responses.c.id).where(own).with_for_update())
    removal = delete(responses).where(own, responses.c.created_at <= until, _IS_LAST)
    row = db.execute(removal.returning(responses.c.previous_id, responses.c.bytes)).first()
    return (row.previous_id, row.bytes) if row else (None, 0)
