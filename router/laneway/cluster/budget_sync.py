"""Keeps each budget's meters in step with the same budget on other replicas. It does no I/O.

`now` is on the scheduler's clock, and `unix_now` is the same moment on the one that replicas share.
"""

import math
import secrets
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import NamedTuple
from weakref import WeakKeyDictionary

from laneway.cluster.update import BucketUpdate, BudgetUpdate, CapUpdate
from laneway.scheduling.scheduler import Scheduler
from laneway.scheduling.state.budget import MONTH_S, Budget, MeterKey
from laneway.scheduling.state.meters import CAP_SLICES, Bucket, Cap, Meter
from laneway.serving.tenant_budgets import TenantBudgets


@dataclass(slots=True)
class _CapLedger:
    """Each replica's spending against one cap. It outlasts the replica; its reservations do not."""

    author: str = field(default_factory=lambda: secrets.token_hex(6))
    spent: dict[str, float] = field(default_factory=dict)
    entered: float = 0.0
    reserved: dict[str, float] = field(default_factory=dict)
    compared_at: float = -math.inf


class Entry(NamedTuple):
    """What one process has spent of a cap in one slice of time. Its times are Unix times."""

    name: str
    amount: float
    expires_at: float
    #: The end of the slice, after which the amount no longer changes.
    final_at: float


def cap_key(owner: str, unit: str, window_s: float) -> str:
    return f"{owner}:{unit}:{window_s:.0f}"


