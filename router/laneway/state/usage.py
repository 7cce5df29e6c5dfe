"""The usage ledger's rows: adding to them, and summing them."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from sqlalchemy import Connection, Subquery, and_, case, delete, func, select, union_all

from laneway.core.errors import InvalidRequest
from laneway.state.tables import counters, hardware_costs, upsert, usage

MAX_ROWS = 100_000
HOUR_S, DAY_HOURS = 3600, 24
GROUPS = ("tenant", "key", "model", "backend", "class", "hour", "day")
SUMS = ("requests", "errors", "prompt_tokens", "cached_tokens", "completion_tokens", "dollars")

#: An hour, a backend, a tenant, a key's id, a model and a class.
Group = tuple[int, str, str, str, str, str]
#: `SUMS`, and then the seconds that its attempts took, or in a report, its hardware's dollars.
Amounts = list[float]

_KEY = [column.name for column in usage.primary_key]
_AMOUNTS = (*SUMS, "seconds")
_WRITER = "usage writer "
_MAX_NAME_CHARS = 256


class Batch(NamedTuple):
    """It is added once, however often it is written."""

    writer: str
    number: int
    rows: Mapping[Group, Amounts]
    #: Each backend's price for an hour, and the time that it held for.
    prices: Mapping[str, float]
    since: float
    until: float


def add(db: Connection, batch: Batch) -> None:
    mark = upsert(db, counters).values(
        name=_WRITER + batch.writer, value=batch.number, updated_at=batch.until
    )
    newer = mark.on_conflict_do_update(
        index_elements=["name"],
        set_={"value": batch.number, "updated_at": batch.until},
        where=counters.c.value < batch.number,
    )
    if not db.execute(newer.returning(counters.c.value)).first():
        return
    rows = [
        dict(
            zip(
                (*_KEY, *_AMOUNTS),
                (hours, hour - hour % hours, *map(_storable, names), *amounts),
                strict=True,
            )
        )
        for hours in (1, DAY_HOURS)
        for (hour, *names), amounts in batch.rows.items()
    ]
    if rows:
        rows.sort(key=lambda row: [row[name] for name in _KEY])  # Or two writers could deadlock.
        more = upsert(db, usage)
        sums = {name: usage.c[name] + more.excluded[name] for name in _AMOUNTS}
        db.execute(more.on_conflict_do_update(index_elements=_KEY, set_=sums), rows)
    _add_costs(db, batch)


def purge(db: Connection, before: float) -> None:
    hour = int(before // HOUR_S // DAY_HOURS * DAY_HOURS)
    db.execute(delete(usage).where(usage.c.hours.in_((1, DAY_HOURS)), usage.c.hour < hour))
    db.execute(delete(hardware_costs).where(hardware_costs.c.hour < hour))
    db.execute(
        delete(counters).where(counters.c.name.startswith(_WRITER), counters.c.updated_at < before)
    )


def report(
    db: Connection, since: float, until: float, by: Sequence[str], tenant: str | None
) -> dict[tuple[Any, ...], Amounts]:
    """Returns the sums for each group, of one tenant or of all. An hour or a day is a number."""
    first, end = int(since // HOUR_S), math.ceil(until / HOUR_S)
    rows, days = _rows(first, end, "hour" in by, tenant), _days(first, end)
    day = rows.c.hour - rows.c.hour % DAY_HOURS
    named = {"key": rows.c.key_id, "class": rows.c.latency_class, "day": day}
    groups = [(named[name] if name in named else rows.c[name]).label(f"by_{name}") for name in by]
    hardware = func.sum(rows.c.seconds * days.c.dollars / func.nullif(days.c.seconds, 0))
    query = (
        select(*groups, *(func.sum(rows.c[name]) for name in SUMS), hardware)
        .select_from(
            rows.outerjoin(days, and_(days.c.hour == day, days.c.backend == rows.c.backend))
        )
        .group_by(*groups)
    )
    sums: dict[tuple[Any, ...], Amounts] = defaultdict(lambda: [0.0] * len(_AMOUNTS))
    for row in db.execute(query.limit(MAX_ROWS + 1)):
        sums[tuple(row[: len(by)])] = [float(amount or 0) for amount in row[len(by) :]]
    if len(sums) > MAX_ROWS:
        raise InvalidRequest(f"that is over {MAX_ROWS:,} rows; ask for less", field="group_by")
    for group, dollars in _unused(db, days, first, end) if tenant is None else ():
        sums[tuple(group.get(name, "") for name in by)][-1] += dollars
    return dict(sorted(sums.items()))


def _add_costs(db: Connection, batch: Batch) -> None:
    """Counts only the time that no other replica has."""
    day_s, counted = HOUR_S * DAY_HOURS, hardware_costs.c.counted_until
    for day in (
        range(int(batch.since // day_s), int(batch.until // day_s) + 1) if batch.prices else ()
    ):
        since, until = max(batch.since, day * day_s), min(batch.until, (day + 1) * day_s)
        if (span_s := until - since) <= 0:
            continue
        more = upsert(db, hardware_costs)
        new_share = case((counted > since, (until - counted) / span_s), else_=1.0)
        changed = {
            "dollars": hardware_costs.c.dollars + more.excluded.dollars * new_share,
            "counted_until": until,
        }
        db.execute(
            more.on_conflict_do_update(
                index_elements=["hour", "backend"], set_=changed, where=counted < until
            ),
            [
                {
                    "hour": day * DAY_HOURS,
                    "backend": name,
                    "dollars": price * span_s / HOUR_S,
                    "counted_until": until,
                }
                for name, price in sorted(batch.prices.items())
            ],
        )


def _rows(first: int, end: int, is_hourly: bool, tenant: str | None) -> Subquery:
    """Takes whole days from their own rows, which are far fewer."""
    first_day, end_day = first + -first % DAY_HOURS, end - end % DAY_HOURS
    spans = [(1, first, end)]
    if first_day < end_day and not is_hourly:
        spans = [(1, first, first_day), (DAY_HOURS, first_day, end_day), (1, end_day, end)]
    own = select(usage) if tenant is None else select(usage).where(usage.c.tenant == tenant)
    return union_all(
        *(
            own.where(usage.c.hours == hours, usage.c.hour >= a, usage.c.hour < b)
            for hours, a, b in spans
        )
    ).subquery()


def _days(first: int, end: int) -> Subquery:
    """Selects what each backend cost on each day, and the seconds of attempts that share it."""
    costs = hardware_costs.c
    same = and_(
        usage.c.hours == DAY_HOURS, usage.c.hour == costs.hour, usage.c.backend == costs.backend
    )
    return (
        select(hardware_costs, func.sum(usage.c.seconds).label("seconds"))
        .select_from(hardware_costs.outerjoin(usage, same))
        .where(costs.hour > first - DAY_HOURS, costs.hour < end)
        .group_by(*costs)
        .subquery()
    )


def _unused(
    db: Connection, days: Subquery, first: int, end: int
) -> Iterator[tuple[dict[str, Any], float]]:
    """Yields the cost of each backend on a day when it served nothing, spread over its hours."""
    for row in db.execute(select(days).where(func.coalesce(days.c.seconds, 0) == 0)):
        day_end = max(row.hour + 1, math.ceil(row.counted_until / HOUR_S))
        for hour in range(max(first, row.hour), min(end, day_end)):
            group = {"backend": row.backend, "day": row.hour, "hour": hour}
            yield group, row.dollars / (day_end - row.hour)


def _storable(name: object) -> str:
    """A backend may list a model under any name."""
    return str(name)[:_MAX_NAME_CHARS].replace("\0", "")
