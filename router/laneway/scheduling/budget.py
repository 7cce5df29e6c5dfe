"""What a backend may still be sent, or a tenant still ask for: rate limits, and caps."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from laneway.core.events import RateLimit
from laneway.core.settings import Limits, Price
from laneway.scheduling.meters import Bucket, Cap
from laneway.scheduling.ticket import Ticket

# With no max_tokens, this many are set aside under a cap until the true count is known.
ASSUMED_MAX_TOKENS = 4096


class BucketKey(NamedTuple):
    unit: str
    window_s: float
    #: A provider's own figure never replaces a lower one of the operator's.
    reported: bool


@dataclass(slots=True)
class Charge:
    """What one lease has set aside."""

    amounts: dict[str, float]
    taken: dict[BucketKey, float]


_FREE = Charge({}, {})


def too_large(ticket: Ticket) -> str:
    """The start of the refusal of a request that no wait would let in."""
    if ticket.max_tokens:
        return "with its max_tokens, the request is larger"
    return f"with no max_tokens, the request and a reply of {ASSUMED_MAX_TOKENS:,} are larger"


class Budget:
    def __init__(self, limits: Limits, price: Price) -> None:
        self.blocked_until = -math.inf
        self.buckets: dict[BucketKey, Bucket] = {}
        self.caps: dict[tuple[str, float], Cap] = {}
        self.configure(limits, price)

    def configure(self, limits: Limits, price: Price) -> None:
        """What has been used of a limit still counts against its new size."""
        self.price = price
        for unit, size in (
            ("tokens", limits.tokens_per_minute),
            ("requests", limits.requests_per_minute),
        ):
            key = BucketKey(unit, 60.0, reported=False)
            if size is None:
                self.buckets.pop(key, None)
            else:
                self.buckets.setdefault(key, Bucket(size, 60)).resize(size)
        for unit, size, window_s in (
            ("dollars", limits.dollars_per_hour, 3600),
            ("dollars", limits.dollars_per_day, 86_400),
            ("tokens", limits.tokens_per_day, 86_400),
        ):
            if size is None:
                self.caps.pop((unit, window_s), None)
            else:
                self.caps.setdefault((unit, window_s), Cap(size, window_s)).size = size

    def binds(self, now: float) -> bool:
        return bool(self.buckets or self.caps) or now < self.blocked_until

    def wait_s(self, ticket: Ticket, prompt_tokens: float, reserve: float, now: float) -> float:
        """How long until a request fits and leaves `reserve`, a share of each limit, to others.

        Providers admit a request only if its `max_tokens` would fit. A request too large to leave
        the reserve needs a nearly full allowance. Infinite if it can never fit.
        """
        wait_s = max(0.0, self.blocked_until - now)
        for (unit, window_s, _), bucket in self.buckets.items():
            amount = (
                prompt_tokens + (ticket.max_tokens or 0) * ticket.choice_count
                if unit == "tokens"
                else 1
            )
            if amount > bucket.size:
                return math.inf
            kept = reserve if window_s <= 60 else reserve / 4
            needed = max(amount, min(amount + kept * bucket.size, 0.98 * bucket.size))
            wait_s = max(wait_s, (needed - bucket.level(now)) / bucket.per_s)
        if self.caps:
            most = self._most(ticket, prompt_tokens)
            for (unit, _), cap in self.caps.items():
                if most[unit]:  # What costs nothing fits even a cap that has been passed.
                    needed = max(most[unit], min(most[unit] + reserve / 4 * cap.size, cap.size))
                    wait_s = max(wait_s, cap.wait_s(needed, now))
        return wait_s

    def share_left(self, now: float) -> float:
        """Of the emptiest of the provider's allowances."""
        return min((b.level(now) / b.size for b in self.buckets.values()), default=1.0)

    def least_share_left(self, now: float) -> float | None:
        """Of the emptiest allowance or cap. None if there is none."""
        shares = [cap.share_left(now) for cap in self.caps.values()]
        return max(0.0, min([*shares, self.share_left(now)])) if shares or self.buckets else None

    def correct(self, tokens: float, now: float) -> None:
        """For when no provider's header will: a request used this many more than was taken."""
        if bucket := self.buckets.get(BucketKey("tokens", 60.0, reported=False)):
            bucket.take(tokens, now)

    def charge(
        self, ticket: Ticket, prompt_tokens: float, likely_tokens: float, now: float
    ) -> Charge:
        if not (self.caps or self.buckets):
            return _FREE
        most = self._most(ticket, prompt_tokens)
        for (unit, _), cap in self.caps.items():
            cap.reserved += most[unit]
        for (unit, *_), bucket in self.buckets.items():
            bucket.take(prompt_tokens + likely_tokens if unit == "tokens" else 1, now)
        return Charge(most, {key: bucket.taken for key, bucket in self.buckets.items()})

    def settle(self, charge: Charge, tokens: float, dollars: float, now: float) -> None:
        used = {"tokens": tokens, "dollars": dollars}
        for (unit, _), cap in self.caps.items():
            cap.reserved = max(0.0, cap.reserved - charge.amounts.get(unit, 0.0))
            cap.spend(used[unit], now)

    def report(self, charge: Charge, limit: RateLimit, now: float) -> None:
        key = BucketKey(limit.unit, limit.window_s, reported=True)
        self.reported(key, limit.limit).report(limit, charge.taken.get(key, 0.0), now)

    def reported(self, key: BucketKey, size: float) -> Bucket:
        """A provider's allowance, which is made when it is first heard of."""
        if key not in self.buckets:
            self.buckets[key] = Bucket(size, key.window_s)
        return self.buckets[key]

    def block(self, until: float) -> None:
        """The provider's latest `retry-after` replaces any earlier one."""
        self.blocked_until = until

    def _most(self, ticket: Ticket, prompt_tokens: float) -> dict[str, float]:
        each = ticket.max_tokens or ASSUMED_MAX_TOKENS
        completion_tokens = each * ticket.choice_count
        dollars = self.price.dollars(prompt_tokens, completion_tokens)
        return {"tokens": prompt_tokens + completion_tokens, "dollars": dollars}
