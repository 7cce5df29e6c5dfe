"""The waiting tickets. The work here grows with the tenants waiting, not with their tickets."""

import bisect
import itertools
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from laneway.scheduling import tuning
from laneway.scheduling.deployment import Deployment
from laneway.scheduling.lane import Lane
from laneway.scheduling.ticket import Ticket

_Entry = tuple[float, float, int, Ticket]


class QueueKey(NamedTuple):
    """Queues are served in this order. Those of other lanes or homes never block each other."""

    rank: int
    late: bool
    paused: bool
    class_name: str
    lane: Lane
    home: Deployment | None


class FairQueue:
    """Tenants take turns by the tokens that they have been served; each goes by deadline."""

    def __init__(self, key: QueueKey, now: float) -> None:
        self.key = key
        #: When a ticket last left it for a backend.
        self.moved_at = now
        self.by_tenant: dict[str, list[_Entry]] = {}
        self._served: dict[str, float] = {}

    def __bool__(self) -> bool:
        return bool(self.by_tenant)

    def front(self, count: int) -> list[Ticket]:
        """Returns the next `count` tickets, the first of each tenant before the second of any."""
        if len(self.by_tenant) == 1:
            (entries,) = self.by_tenant.values()
            return [entry[-1] for entry in entries[:count]]
        tenants = sorted(self._served, key=self._served.__getitem__)[:count]
        rounds = itertools.zip_longest(*(self.by_tenant[tenant][:count] for tenant in tenants))
        return [entry[-1] for turn in rounds for entry in turn if entry][:count]

    def firsts(self) -> list[Ticket]:
        """Returns each tenant's first ticket, in the order of their turns."""
        return [
            self.by_tenant[t][0][-1] for t in sorted(self._served, key=self._served.__getitem__)
        ]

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
        self._places: dict[Ticket, tuple[FairQueue, _Entry]] = {}
        self._order = itertools.count()
        #: By class.
        self.count: Counter[str] = Counter()
        self.prompt_bytes: Counter[str] = Counter()
        self.paused: Counter[str] = Counter()

    def __bool__(self) -> bool:
        return bool(self._places)

    def __contains__(self, ticket: Ticket) -> bool:
        return ticket in self._places

    def by_priority(self) -> Iterator[FairQueue]:
        """Yields each queue once, including any that appears meanwhile."""
        done: set[FairQueue] = set()
        while waiting := [each for each in self._queues.values() if each not in done]:
            queue = min(waiting, key=lambda each: (each.key.rank, each.key.late, each.moved_at))
            done.add(queue)
            yield queue

    def has_rival(self, ticket: Ticket) -> bool:
        """Whether anything is waiting that might be due its turn before this ticket."""
        rank = -ticket.latency_class.priority
        return any(
            (key.rank, key.late) <= (rank, ticket.late) for key in self._queues if not key.paused
        )

    def has_paused(self, ticket: Ticket) -> bool:
        """Whether sessions of its priority or higher are waiting for the memory that it wants."""
        rank, wanted = -ticket.latency_class.priority, ticket.lane.backend_names
        return any(
            key.paused and key.rank <= rank and key.lane.backend_names & wanted
            for key in self._queues
        )

    def is_full(self, class_name: str) -> bool:
        return (
            self.count[class_name] >= tuning.MAX_QUEUED
            or self.prompt_bytes[class_name] >= tuning.MAX_QUEUED_BYTES
        )

    def add(self, ticket: Ticket, now: float) -> bool:
        """Adds a ticket, and returns whether it is its tenant's first in its queue."""
        key = QueueKey(
            -ticket.latency_class.priority,
            ticket.late,
            ticket.paused,
            ticket.class_name,
            ticket.lane,
            ticket.home,
        )
        queue = self._queues.get(key) or self._queues.setdefault(key, FairQueue(key, now))
        entry = (
            0.0 if ticket.paused else ticket.wanted_at,
            ticket.arrived_at,
            next(self._order),
            ticket,
        )
        self._places[ticket] = queue, entry
        self.count[ticket.class_name] += 1
        self.paused[ticket.class_name] += key.paused
        self.prompt_bytes[ticket.class_name] += ticket.prompt_bytes
        return queue.add(ticket.tenant, entry)

    def serve(self, ticket: Ticket, prompt_tokens: float, now: float) -> None:
        tokens = prompt_tokens + tuning.FAIR_REPLY_TOKENS * ticket.choice_count
        self._places[ticket][0].charge(ticket.tenant, tokens, now)
        self.remove(ticket)

    def remove(self, ticket: Ticket) -> None:
        queue, entry = self._places.pop(ticket)
        queue.remove(ticket.tenant, entry)
        if not queue:
            del self._queues[queue.key]
        self.count[ticket.class_name] -= 1
        self.paused[ticket.class_name] -= queue.key.paused
        self.prompt_bytes[ticket.class_name] -= ticket.prompt_bytes

    def last_of_greediest(self, class_name: str, newcomer: str) -> Ticket | None:
        """Returns the ticket to drop from a full class, unless the newcomer's tenant has most."""
        counts: Counter[str] = Counter()
        last: dict[str, Ticket] = {}
        for queue in self._queues.values():
            if queue.key.class_name == class_name:
                for tenant, entries in queue.by_tenant.items():
                    counts[tenant] += len(entries)
                    last[tenant] = entries[-1][-1]
        greediest = max(counts, key=counts.__getitem__, default=newcomer)
        return last[greediest] if counts[greediest] > counts[newcomer] + 1 else None
