"""The deadlines of the streams on one backend, which a newcomer's prefill must not break."""

import heapq
import itertools
import math
from dataclasses import dataclass, field

from laneway.scheduling.ticket import Lease

LATE_TOLERANCE_S = 0.02
# The most of a promised token time that a decoding step may take.
PACE_SHARE = 0.9

_NO_PACE_S = 3600.0

#: A rank, until when its streams can go without a token, and the time a token of the tightest.
Tightest = tuple[int, float, float]


@dataclass(order=True, slots=True)
class _Promise:
    #: A lower bound: tokens that have come since can only have moved it later.
    stall_until: float
    order: int
    lease: Lease = field(compare=False)
    due_at: float = field(compare=False)
    tpot_s: float = field(compare=False)


class Promises:
    """A heap for each rank. A stream's rank is twice its priority, less one once it is late: it
    then gives way to its own class, but bulk work still may not slow it further."""

    def __init__(self) -> None:
        self._heaps: dict[int, list[_Promise]] = {}
        self._live: set[Lease] = set()
        self._order = itertools.count()
        #: What `own` gave on each other replica that has streams here.
        self.of_peers: dict[str, list[Tightest]] = {}

    def __len__(self) -> int:
        return len(self._live)

    def add(self, lease: Lease, best_step_s: float) -> None:
        """On a backend too slow for its pace, a stream is held to a pace that is within reach."""
        ticket, target = lease.ticket, lease.ticket.latency_class
        if target.ttft_s is None:
            return
        self._live.add(lease)
        due_at = ticket.due_at
        if ticket.late:
            due_at = lease.started_at + lease.predicted_ttft_s + target.ttft_s
        tpot_s = target.tpot_s or _NO_PACE_S
        if best_step_s > PACE_SHARE * tpot_s:
            tpot_s = 2.5 * best_step_s
        self._push(2 * target.priority - ticket.late, lease, due_at, tpot_s)

    def remove(self, lease: Lease) -> None:
        self._live.discard(lease)
        if sum(map(len, self._heaps.values())) > 2 * len(self._live) + 16 or not self._live:
            for heap in self._heaps.values():
                heap[:] = [promise for promise in heap if promise.lease in self._live]
                heapq.heapify(heap)

    def tightest(self, priority: int, now: float, tokens_per_delta: float) -> tuple[float, float]:
        """Until when those that `priority` must respect can go without a token, beyond the step
        under way, and the shortest time a token that any of them was promised."""
        stall_until = tpot_s = math.inf
        for rank in list(self._heaps):
            if rank >= 2 * priority and (first := self._first(rank, now, tokens_per_delta)):
                stall_until = min(stall_until, first.stall_until)
                tpot_s = min(tpot_s, first.tpot_s)
        for theirs in self.of_peers.values():
            for rank, until, pace_s in theirs:
                if rank >= 2 * priority:
                    stall_until, tpot_s = min(stall_until, until), min(tpot_s, pace_s)
        return stall_until, tpot_s

    def own(self, now: float, tokens_per_delta: float) -> list[Tightest]:
        for rank in list(self._heaps):  # A stream that is late moves to the heap below.
            self._first(rank, now, tokens_per_delta)
        firsts = {rank: self._first(rank, now, tokens_per_delta) for rank in list(self._heaps)}
        return [(rank, first.stall_until, first.tpot_s) for rank, first in firsts.items() if first]

    def _first(self, rank: int, now: float, tokens_per_delta: float) -> _Promise | None:
        heap = self._heaps[rank]
        while heap:
            first = heap[0]
            lease = first.lease
            if lease not in self._live:
                heapq.heappop(heap)
                continue
            stall_until = first.due_at
            if deltas := len(lease.arrivals):
                tokens = deltas * tokens_per_delta / lease.ticket.choice_count
                stall_until += (tokens + 1) * first.tpot_s
            if stall_until > first.stall_until:
                first.stall_until = stall_until
                heapq.heapreplace(heap, first)
            elif stall_until - (first.tpot_s if deltas else 0) < now - LATE_TOLERANCE_S:
                heapq.heappop(heap)
                target = lease.ticket.latency_class
                fresh_start = first.due_at + now - stall_until + first.tpot_s + (target.ttft_s or 0)
                self._push(2 * target.priority - 1, lease, fresh_start, first.tpot_s)
            else:
                return first
        return None

    def _push(self, rank: int, lease: Lease, due_at: float, tpot_s: float) -> None:
        promise = _Promise(due_at, next(self._order), lease, due_at, tpot_s)
        heapq.heappush(self._heaps.setdefault(rank, []), promise)
