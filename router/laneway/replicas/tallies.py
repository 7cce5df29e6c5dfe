"""Keeps each budget's meters in step with the same budget on other replicas. It does no I/O.

`now` is on the scheduler's clock, and `unix_now` is the same moment on the one that replicas share.
"""

import math
import secrets
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

from laneway.replicas.bulletin import BucketNews, BudgetNews, CapNews
from laneway.scheduling.budget import BucketKey, Budget
from laneway.scheduling.meters import SLICES, Bucket, Cap
from laneway.scheduling.scheduler import Scheduler
from laneway.serving.tenant_budgets import Spending


@dataclass(slots=True)
class _Book:
    """Who has spent what of one cap. It outlives them, unlike what they have set aside."""

    author: str = field(default_factory=lambda: secrets.token_hex(6))
    spent: dict[str, float] = field(default_factory=dict)
    entered: float = 0.0
    reserved: dict[str, float] = field(default_factory=dict)
    compared_at: float = -math.inf


def cap_key(owner: str, unit: str, window_s: float) -> str:
    return f"{owner}:{unit}:{window_s:g}"


class Tallies:
    def __init__(self, scheduler: Scheduler, spending: Spending) -> None:
        self._scheduler = scheduler
        self._spending = spending
        self._last_told: WeakKeyDictionary[Bucket, dict[str, BucketNews]] = WeakKeyDictionary()
        self._books: WeakKeyDictionary[Cap, _Book] = WeakKeyDictionary()

    def budgets(self) -> Iterator[tuple[str, Budget]]:
        yield from ((f"backend:{n}", each.budget) for n, each in self._scheduler.ledgers.items())
        yield from ((f"tenant:{name}", budget) for name, budget in self._spending.budgets.items())

    def find(self, owner: str) -> Budget | None:
        kind, _, name = owner.partition(":")
        if kind == "tenant":
            return self._spending.budgets.get(name)
        return ledger.budget if (ledger := self._scheduler.ledgers.get(name)) else None

    def tell(self, budget: Budget, whole: bool, now: float, unix_now: float) -> BudgetNews:
        buckets = [
            BucketNews(
                key.unit,
                key.window_s,
                bucket.size,
                bucket.level(now),
                bucket.own_taken,
                now - bucket.reported_at if key.reported else None,
                bucket.serial,
            )
            for key, bucket in budget.buckets.items()
        ]
        caps = []
        for (unit, window_s), cap in budget.caps.items():
            book, spent = self._book(cap), self._enter_own(cap, unix_now)
            if whole:
                spent = {k: v for k, v in book.spent.items() if k.startswith(book.author)}
            caps.append(CapNews(unit, window_s, cap.reserved, spent))
        return BudgetNews(buckets, caps, max(0.0, budget.blocked_until - now))

    def hear(
        self, peer: str, budget: Budget, news: BudgetNews, now: float, unix_now: float
    ) -> None:
        if news.blocked_s:
            budget.block(max(budget.blocked_until, now + news.blocked_s))
        for told in news.buckets:
            self._hear_bucket(peer, budget, told, now)
        for each in news.caps:
            if cap := budget.caps.get((each.unit, each.window_s)):
                self.merge(cap, each.spent, now, unix_now)
                (reserved := self._book(cap).reserved)[peer] = each.reserved
                cap.reserved_by_peers = sum(reserved.values())

    def merge(self, cap: Cap, spent: Mapping[str, float], now: float, unix_now: float) -> None:
        book = self._book(cap)
        for name, amount in spent.items():
            more = amount - book.spent.get(name, 0.0)
            if more > 0 and (lasts_s := _expiry(name, cap) - unix_now) > 0:
                book.spent[name] = amount
                cap.add(more, now + lasts_s)

    def to_compare(self, before: float) -> list[tuple[str, Cap, dict[str, float]]]:
        """The caps that were last compared with the store before then, and all that is known."""
        return [
            (cap_key(owner, *kind), cap, dict(book.spent))
            for owner, budget in self.budgets()
            for kind, cap in budget.caps.items()
            if (book := self._book(cap)).compared_at < before
        ]

    def compared(
        self, cap: Cap, stored: Mapping[str, float], now: float, unix_now: float
    ) -> list[str]:
        """Returns the names of the entries that count no longer."""
        self.merge(cap, stored, now, unix_now)
        book = self._book(cap)
        book.spent = {k: v for k, v in book.spent.items() if _expiry(k, cap) > unix_now}
        book.compared_at = now
        return [name for name in stored if _expiry(name, cap) <= unix_now]

    def drop(self, peer: str) -> None:
        for last_told in self._last_told.values():
            last_told.pop(peer, None)
        for cap, book in self._books.items():
            book.reserved.pop(peer, None)
            cap.reserved_by_peers = sum(book.reserved.values())

    def share_among(self, sharers: int, unix_now: float) -> None:
        """Call each second, so that what is spent unheard is still entered under its own time."""
        for _, budget in self.budgets():
            for bucket in budget.buckets.values():
                bucket.sharers = sharers
            for cap in budget.caps.values():
                cap.sharers = sharers
                if sharers == 1:
                    cap.drop_assumed()
                else:
                    self._enter_own(cap, unix_now)

    def _hear_bucket(self, peer: str, budget: Budget, told: BucketNews, now: float) -> None:
        key = BucketKey(told.unit, told.window_s, told.reported_ago_s is not None)
        bucket = budget.reported(key, told.size) if key.reported else budget.buckets.get(key)
        if bucket is None:
            return
        last_told = self._last_told.setdefault(bucket, {})
        if (last := last_told.get(peer)) and last.serial == told.serial:
            bucket.lose(told.taken - last.taken, now)
        else:
            bucket.set_level(min(told.level, bucket.level(now)), now)
        last_told[peer] = told
        if (
            told.reported_ago_s is not None
            and now - told.reported_ago_s > bucket.reported_at + 0.01
        ):
            bucket.reported_at = now - told.reported_ago_s
            bucket.resize(told.size)
            bucket.set_level(told.level, now)

    def _enter_own(self, cap: Cap, unix_now: float) -> dict[str, float]:
        """Returns its entry for the present slice, if it has one."""
        book = self._book(cap)
        name = f"{book.author}:{math.ceil(unix_now * SLICES / cap.window_s)}"
        if more := cap.own_spent - book.entered:
            book.spent[name], book.entered = book.spent.get(name, 0.0) + more, cap.own_spent
        return {name: book.spent[name]} if name in book.spent else {}

    def _book(self, cap: Cap) -> _Book:
        return self._books.get(cap) or self._books.setdefault(cap, _Book())


def _expiry(name: str, cap: Cap) -> float:
    try:
        return (int(name.rpartition(":")[2]) / SLICES + 1) * cap.window_s
    except (ValueError, OverflowError):  # No replica wrote it.
        return -math.inf
