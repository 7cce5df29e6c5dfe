"""Decides which waiting ticket goes where, and when. docs/scheduling.md explains the algorithm."""

import math
from array import array
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

from laneway.core.attempt import AttemptOutcome
from laneway.core.errors import GatewayError, Overloaded
from laneway.core.events import Load, RateLimit, Usage
from laneway.core.settings import BackendSettings
from laneway.scheduling import tuning
from laneway.scheduling.backend_state import BackendState
from laneway.scheduling.choice import Choice, Chooser, Hold, Refuse, Send, awaited_backends
from laneway.scheduling.demand import Demand
from laneway.scheduling.deployment import Deployment, Listing
from laneway.scheduling.placement import Objection, Offer
from laneway.scheduling.queue import FairQueue, Queue
from laneway.scheduling.sessions import SessionTable
from laneway.scheduling.ticket import Decision, Lease, Preemption, Refusal, Ticket
from laneway.scheduling.tokens import ReplyLength
from laneway.scheduling.working_set import WorkingSets


class Scheduler:
    """Tell it what has happened, then act on what `decide` returns."""

    def __init__(self) -> None:
        self.backends: dict[str, BackendState] = {}
        self.queue = Queue()
        self.demand = Demand()
        self.sessions = SessionTable()
        #: When `decide` must be called again, even if nothing has happened.
        self.wake_at = math.inf
        self._chooser = Chooser(self.demand, self.sessions)
        self._working_sets = WorkingSets(self.sessions)
        self._reply_lengths: dict[str, ReplyLength] = defaultdict(ReplyLength)
        self._touched: set[str] = set()
        self._decisions: list[Decision] = []

    def configure(self, settings: BackendSettings) -> None:
        """Adds a backend, or changes one. `deploy` must follow."""
        if backend := self.backends.get(settings.name):
            backend.configure(settings)
        else:
            self.backends[settings.name] = BackendState(settings)
        self._wake()

    def deploy(self, name: str, models: Mapping[str, Listing]) -> dict[str, Deployment]:
        """Gives a backend a deployment for each of these models, and for no other."""
        backend, deployments = self.backends[name], {}
        # Two public names for one of the provider's models share its rate limits.
        providers = {each.own_name: each.budget.provider for each in backend.deployments.values()}
        for model, listing in models.items():
            deployment = backend.deployments.get(model)
            deployments[model] = deployment or Deployment(
                backend, model, self._reply_lengths[model]
            )
            deployments[model].configure(listing, providers)
        if deployments:  # One that is restarting lists nothing for a while.
            backend.deployments = deployments
        return deployments

    def forget(self, name: str) -> None:
        del self.backends[name]
        self._touched.discard(name)

    def set_health(self, name: str, down_reason: str, slots: int | None = None) -> None:
        """Marks a backend down for a reason, or with none, up."""
        backend = self.backends[name]
        if down_reason != backend.down_reason or (slots and slots != backend.capacity.slots):
            self._wake()
        backend.set_health(down_reason)
        if slots:
            backend.capacity.declare(slots)

    def set_paused(self, name: str, is_paused: bool, now: float) -> None:
        if is_paused != self.backends[name].is_paused:
            self.backends[name].set_paused(is_paused, now)

    def slow_start(self, name: str, now: float) -> None:
        """Brings load gradually to a backend that is cold, or has just recovered."""
        self.backends[name].capacity.slow_start(now)

    def set_heat(self, name: str, heat: float) -> None:
        backend = self.backends[name]
        backend.throttle.set_heat(heat, backend.occupancy.sequences)

    def scraped(self, name: str, load: Load, now: float) -> None:
        self.backends[name].scraped(load, now)

    def submit(self, ticket: Ticket, now: float) -> None:
        """Enters a ticket. It gets a lease or a refusal, unless it is withdrawn first."""
        self.demand.note(ticket, now)
        if ticket.paused or self._should_pause(ticket, now):
            self._pause(ticket)
        elif not (self.queue and self.queue.has_rival(ticket)):
            choice = self._choose(ticket, 0.0, now)
            if isinstance(choice, Send):
                self._send(ticket, choice, now)
                return
        if ticket.hedge:
            self._decisions.append(Refusal(ticket, Overloaded("no other backend is free")))
            return
        name = ticket.class_name
        if self.queue.is_full(name) and not ticket.preemptions:
            dropped = self.queue.last_of_greediest(name, ticket.tenant)
            error = Overloaded(f"the queue of class {name} is full", retry_after_s=5)
            self._decisions.append(Refusal(dropped or ticket, error))
            if dropped is None:
                return
            self.queue.remove(dropped)
        ticket.home = self._home_of(ticket)
        # Bulk work that joins a queue can only wait for its turn.
        if self.queue.add(ticket, now) or ticket.has_deadline:
            self._wake()

    def withdraw(self, ticket: Ticket) -> None:
        """Takes a ticket out of the queue, if it is there."""
        if ticket in self.queue:
            self.queue.remove(ticket)
            self._wake()

    def first_token(self, lease: Lease, now: float) -> None:
        if not lease.result:
            self._changing(lease).first_token(lease, now)

    def not_streamed(self, lease: Lease, now: float) -> None:
        if not lease.result:
            self._changing(lease).not_streamed(lease, now)

    def hold_back(self, lease: Lease, is_held: bool, now: float) -> None:
        """Notes that a stream is not being read, or is again. Its pace then says nothing."""
        lease.held_back_until = math.inf if is_held else now
        if not lease.result:
            self._changing(lease).deadlines.remove(lease)

    def rate_limits(self, lease: Lease, limits: Sequence[RateLimit], now: float) -> None:
        if reservation := self._changing(lease).leases.get(lease):
            for limit in limits:
                reservation.report(limit, now)

    def release(
        self,
        lease: Lease,
        outcome: AttemptOutcome,
        now: float,
        usage: Usage | None = None,
        error: GatewayError | None = None,
    ) -> None:
        """Ends a lease and gives it its result, unless it has ended already."""
        if not lease.result:
            self._close(lease, outcome, now, usage, error)
            self._wake()

    def explain(self, ticket: Ticket, now: float) -> tuple[Ticket, list[Offer], Choice]:
        """Returns the ticket as it would be judged, every offer, and its fate. Reserves nothing."""
        offers = self._offers(ticket, now, complete=True)
        if self._should_pause(ticket, now):
            return ticket, offers, Hold.PAUSE
        choice = self._chooser.choose(ticket, offers, 0.0, now)
        if choice is Hold.LATE:
            return self.explain(replace(ticket, late=True), now)
        return ticket, offers, choice

    def would_keep_target(self, ticket: Ticket, now: float) -> bool:
        """Whether a ticket with a target could start now, and keep it."""
        return any(offer.is_willing for offer in self._offers(ticket, now))

    def decide(self, now: float) -> list[Decision]:
        if now >= self.wake_at:
            self.wake_at = math.inf
            self.demand.new_round()
            if self.queue:
                self._move_queues(now)
        decisions, self._decisions = self._decisions, []
        return decisions

    def expire_sessions(self, now: float) -> None:
        """Brings the counts of resident sessions up to date. Decisions do that for themselves."""
        for backend in self.backends.values():
            backend.residents.expire(now - self.sessions.idle_limit_s)

    def take_touched(self) -> set[str]:
        """Returns the backends whose load or budget has changed since the last call."""
        touched, self._touched = self._touched, set()
        return touched

    def peers_changed(self, now: float) -> None:
        """Brings the next decision nearer, but not to now, since peers' updates are frequent."""
        if self.queue:
            self.wake_at = min(self.wake_at, now + tuning.PEER_TICK_S)

    def _wake(self) -> None:
        self.wake_at = -math.inf

    def _changing(self, lease: Lease) -> BackendState:
        backend = lease.deployment.backend
        self._touched.add(backend.name)
        self._wake()
        return backend

    def _offers(self, ticket: Ticket, now: float, complete: bool = False) -> list[Offer]:
        offers = self._chooser.offers(ticket, now, complete)
        for offer in offers:  # For the next decision. Going over a whole large lane is too dear.
            offer.deployment.backend.review(now)
        return offers

    def _choose(self, ticket: Ticket, stuck_s: float, now: float) -> Choice:
        offers = self._offers(ticket, now)
        for offer in offers:
            if offer.objection is Objection.SLOW:
                offer.deployment.reset_if_idle_and_slow(now)
        choice = self._chooser.choose(ticket, offers, stuck_s, now)
        if choice is Hold.WAIT and not ticket.hedge:
            ticket.awaited_offers, priority = ticket.offers, ticket.latency_class.priority
            self.demand.await_backends(awaited_backends(ticket, offers), priority)
        return choice

    def _home_of(self, ticket: Ticket) -> Deployment | None:
        if ticket.paused or ticket.rough_tokens < tuning.MIN_PAUSED_TOKENS:
            return None
        session = self.sessions.find(ticket)
        return session.home if session and session.is_long else None

    def _should_pause(self, ticket: Ticket, now: float) -> bool:
        if ticket.was_paused or ticket.rough_tokens < tuning.MIN_PAUSED_TOKENS:
            return False
        return self._working_sets.should_pause(ticket, self.queue.has_paused(ticket), now)

    def _pause(self, ticket: Ticket) -> None:
        ticket.paused = ticket.was_paused = True
        if session := self.sessions.find(ticket):
            session.home.backend.residents.pause(session)
            self._touched.add(session.home.backend.name)

    def _resume_one(self, queue: FairQueue, now: float) -> bool:
        """Admits the next paused session if it has room, or any that has waited its longest."""
        for place, ticket in enumerate(queue.firsts()):
            max_wait_s = ticket.latency_class.max_wait_s
            must = now - ticket.arrived_at >= (
                tuning.MAX_PAUSE_S if max_wait_s is None else max_wait_s
            )
            must |= not ticket.lane.any_up()
            places = self._working_sets.place_for(ticket, now, must) if must or not place else []
            if places or must:
                self.queue.serve(ticket, ticket.rough_tokens, now)
                ticket.paused = False
                if places:
                    self.sessions.admit(ticket, places[0], now)
                    ticket.home = places[0]
                self.queue.add(ticket, now)
                self.wake_at = min(self.wake_at, now + tuning.PEER_TICK_S)
                return True
        self.wake_at = min(self.wake_at, now + tuning.PAUSE_TICK_S)
        return False

    def _close(
        self,
        lease: Lease,
        outcome: AttemptOutcome,
        now: float,
        usage: Usage | None = None,
        error: GatewayError | None = None,
    ) -> None:
        backend = lease.deployment.backend
        backend.close(lease, outcome, now, usage, error)
        lease.ended_at = now
        self._touched.add(backend.name)
        if running := backend.turns.pop(lease, None):
            self.sessions.end(running[1], now)
        self.evict(backend)

    def evict(self, backend: BackendState) -> None:
        """Drops what a backend's memory cannot hold, within its share of the gateway's own."""
        backend.kv.evict(
            min(tuning.MAX_BLOCKS_A_BACKEND, tuning.MAX_BLOCKS // max(1, len(self.backends)))
        )

    def _move_queues(self, now: float) -> None:
        for queue in reversed(list(self.queue.by_priority())):
            if not queue.key.paused:
                self._send_overdue(queue, now)
        for queue in self.queue.by_priority():
            move = self._resume_one if queue.key.paused else self._move_one
            while queue and move(queue, now):
                pass

    def _send_overdue(self, queue: FairQueue, now: float) -> None:
        """Sends what is overdue first, or more urgent queues would take every free slot."""
        while queue and not (ticket := queue.front(1)[0]).has_deadline:
            stuck_s = now - queue.moved_at
            if not self._chooser.why_overdue(ticket, stuck_s, now):
                return
            choice = self._chooser.choose(ticket, self._offers(ticket, now), stuck_s, now)
            if not isinstance(choice, Send):
                return
            self._act(ticket, choice, now)

    def _move_one(self, queue: FairQueue, now: float) -> bool:
        """Moves the first ticket that need not wait, and returns whether there was one.

        Tickets with a target may pass one that cannot start. Others keep their order, so that a
        long prompt is not starved by short ones.
        """
        for ticket in queue.front(tuning.LOOKAHEAD):
            choice = self._choose(ticket, now - queue.moved_at, now)
            if choice is not Hold.WAIT:
                self._act(ticket, choice, now)
                return True
            tick_s = tuning.DEADLINE_TICK_S if ticket.has_deadline else tuning.BACKFILL_TICK_S
            self.wake_at = min(self.wake_at, now + tick_s)
            if ticket.due_at == math.inf:
                break
        return False

    def _act(self, ticket: Ticket, choice: Choice, now: float) -> None:
        if isinstance(choice, Send):
            self.queue.serve(ticket, choice.offer.forecast.prompt_tokens, now)
            self._send(ticket, choice, now)
            return
        self.queue.remove(ticket)
        if not isinstance(choice, Refuse):
            ticket.late = True
        elif ticket.fallback_lane:
            ticket.lane, ticket.fallback_lane = ticket.fallback_lane, None
        else:
            self._decisions.append(Refusal(ticket, choice.error))
            return
        self.queue.add(ticket, now)

    def _send(self, ticket: Ticket, choice: Send, now: float) -> None:
        offer = choice.offer
        deployment, forecast, backend = offer.deployment, offer.forecast, offer.deployment.backend
        if offer not in ticket.offers:
            ticket.offers = [*ticket.offers, offer]
        prefill = deployment.latency.prefill(backend, forecast, now)
        for victim in offer.victims:
            prefill.features = None
            victim.ticket.preemptions += 1
            self._close(victim, AttemptOutcome.PREEMPTED, now)
            self._decisions.append(Preemption(victim))
        lease = Lease(
            ticket,
            deployment,
            choice.reason,
            now,
            forecast.prompt_tokens,
            forecast.prompt_tokens - forecast.cached_tokens,
            forecast.ttft_s,
            array("d"),
            protected=choice.overdue,
            spilled=offer.spill and bool(ticket.lane.preferred),
        )
        use = backend.open(lease, prefill, forecast.plan, now)
        if turn := self.sessions.turn_of(lease):
            lease.session, last = turn.session, self.sessions.get(turn.session)
            lease.moved = bool(last and last.is_long and last.home is not deployment)
            backend.turns[lease] = (
                turn,
                self.sessions.start(turn, deployment, use.found_blocks, now),
            )
        self.evict(backend)
        self._touched.add(backend.name)
        self.demand.served(ticket, forecast.prompt_tokens, now)
        self._decisions.append(lease)
