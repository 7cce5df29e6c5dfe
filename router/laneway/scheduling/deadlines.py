"""The deadlines of the streams on one backend, which a newcomer's prefill must not break."""

import heapq
import itertools
import math
from dataclasses import dataclass, field

from laneway.scheduling import tuning
from laneway.scheduling.ticket import Lease

_NO_PACE_S = 3600.0

#: A rank, until when its streams can go without a token, and the time a token of the tightest.
Tightest = tuple[int, float, float]


@dataclass(order=True, slots=True)
class _Deadline:
    #: A lower bound: tokens that have come since can only have moved it later.
    stall_until: float
    order: int
    lease: Lease = field(compare=False)
    due_at: float = field(compare=False)
    tpot_s: float = field(compare=False)


class StreamDeadlines:
    """A heap for each rank. A stream's rank is twice its priority, less one once it is late: it
    then gives way to its own class, but bulk work still may not slow it further."""

    def __init__(self) -> None:
        self._heaps: dict[int, list[_Deadline]] = {}
        self._live: set[Lease] = set()
        self._order = itertools.count()
        #: What `own` gave on each other replica that has streams here.
        self.of_peers: dict[str, list[Tightest]] = {}

    def __len__(self) -> int:
        return len(self._live)

    def add(self, lease: Lease) -> None:
        """Tracks a lease that has a target. On a slow backend, it gets a pace within reach."""
        ticket, target = lease.ticket, lease.ticket.latency_class
        if target.ttft_s is None:
            return
        self._live.add(lease)
        due_at = ticket.due_at
        if ticket.late:
            due_at = lease.started_at + lease.predicted_ttft_s + target.ttft_s
        tpot_s = target.tpot_s or _NO_PACE_S
        best_step_s = lease.deployment.latency.step_s(1, lease.prompt_tokens)
        if best_step_s > tuning.PACE_SHARE * tpot_s:
            tpot_s = tuning.SLOW_ENGINE_PACE * best_step_s
        self._push(2 * target.priority - ticket.late, lease, due_at, tpot_s)

    def remove(self, lease: Lease) -> None:
        self._live.discard(lease)
        if sum(map(len, self._heaps.values())) > 2 * len(self._live):
            for heap in self._heaps.values():
                heap[:] = [each for each in heap if each.lease in self._live]
                heapq.heapify(heap)

    def set_peer(self, peer: str, theirs: list[Tightest]) -> None:
        if theirs:
            self.of_peers[peer] = theirs
        else:
            self.of_peers.pop(peer, None)

    def tightest(self, priority: int, now: float) -> tuple[float, float]:
        """Returns until when the streams that `priority` must respect can go without a token,
        beyond the step under way, and the shortest time a token that any of them is due."""
        stall_until = tpot_s = math.inf
        for rank in list(self._heaps) if self._live else ():
            if rank >= 2 * priority and (first := self._first(rank, now)):
                stall_until = min(stall_until, first.stall_until)
                tpot_s = min(tpot_s, first.tpot_s)
        for theirs in self.of_peers.values():
            for rank, until, pace_s in theirs:
                if rank >= 2 * priority:
                    stall_until, tpot_s = min(stall_until, until), min(tpot_s, pace_s)
        return stall_until, tpot_s

    def own(self, now: float) -> list[Tightest]:
        for rank in list(self._heaps):  # A stream that is late moves to the heap below.
            self._first(rank, now)
        firsts = {rank: self._first(rank, now) for rank in list(self._heaps)}
        return [(rank, first.stall_until, first.tpot_s) for rank, first in firsts.items() if first]

    def _first(self, rank: int, now: float) -> _Deadline | None:
        heap = self._heaps[rank]
        while heap:
            first = heap[0]
            lease = first.lease
            if lease not in self._live:
                heapq.heappop(heap)
                continue
            stall_until = first.due_at
            if deltas := len(lease.arrivals):
                tokens = deltas * lease.deployment.tokens.per_delta / lease.ticket.choice_count
                stall_until += (tokens + 1) * first.tpot_s
            if stall_until > first.stall_until:
                first.stall_until = stall_until
                heapq.heapreplace(heap, first)
            elif stall_until - (first.tpot_s if deltas else 0) < now - tuning.LATE_TOLERANCE_S:
                heapq.heappop(heap)
                target = lease.ticket.latency_class
                fresh_start = first.due_at + now - stall_until + first.tpot_s + (target.ttft_s or 0)
                self._push(2 * target.priority - 1, lease, fresh_start, first.tpot_s)
            else:
                return first
        return None

    def _push(self, rank: int, lease: Lease, due_at: float, tpot_s: float) -> None:
        deadline = _Deadline(due_at, next(self._order), lease, due_at, tpot_s)
        heapq.heappush(self._heaps.setdefault(rank, []), deadline)
