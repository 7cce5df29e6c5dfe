"""The two ways in which use is limited: a bucket that refills, and a cap over a window of time."""

import itertools
import math
from abc import ABC, abstractmethod
from typing import NamedTuple

from laneway.core.events import RateLimit

# A cap's window is counted in this many slices. Replicas and the stored state must agree on it.
CAP_SLICES = 120
# A cap that only reservations fill is tried again after this long, since most use less.
RESERVED_RETRY_S = 1.0

# Reservations are rounded, so that they add up to exactly nothing when all are given back.
_DIGITS = 9
_serials = itertools.count()


class Meter(ABC):
    """One limit, of which every replica keeps a copy."""

    def __init__(self, size: float) -> None:
        self.size = size
        #: What a refusal calls it, such as "the tenant's dollars_per_day".
        self.name = ""
        #: Each use counts this many times. It is above 1 while some replicas are unreachable.
        self.sharers = 1.0
        #: What this replica has taken that a peer may not have heard of yet.
        self.unheard = 0.0
        #: What has been taken for requests that wait for confirmation, here and on each peer.
        self.pending = 0.0
        self.pending_on_peers: dict[str, float] = {}

    @abstractmethod
    def free(self, now: float) -> float:
        """Returns what is left. It is negative if the limit was passed."""

    def needed_for(self, amount: float) -> float:
        """Returns what must be free to take an amount that unreachable replicas may take too."""
        return max(amount, min(amount * self.sharers, self.size))


class Charge(NamedTuple):
    """What a reservation has taken from one meter."""

    meter: Meter
    taken: float
    #: What had to be free. A request is let in on its declared tokens, and takes its likely ones.
    needed: float


class Bucket(Meter):
    """A token bucket, which refills evenly."""

    def __init__(self, size: float, window_s: float) -> None:
        super().__init__(size)
        self.serial = next(_serials)
        self._level = size
        self.per_s = size / window_s
        #: All that has ever been taken, and this replica's part of it.
        self.taken = self.own_taken = 0.0
        self.reported_at = -math.inf
        self._at = -math.inf
        self._taken_at_last_report = -1.0

    def level(self, now: float) -> float:
        return min(self.size, self._level + (now - self._at) * self.per_s)

    def free(self, now: float) -> float:
        return self.level(now)

    def set_level(self, level: float, now: float) -> None:
        self._level, self._at = level, now

    def resize(self, size: float) -> None:
        self.per_s *= size / self.size
        self.size = size

    def take(self, amount: float, now: float) -> None:
        self.own_taken += amount
        self.lose(amount * self.sharers, now)

    def lose(self, amount: float, now: float) -> None:
        self.set_level(self.level(now) - amount, now)
        self.taken += amount

    def report(self, limit: RateLimit, taken_then: float, now: float) -> None:
        """Adopts the provider's figures, less what was sent after the request that they answer."""
        if taken_then >= self._taken_at_last_report:
            self._taken_at_last_report, self.reported_at = taken_then, now
            self.resize(limit.limit)
            self.set_level(limit.remaining - (self.taken - taken_then), now)


class Cap(Meter):
    """At most `size` in any `window_s`. What is spent counts until its whole slice has passed.

    A cap that goes by the calendar is told with `end_at` when its present period ends.
    """

    def __init__(self, size: float, window_s: float) -> None:
        super().__init__(size)
        self.window_s = window_s
        #: Set aside for open requests, here and on other replicas.
        self.reserved = self.reserved_by_peers = 0.0
        #: All that this replica has ever spent.
        self.own_spent = 0.0
        self._spent = 0.0
        # By when each stops counting; and the part that peers are only assumed to have spent.
        self._slices: dict[float, float] = {}
        self._assumed: dict[float, float] = {}
        self._next_expiry, self._ends_at = math.inf, -math.inf

    def resize(self, size: float) -> None:
        self.size = size

    def end_at(self, moment: float) -> None:
        """Makes all spending up to `moment` expire at that moment, as at the end of a month."""
        if (ends_at := math.ceil(moment)) == self._ends_at:
            return
        self._ends_at = ends_at
        for amounts in (self._slices, self._assumed):
            for later in [expiry for expiry in amounts if expiry > ends_at]:
                amounts[ends_at] = amounts.get(ends_at, 0.0) + amounts.pop(later)
        self._next_expiry = min(self._slices, default=math.inf)

    def reserve(self, amount: float) -> None:
        """Sets an amount aside, or gives a negative one back."""
        self.reserved = round(self.reserved + round(amount, _DIGITS), _DIGITS)

    def spend(self, amount: float, now: float) -> None:
        self.own_spent += amount
        self.add(amount, self._counted_until(now))
        self.assume(amount, now)

    def assume(self, amount: float, now: float) -> None:
        """Assumes that each unreachable replica has spent the same amount."""
        if more := amount * (self.sharers - 1):
            expiry = self.add(more, self._counted_until(now))
            self._assumed[expiry] = self._assumed.get(expiry, 0.0) + more

    def add(self, amount: float, until: float) -> float:
        """Counts an amount for a while, and returns when it will stop counting."""
        slice_s = self.window_s / CAP_SLICES
        expiry = self._ends_at if until <= self._ends_at else math.ceil(until / slice_s) * slice_s
        self._slices[expiry] = self._slices.get(expiry, 0.0) + amount
        self._spent += amount
        self._next_expiry = min(self._next_expiry, expiry)
        return expiry

    def drop_assumed(self) -> None:
        for expiry, amount in self._assumed.items():
            if expiry in self._slices:
                self._slices[expiry] -= amount
                self._spent -= amount
        self._assumed.clear()

    def free(self, now: float) -> float:
        """Returns what is neither spent nor reserved. It is negative if the cap was passed."""
        if self._next_expiry <= now:
            self._expire(now)
        return self.size - (self._spent + self._all_reserved)

    def wait_s(self, amount: float, now: float) -> float:
        excess, reserved = amount - self.free(now), self._all_reserved
        if excess <= 0:
            return 0.0
        if excess <= reserved:
            return RESERVED_RETRY_S
        for expiry, spent in sorted(self._slices.items()):
            excess -= spent
            if excess <= reserved:
                return expiry - now
        return math.inf

    def unspent(self, now: float) -> float:
        if self._next_expiry <= now:
            self._expire(now)
        return max(0.0, self.size - self._spent)

    def share_left(self, now: float) -> float:
        return self.unspent(now) / self.size if self.size else 0.0

    def _counted_until(self, now: float) -> float:
        return self._ends_at if now < self._ends_at else now + self.window_s

    @property
    def _all_reserved(self) -> float:
        return (self.reserved + self.reserved_by_peers) * self.sharers

    def _expire(self, now: float) -> None:
        self._slices = {expiry: spent for expiry, spent in self._slices.items() if expiry > now}
        self._spent = sum(self._slices.values())
        self._next_expiry = min(self._slices, default=math.inf)
