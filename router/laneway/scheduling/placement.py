"""Judges one deployment for one ticket: may it go there now, and what would that cost?

Everything is weighed in seconds and dollars. Nothing here reserves or learns anything.
"""

import math
from dataclasses import dataclass
from enum import Enum
from itertools import islice
from typing import NamedTuple

from laneway.scheduling import tuning
from laneway.scheduling.deployment import Deployment
from laneway.scheduling.latency import Forecast
from laneway.scheduling.sessions import Session
from laneway.scheduling.ticket import Lease, Ticket


class Objection(Enum):
    NONE = "could take it"
    DOWN = "is down"
    BUDGET = "has too little budget left"
    FULL = "is full"
    HOT = "is being rested, since it is hot"
    SLOW = "would miss the target"
    HARM = "would make a running stream late"
    BUSY = "is kept clear for more urgent work"
    MOVE = "would cost more than staying with the session's cache"
    EVICTS = "would evict a live session's cache"


class Headroom(NamedTuple):
    """The tightest targets among more urgent classes that have lately wanted a backend."""

    ttft_s: float
    tpot_s: float


@dataclass(eq=False, slots=True)
class Offer:
    deployment: Deployment
    spill: bool
    #: With `victims` preempted, and with none.
    forecast: Forecast
    plain_forecast: Forecast
    dollars: float = 0.0
    displacement: float = 0.0
    objection: Objection = Objection.NONE
    #: It would keep the target only if the prediction's usual error went its way.
    risky: bool = False
    #: 0 while a provider's rate limit is ample, rising through 1 as it runs low.
    scarcity: float = 0.0
    budget_wait_s: float = 0.0
    #: The tokens of recent prompts that it would push out of a memory that live sessions are in.
    evicted_tokens: float = 0.0
    #: For a long prompt: what it would cost in memory, as seconds of prefill.
    memory_s: float = 0.0
    #: What coming here from the session's cache would cost everyone, beyond staying.
    move_s: float | None = None
    preempts: bool = False
    victims: tuple[Lease, ...] = ()
    #: Its rank as quoted, which judging can only make worse.
    best_rank: tuple[float, ...] = ()

    @property
    def is_willing(self) -> bool:
        return self.objection is Objection.NONE


