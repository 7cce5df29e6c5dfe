"""Computes the cost of sending a request to an endpoint now. docs/scheduling.md lists the terms."""

import math
from itertools import islice

from msgspec import Struct

from laneway.scheduling import tuning
from laneway.scheduling.policy.room import free_slots, lack_of_room
from laneway.scheduling.policy.shortlist import shortlist
from laneway.scheduling.policy.split import add_prefill, best_prefill, congestion
from laneway.scheduling.policy.tenants import (
    crowds_others,
    harm_share,
)
from laneway.scheduling.predict.first_token import after_prefill, chance_late, predict
from laneway.scheduling.predict.others import streams_made_late, time_lost_to_evictions
from laneway.scheduling.predict.usage import estimate
from laneway.scheduling.state.backend import Deployment, Leg, Role
from laneway.scheduling.state.deadlines import rank_of
from laneway.scheduling.state.demand import Demand, Headroom
from laneway.scheduling.state.endpoint import Endpoint
from laneway.scheduling.state.placement import CLOSED, Candidate, Cost, Rejection
from laneway.scheduling.state.queued import Lease, QueuedRequest
from laneway.scheduling.state.sequence import Sequence
from laneway.scheduling.state.sessions import Session


class Pricing(Struct):
    """Prices endpoints for one request at one moment."""

    queued: QueuedRequest
    session: Session | None
    demand: Demand
    now: float
    #: A session that was last used before this is not expected back.
    idle_before: float
    #: Where the shortlist begins in a large tier, as a share of the tier's length.
    start: float = 0.0
    #: The priced prefill candidates for each kind of decode engine.
    _prefills: dict[object, list[Candidate]] = {}

    def candidate(self, leg: Leg, spill: bool) -> Candidate:
        """Returns the cheapest way to run on an endpoint, which may be to preempt bulk work."""
        prefill = self._best_prefill(leg.deployment) if leg.role is Role.DECODE else None
        best = plain = self._priced(leg, spill, (), prefill)
        if leg.endpoint.preemptible and self.queued.has_deadline and plain.rejection not in CLOSED:
            victims: tuple[Sequence, ...] = ()
            for victim in self._preemptible(plain):
                if not best.rejection and best.cost.miss + best.cost.harm < tuning.PREEMPTION_PRICE:
                    break
                trial = self._priced(leg, spill, victims := (*victims, victim), prefill)
                if not trial.rejection and (best.rejection or trial.total < best.total):
                    best = trial
        return best if best.cost.miss < 1 else plain

    def _best_prefill(self, decoder: Deployment) -> Candidate:
        """Returns the cheapest prefill for a decode engine. Each is priced once for all of them."""
        if (kind := (decoder.pairing, decoder.cache_format)) not in self._prefills:
            legs = self.queued.eligible.partners(decoder)
            last = self.session.prefilled_on if self.session else None
            if len(legs) > tuning.SHORTLIST:
                legs = shortlist(legs, [last] if last else [], self.start)
            self._prefills[kind] = [self.candidate(leg, False) for leg in legs]
        others = [each for each in self._prefills[kind] if each.deployment is not decoder]
        if not others:  # The shortlist had only the decode engine's own ranks.
            legs = self.queued.eligible.partners(decoder)
            return self.candidate(next(e for e in legs if e.deployment is not decoder), False)
        return best_prefill(decoder, others, self.now)

    def _priced(
        self, leg: Leg, spill: bool, victims: tuple[Sequence, ...], prefill: Candidate | None
    ) -> Candidate:
        queued, (deployment, endpoint, _) = self.queued, leg
        speed = endpoint.speeds[deployment.model]
        speed = speed.for_audio if queued.audio else speed
        prediction = predict(queued, self.session, leg, speed, self.now, victims)
        if prefill:
            prediction = after_prefill(prediction, prefill.prediction, endpoint, speed)
        cost = Cost(
            spill=spill * tuning.SPILL_PRICE, preemption=len(victims) * tuning.PREEMPTION_PRICE
        )
        candidate = Candidate(
            leg, deployment, endpoint, speed, spill, prediction, cost, victims=victims
        )
        priority, backend = queued.latency_class.priority, deployment.backend
        headroom = self.demand.headrooms(priority, self.now).get(backend.name)
        if endpoint.down_reason:
            candidate.rejection = Rejection.DOWN
        elif deployment.price.metered or deployment.budget.binds(self.now):
            self._price_budget(candidate, headroom)
        if not candidate.rejection and (endpoint.sequences or endpoint.siblings):
            if endpoint.sequences:
                self._price_room(candidate)
            self._price_others(candidate, headroom)
            # A tenant's late requests may not delay other tenants, however long they have waited.
            is_harmful = queued.late and cost.harm + cost.headroom >= 1
            if is_harmful and crowds_others(queued.tenant, endpoint, self.now):
                candidate.rejection = Rejection.FULL
        if endpoint.working_set.members and endpoint.memory.size < math.inf:
            self._price_memory(candidate, headroom)
        if self.demand.is_awaited(backend.name, priority):
            cost.headroom += tuning.URGENT_WEIGHT
        if backend.heat:
            cost.heat = self._heat(candidate)
        if prefill:
            add_prefill(candidate, prefill, self.now)
        if queued.eligible.prefill_legs and speed.shares_device:
            candidate.cost.congestion += congestion(queued, candidate, headroom, self.now)
        self._price_time(candidate)
        candidate.total = candidate.cost.total()
        return candidate

    def _price_time(self, candidate: Candidate) -> None:
        """Adds the chance that the request misses its target, and a small cost for its latency."""
        queued, prediction, cost = self.queued, candidate.prediction, candidate.cost
        target, seconds = queued.latency_class, prediction.ttft_s + prediction.step_s
        if queued.due_at < math.inf:
            cost.miss = max(cost.miss, own_miss(queued, candidate, self.now))
        price = tuning.TIME_PRICE
        if target.pick == "fastest":
            price += tuning.SPILL_PRICE
            if queued.session or not queued.streaming:  # These callers wait for the whole reply.
                seconds += candidate.deployment.reply_tokens(queued.max_tokens) * prediction.step_s
        cost.time = price * seconds / (target.ttft_s or tuning.BULK_TTFT_S)
        if (
            queued.wanted_ttft_s is not None
            and queued.due_at > queued.wanted_at < self.now + prediction.ttft_s
        ):
            cost.time += 2 * tuning.SPILL_PRICE  # The caller's own tighter target is worth a spill.

    def _price_budget(self, candidate: Candidate, headroom: Headroom | None) -> None:
        queued, prediction, budget = self.queued, candidate.prediction, candidate.deployment.budget
        tokens, cached = prediction.prompt_tokens, prediction.cached_tokens
        amount = estimate(queued, candidate.deployment, tokens, cached)
        candidate.dollars = amount.likely_dollars
        leave = tuning.LOWER_CLASS_RESERVE if headroom or queued.due_at == math.inf else 0.0
        if (wait_s := budget.wait_s(amount, self.now, leave)) > 0:
            candidate.rejection, candidate.clears_in_s = Rejection.BUDGET, wait_s
        used_up = max(0.0, 1 - 2 * budget.rate_limit_left(self.now))
        candidate.cost.rate_limit = tuning.RATE_LIMIT_PRICE * used_up**2

    def _price_room(self, candidate: Candidate) -> None:
        """Rejects an endpoint that has no room, and prices room that is in doubt."""
        queued, endpoint = self.queued, candidate.endpoint
        free = free_slots(queued, candidate, self.now)
        if lack := lack_of_room(queued, candidate, free, self.now):
            candidate.rejection, candidate.clears_in_s = lack
        elif free < 0 and queued.has_deadline:
            candidate.cost.miss = tuning.UNSURE_SLOT_PRICE
        if endpoint.sequences + queued.choice_count > endpoint.warm_slots(self.now):
            candidate.cost.headroom += tuning.COLD_ENGINE_PRICE

    def _price_others(self, candidate: Candidate, headroom: Headroom | None) -> None:
        """Adds the streams that the request would make late, and the headroom it would take."""
        queued, endpoint, prediction = self.queued, candidate.endpoint, candidate.prediction
        target, cost, speed = queued.latency_class, candidate.cost, candidate.speed
        stalls = speed.shares_device and candidate.leg.role is not Role.DECODE
        if stalls and endpoint.streams:
            self._price_streams(candidate, endpoint, headroom)
        for sibling in endpoint.siblings if stalls and speed.in_lockstep else ():
            if sibling.streams:
                self._price_streams(candidate, sibling, headroom)
        if not endpoint.sequences:
            return
        if headroom:
            # If the engine is too slow for the target at any load, its best step sets the limit.
            slowest_s = max(headroom.tpot_s * tuning.STEP_SHARE, 1.5 * speed.base_s)
            over_s = prediction.backlog_s - headroom.ttft_s * tuning.BACKLOG_SHARE
            if over_s > 0 or prediction.step_s > slowest_s:
                cost.headroom += tuning.URGENT_WEIGHT
                candidate.clears_in_s = max(candidate.clears_in_s, over_s if over_s > 0 else 1.0)
        elif speed.shares_device and not queued.has_deadline:
            ttft_s = target.ttft_s or tuning.BULK_TTFT_S
            if (over_s := prediction.backlog_s - ttft_s * tuning.BACKLOG_SHARE) > prediction.step_s:
                cost.headroom += tuning.BACKLOG_PRICE
                candidate.clears_in_s = max(candidate.clears_in_s, over_s)

    def _price_streams(
        self, candidate: Candidate, endpoint: Endpoint, headroom: Headroom | None
    ) -> None:
        """Adds the streams on `endpoint` that the request's prefill would make late."""
        queued, slack_s = self.queued, headroom.ttft_s * tuning.SLACK_SHARE if headroom else 0.0
        rank = rank_of(queued.latency_class.priority)
        own, urgent, clears_in_s = streams_made_late(
            endpoint, candidate.prediction, rank, slack_s, self.now
        )
        # If streams fall behind even while requests are held back, holding this one gains nothing.
        own *= max(0.0, 1 - endpoint.deadlines.lost_share(self.now) / tuning.FUTILE_SHARE)
        candidate.cost.harm += own and own * harm_share(queued.tenant, 1, endpoint.by_tenant)
        candidate.cost.harm += urgent * tuning.URGENT_WEIGHT
        candidate.clears_in_s = max(candidate.clears_in_s, clears_in_s)

    def _price_memory(self, candidate: Candidate, headroom: Headroom | None) -> None:
        """Adds the sessions that the request would evict. They cost more on a busier engine."""
        queued, endpoint, prediction = self.queued, candidate.endpoint, candidate.prediction
        sessions, priority = endpoint.working_set, queued.latency_class.priority
        new_tokens = prediction.prompt_tokens - prediction.cached_tokens
        fullness, top = sessions.tokens / endpoint.memory.size, max(sessions.by_priority, default=0)
        size = min(1.0, new_tokens * len(sessions) / max(1, sessions.tokens))
        candidate.cost.memory = tuning.FULLNESS_PRICE * fullness * size
        if top > priority and endpoint.bulk * fullness > tuning.BULK_BESIDE_SESSIONS:
            candidate.cost.headroom += tuning.URGENT_WEIGHT * (queued.due_at == math.inf)
        if queued.retry or min(sessions.by_priority, default=priority) < priority:
            return
        ttft_s = (headroom or queued.latency_class).ttft_s or tuning.BULK_TTFT_S
        if lost := time_lost_to_evictions(candidate, ttft_s, self.idle_before, self.now):
            part = harm_share(queued.tenant, new_tokens, sessions.by_tenant)
            weight = tuning.URGENT_WEIGHT if top > priority else part
            candidate.cost.eviction = tuning.EVICTION_PRICE * lost * weight

    def _heat(self, candidate: Candidate) -> float:
        """Prices heat. A hot backend takes less bulk work, and other work avoids it."""
        backend, endpoint = candidate.deployment.backend, candidate.endpoint
        if self.queued.due_at < math.inf:
            return tuning.HEAT_PRICE * backend.heat
        load = max(
            backend.sequences / backend.cool_sequences, endpoint.prefill_share.per_s(self.now)
        )
        return float(load >= 1 - backend.heat)

    def _preemptible(self, candidate: Candidate) -> list[Sequence]:
        """Returns the requests that could be preempted, newest first, since those lose the least.

        A request that is already decoding is worth preempting only to free a slot or to speed up
        steps.
        """
        endpoint, target = candidate.endpoint, self.queued.latency_class
        is_crowded = candidate.rejection or candidate.cost.miss >= tuning.UNSURE_SLOT_PRICE
        pending, victims = endpoint.prefills.pending, []
        for sequence, priority in islice(reversed(endpoint.preemptible.items()), tuning.LOOKAHEAD):
            if isinstance(sequence, Lease) and sequence.may_be_prefilled(self.now):
                continue
            if (is_crowded or sequence in pending) and priority < target.priority:
                victims.append(sequence)
        return victims


def own_miss(queued: QueuedRequest, candidate: Candidate, sent_at: float) -> float:
    """Returns the chance that a request misses its target, by its first token or by its pace."""
    if queued.late:
        return 1.0
    prediction, tpot_s = candidate.prediction, queued.latency_class.tpot_s
    first = chance_late(queued.due_at - sent_at - prediction.ttft_s, prediction.margin_s)
    if not tpot_s or prediction.step_s < tpot_s * tuning.STEP_SHARE:
        return first
    if candidate.leg.role is Role.PREFILL:
        return first
    return max(first, chance_late(tpot_s - prediction.step_s, tpot_s * (1 - tuning.STEP_SHARE)))
