"""How the tenants share one backend. Work that can be preempted is not counted."""

import math
from collections import Counter

from laneway.scheduling import tuning
from laneway.scheduling.ticket import Lease, Ticket


class TenantLoad:
    def __init__(self) -> None:
        #: By tenant and priority.
        self._sequences: Counter[tuple[str, int]] = Counter()
        self._tokens: Counter[tuple[str, int]] = Counter()
        # The tenant of the latest lease, and when any other last had one begin.
        self._latest, self._latest_at, self._other_at = "", -math.inf, -math.inf

    def add(self, lease: Lease) -> None:
        if lease.ticket.tenant and not lease.ticket.latency_class.preemptible:
            if lease.ticket.tenant != self._latest:
                self._latest, self._other_at = lease.ticket.tenant, self._latest_at
            self._latest_at = lease.started_at
            self._count(lease, 1)

    def remove(self, lease: Lease) -> None:
        if lease.ticket.tenant and not lease.ticket.latency_class.preemptible:
            self._count(lease, -1)

    def slots_to_leave(self, ticket: Ticket, slots: int, now: float) -> int:
        """Returns how many slots a ticket must leave free for the other tenants that come here."""
        others_at = self._other_at if ticket.tenant == self._latest else self._latest_at
        if now - others_at > tuning.TENANT_ACTIVE_S:
            return 0
        held = self._sequences[ticket.tenant, ticket.latency_class.priority] + ticket.choice_count
        return min(held // tuning.HEAVIER_BY, math.ceil(slots * tuning.SPARE_SLOT_SHARE))

    def crowds_out(self, ticket: Ticket) -> bool:
        """Whether one other tenant, no more urgent, has most of the load and far more than its."""
        priority = ticket.latency_class.priority
        for load in (self._sequences, self._tokens):
            own = sum(amount for (tenant, _), amount in load.items() if tenant == ticket.tenant)
            least = max(load.total() / 2, tuning.HEAVIER_BY * own)
            if any(amount > least and key[1] <= priority for key, amount in load.items()):
                return True
        return False

    def _count(self, lease: Lease, sign: int) -> None:
        key = lease.ticket.tenant, lease.ticket.latency_class.priority
        self._sequences[key] += sign * lease.ticket.choice_count
        self._tokens[key] += sign * lease.prompt_tokens
        if not self._sequences[key]:
            del self._sequences[key], self._tokens[key]
