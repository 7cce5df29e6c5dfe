"""Decides which waiting request goes where, and when. docs/scheduling.md explains the policy."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from laneway.core.attempt import AttemptOutcome
from laneway.core.errors import GatewayError, Overloaded
from laneway.core.events import CacheEvent, Load, RateLimit, Usage
from laneway.core.settings import BackendSettings
from laneway.scheduling import tuning
from laneway.scheduling.leases import Leases
from laneway.scheduling.policy.choice import Choice, choose, explain, is_overdue
from laneway.scheduling.policy.cost import Pricing
from laneway.scheduling.policy.words import reason_for
from laneway.scheduling.state.backend import BackendState, Deployment, Listing
from laneway.scheduling.state.cache_events import CacheEvents
from laneway.scheduling.state.demand import Demand
from laneway.scheduling.state.endpoint import Endpoint
from laneway.scheduling.state.placement import CLOSED, Candidate, Rejection
from laneway.scheduling.state.queue import FairQueue, Queue
from laneway.scheduling.state.queued import Decision, Lease, Preemption, QueuedRequest, Refusal
from laneway.scheduling.state.sessions import SessionTable
from laneway.scheduling.state.tokens import ReplyLength

# The best candidates that a request keeps for its report. Each takes about 750 bytes.
KEPT_CANDIDATES = 8
FIT_EVERY_S = 0.05


class Scheduler:
    """Assigns requests to endpoints. Report each event to it, then act on what `decide` returns."""

    def __init__(self) -> None:
        self.backends: dict[str, BackendState] = {}
        #: The endpoints of every backend, by name.
        self.endpoints: dict[str, Endpoint] = {}
        self.queue, self.demand, self.sessions = Queue(), Demand(), SessionTable()
        self.leases = Leases(self.sessions)
        #: When `decide` must be called again, even if nothing has happened.
        self.wake_at = math.inf
        self._reply_lengths: dict[str, ReplyLength] = defaultdict(ReplyLength)
        self._touched: set[Endpoint] = set()
        self._decisions: list[Decision] = []
        #: The most blocks that one tier of an endpoint's cache index may hold.
        self._max_blocks = 0
        self._shortlist_start, self._fit_at = 0.0, -math.inf

    def configure(self, settings: BackendSettings) -> None:
        """Adds a backend, or changes one. `deploy` must follow."""
        if backend := self.backends.get(settings.name):
            backend.settings = settings
            backend.budget.configure(settings.limits)
        else:
            self.backends[settings.name] = backend = BackendState(settings)
            self._add_endpoints(backend)
        self._wake()

    def deploy(
        self, name: str, models: Mapping[str, Listing], ranks: int = 1
    ) -> dict[str, Deployment]:
        """Gives a backend a deployment for each of these models, and for no other."""
        backend, deployments = self.backends[name], {}
        if ranks != len(backend.endpoints):
            self._forget_endpoints(backend)
            backend.set_ranks(ranks)
            self._add_endpoints(backend)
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
        self._forget_endpoints(self.backends.pop(name))
        self.leases.on.pop(name, None)

    def set_health(
        self, name: str, down_reason: str, slots: int | None = None, of_ranks: Sequence[str] = ()
    ) -> None:
        """Marks a backend down, or up if the reason is empty. `of_ranks` has a reason per rank."""
        backend, own = self.backends[name], dict(enumerate(of_ranks))
        slots = slots and math.ceil(slots / len(backend.endpoints))
        for rank, endpoint in enumerate(backend.endpoints):
            reason = down_reason or own.get(rank, "it no longer has this rank" if own else "")
            if reason != endpoint.down_reason or (slots and slots != endpoint.slots):
                self._wake()
            if reason and not endpoint.down_reason:  # It may come back with other memory, empty.
                endpoint.memory.clear()
                endpoint.memory.host.size = 0
            if slots:
                endpoint.declare_slots(slots)
            endpoint.down_reason = reason
        backend.down_reason = down_reason

    def set_paused(self, name: str, is_paused: bool, now: float) -> None:
        """Records that an engine has paused or resumed. No speed is learned from the pause."""
        if is_paused != self.backends[name].is_paused:
            self.backends[name].is_paused = is_paused
            for lease in self.leases.on[name]:
                self.hold_back(lease, is_paused, now)

    def slow_start(self, name: str, now: float) -> None:
        """Brings load gradually to a backend that is cold, or has just recovered."""
        for endpoint in self.backends[name].endpoints:
            endpoint.cold_since = now

    def share_among(self, sharers: int) -> None:
        """Divides each endpoint's slots among this many replicas, while peers are unreachable."""
        for backend in self.backends.values():
            for endpoint in backend.endpoints:
                endpoint.sharers = sharers

    def set_heat(self, name: str, heat: float) -> None:
        backend = self.backends[name]
        if not backend.heat:  # One that was idle has no load of its own to give up a share of.
            backend.cool_sequences = max(backend.sequences, 16)
        backend.heat = heat

    def scraped(self, name: str, load: Load, now: float, rank: int = 0) -> None:
        backend = self.backends[name]
        for endpoint in backend.endpoints[rank : rank + 1]:
            endpoint.scraped(load, now, backend.settings.takes_transfers)
            self.tidy(endpoint, now)

    def cache_changed(self, name: str, rank: int, events: Sequence[CacheEvent], now: float) -> None:
        """Applies an engine's KV events. An empty list announces that the engine publishes them."""
        for endpoint in self.backends[name].endpoints[rank : rank + 1]:
            endpoint.events = endpoint.events or CacheEvents(endpoint.memory)
            if events:
                has_peers = endpoint.peers.sequences > 0
                endpoint.events.apply(events, endpoint.used_tokens, has_peers, self._max_blocks)
                self.tidy(endpoint, now)

    def submit(self, queued: QueuedRequest, now: float) -> None:
        """Accepts a request. Unless it is withdrawn, `decide` returns its lease or refusal."""
        self.demand.note(queued, now)
        if not (self.queue and self.queue.has_rival(queued)):
            choice = self._choose(queued, 0.0, now)
            if choice.chosen:
                self._send(queued, choice, choice.chosen, now)
                return
        if queued.hedge:
            self._decisions.append(Refusal(queued, Overloaded("no other backend is free")))
            return
        name = queued.class_name
        if self.queue.is_full(name) and not queued.preemptions:
            dropped = self.queue.last_of_greediest(name, queued.tenant)
            error = Overloaded(f"the queue of class {name} is full", retry_after_s=5)
            self._decisions.append(Refusal(dropped or queued, error))
            if dropped is None:
                return
            self.queue.remove(dropped)
        session = self.sessions.find(queued.session, queued.prefixes)
        is_long = queued.rough_tokens >= tuning.MIN_SESSION_TOKENS
        queued.home = session.home.endpoint if session and is_long and queued.has_deadline else None
        # Bulk work that joins a queue can only wait for its turn.
        if self.queue.add(queued, now) or queued.has_deadline:
            self.wake_at = -math.inf

    def withdraw(self, queued: QueuedRequest) -> None:
        """Takes a request out of the queue, if it is there."""
        if queued in self.queue:
            self.queue.remove(queued)
            self._wake()

    def first_token(self, lease: Lease, now: float) -> None:
        if not lease.result:
            self.leases.first_token(lease, now)
            self._changed(lease)

    def prefilled(self, lease: Lease, now: float) -> None:
        """Ends the prefill lease of a disaggregated request, once its engine has answered."""
        if not lease.result:
            self.leases.prefilled(lease, now)
            self.tidy(lease.endpoint, now)
            self._changed(lease)

    def not_streamed(self, lease: Lease, now: float) -> None:
        """Stops expecting a first token, since the reply will come whole."""
        if not lease.result:
            lease.streamed = False
            lease.endpoint.deadlines.remove(lease, now)
            lease.endpoint.end_prefill(lease, now, was_answered=False)
            self._changed(lease)

    def hold_back(self, lease: Lease, is_held: bool, now: float) -> None:
        """Records that reading a stream was paused or resumed. Its speed is then ignored."""
        lease.held_back_until = math.inf if is_held else now
        if not lease.result:
            lease.endpoint.deadlines.remove(lease, now)
            self._changed(lease)

    def rate_limits(self, lease: Lease, limits: Sequence[RateLimit], now: float) -> None:
        if not lease.result:
            for limit in limits:
                lease.reservation.report(limit, now)
            self._changed(lease)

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
            self._changed(lease)  # First, since closing a prefill's lease clears its `decode`.
            self.leases.close(lease, outcome, now, usage, error)
            self.tidy(lease.endpoint, now)

    def explain(self, queued: QueuedRequest, now: float) -> Choice:
        """Returns the choice for a request, with every candidate. Nothing is reserved."""
        choice = explain(self._pricing(queued, now))
        return self.explain(replace(queued, late=True), now) if choice.is_late else choice

    def would_keep_target(self, queued: QueuedRequest, now: float) -> bool:
        """Whether a request with a target could start now, and would probably keep it."""
        chosen = choose(self._pricing(queued, now), 0.0).chosen
        return bool(chosen and chosen.cost.miss < 0.5)

    def decide(self, now: float) -> list[Decision]:
        if self.leases.samples and now >= self._fit_at:
            self._fit_at = now + FIT_EVERY_S
            self.leases.fit()
        if now >= self.wake_at:
            self.wake_at = math.inf
            self.demand.new_round()
            if self.queue:
                self._move_queues(now)
        decisions, self._decisions = self._decisions, []
        return decisions

    def tidy(self, endpoint: Endpoint, now: float) -> None:
        """Drops an endpoint's idle sessions, and the prefixes that its memory cannot hold."""
        if endpoint.working_set.idle_since:
            endpoint.working_set.expire(now - self.sessions.idle_limit_s)
        used_tokens, max_blocks = endpoint.used_tokens, self._max_blocks
        endpoint.memory.evict(used_tokens, max_blocks)
        if endpoint.memory.host.size:
            endpoint.memory.host.evict(used_tokens, max_blocks)

    def tidy_all(self, now: float) -> None:
        for endpoint in self.endpoints.values():
            self.tidy(endpoint, now)

    def take_touched(self) -> set[Endpoint]:
        """Returns the endpoints whose load or budget has changed since the last call."""
        touched, self._touched = self._touched, set()
        return touched

    def peers_changed(self, now: float) -> None:
        """Schedules a decision soon but not at once, since peers' updates are frequent."""
        if self.queue:
            self.wake_at = min(self.wake_at, now + tuning.TICK_S / 2)

    def _add_endpoints(self, backend: BackendState) -> None:
        self.endpoints |= {each.name: each for each in backend.endpoints}
        self._max_blocks = tuning.MAX_BLOCKS // max(20, len(self.endpoints))

    def _forget_endpoints(self, backend: BackendState) -> None:
        for endpoint in backend.endpoints:
            del self.endpoints[endpoint.name]
            self._touched.discard(endpoint)

    def _wake(self) -> None:
        """Makes the next `decide` check every queue, since capacity may have been freed."""
        self.wake_at = -math.inf
        self.queue.end_rests()

    def _changed(self, lease: Lease, may_free_room: bool = True) -> None:
        """Marks a lease's endpoints for the next update to other replicas, and wakes the queues."""
        self._touched.add(lease.endpoint)
        if other := lease.prefill or lease.decode:
            self._touched.add(other.endpoint)
        if may_free_room and (self.queue or self.demand.awaited):
            self._wake()

    def _pricing(self, queued: QueuedRequest, now: float) -> Pricing:
        is_known = queued.session or queued.prefixes
        session = self.sessions.find(queued.session, queued.prefixes) if is_known else None
        idle_before = now - self.sessions.idle_limit_s
        return Pricing(queued, session, self.demand, now, idle_before, self._shortlist_start)

    def _choose(self, queued: QueuedRequest, stuck_s: float, now: float) -> Choice:
        # Steps of the golden ratio cover a tier of any size evenly.
        self._shortlist_start = (self._shortlist_start + (5**0.5 - 1) / 2) % 1
        choice = choose(self._pricing(queued, now), stuck_s)
        queued.candidates = choice.candidates[:KEPT_CANDIDATES]
        for each in choice.candidates:
            if each is not choice.chosen and each.cost.miss > 0:
                _give_another_chance(each, now)
            if each.prefill:
                _give_another_chance(each.prefill, now)
                # A first transfer is slow, and must not keep two engines from making another.
                if now - each.speed.transfer_seen_at > tuning.RECENT_S:
                    each.speed.forget_transfers()
        return choice

    def _move_queues(self, now: float) -> None:
        # What is overdue goes first, or more urgent queues would take every free slot.
        for queue in reversed(list(self.queue.by_priority())):
            while queue and now >= queue.rests_until and self._is_overdue(queue, now):
                if not self._move_one(queue, now):
                    break
            if queue:  # Smaller requests would otherwise take the memory as it frees up.
                self.demand.await_backends(queue.draining, 1 - queue.key.rank)
        for queue in self.queue.by_priority():
            while queue and now >= queue.rests_until and self._move_one(queue, now):
                pass
            if queue:
                self.demand.await_backends(queue.awaited, -queue.key.rank)
                self.wake_at = min(self.wake_at, max(now + tuning.TICK_S, queue.rests_until))

    def _is_overdue(self, queue: FairQueue, now: float) -> bool:
        (first,) = queue.front(1)
        pricing = Pricing(first, None, self.demand, now, now)
        return not first.has_deadline and is_overdue(pricing, now - queue.moved_at)

    def _move_one(self, queue: FairQueue, now: float) -> bool:
        """Sends, refuses or requeues the first request that can leave a queue. Returns whether any
        left.

        A request with a target may pass one that cannot start. Other requests keep their order, so
        that short prompts do not starve a long one.
        """
        queue.awaited, queue.draining, rest_s = set(), set(), tuning.MAX_REST_S
        for queued in queue.front(tuning.LOOKAHEAD):
            choice = self._choose(queued, now - queue.moved_at, now)
            if choice.chosen:
                self.queue.serve(queued, choice.chosen.prediction.prompt_tokens, now)
                self._send(queued, choice, choice.chosen, now)
                return True
            if (
                choice.refusal
                or choice.is_late
                or choice.waits_for_memory > queued.waits_for_memory
            ):
                self._requeue(queued, choice, now)
                return True
            queued.awaited = queued.candidates
            queue.awaited.update(_awaited(queued, choice))
            if choice.is_forced and queued.late:
                queue.draining.update(_short_of_memory(choice)[:1])
            rest_s = min(rest_s, _rest_s(queued, choice))
            if queued.due_at == math.inf or queue.draining:
                break
        queue.rests_until = now + rest_s
        return False

    def _requeue(self, queued: QueuedRequest, choice: Choice, now: float) -> None:
        self.queue.remove(queued)
        if not choice.refusal:
            queued.late |= choice.is_late
            queued.waits_for_memory |= choice.waits_for_memory
        elif queued.fallback:
            queued.eligible, queued.fallback = queued.fallback, None
        else:
            self._decisions.append(Refusal(queued, choice.refusal))
            return
        self.queue.add(queued, now)

    def _send(self, queued: QueuedRequest, choice: Choice, chosen: Candidate, now: float) -> None:
        for victim in chosen.victims + (chosen.prefill.victims if chosen.prefill else ()):
            assert isinstance(victim, Lease)
            if not victim.result:  # Both legs of one split may be among them.
                victim.queued.preemptions += 1
                self._decisions.append(Preemption(whole := victim.decode or victim))
                self.leases.close(whole, AttemptOutcome.PREEMPTED, now)
                self._changed(whole, may_free_room=False)
        queued.late |= chosen.cost.miss >= 1
        overdue = choice.is_forced
        lease = self.leases.open(queued, chosen, reason_for(queued, chosen, overdue), overdue, now)
        self.tidy(lease.endpoint, now)
        self._changed(lease, may_free_room=False)
        self.demand.served(queued, lease.prompt_tokens, now)
        self._decisions.append(lease)


