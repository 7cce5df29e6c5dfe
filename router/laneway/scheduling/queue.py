"""The waiting tickets. The work here grows with the tenants waiting, not with their tickets."""

import bisect
import itertools
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from laneway.core.lane import Lane
from laneway.scheduling.ticket import Ticket

# A reply is charged at this many tokens, so that tiny prompts cannot crowd out the others.
_TOKENS_A_REPLY = 128

_Entry = tuple[float, float, int, Ticket]


class LineKey(NamedTuple):
    """Lines are served in this order. Tickets with different backends never block each other."""

    rank: int
    late: bool
    class_name: str
    lane: Lane


class Line:
    """Tenants take turns by the tokens that they have been served; each goes by deadline."""

    def __init__(self, key: LineKey, now: float) -> None:
        self.key = key
        #: When a ticket last left this line for a backend.
        self.moved_at = now
        self.by_tenant: dict[str, list[_Entry]] = {}
        self.served: dict[str, float] = {}

    def front(self, count: int) -> list[Ticket]:
        """The next `count` tickets, the first of each tenant before the second of any."""
        if len(self.by_tenant) == 1:
            (entries,) = self.by_tenant.values()
            return [entry[-1] for entry in entries[:count]]
        tenants = sorted(self.served, key=self.served.__getitem__)[:count]
        rounds = itertools.zip_longest(*(self.by_tenant[tenant][:count] for tenant in tenants))
        return [entry[-1] for turn in rounds for entry in turn if entry][:count]


class Queue:
    def __init__(self) -> None:
        self._lines: dict[LineKey, Line] = {}
        self._places: dict[Ticket, tuple[Line, _Entry]] = {}
        self._order = itertools.count()
        self.count: Counter[str] = Counter()
        self.prompt_bytes: Counter[str] = Counter()

    def __bool__(self) -> bool:
        return bool(self._places)

    def __contains__(self, ticket: Ticket) -> bool:
        return ticket in self._places

    def lines(self) -> Iterator[Line]:
        """By priority. A line that appears meanwhile, lower than the current one, is included."""
        done: set[Line] = set()
        while waiting := [line for line in self._lines.values() if line not in done]:
            line = min(waiting, key=lambda line: (line.key.rank, line.key.late, line.moved_at))
            done.add(line)
            yield line

    def has_rival(self, ticket: Ticket) -> bool:
        """Whether anything is waiting that might be due its turn before this ticket."""
        rank = -ticket.latency_class.priority
        return any((key.rank, key.late) <= (rank, ticket.late) for key in self._lines)

    def add(self, ticket: Ticket, now: float) -> bool:
        """Returns whether it is its tenant's first in its line."""
        key = LineKey(-ticket.latency_class.priority, ticket.late, ticket.class_name, ticket.lane)
        line = self._lines.get(key) or self._lines.setdefault(key, Line(key, now))
        if ticket.tenant not in line.by_tenant:  # Time away earns no credit.
            line.served[ticket.tenant] = min(line.served.values(), default=0.0)
            line.by_tenant[ticket.tenant] = []
        entry = (ticket.wanted_at, ticket.arrived_at, next(self._order), ticket)
        bisect.insort(line.by_tenant[ticket.tenant], entry)
        self._places[ticket] = line, entry
        self.count[ticket.class_name] += 1
        self.prompt_bytes[ticket.class_name] += ticket.prompt_bytes
        return line.by_tenant[ticket.tenant][0] is entry

    def serve(self, ticket: Ticket, prompt_tokens: float, now: float) -> None:
        line, _ = self._places[ticket]
        line.served[ticket.tenant] += prompt_tokens + _TOKENS_A_REPLY * ticket.choice_count
        line.moved_at = now
        self.remove(ticket)

    def remove(self, ticket: Ticket) -> None:
        line, entry = self._places.pop(ticket)
        entries = line.by_tenant[ticket.tenant]
        del entries[bisect.bisect_left(entries, entry)]
        if not entries:
            del line.by_tenant[ticket.tenant], line.served[ticket.tenant]
        if not line.by_tenant:
            del self._lines[line.key]
        self.count[ticket.class_name] -= 1
        self.prompt_bytes[ticket.class_name] -= ticket.prompt_bytes

    def last_of_greediest(self, class_name: str, newcomer: str) -> Ticket | None:
        """The ticket to drop from a full class, unless the newcomer's own tenant has the most."""
        counts: Counter[str] = Counter()
        last: dict[str, Ticket] = {}
        for line in self._lines.values():
            if line.key.class_name == class_name:
                for tenant, entries in line.by_tenant.items():
                    counts[tenant] += len(entries)
                    last[tenant] = entries[-1][-1]
        greediest = max(counts, key=counts.__getitem__, default=newcomer)
        return last[greediest] if counts[greediest] > counts[newcomer] + 1 else None