class BudgetSync:
    def __init__(self, scheduler: Scheduler, tenant_budgets: TenantBudgets) -> None:
        self._scheduler = scheduler
        self._tenants = tenant_budgets
        self._last_told: WeakKeyDictionary[Bucket, dict[str, BucketUpdate]] = WeakKeyDictionary()
        self._ledgers: WeakKeyDictionary[Cap, _CapLedger] = WeakKeyDictionary()
        #: The budgets whose last update had pending requests. Peers must also hear when those end.
        self._told_pending: dict[str, Budget] = {}
        self._sharers = 1.0
        #: All caps, and the backends' caps and the accounts' budgets from which they were listed.
        self._caps: Mapping[str, Cap] = {}
        self._caps_of_backends: Mapping[str, Cap] = {}
        self._caps_listed_from: Mapping[str, Budget] = {}

    def updates(
        self,
        backends: Iterable[str],
        tenants: Iterable[str],
        whole: bool,
        now: float,
        unix_now: float,
    ) -> dict[str, BudgetUpdate]:
        """Returns the updates to publish for these backends' and tenants' budgets."""
        updates, retold, self._told_pending = {}, self._told_pending, {}
        for owner, budget in (retold | dict(self._accounts(backends, tenants))).items():
            provider = budget.provider
            buckets = [_bucket_update(*each, False, now) for each in budget.buckets.items()]
            buckets += (_bucket_update(*each, True, now) for each in provider.buckets.items())
            caps = [self._cap_update(*each, whole, unix_now) for each in budget.caps.items()]
            paused_s = max(0.0, provider.paused_until - now)
            if buckets or caps or paused_s:
                updates[owner] = BudgetUpdate(buckets, caps, paused_s)
                if any(meter.pending for meter in _meters(budget)):
                    self._told_pending[owner] = budget
        return updates

    def receive(
        self, peer: str, owner: str, update: BudgetUpdate, whole: bool, now: float, unix_now: float
    ) -> None:
        kind, _, name = owner.partition(":")
        backends, tenants = ((), [name]) if kind == "tenant" else ([name.partition(" ")[0]], ())
        if not (budget := dict(self._accounts(backends, tenants)).get(owner)):
            return
        provider = budget.provider if kind == "model" else None
        if update.paused_s and provider:
            provider.pause(max(provider.paused_until, now + update.paused_s))
        for told in update.buckets:
            key = MeterKey(told.unit, told.window_s)
            if told.reported_ago_s is None and key in budget.buckets:
                self._receive_bucket(peer, budget.buckets[key], told, now)
            elif told.reported_ago_s is not None and provider:
                self._receive_bucket(peer, provider.bucket(key, told.size), told, now)
        for each in update.caps:
            if cap := budget.caps.get(MeterKey(each.unit, each.window_s)):
                added = self.merge(cap, each.spent, now, unix_now)
                if not whole:  # A whole update has past spending too.
                    cap.assume(added, now)
                (reserved := self._ledger(cap).reserved)[peer] = each.reserved
                cap.reserved_by_peers = sum(reserved.values())
                cap.pending_on_peers[peer] = each.pending

    def merge(self, cap: Cap, spent: Mapping[str, float], now: float, unix_now: float) -> float:
        """Counts entries of spending against a cap, and returns how much of that was new."""
        ledger, added = self._ledger(cap), 0.0
        for name, amount in spent.items():
            more = amount - ledger.spent.get(name, 0.0)
            if more > 0 and (lasts_s := _expiry(name, cap) - unix_now) > 0:
                ledger.spent[name] = amount
                follow_calendar([cap], now, unix_now)
                cap.add(more, now + lasts_s)
                added += more
        return added

    def to_compare(self, before: float) -> list[tuple[str, Cap, dict[str, float]]]:
        """Returns the caps not compared with the store since `before`, with their entries."""
        return [
            (key, cap, dict(ledger.spent))
            for key, cap in self.caps().items()
            if (ledger := self._ledger(cap)).compared_at < before
        ]

    def compared(
        self, cap: Cap, stored: Mapping[str, float], now: float, unix_now: float
    ) -> list[str]:
        """Merges the stored entries of a cap, and returns the names of those that have expired."""
        self.merge(cap, stored, now, unix_now)
        ledger = self._ledger(cap)
        ledger.spent = {k: v for k, v in ledger.spent.items() if _expiry(k, cap) > unix_now}
        ledger.compared_at = now
        return [name for name in stored if _expiry(name, cap) <= unix_now]

    def caps(self) -> Mapping[str, Cap]:
        """Returns all caps. The mapping is cached, since thousands of keys may have caps."""
        of_backends = _caps_of(self._accounts(self._scheduler.backends, ()))
        budgets = self._tenants.budgets
        if budgets is not self._caps_listed_from or of_backends != self._caps_of_backends:
            self._caps_listed_from, self._caps_of_backends = budgets, of_backends
            self._caps = of_backends | _caps_of(self._accounts((), budgets))
        return self._caps

    def entries(self, cap: Cap, unix_now: float, only_own: bool = False) -> list[Entry]:
        """Returns the spending that still counts against a cap."""
        self._enter_own(cap, unix_now)
        ledger = self._ledger(cap)
        ledger.spent = {k: v for k, v in ledger.spent.items() if _expiry(k, cap) > unix_now}
        lasts_s = 0.0 if cap.window_s == MONTH_S else cap.window_s
        return [
            Entry(name, amount, _expiry(name, cap), _expiry(name, cap) - lasts_s)
            for name, amount in ledger.spent.items()
            if not only_own or name.startswith(ledger.author)
        ]

    def drop(self, peer: str) -> None:
        for bucket, last_told in self._last_told.items():
            last_told.pop(peer, None)
            bucket.pending_on_peers.pop(peer, None)
        for cap, ledger in self._ledgers.items():
            ledger.reserved.pop(peer, None)
            cap.pending_on_peers.pop(peer, None)
            cap.reserved_by_peers = sum(ledger.reserved.values())

    def share_among(self, sharers: float, unix_now: float) -> None:
        """Divides each limit among replicas that cannot reach each other.

        Call this every second, so that spending is recorded in the right time slice.
        """
        if sharers == self._sharers == 1:
            return
        self._sharers = sharers
        for _, budget in self._accounts(self._scheduler.backends, self._tenants.budgets):
            for bucket in budget.buckets.values():
                bucket.sharers = sharers
            for cap in budget.caps.values():
                cap.sharers = sharers
                if sharers == 1:
                    cap.drop_assumed()
                else:
                    self._enter_own(cap, unix_now)

    def _accounts(
        self, backends: Iterable[str], tenants: Iterable[str]
    ) -> Iterator[tuple[str, Budget]]:
        for backend in filter(None, map(self._scheduler.backends.get, backends)):
            yield f"backend:{backend.name}", backend.budget
            for model, deployment in backend.deployments.items():
                yield f"model:{backend.name} {model}", deployment.budget
        for name in tenants:
            if name in self._tenants.budgets:
                yield f"tenant:{name}", self._tenants.budgets[name]

    def _cap_update(self, key: MeterKey, cap: Cap, whole: bool, unix_now: float) -> CapUpdate:
        ledger, spent = self._ledger(cap), self._enter_own(cap, unix_now)
        if whole:
            spent = {k: v for k, v in ledger.spent.items() if k.startswith(ledger.author)}
        return CapUpdate(key.unit, key.window_s, cap.reserved, spent, cap.pending)

    def _receive_bucket(self, peer: str, bucket: Bucket, told: BucketUpdate, now: float) -> None:
        last_told = self._last_told.setdefault(bucket, {})
        if (last := last_told.get(peer)) and last.serial == told.serial:
            bucket.lose((told.taken - last.taken) * bucket.sharers, now)
        else:
            bucket.set_level(min(told.level - bucket.unheard, bucket.level(now)), now)
        last_told[peer], bucket.pending_on_peers[peer] = told, told.pending
        if (
            told.reported_ago_s is not None
            and now - told.reported_ago_s > bucket.reported_at + 0.01
        ):
            bucket.reported_at = now - told.reported_ago_s
            bucket.resize(told.size)
            bucket.set_level(told.level, now)

    def _enter_own(self, cap: Cap, unix_now: float) -> dict[str, float]:
        """Records this process's new spending, and returns its entry for the current slice."""
        ledger = self._ledger(cap)
        name = f"{ledger.author}:{_slice_number(cap, unix_now)}"
        if more := cap.own_spent - ledger.entered:
            ledger.spent[name], ledger.entered = ledger.spent.get(name, 0.0) + more, cap.own_spent
        return {name: ledger.spent[name]} if name in ledger.spent else {}

    def _ledger(self, cap: Cap) -> _CapLedger:
        return self._ledgers.get(cap) or self._ledgers.setdefault(cap, _CapLedger())


