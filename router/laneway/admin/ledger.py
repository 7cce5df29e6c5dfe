"""Counts usage in memory, and adds it to the state in batches."""

import asyncio
import math
import secrets
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from datetime import UTC, datetime

from msgspec import Struct

from laneway.cluster.queries import Queries
from laneway.config.tenants import Admin
from laneway.core.attempt import AttemptResult
from laneway.core.errors import InvalidRequest, StorageError, Unauthenticated, quote
from laneway.core.pools import entry_of
from laneway.core.section import did_you_mean
from laneway.fleet.registry import Fleet
from laneway.scheduling.state.queued import Lease
from laneway.state import usage
from laneway.state.clock import purge_time
from laneway.state.database import Database
from laneway.state.health import StorageHealth
from laneway.telemetry.observers import Observer
from laneway.telemetry.record import RequestRecord

WRITE_EVERY_S, IDLE_WRITE_EVERY_S, PURGE_EVERY_S = 2.0, 60.0, 3600.0
MAX_WAITING_ROWS, ROWS_PER_BATCH = 50_000, 2000
#: The limit is per tenant per hour. Further users' usage is recorded with no user.
MAX_USERS = 10_000
DEFAULT_PERIOD_S = 30 * 86_400

_TOPIC = "write usage"
_REQUESTS, _ERRORS, _PROMPT, _CACHED, _COMPLETION, _DOLLARS, _SECONDS = range(7)


class Spending(Struct):
    """Each tenant's dollars for tokens and for hourly hardware, since a UTC day and month began."""

    today: dict[str, tuple[float, float]]
    month: dict[str, tuple[float, float]]


class Ledger(Observer):
    def __init__(
        self,
        database: Database,
        fleet: Fleet,
        queries: Queries,
        flush: Callable[[], None],
        on_drop: Callable[[], None],
    ) -> None:
        """`flush` delivers the events that are still queued for observers."""
        self._flush = flush
        #: Usage is counted only while `admin` is configured.
        self.settings: Admin | None = None
        self.health = StorageHealth("usage")
        self._database, self._fleet, self._on_drop = database, fleet, on_drop
        self._queries, queries.handlers[_TOPIC] = queries, lambda _: self.write()
        self._rows: dict[usage.Group, usage.Amounts] = {}
        #: By tenant, the hashes of the end users that have been counted in the present hour.
        self._users: defaultdict[str, set[int]] = defaultdict(set)
        self._hour = 0
        #: The latest batch. It is written again until the write is known to have succeeded.
        self._batch = usage.Batch(secrets.token_hex(8), 0, {}, {}, 0.0, time.time())
        self._is_written = True
        self._purged_at = -math.inf
        self._writing = asyncio.Lock()

    def attempt_ended(self, record: RequestRecord, lease: Lease, result: AttemptResult) -> None:
        if self.settings:
            row = self._row(record, lease.backend, lease.queued.model)
            row[_DOLLARS] += result.dollars
            row[_SECONDS] += lease.ended_at - lease.started_at

    def request_ended(self, record: RequestRecord) -> None:
        if self.settings and not isinstance(record.error, Unauthenticated):
            row, used = self._row(record, record.route.backend, record.model), record.used
            row[_REQUESTS] += record.count
            row[_ERRORS] += record.count * (record.outcome in ("invalid", "refused", "failed"))
            row[_PROMPT] += used.prompt_tokens
            row[_CACHED] += used.cached_tokens
            row[_COMPLETION] += used.completion_tokens

    async def run(self) -> None:
        while True:
            await asyncio.sleep(WRITE_EVERY_S)
            is_due = time.time() - self._batch.until > IDLE_WRITE_EVERY_S
            if self._rows or not self._is_written or is_due:
                await self.write()

    async def write(self) -> None:
        """Stores all that has been counted, or keeps it for the next call."""
        self._flush()
        async with self.health.trying(), self._writing:
            for _ in range(2 + len(self._rows) // ROWS_PER_BATCH):
                if self._is_written:
                    self._make_batch()
                if self._batch.rows or self._batch.prices:
                    await self._database.write(usage.add, self._batch)
                    await self._purge()
                self._is_written = True
                if not self._rows:
                    break

    async def report(
        self, since: float | None, until: float | None, by: Sequence[str], tenant: str | None
    ) -> dict[tuple[str, ...], usage.Amounts]:
        for name in by:
            if name not in usage.GROUPS or by.count(name) > 1:
                known = name in usage.GROUPS
                hint = "it is named twice" if known else did_you_mean(name[:80], usage.GROUPS)
                raise InvalidRequest(f"cannot group by {quote(name)}; {hint}", field="group_by")
        until = time.time() if until is None else until
        since = until - DEFAULT_PERIOD_S if since is None else since
        if since >= until:
            raise InvalidRequest("the period is empty; its end is not included", field="start_time")
        _, answers = await asyncio.gather(self.write(), self._queries.ask(_TOPIC))
        if answers.missing:  # A replica that was not reached writes its rows by itself.
            await asyncio.sleep(WRITE_EVERY_S + 1)
        return await self._database.read_apart("usage", usage.report, since, until, by, tenant)

    async def spending(self) -> Spending | None:
        """Returns what `report` would for today and this month, or None if it cannot be read.

        It waits for no other replica, so their last `WRITE_EVERY_S` may be missing.
        """
        await self.write()
        now = datetime.now(UTC)
        day = now.replace(hour=0, minute=0, second=0, microsecond=0)
        periods = []
        for since in (day, day.replace(day=1)):
            period = since.timestamp(), now.timestamp()
            try:
                rows = await self._database.read_apart(
                    "spending", usage.report, *period, ["tenant"], None
                )
            except StorageError:
                return None
            periods.append({name: (row[_DOLLARS], row[-1]) for (name,), row in rows.items()})
        return Spending(*periods)

    def _row(self, record: RequestRecord, backend: str, model: str) -> usage.Amounts:
        hour, latency_class = int(time.time() // usage.HOUR_S), record.route.latency_class
        user = record.user and self._counted_user(record.tenant, record.user, hour)
        group = hour, entry_of(backend), record.tenant, record.key_id, model, latency_class, user
        if (row := self._rows.get(group)) is None:
            row = [0] * (_SECONDS + 1)
            if len(self._rows) < MAX_WAITING_ROWS:
                self._rows[group] = row
            else:
                self._on_drop()
        return row

    def _counted_user(self, tenant: str, user: str, hour: int) -> str:
        """Returns the user, or "" once callers have sent so many names that rows may run out."""
        if hour != self._hour:
            self._hour = hour
            self._users.clear()
        known = self._users[tenant]
        if len(known) < MAX_USERS:
            known.add(hash(user))
        return user if hash(user) in known and len(self._rows) < MAX_WAITING_ROWS // 2 else ""

    def _make_batch(self) -> None:
        prices: defaultdict[str, float] = defaultdict(float)
        for backend in self._fleet if self.settings else ():
            if backend.dollars_per_hour:
                prices[backend.settings.entry] += backend.dollars_per_hour
        rows = {group: self._rows.pop(group) for group in list(self._rows)[:ROWS_PER_BATCH]}
        last, self._is_written = self._batch, False
        self._batch = usage.Batch(
            last.writer, last.number + 1, rows, prices, last.until, time.time()
        )

    async def _purge(self) -> None:
        if self.settings and time.monotonic() - self._purged_at > PURGE_EVERY_S:
            self._purged_at = time.monotonic()
            await self._database.write(usage.purge, purge_time() - self.settings.usage_retention_s)
