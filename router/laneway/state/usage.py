"""The usage ledger's rows: adding to them, and summing them."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from datetime import UTC, datetime
from typing import Any, NamedTuple

from sqlalchemy import (
    Connection,
    Select,
    Subquery,
    Table,
    and_,
    case,
    delete,
    func,
    literal,
    select,
    union_all,
)

from laneway.core.errors import InvalidRequest
from laneway.state.tables import counters, hardware_costs, upsert, usage, usage_by_user

MAX_ROWS = 100_000
HOUR_S, DAY_HOURS = 3600, 24
GROUPS = ("tenant", "key", "user", "model", "backend", "class", "hour", "day", "month")
SUMS = ("requests", "errors", "prompt_tokens", "cached_tokens", "completion_tokens", "dollars")

#: An hour, a backend, a tenant, a key's id, a model, a class and an end user or "".
Group = tuple[int, str, str, str, str, str, str]
#: `SUMS`, followed by the seconds that attempts took, or in a report by the hardware's cost.
Amounts = list[float]

_AMOUNTS = (*SUMS, "seconds")
_TIME_FORMATS = {"hour": "%Y-%m-%dT%H:00Z", "day": "%Y-%m-%d", "month": "%Y-%m"}
_WRITER = "usage writer "
_MAX_NAME_CHARS = 256


class Batch(NamedTuple):
    """A batch of usage. It is counted once, however often it is written."""

    writer: str
    number: int
    rows: Mapping[Group, Amounts]
    #: Each backend's price per hour, which applied from `since` to `until`.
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
    _add_rows(db, usage, [(group[:-1], amounts) for group, amounts in batch.rows.items()])
    _add_rows(db, usage_by_user, [row for row in batch.rows.items() if row[0][-1]])
    _add_costs(db, batch)


def purge(db: Connection, before: float) -> None:
    hour = int(before // HOUR_S // DAY_HOURS * DAY_HOURS)
    for table in (usage, usage_by_user):
        db.execute(delete(table).where(table.c.hours.in_((1, DAY_HOURS)), table.c.hour < hour))
    db.execute(delete(hardware_costs).where(hardware_costs.c.hour < hour))
    db.execute(
        delete(counters).where(counters.c.name.startswith(_WRITER), counters.c.updated_at < before)
    )


def report(
    db: Connection, since: float, until: float, by: Sequence[str], tenant: str | None
) -> dict[tuple[str, ...], Amounts]:
    """Returns the sums for each group, of one tenant or of all. Times are in ISO 8601."""
    first, end = int(since // HOUR_S), math.ceil(until / HOUR_S)
    rows, days = _rows(first, end, by, tenant), _days(first, end)
    day = rows.c.hour - rows.c.hour % DAY_HOURS
    # Days are added up to months here, since each database has its own functions for dates.
    named = {"key": rows.c.key_id, "class": rows.c.latency_class, "day": day, "month": day}
    groups = [(named[name] if name in named else rows.c[name]).label(f"by_{name}") for name in by]
    hardware = func.sum(rows.c.seconds * days.c.dollars / func.nullif(days.c.seconds, 0))
    query = (
        select(*groups, *(func.sum(rows.c[name]) for name in SUMS), hardware)
        .select_from(
            rows.outerjoin(days, and_(days.c.hour == day, days.c.backend == rows.c.backend))
        )
        .group_by(*groups)
    )
    sums: dict[tuple[str, ...], Amounts] = defaultdict(lambda: [0.0] * len(_AMOUNTS))
    for row in db.execute(query, execution_options={"yield_per": 1000}):
        amounts = [round(float(amount or 0), 12) for amount in row[len(by) :]]
        if any(amounts) or "user" not in by:  # Users' rows may have cancelled out the rest.
            total = sums[tuple(map(_label, by, row))]
            total[:] = map(sum, zip(total, amounts, strict=True))
        if len(sums) > MAX_ROWS:
            raise InvalidRequest(f"that is over {MAX_ROWS:,} rows; ask for less", field="group_by")
    for group, dollars in _unused(db, days, first, end) if tenant is None else ():
        sums[tuple(_label(name, group.get(name, "")) for name in by)][-1] += dollars
    return dict(sorted(sums.items()))


def _label(name: str, value: Any) -> str:
    form = _TIME_FORMATS.get(name)
    return f"{datetime.fromtimestamp(value * HOUR_S, UTC):{form}}" if form else value


def _add_rows(db: Connection, table: Table, gains: Sequence[tuple[Any, Amounts]]) -> None:
    key = [column.name for column in table.primary_key]
    rows = sorted(  # A fixed order keeps two writers from deadlocking.
        (hours, hour - hour % hours, *map(_storable, names), *amounts)
        for hours in (1, DAY_HOURS)
        for (hour, *names), amounts in gains
    )
    if rows:
        more = upsert(db, table)
        sums = {name: table.c[name] + more.excluded[name] for name in _AMOUNTS}
        db.execute(
            more.on_conflict_do_update(index_elements=key, set_=sums),
            [dict(zip((*key, *_AMOUNTS), row, strict=True)) for row in rows],
        )


def _add_costs(db: Connection, batch: Batch) -> None:
    """Adds hardware costs, for only the time that no other replica has counted."""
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


def _rows(first: int, end: int, by: Sequence[str], tenant: str | None) -> Subquery:
    """Selects a period's usage. Whole days come from the daily rows, which are far fewer."""
    first_day, end_day = first + -first % DAY_HOURS, end - end % DAY_HOURS
    spans = [(1, first, end)]
    if first_day < end_day and "hour" not in by:
        spans = [(1, first, first_day), (DAY_HOURS, first_day, end_day), (1, end_day, end)]
    sources: list[tuple[Table, Any, int]] = [(usage, literal(""), 1)]
    if "user" in by:  # Usage with no user is the total less the usage with a user.
        sources += (usage_by_user, usage_by_user.c.end_user, 1), (usage_by_user, literal(""), -1)

    def part(table: Table, user: Any, sign: int, hours: int, start: int, stop: int) -> Select[Any]:
        columns = table.c
        groups = (columns[column.name] for column in usage.primary_key)
        amounts = ((sign * columns[name]).label(name) for name in _AMOUNTS)
        query = select(*groups, user.label("user"), *amounts)
        query = query.where(columns.hours == hours, columns.hour >= start, columns.hour < stop)
        return query if tenant is None else query.where(columns.tenant == tenant)

    return union_all(*(part(*source, *span) for source in sources for span in spans)).subquery()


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
            group = {"backend": row.backend, "day": row.hour, "month": row.hour, "hour": hour}
            yield group, row.dollars / (day_end - row.hour)


def _storable(name: object) -> str:
    """Makes a name safe to store, since backends and callers may send any text."""
    return str(name)[:_MAX_NAME_CHARS].encode(errors="replace").decode().replace("\0", "")
