"""Decides which waiting ticket goes where, and when. docs/scheduling.md explains the algorithm."""

import math
from array import array
from collections.abc import Iterable, Sequence

from laneway.core.errors import Overloaded
from laneway.core.events import Load, RateLimit
from laneway.core.settings import BackendSettings
from laneway.scheduling.choice import Chooser, Hopeless, Outcome, Refuse, Send
from laneway.scheduling.ledger import Ledger
from laneway.scheduling.placement import Offer
from laneway.scheduling.prefixes import Affinity
from laneway.scheduling.queue import Line, Queue
from laneway.scheduling.ticket import Decision, Lease, Preemption, Refusal, Ticket

MAX_QUEUED = 10_000
MAX_QUEUED_BYTES = 512 << 20
# Room opens as streams get ahead of their deadlines, which no event announces.
DEADLINE_TICK_S = 0.01
BACKFILL_TICK_S = 0.025
LOOKAHEAD = 8
OVERDUE_GRACE_S = 0.15


class Scheduler:
    """Tell it what has happened, then act on what `decide` returns."""

    def __init__(self, backends: Iterable[BackendSettings]) -> None:
        self.ledgers = {settings.name: Ledger(settings) for settings in backends}
        self.queue = Queue()
        self.affinity = Affinity()
        self.chooser = Chooser(self.ledgers, self.affinity)
        #: When `decide` must be called again, even if nothing has happened.
        self.wake_at = math.inf
        #: The backends whose load or budget has changed. Whoever tells other replicas empties it.
        self.touched: set[str] = set()
        self._leases: dict[Ticket, Lease] = {}
        self._decisions: list[Decision] = []

    def configure(self, settings: BackendSettings) -> None:
        """Adds a backend, or changes one."""
        if ledger := self.ledgers.get(settings.name):
            ledger.configure(settings)
        else:
            self.ledgers[settings.name] = Ledger(settings)
        self._changed()

    def forget(self, backend: str) -> None:
        """Call once it has no lease, and is in no ticket's lane."""
        del self.ledgers[backend]
        self.touched.discard(backend)

    def submit(self, ticket: Ticket, now: float) -> None:
        """Every submitted ticket must be retired, whatever becomes of it."""
        self.chooser.demand.note(ticket, now)
        if not self.queue.has_rival(ticket):
            outcome = self.chooser.choose(ticket, 0.0, now)
            if isinstance(outcome, Send):
                self._send(ticket, outcome, now)
                return
        name, queue = ticket.class_name, self.queue
        full = queue.count[name] >= MAX_QUEUED or queue.prompt_bytes[name] >= MAX_QUEUED_BYTES
        if full and not ticket.preemptions:
            dropped = queue.last_of_greediest(name, ticket.tenant)
            error = Overloaded(f"the queue of class {name} is full", retry_after_s=5)
            self._decisions.append(Refusal(dropped or ticket, error))
            if dropped is None:
                return
            queue.remove(dropped)
        # Bulk work that joins a line can only wait for its turn.
        if queue.add(ticket, now) or ticket.has_deadline:
            self._changed()

    def first_token(self, lease: Lease, now: float) -> None:
        if self._leases.get(lease.ticket) is lease:
            self.ledgers[lease.backend].first_token(lease, now)
            self.touched.add(lease.backend)
            self._changed()

    def rate_limits(self, lease: Lease, limits: Sequence[RateLimit], now: float) -> None:
        ledger = self.ledgers[lease.backend]
        if charge := ledger.charges.get(lease):
            for limit in limits:
                ledger.budget.report(charge, limit, now)
        self._changed()

    def throttle(self, backend: str, seconds: float, now: float) -> None:
        """The backend has asked to be sent nothing for a while."""
        self.ledgers[backend].budget.block(now + seconds)
        self.touched.add(backend)

    def retire(self, ticket: Ticket, now: float) -> None:
        """Forgets a ticket, whether it is waiting, running, preempted or refused."""
        if ticket in self.queue:
            self.queue.remove(ticket)
        elif lease := self._leases.pop(ticket, None):
            self.ledgers[lease.backend].close(lease, now)
            self.touched.add(lease.backend)
        self._changed()

    def overdue_after_s(self, lease: Lease) -> float:
        """How long a first token may take before something is probably wrong."""
        error = self.ledgers[lease.backend].predictor.error
        return lease.predicted_ttft_s * (1 + 4 * error) + OVERDUE_GRACE_S

    def ramp_up(self, backend: str, now: float) -> None:
        """The backend is cold, or has just recovered."""
        self.ledgers[backend].capacity.cold_since = now

    def inflight(self, backend: str) -> int:
        return len(self.ledgers[backend].charges)

    def queued(self, class_name: str) -> int:
        return self.queue.count[class_name]

    def set_health(self, backend: str, down_reason: str, slots: int | None = None) -> None:
        """`down_reason` says why the backend is down, and is empty if it is up."""
        ledger = self.ledgers[backend]
        if down_reason != ledger.down_reason or (slots and slots != ledger.capacity.slots):
            self._changed()
        if down_reason and not ledger.down_reason:
            ledger.cache_stamp += 1e12  # It may come back with an empty cache.
        ledger.down_reason = down_reason
        if slots:
            ledger.capacity.declare(slots)

    def set_heat(self, backend: str, heat: float) -> None:
        ledger = self.ledgers[backend]
        ledger.cooling.set(heat, ledger.sequences)

    def scraped(self, backend: str, load: Load, now: float) -> None:
        self.ledgers[backend].scraped(load, now)

    def explain(self, ticket: Ticket, now: float) -> tuple[list[Offer], Outcome]:
        """Every backend's offer, and what would become of the ticket. Nothing is reserved."""
        outcome = self.chooser.decide(ticket, self.chooser.offers(ticket, now), 0.0, now)
        if isinstance(outcome, Hopeless):
            ticket.late = True
            return self.explain(ticket, now)
        return self.chooser.offers(ticket, now, complete=True), outcome

    def decide(self, now: float) -> list[Decision]:
        if now >= self.wake_at:
            self.wake_at = math.inf
            self.chooser.new_round()
            for line in reversed(list(self.queue.lines())):
                self._rescue(line, now)
            for line in self.queue.lines():
                self._serve(line, now)
        decisions, self._decisions = self._decisions, []
        return decisions

    def peers_changed(self, now: float) -> None:
        """Their news is frequent, so it brings the next decision no nearer than this."""
        if self.queue:
            self.wake_at = min(self.wake_at, now + DEADLINE_TICK_S / 2)

    def _changed(self) -> None:
        self.wake_at = -math.inf

    def _rescue(self, line: Line, now: float) -> None:
        """What is overdue goes first, or more urgent lines would take every free slot."""
        while line.by_tenant and not (ticket := line.front(1)[0]).has_deadline:
            stuck_s = now - line.moved_at
            if not self.chooser.why_overdue(ticket, stuck_s, now):
                return
            outcome = self.chooser.decide(ticket, self.chooser.offers(ticket, now), stuck_s, now)
            if not isinstance(outcome, Send):
                return
            self.queue.serve(ticket, outcome.offer.forecast.prompt_tokens, now)
            self._send(ticket, outcome, now)

    def _serve(self, line: Line, now: float) -> None:
        """Tickets with a deadline may pass one that cannot start; others keep their order, so that
        a long prompt is not starved by short ones."""
        moved = True
        while moved and line.by_tenant:
            moved = False
            for ticket in line.front(LOOKAHEAD):
                outcome = self.chooser.choose(ticket, now - line.moved_at, now)
                if outcome is None:
                    tick_s = DEADLINE_TICK_S if ticket.has_deadline else BACKFILL_TICK_S
                    self.wake_at = min(self.wake_at, now + tick_s)
                    if not ticket.has_deadline:
                        break
                    continue
                if isinstance(outcome, Send):
                    self.queue.serve(ticket, outcome.offer.forecast.prompt_tokens, now)
                    self._send(ticket, outcome, now)
                else:
                    self.queue.remove(ticket)
                    if isinstance(outcome, Refuse):
                        self._decisions.append(Refusal(ticket, outcome.error))
                    else:
                        ticket.late = True
                        self.queue.add(ticket, now)
                moved = True
                break

    def _send(self, ticket: Ticket, outcome: Send, now: float) -> None:
        plan = outcome.offer.forecast
        ledger, prefill = plan.ledger, plan.as_prefill(now)
        for victim in plan.victims:
            victim.void = victim.preempted = True
            victim.ticket.preemptions += 1
            ledger.close(self._leases.pop(victim.ticket), now)
            self._decisions.append(Preemption(victim))
        lease = Lease(
            ticket,
            ledger.name,
            outcome.reason,
            now,
            plan.prompt_tokens,
            plan.work_tokens,
            plan.ttft_s,
            array("d"),
            protected=outcome.overdue,
            spilled=outcome.offer.spill and bool(ticket.lane.preferred),
        )
        self._leases[ticket] = lease
        self.touched.add(ledger.name)
        ledger.open(lease, prefill, plan.backlog, now)
        self.affinity.remember(ticket, ledger.name, ledger.cache_stamp)
        self.chooser.demand.served(ticket, plan.prompt_tokens, now)
        self._decisions.append(lease)