@dataclass(slots=True)
class Placement:
    """The judgement of deployments for one ticket at one moment."""

    ticket: Ticket
    now: float
    session: Session | None = None
    #: Prompts that were used before this are not expected again.
    idle_before: float = -math.inf

    @property
    def admitted_to(self) -> Deployment | None:
        """Where room is kept for its session, if it has just been paused."""
        return self.session.admitted_to if self.session and self.ticket.was_paused else None

    def quote(self, deployment: Deployment, spill: bool) -> Offer:
        """Makes the offer that a deployment could make at best, from the checks that are cheap."""
        ticket, backend = self.ticket, deployment.backend
        tokens = deployment.tokens.in_prompt(ticket.prompt_bytes)
        cached = self._cached_tokens(deployment, tokens) if ticket.prefixes or self.session else 0
        step_s = deployment.step_s(ticket.choice_count, tokens)
        forecast = deployment.latency.forecast(backend, tokens, cached, step_s, self.now)
        offer = Offer(deployment, spill, forecast, forecast)
        if deployment.price.metered:
            offer.dollars = deployment.estimate(ticket, tokens, cached).likely_dollars
        if backend.residents.turns:
            self._price_memory(offer)
        if backend.down_reason:
            offer.objection = Objection.DOWN
        elif ticket.has_deadline:
            if not offer.memory_s:
                offer.displacement = backend.displacement()
            if self.now + forecast.ttft_s > ticket.due_at or step_s > self._slowest_step_s:
                if backend.occupancy.preemptible:
                    offer.preempts = True
                else:
                    offer.objection = Objection.SLOW
        elif self._is_full(offer):
            offer.objection = Objection.FULL
        return offer

    def price_move(self, offer: Offer, home: Offer) -> None:
        """Has an offer object if taking the session from `home` costs more than it saves."""
        waited_s = self.now - self.ticket.arrived_at
        offer.move_s = self._cost_to_all_s(offer) - self._cost_to_all_s(home)
        saves_money = offer.dollars < home.dollars and self.ticket.latency_class.pick == "cheapest"
        is_pinned = self.ticket.is_rollout and self.now < self.ticket.waits_until()
        stays = self.admitted_to or is_pinned or (offer.move_s > waited_s and not saves_money)
        if stays and offer.objection is not Objection.DOWN:
            offer.objection = Objection.MOVE

    def judge(self, offer: Offer, headroom: Headroom | None) -> None:
        """Completes a quote with the checks that are dear."""
        if offer.objection in (Objection.DOWN, Objection.MOVE):
            return
        if offer.deployment.budget.binds(self.now) and not self._within_budget(offer, headroom):
            offer.objection = Objection.BUDGET
        elif not self.ticket.has_deadline:
            offer.objection = self._judge_backfill(offer, headroom)
        else:
            offer.objection, offer.risky = self._judge_deadline(offer, headroom)
            if offer.risky or not offer.is_willing:
                self._try_preemption(offer, headroom)
            offer.preempts = bool(offer.victims)

    def may_yet_keep(self, offer: Offer) -> bool:
        """Whether the deployment could keep the target if all that stands in the way were gone."""
        forecast = offer.forecast
        best_step_s = offer.deployment.latency.step_s(1, forecast.prompt_tokens)
        if (
            offer.objection in (Objection.DOWN, Objection.MOVE)
            or best_step_s > self._slowest_step_s
        ):
            return False
        slowdown_s = forecast.steps * (forecast.step_s - best_step_s)
        alone_s = forecast.ttft_s - forecast.wait_s - slowdown_s
        return self.now + offer.budget_wait_s + alone_s < self.ticket.due_at

    @property
    def _slowest_step_s(self) -> float:
        return (self.ticket.latency_class.tpot_s or math.inf) * tuning.PACE_SHARE

    def _cached_tokens(self, deployment: Deployment, tokens: int) -> int:
        ticket, session, kv = self.ticket, self.session, deployment.backend.kv
        if not kv.is_reliable:
            return 0
        cached_bytes = kv.cached_bytes(ticket.prefixes)
        if session and session.home is deployment and cached_bytes == session.blocked_bytes:
            cached_bytes = session.prompt_bytes  # The end of its last prompt is there too.
        return int(
            tokens * min(tuning.MAX_CACHED_SHARE, cached_bytes / max(1, ticket.prompt_bytes))
        )

    def _price_memory(self, offer: Offer) -> None:
        """Counts what a prompt would take from the sessions on a backend."""
        deployment, forecast = offer.deployment, offer.plain_forecast
        backend, new_tokens = deployment.backend, forecast.prompt_tokens - forecast.cached_tokens
        backend.residents.expire(self.idle_before)
        if not (backend.residents and backend.kv.is_reliable):
            return
        room = backend.kv.size * tuning.WORKING_SET_SHARE - backend.kv.working_set(self.idle_before)
        offer.evicted_tokens = min(new_tokens, max(0.0, new_tokens - room))
        if forecast.prompt_tokens >= backend.kv.long_tokens:
            fullness = backend.residents.blocks.tokens / backend.kv.size
            tokens = offer.evicted_tokens + tuning.FULLNESS_WEIGHT * fullness * new_tokens
            offer.memory_s = tokens * deployment.latency.prefill_s_per_token

    def _cost_to_all_s(self, offer: Offer) -> float:
        """Returns the seconds of this reply, and of every stream that its prefill, or that of the
        tokens that it evicts, would stall."""
        deployment, forecast = offer.deployment, offer.plain_forecast
        latency, streams = deployment.latency, deployment.backend.occupancy.sequences
        redo_s = offer.evicted_tokens * latency.prefill_s_per_token
        stall_s = (forecast.prefill_s + redo_s) * streams if latency.shares_device else 0.0
        return (
            forecast.ttft_s
            + deployment.reply_tokens(self.ticket) * forecast.step_s
            + redo_s
            + stall_s
        )

    def _within_budget(self, offer: Offer, headroom: Headroom | None) -> bool:
        ticket, budget = self.ticket, offer.deployment.budget
        leave = tuning.LOWER_CLASS_RESERVE if headroom or ticket.due_at == math.inf else 0.0
        amount = offer.deployment.estimate(ticket, offer.forecast.prompt_tokens)
        offer.budget_wait_s = budget.wait_s(amount, self.now, leave)
        used_up = tuning.AMPLE_SHARE - budget.rate_limit_left(self.now)
        offer.scarcity = max(0.0, used_up / (tuning.AMPLE_SHARE - tuning.SCARCE_SHARE))
        return offer.budget_wait_s <= 0

    def _judge_deadline(self, offer: Offer, headroom: Headroom | None) -> tuple[Objection, bool]:
        """Returns the objection to a ticket with a target, and whether the offer is risky."""
        forecast, backend = offer.forecast, offer.deployment.backend
        margin_s = offer.deployment.latency.margin_s(forecast.ttft_s)
        spare_s = self.ticket.due_at - self.now - forecast.ttft_s
        risky = (
            spare_s < margin_s
            or self._is_full(offer, may_probe=False)
            or backend.occupancy.sequences >= backend.capacity.warm_slots(self.now)
        )
        if self._is_full(offer):
            return Objection.FULL, risky
        if spare_s < 0 or forecast.step_s > self._slowest_step_s:
            return Objection.SLOW, risky
        if self._harms(offer, margin_s * tuning.STREAM_MARGIN_SHARE):
            return Objection.HARM, risky
        if headroom and self._crowds(offer, headroom):
            return Objection.BUSY, risky
        return Objection.NONE, risky

    def _judge_backfill(self, offer: Offer, headroom: Headroom | None) -> Objection:
        """Judges work with no deadline to keep, which is sent only when it can start at once."""
        forecast, backend = offer.forecast, offer.deployment.backend
        sequences, ttft_s = backend.occupancy.sequences, self.ticket.latency_class.ttft_s
        if self._is_full(offer) or sequences >= backend.capacity.warm_slots(self.now):
            return Objection.FULL
        if not self.ticket.late and backend.throttle.refuses_bulk(sequences, self.now):
            return Objection.HOT
        if backend.residents.outrank(self.ticket.latency_class.priority):
            if offer.evicted_tokens:
                return Objection.EVICTS
            if self._slows_agents(offer):
                return Objection.BUSY
        if self._harms(offer, 0.0):
            return Objection.HARM
        if headroom is None and ttft_s:  # A late ticket leaves room for its own class.
            headroom = Headroom(ttft_s, math.inf)
        if headroom is None:
            is_busy = forecast.wait_s > tuning.UNGUARDED_BACKLOG_S + forecast.step_s
        else:
            is_busy = backend.prefills.should_drain(self.now) or self._crowds(offer, headroom)
        return Objection.BUSY if is_busy else Objection.NONE

    def _slows_agents(self, offer: Offer) -> bool:
        """Whether a backend has all the bulk work that it should, for the long sessions on it."""
        backend = offer.deployment.backend
        tokens = backend.residents.blocks.tokens
        if tokens / len(backend.residents) < backend.kv.long_tokens:
            return False
        bulk = len(backend.leases) - len(backend.deadlines) + backend.occupancy.peers.bulk
        return bulk * tokens / backend.kv.size > tuning.BULK_BESIDE_SESSIONS

    def _is_full(self, offer: Offer, may_probe: bool = True) -> bool:
        """Whether it would overflow the slots or the KV cache.

        With `may_probe`, a learned number of slots that is due a probe may be passed by a little.
        """
        backend = offer.deployment.backend
        capacity = backend.capacity
        sequences, context = backend.occupancy.sequences, backend.kv.running_tokens
        for victim in offer.victims:
            sequences -= victim.ticket.choice_count
            context -= victim.prompt_tokens
        if not sequences:
            return False
        slots = capacity.slots
        if may_probe and capacity.is_due_a_probe(self.now):
            slots += tuning.PROBED_SLOTS
        if self.ticket.tenant:
            slots -= backend.occupancy.tenants.slots_to_leave(self.ticket, slots, self.now)
        own = len(backend.leases) - len(offer.victims)
        # Peers that cannot be heard are taken to have as many there as this replica.
        taken = max(sequences + capacity.foreign_running, own * capacity.sharers)
        return (
            taken + self.ticket.choice_count > slots
            or context + self._unshared_tokens(offer) > capacity.context_tokens
        )

    def _unshared_tokens(self, offer: Offer) -> float:
        """Returns the prompt's tokens that no running sequence holds already."""
        ticket, tokens = self.ticket, offer.forecast.prompt_tokens
        if not offer.forecast.cached_tokens:
            return tokens
        running_bytes = offer.deployment.backend.kv.running_bytes(ticket.prefixes)
        return tokens * (1 - running_bytes / ticket.prompt_bytes)

    def _harms(self, offer: Offer, spare_s: float) -> bool:
        """Whether it would leave a running stream with less than `spare_s` of slack."""
        forecast, deadlines = offer.forecast, offer.deployment.backend.deadlines
        stall_until, tpot_s = deadlines.tightest(self.ticket.latency_class.priority, self.now)
        if stall_until == math.inf:
            return False
        if forecast.others_step_s > tpot_s * tuning.PACE_SHARE:
            return True
        # Each step of the prefill still gives every stream a token, and so a later deadline.
        earned_s = max(0, forecast.steps - 1) * min(tpot_s, tuning.MAX_EARNED_A_STEP_S)
        return forecast.stall_ends_at + spare_s > stall_until + earned_s

    def _crowds(self, offer: Offer, headroom: Headroom) -> bool:
        """Whether it would leave a more urgent request no way to start in time."""
        deployment = offer.deployment
        if not deployment.backend.occupancy.sequences:
            return False
        # On a backend too slow for the target at any load, the limit is relative to its best.
        slowest_step_s = max(
            headroom.tpot_s * tuning.STEP_SHARE,
            deployment.latency.step_s(1, 0) * tuning.SLOW_ENGINE_STEP,
        )
        return (
            self._lengthens_backlog(offer, headroom)
            or offer.forecast.step_s > slowest_step_s
            or self._harms(offer, headroom.ttft_s * tuning.SLACK_SHARE)
        )

    def _lengthens_backlog(self, offer: Offer, headroom: Headroom) -> bool:
        """Whether it would come too early for the engine's next step, or make that step long."""
        forecast, queue = offer.forecast, offer.deployment.backend.prefills
        backlog_s = headroom.ttft_s * tuning.BACKLOG_SHARE
        if not queue.pending or forecast.wait_s <= backlog_s:
            return False
        next_step_at = queue.plan.last_step_at
        if not 0 <= next_step_at - self.now <= backlog_s:
            return True
        return forecast.stall_ends_at - next_step_at > headroom.ttft_s * tuning.SHARED_STEP_SHARE

    def _try_preemption(self, offer: Offer, headroom: Headroom | None) -> None:
        """Betters an offer by stopping bulk work, the newest first, since it has least to lose."""
        backend = offer.deployment.backend
        if not backend.occupancy.preemptible:
            return
        victims: tuple[Lease, ...] = ()
        newest = islice(reversed(backend.leases), tuning.VICTIMS_AMONG)
        for lease in islice(filter(self._may_preempt, newest), tuning.MAX_VICTIMS):
            trial = self._without(offer, victims := (*victims, lease))
            objection, risky = self._judge_deadline(trial, headroom)
            if objection is Objection.NONE and not (risky and offer.is_willing):
                offer.forecast, offer.victims = trial.forecast, victims
                offer.objection, offer.risky = objection, risky
                if not risky:
                    return
            is_slow = trial.forecast.step_s > self._slowest_step_s
            if lease.arrivals and not (is_slow or self._is_full(trial, may_probe=False)):
                return  # Only prefills delay it, and there are no more to stop.

    def _without(self, offer: Offer, victims: tuple[Lease, ...]) -> Offer:
        deployment, plain = offer.deployment, offer.plain_forecast
        sequences = self.ticket.choice_count - sum(each.ticket.choice_count for each in victims)
        freed_tokens = sum(each.prompt_tokens + len(each.arrivals) for each in victims)
        step_s = deployment.step_s(sequences, plain.prompt_tokens - freed_tokens)
        forecast = deployment.latency.forecast(
            deployment.backend, plain.prompt_tokens, plain.cached_tokens, step_s, self.now, victims
        )
        return Offer(deployment, offer.spill, forecast, plain, victims=victims)

    def _may_preempt(self, lease: Lease) -> bool:
        victim = lease.ticket
        return (
            victim.latency_class.preemptible
            and victim.latency_class.priority < self.ticket.latency_class.priority
            and not lease.protected
            and victim.preemptions < tuning.MAX_PREEMPTIONS
            and not (victim.streaming and lease.arrivals)
        )