def _give_another_chance(candidate: Candidate, now: float) -> None:
    """Forgets the speed of a backend that is unused because it is thought slow.

    It would otherwise get no traffic, and so could never show that it has recovered.
    """
    for endpoint in candidate.deployment.backend.endpoints:
        if endpoint.sequences or now - endpoint.used_at <= tuning.RECENT_S:
            return
    if candidate.speed.is_slower_than_prior:
        candidate.speed.forget()


def _rest_s(queued: QueuedRequest, choice: Choice) -> float:
    """Returns how long a waiting request need not be priced again, unless something happens."""
    if queued.has_deadline and not choice.waits_for_memory:
        return 0.0
    return min(each.clears_in_s or math.inf for each in choice.candidates)


def _short_of_memory(choice: Choice) -> list[str]:
    short = (each for each in choice.candidates if each.rejection is Rejection.MEMORY)
    return sorted(each.rejecting.deployment.backend.name for each in short)


def _awaited(queued: QueuedRequest, choice: Choice) -> list[str]:
    """Returns the backends to reserve for a waiting request. A late request reserves only one."""
    usable = [each for each in choice.candidates if each.rejection not in CLOSED]
    if queued.late and usable:
        usable = [min(usable, key=lambda each: each.deployment.backend.name)]
    parts = usable + [each.prefill for each in usable if each.prefill]
    return [] if choice.waits_for_memory else [each.deployment.backend.name for each in parts]
