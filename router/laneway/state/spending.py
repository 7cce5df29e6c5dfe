"""What has been spent against each cap, as entries that only grow and then expire."""

from collections.abc import Sequence
from typing import NamedTuple

from sqlalchemy import Connection, case, delete, select

from laneway.state.clock import purge_time
from laneway.state.tables import spending, upsert


class Spent(NamedTuple):
    cap: str
    #: It names one process and one slice of the cap's window.
    entry: str
    amount: float
    expires_at: float


def save(db: Connection, rows: list[Spent], now: float) -> None:
    more = upsert(db, spending)
    is_more = more.excluded.amount > spending.c.amount
    amount = case((is_more, more.excluded.amount), else_=spending.c.amount)
    changed = {"amount": amount, "updated_at": now}
    db.execute(
        more.on_conflict_do_update(index_elements=["cap", "entry"], set_=changed),
        [row._asdict() | {"updated_at": now} for row in rows],
    )
    db.execute(delete(spending).where(spending.c.expires_at < min(now, purge_time())))


def changed_since(
    db: Connection, moment: float, caps: Sequence[str]
) -> dict[str, dict[str, float]]:
    """Returns the amount of each entry that has changed or is of one of `caps`, by cap."""
    by_cap: dict[str, dict[str, float]] = {}
    is_recent, amounts = spending.c.updated_at >= moment, spending.c["cap", "entry", "amount"]
    query = select(*amounts).where(is_recent | spending.c.cap.in_(caps) if caps else is_recent)
    for cap, entry, amount in db.execute(query):
        by_cap.setdefault(cap, {})[entry] = amount
    return by_cap
