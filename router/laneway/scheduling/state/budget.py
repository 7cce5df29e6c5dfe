"""The rate limits and caps of a deployment, a tenant or a key."""

import math
from collections.abc import Iterator
from itertools import chain
from typing import NamedTuple

from msgspec import Struct

from laneway.core.events import RateLimit
from laneway.core.limits import Limits
from laneway.scheduling.state.meters import Bucket, Cap, Charge, Meter

MINUTE_S, HOUR_S, DAY_S = 60.0, 3600, 86_400
#: The window of a cap that goes by the calendar month, which is at most this long.
MONTH_S = 31 * DAY_S


class Amount(Struct, frozen=True, gc=False):
    """What a request may use. Tokens are those of its prompt and its reply together."""

    requests: int = 0
    #: The prompt plus any `max_tokens`. A provider admits a request only if this many tokens fit.
    declared_tokens: float = 0.0
    likely_tokens: float = 0.0
    most_tokens: float = 0.0
    likely_dollars: float = 0.0
    most_dollars: float = 0.0
    #: The estimated media tokens that a model may not charge. They never make a request too large.
    unsure_tokens: float = 0.0


class MeterKey(NamedTuple):
    unit: str
    window_s: float


#: The setting in `Limits` that sizes each meter.
LIMIT_NAMES = {
    MeterKey("tokens", MINUTE_S): "tokens_per_minute",
    MeterKey("requests", MINUTE_S): "requests_per_minute",
    MeterKey("dollars", HOUR_S): "dollars_per_hour",
    MeterKey("dollars", DAY_S): "dollars_per_day",
    MeterKey("dollars", MONTH_S): "dollars_per_month",
    MeterKey("tokens", DAY_S): "tokens_per_day",
}


class ProviderLimits:
    """What a provider has said of one model: its rate limits, and any pause."""

    def __init__(self) -> None:
        self.paused_until = -math.inf
        self.buckets: dict[MeterKey, Bucket] = {}

    def bucket(self, key: MeterKey, size: float) -> Bucket:
        """Returns a rate limit, which is made when it is first heard of."""
        if key not in self.buckets:
            self.buckets[key] = Bucket(size, key.window_s)
        return self.buckets[key]

    def pause(self, until: float) -> None:
        """Honours a `retry-after`. The latest replaces any earlier one."""
        self.paused_until = until