def _caps_of(budgets: Iterable[tuple[str, Budget]]) -> dict[str, Cap]:
    return {cap_key(owner, *kind): cap for owner, own in budgets for kind, cap in own.caps.items()}


def _meters(budget: Budget) -> list[Meter]:
    return [*budget.buckets.values(), *budget.caps.values()]


def _bucket_update(key: MeterKey, bucket: Bucket, reported: bool, now: float) -> BucketUpdate:
    reported_ago_s = now - bucket.reported_at if reported else None
    figures = bucket.size, bucket.level(now), bucket.own_taken
    return BucketUpdate(
        key.unit, key.window_s, *figures, reported_ago_s, bucket.serial, bucket.pending
    )


def follow_calendar(caps: Iterable[Cap], now: float, unix_now: float) -> None:
    """Tells the monthly caps when the month ends, since the scheduler's clock has no dates."""
    ends_at = now + (_month_end(_month_number(unix_now)) - unix_now)
    for cap in caps:
        if cap.window_s == MONTH_S:
            cap.end_at(ends_at)


def _slice_number(cap: Cap, unix_now: float) -> int:
    """Returns the current time slice of a cap. A monthly cap has one slice per month."""
    if cap.window_s == MONTH_S:
        return _month_number(unix_now)
    return math.ceil(unix_now * CAP_SLICES / cap.window_s)


def _month_number(unix_now: float) -> int:
    """Counts months from the year 0."""
    date = datetime.fromtimestamp(unix_now, UTC)
    return 12 * date.year + date.month - 1


def _month_end(number: int) -> float:
    year, month = divmod(number + 1, 12)
    return datetime(year, month + 1, 1, tzinfo=UTC).timestamp()


def _expiry(name: str, cap: Cap) -> float:
    try:
        number = int(name.rpartition(":")[2])
        if cap.window_s == MONTH_S:
            return _month_end(number)
        return (number / CAP_SLICES + 1) * cap.window_s
    except (ValueError, OverflowError):  # No replica wrote it.
        return -math.inf
