"""The queues of waiting requests. Their cost grows with the waiting tenants, not with requests."""

import bisect
import itertools
import math
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from laneway.scheduling import tuning
from laneway.scheduling.state.eligible import Eligible
from laneway.scheduling.state.endpoint import Endpoint
from laneway.scheduling.state.queued import QueuedRequest

_Entry = tuple[float, float, int, QueuedRequest]


class QueueKey(NamedTuple):
    """Queues are served in this order. Those for other deployments never block each other."""

    rank: int
    late: bool
    waits_for_memory: bool
    class_name: str
    eligible: Eligible
    home: Endpoint | None


class FairQueue:
    """A queue that serves the tenant with the fewest tokens first, and each tenant by deadline."""

    def __init__(self, key: QueueKey, now: float) -> None:
        self.key = key
        #: When a request last left it for a backend.
        self.moved_at = now
        #: Until when it need not be looked at again, and the backends that it waits for.
        self.rests_until = now
        self.awaited: set[str] = set()
        #: Backends that even this queue's class must leave alone, until an overdue request fits.
        self.draining: set[str] = set()
        self.by_tenant: dict[str, list[_Entry]] = {}
        self._served: dict[str, float] = {}

    def __bool__(self) -> bool:
        return bool(self.by_tenant)

    def front(self, count: int) -> list[QueuedRequest]:
        """Returns the next `count` requests, the first of each tenant before the second of any."""
        if len(self.by_tenant) == 1:
            (entries,) = self.by_tenant.values()
            return [entry[-1] for entry in entries[:count]]
        tenants = sorted(self._served, key=self._served.__getitem__)[:count]
        rounds = itertools.zip_longest(*(self.by_tenant[tenant][:count] for tenant in tenants))
        return [entry[-1] for turn in rounds for entry in turn if entry][:count]

    def add(self, tenant: str, entry: _Entry) -> bool:
        """Adds an entry, and returns whether it is its tenant's first."""
        if tenant not in self.by_tenant:  # Time away earns no credit.
            self._served[tenant] = min(self._served.values(), default=0.0)
            self.by_tenant[tenant] = []
        bisect.insort(self.by_tenant[tenant], entry)
        return self.by_tenant[tenant][0] is entry

    def charge(self, tenant: str, tokens: float, now: float) -> None:
        self._served[tenant] += tokens
        self.moved_at = now

    def remove(self, tenant: str, entry: _Entry) -> None:
        entries = self.by_tenant[tenant]
        del entries[bisect.bisect_left(entries, entry)]
        if not entries:
            del self.by_tenant[tenant], self._served[tenant]


class Queue:
    def __init__(self) -> None:
        self._queues: dict[QueueKey, FairQueue] = {}
        self._places: dict[QueuedRequest, tuple[FairQueue, _Entry]] = {}
        self._order = itertools.count()
        #: By class.
        self.count: Counter[str] = Counter()
        self.prompt_bytes: Counter[str] = Counter()
        self.waiting_for_memory: Counter[str] = Counter()

    def __bool__(self) -> bool:
        return bool(self._places)

    def __contains__(self, queued: QueuedRequest) -> bool:
        return queued in self._places

    def by_priority(self) -> Iterator[FairQueue]:
        """Yields each queue once, including any that appears meanwhile."""
        done: set[FairQueue] = set()
        while waiting := [each for each in self._queues.values() if each not in done]:
            queue = min(waiting, key=lambda each: (each.key[:3], each.moved_at))
            done.add(queue)
            yield queue

    def has_rival(self, queued: QueuedRequest) -> bool:
        """Whether anything is waiting that might be due its turn before this request."""
        rank = -queued.latency_class.priority
        return any(key[:3] <= (rank, queued.late, False) for key in self._queues)

    def is_full(self, class_name: str) -> bool:
        return (
            self.count[class_name] >= tuning.MAX_QUEUED
            or self.prompt_bytes[class_name] >= tuning.MAX_QUEUED_BYTES
        )

    def add(self, queued: QueuedRequest, now: float) -> bool:
        """Adds a request, and returns whether it is its tenant's first in its queue."""
        key = QueueKey(
            -queued.latency_class.priority,
            queued.late,
            queued.waits_for_memory,
            queued.class_name,
            queued.eligible,
            queued.home,
        )
        queue = self._queues.get(key) or self._queues.setdefault(key, FairQueue(key, now))
        entry = (
            queued.wanted_at if queued.has_deadline else 0.0,
            queued.arrived_at,
            next(self._order),
            queued,
        )
        self._places[queued] = queue, entry
        self.count[queued.class_name] += 1
        self.waiting_for_memory[queued.class_name] += key.waits_for_memory
        self.prompt_bytes[queued.class_name] += queued.prompt_bytes - queued.media.unsure_bytes
        if is_first := queue.add(queued.tenant, entry):
            queue.rests_until = now
        return is_first

    def end_rests(self) -> None:
        for queue in self._queues.values():
            queue.rests_until = -math.inf

    def serve(self, queued: QueuedRequest, prompt_tokens: float, now: float) -> None:
        tokens = prompt_tokens + tuning.USUAL_REPLY_TOKENS * queued.choice_count
        self._places[queued][0].charge(queued.tenant, tokens, now)
        self.remove(queued)

    def remove(self, queued: QueuedRequest) -> None:
        queue, entry = self._places.pop(queued)
        queue.remove(queued.tenant, entry)
        if not queue:
            del self._queues[queue.key]
        self.count[queued.class_name] -= 1
        self.waiting_for_memory[queued.class_name] -= queue.key.waits_for_memory
        self.prompt_bytes[queued.class_name] -= queued.prompt_bytes - queued.media.unsure_bytes

    def last_of_greediest(self, class_name: str, newcomer: str) -> QueuedRequest | None:
        """Returns the request to drop from a full class, unless the newcomer's tenant has most."""
        counts: Counter[str] = Counter()
        last: dict[str, QueuedRequest] = {}
        for queue in self._queues.values():
            if queue.key.class_name == class_name:
                for tenant, entries in queue.by_tenant.items():
                    counts[tenant] += len(entries)
                    last[tenant] = entries[-1][-1]
        greediest = max(counts, key=counts.__getitem__, default=newcomer)
        return last[greediest] if counts[greediest] > counts[newcomer] + 1 else None
