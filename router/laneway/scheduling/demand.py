"""Which classes have lately wanted which backends, and how much each has been served."""

import math
from collections import defaultdict

from laneway.core.lane import Lane
from laneway.scheduling.placement import Guard
from laneway.scheduling.ticket import Ticket

# Backends are kept ready for a class for this long after its last request.
GUARD_S = 300.0
SHARE_HALF_LIFE_S = 30.0


#: A priority, its targets, and the backends that are to be kept ready for it.
Want = tuple[int, float, float | None, Lane]


class Demand:
    def __init__(self) -> None:
        #: Until when each holds: this replica's own, and with those of the others.
        self.own: dict[Want, float] = {}
        self._wanted: dict[Want, float] = {}
        self._guards: dict[int, dict[str, Guard]] = {}
        self._expires_at = math.inf
        self._served: dict[str, dict[str, float]] = defaultdict(lambda: defaultdict(float))
        self._decayed_at = -math.inf

    def note(self, ticket: Ticket, now: float) -> None:
        if (target := ticket.latency_class).ttft_s:
            want = target.priority, target.ttft_s, target.tpot_s, ticket.lane
            self.own[want] = now + GUARD_S
            self.keep_ready(want, now + GUARD_S)

    def keep_ready(self, want: Want, until: float) -> None:
        if want not in self._wanted:
            self._guards.clear()
            self._expires_at = min(self._expires_at, until)
        self._wanted[want] = max(until, self._wanted.get(want, until))

    def guards(self, priority: int, now: float) -> dict[str, Guard]:
        """For each backend, what work of this priority must leave room for."""
        if now > self._expires_at:
            self._wanted = {want: until for want, until in self._wanted.items() if until > now}
            self.own = {want: until for want, until in self.own.items() if until > now}
            self._expires_at = min(self._wanted.values(), default=math.inf)
            self._guards.clear()
        if priority not in self._guards:
            guards = self._guards[priority] = {}
            for theirs, ttft_s, tpot_s, lane in self._wanted:
                if theirs > priority:
                    own = Guard(ttft_s, tpot_s or math.inf)
                    for name in lane.backends:
                        guards[name] = Guard(*map(min, own, guards.get(name, own)))
        return self._guards[priority]

    def served(self, ticket: Ticket, tokens: float, now: float) -> None:
        if now - self._decayed_at > SHARE_HALF_LIFE_S:
            self._decayed_at = now
            for by_class in self._served.values():
                for name in by_class:
                    by_class[name] /= 2
        self._served[ticket.model][ticket.class_name] += tokens

    def is_owed(self, ticket: Ticket) -> bool:
        """Whether its class has had less than `min_share` of its model's recent prompt tokens."""
        if not ticket.latency_class.min_share:
            return False
        by_class = self._served[ticket.model]
        return by_class[ticket.class_name] < ticket.latency_class.min_share * sum(by_class.values())
