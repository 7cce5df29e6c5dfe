"""When each stream on an endpoint needs its next token, which a prefill must not delay."""

import heapq
import itertools
import math

from msgspec import Struct

from laneway.scheduling import tuning
from laneway.scheduling.state.regression import Rate
from laneway.scheduling.state.sequence import Sequence

#: A stream's rank, when its next token is due, and its time per token.
Deadline = tuple[int, float, float]


class _Stream(Struct):
    sequence: Sequence
    first_due_at: float
    ttft_s: float
    tpot_s: float
    is_late: bool


def rank_of(priority: int, is_late: bool = False) -> int:
    """Ranks a stream. A late stream ranks below its own class, but above any lower class."""
    return 2 * priority - is_late


class Deadlines:
    """The next token deadline of each stream, in one heap per rank.

    Tokens only move a deadline later, so a deadline is updated when it is read and not per token.
    """

    def __init__(self) -> None:
        self._heaps: dict[int, list[tuple[float, int, _Stream]]] = {}
        self._live: dict[Sequence, _Stream] = {}
        # Of the streams that began on time, those that ended so, and those that fell behind.
        self._kept, self._lost = Rate(tuning.RECENT_S), Rate(tuning.RECENT_S)
        self._order = itertools.count()
        #: The earliest deadlines on each other replica that has streams here.
        self.of_peers: dict[str, list[Deadline]] = {}

    def __len__(self) -> int:
        return len(self._live)

    def add(
        self, sequence: Sequence, rank: int, due_at: float, ttft_s: float, tpot_s: float
    ) -> None:
        self._live[sequence] = stream = _Stream(sequence, due_at, ttft_s, tpot_s, bool(rank % 2))
        self._push(rank, due_at, stream)

    def lost_share(self, now: float) -> float:
        """Returns the share of recent streams that fell behind. It fades when there are few."""
        lost = self._lost.per_s(now)
        return lost and lost / (lost + self._kept.per_s(now) + 10 / tuning.RECENT_S)

    def remove(self, sequence: Sequence, now: float) -> None:
        if (stream := self._live.pop(sequence, None)) and not stream.is_late:
            self._kept.add(1, now)
        if sum(map(len, self._heaps.values())) > 2 * len(self._live) + tuning.SHORTLIST:
            for heap in self._heaps.values():
                heap[:] = sorted(each for each in heap if each[2].sequence in self._live)

    def before(self, limit: float, least_rank: float, now: float) -> list[Deadline]:
        """Returns the earliest deadlines of this rank or higher that come before `limit`."""
        found = self.own_before(limit, least_rank, now)
        for theirs in self.of_peers.values():
            found += [each for each in theirs if each[0] >= least_rank and each[1] < limit]
        return found

    def own_before(self, limit: float, least_rank: float, now: float) -> list[Deadline]:
        found: list[Deadline] = []
        for rank in sorted(self._heaps, reverse=True):
            heap, taken = self._heaps[rank], list[tuple[float, int, _Stream]]()
            while rank >= least_rank and heap and heap[0][0] < limit:
                was_due_at, _, stream = entry = heapq.heappop(heap)
                if stream.sequence not in self._live:
                    continue
                due_at = stream.first_due_at + stream.sequence.steps * stream.tpot_s
                if due_at < now - tuning.NOISE_S:  # It is late, and starts again with a lower rank.
                    self._lost.add(not stream.is_late, now)
                    stream.is_late = True
                    stream.first_due_at += now + stream.ttft_s - due_at
                    self._push(rank - 1 + rank % 2, now + stream.ttft_s, stream)
                elif due_at > was_due_at:
                    self._push(rank, due_at, stream)
                else:
                    taken.append(entry)
                    found.append((rank, due_at, stream.tpot_s))
                    if len(taken) == tuning.SHORTLIST:
                        break
            for entry in taken:
                heapq.heappush(heap, entry)
        return found

    def earliest(self, now: float) -> list[Deadline]:
        return self.own_before(math.inf, -math.inf, now)

    def _push(self, rank: int, due_at: float, stream: _Stream) -> None:
        heapq.heappush(self._heaps.setdefault(rank, []), (due_at, next(self._order), stream))