class Budget:
    """A set of rate limits and caps, from which requests reserve what they may use."""

    def __init__(self, limits: Limits, owner: str = "backend") -> None:
        self._owner = owner
        #: The provider's limits apply as well as the operator's, and never replace a lower one.
        self.provider = ProviderLimits()
        #: Its own meters, without those that it shares.
        self.buckets: dict[MeterKey, Bucket] = {}
        self.caps: dict[MeterKey, Cap] = {}
        self.configure(limits)

    def configure(
        self, limits: Limits, shared: "Budget | None" = None, overrides: bool = True
    ) -> None:
        """Sets its limits. What has been used of one still counts against its new size.

        The limits of `shared` hold too. With `overrides`, its own limit in tokens or requests
        takes the place of a shared one of the same kind.
        """
        self.limits = limits
        for key, name in LIMIT_NAMES.items():
            if (size := getattr(limits, name)) is None:
                self.buckets.pop(key, None)
                self.caps.pop(key, None)
                continue
            meter: Bucket | Cap
            if key.window_s == MINUTE_S:
                meter = self.buckets.setdefault(key, Bucket(size, key.window_s))
            else:
                meter = self.caps.setdefault(key, Cap(size, key.window_s))
            meter.resize(size)
            meter.name = f"the {self._owner}'s {name}"
        own = [*self.buckets, *self.caps] if overrides else []
        replaced = {key for key in own if key.unit != "dollars"}
        buckets, caps = (shared.buckets, shared.caps) if shared else ({}, {})
        self._configured = [*self.buckets.items()]
        self._configured += (each for each in buckets.items() if each[0] not in replaced)
        self._all_caps = [(key.unit, cap) for key, cap in self.caps.items()]
        self._all_caps += ((key.unit, cap) for key, cap in caps.items() if key not in replaced)

    @property
    def is_configured(self) -> bool:
        return bool(self._configured or self._all_caps)

    def binds(self, now: float) -> bool:
        has_meters = self._configured or self._all_caps or self.provider.buckets
        return bool(has_meters) or now < self.provider.paused_until

    def wait_s(self, amount: Amount, now: float, leave: float = 0.0) -> float:
        """Returns how long until a request fits, or infinity if it never can.

        `leave` is the share of each per-minute limit that the request must leave to others. A
        request too large to leave that share must wait until the limit is nearly unused.
        """
        return max(self.provider.paused_until - now, self.longest_wait(amount, now, leave)[0])

    def longest_wait(
        self, amount: Amount, now: float, leave: float = 0.0
    ) -> tuple[float, Meter | None]:
        """Returns how long a request must wait for its meters, and for which it waits longest."""
        longest: tuple[float, Meter | None] = 0.0, None
        leave_longer = leave / 4  # Of a limit an hour or a day, since a burst is short.
        for (unit, window_s), bucket in self._all_buckets():
            if wanted := amount.declared_tokens if unit == "tokens" else amount.requests:
                if wanted > bucket.size and unit == "tokens":
                    wanted -= amount.unsure_tokens
                if wanted > bucket.size:
                    return math.inf, bucket
                kept = bucket.size * (leave if window_s <= MINUTE_S else leave_longer)
                wanted = bucket.needed_for(wanted)
                needed = max(wanted, min(wanted + kept, 0.98 * bucket.size))
                if (wait_s := (needed - bucket.level(now)) / bucket.per_s) > longest[0]:
                    longest = wait_s, bucket
        for unit, cap in self._all_caps:
            # What costs nothing fits even a cap that has been passed.
            if wanted := amount.most_tokens if unit == "tokens" else amount.most_dollars:
                wanted = cap.needed_for(wanted)
                needed = max(wanted, min(wanted + leave_longer * cap.size, cap.size))
                if (wait_s := cap.wait_s(needed, now)) > longest[0]:
                    longest = wait_s, cap
        return longest

    def dollars_left(self, now: float) -> float | None:
        """Returns what is unspent of its emptiest cap in dollars, if it has one."""
        left = [cap.unspent(now) for unit, cap in self._all_caps if unit == "dollars"]
        return min(left, default=None)

    def rate_limit_left(self, now: float) -> float:
        """Returns the share that is left of its emptiest rate limit."""
        return min((b.level(now) / b.size for _, b in self._all_buckets()), default=1.0)

    def least_left(self, now: float) -> float | None:
        """Returns the share that is left of its emptiest rate limit or cap, if it has any."""
        shares = [cap.share_left(now) for _, cap in self._all_caps]
        if not (shares or self._configured or self.provider.buckets):
            return None
        return max(0.0, min([*shares, self.rate_limit_left(now)]))

    def tokens_within_rate(self, now: float) -> float:
        """Returns how many more tokens its rate limits admit now."""
        levels = (bucket.level(now) for key, bucket in self._all_buckets() if key.unit == "tokens")
        return min(levels, default=math.inf)

    def tokens_within_caps(self, dollars_a_token: float, now: float) -> float:
        """Returns how many more tokens its caps allow, beyond what is spent or reserved."""
        prices = {"tokens": 1.0, "dollars": dollars_a_token}
        allowed = (cap.free(now) / prices[unit] for unit, cap in self._all_caps if prices[unit])
        return min(allowed, default=math.inf)

    def reserve(self, amount: Amount, now: float) -> "Reservation":
        """Sets an amount aside until the reservation is settled."""
        charges, marks = [], {}
        for unit, cap in self._all_caps:
            most = amount.most_tokens if unit == "tokens" else amount.most_dollars
            cap.reserve(most)
            charges.append((unit, Charge(cap, most, most)))
        for (unit, _), bucket in self._configured:
            needed = amount.declared_tokens if unit == "tokens" else amount.requests
            taken = max(needed, amount.likely_tokens) if unit == "tokens" else needed
            if unit == "tokens" and amount.unsure_tokens and needed > bucket.size:
                needed, taken = needed - amount.unsure_tokens, bucket.size
            bucket.take(taken, now)
            charges.append((unit, Charge(bucket, taken, needed)))
        for key, bucket in self.provider.buckets.items():  # Its next header corrects these.
            bucket.take(amount.likely_tokens if key.unit == "tokens" else amount.requests, now)
            marks[key] = bucket.taken
        return Reservation(self, charges, marks)

    def spend(self, tokens: float, dollars: float, now: float) -> None:
        for unit, cap in self._all_caps:
            cap.spend(tokens if unit == "tokens" else dollars, now)

    def _all_buckets(self) -> Iterator[tuple[MeterKey, Bucket]]:
        return chain(self._configured, self.provider.buckets.items())


class Reservation(Struct):
    """What one request or attempt holds of a budget."""

    _budget: Budget
    #: Each with its meter's unit.
    _charges: list[tuple[str, Charge]]
    #: The total taken from each of the provider's buckets, just after this reservation was made.
    _marks: dict[MeterKey, float]

    def charges(self) -> list[Charge]:
        """Returns what it has taken of the operator's limits."""
        return [charge for _, charge in self._charges if charge.taken]

    def refund_request(self, now: float) -> None:
        """Uncounts a request that will not be sent. `settle` gives back the rest."""
        for unit, (meter, taken, _) in self._charges:
            if unit == "requests" and isinstance(meter, Bucket):
                meter.take(-taken, now)

    def report(self, limit: RateLimit, now: float) -> None:
        """Takes what the provider said of a rate limit in answer to this request."""
        key = MeterKey(limit.unit, limit.window_s)
        self._budget.provider.bucket(key, limit.limit).report(limit, self._marks.get(key, 0.0), now)

    def settle(self, tokens: float, dollars: float, now: float) -> None:
        """Replaces what was set aside with what was used. Call it once."""
        for unit, (meter, taken, _) in self._charges:
            if isinstance(meter, Cap):
                meter.reserve(-taken)
            elif unit == "tokens" and isinstance(meter, Bucket):
                meter.take(tokens - taken, now)
        self._budget.spend(tokens, dollars, now)
