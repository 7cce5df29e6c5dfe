"""Picks a request's cheapest option, which is either an endpoint or waiting."""

import math
from itertools import repeat

from msgspec import Struct
from msgspec.structs import replace

from laneway.core.durations import rough_duration
from laneway.core.errors import GatewayError, Overloaded, Unavailable
from laneway.scheduling import tuning
from laneway.scheduling.policy.cost import Pricing, own_miss
from laneway.scheduling.policy.shortlist import shortlist
from laneway.scheduling.predict.usage import estimate, too_large
from laneway.scheduling.state.backend import Leg, Role
from laneway.scheduling.state.placement import CLOSED, Candidate, Cost, Rejection
from laneway.scheduling.state.queued import QueuedRequest


class Choice(Struct):
    """The decision for one request: send it, refuse it or let it wait."""

    #: From the cheapest. Those that cannot take the request come last.
    candidates: list[Candidate]
    #: What waiting would cost. If `chosen` and `refusal` are None, the request waits.
    wait: Cost
    chosen: Candidate | None = None
    refusal: GatewayError | None = None
    #: Whether no endpoint can meet the request's target any more.
    is_late: bool = False
    waits_for_memory: bool = False

    @property
    def is_forced(self) -> bool:
        """Whether the request may wait no longer, whatever it delays."""
        return self.wait.wait == math.inf


def choose(pricing: Pricing, stuck_s: float) -> Choice:
    """Decides what to do with a request now. `stuck_s` is how long its queue has not moved."""
    queued, now = pricing.queued, pricing.now
    candidates = _candidates(pricing)
    best = candidates[0]
    if best.total < tuning.DOLLARS_PRICE and not best.rejection:
        return Choice(candidates, Cost(), best)
    open_ = [each for each in candidates if each.rejection not in CLOSED]
    is_late = queued.has_deadline and not any(_may_be_on_time(queued, e, now) for e in candidates)
    if not open_:
        refusal = None if queued.has_deadline and not is_late else _refusal(queued, candidates, now)
        return Choice(candidates, Cost(), None, None if is_late else refusal, is_late)
    waits_for_memory = queued.waits_for_memory or (
        min(each.cost.eviction for each in open_) > tuning.WAIT_PRICE
    )
    wait = _cost_of_waiting(pricing, candidates, stuck_s, waits_for_memory)
    if not best.rejection and best.total <= wait.total():
        return Choice(candidates, wait, best)
    return Choice(candidates, wait, None, None, is_late, waits_for_memory)


def explain(pricing: Pricing) -> Choice:
    """Decides as `choose` does, and also prices the candidates that `choose` skipped."""
    queued, choice = pricing.queued, choose(pricing, 0.0)
    priced = {each.leg for each in choice.candidates}
    for spill, tier in queued.eligible.tiers:
        legs = (leg for leg in tier if leg not in priced)
        choice.candidates += [pricing.candidate(leg, spill) for leg in legs]
    _price_dollars(queued, choice.candidates)
    choice.wait = _cost_of_waiting(pricing, choice.candidates, 0.0, choice.waits_for_memory)
    return choice


def is_overdue(pricing: Pricing, stuck_s: float) -> bool:
    """Whether a request must go now, whatever that delays."""
    return _waited_share(pricing, stuck_s, pricing.queued.longest_wait_s) >= 1


def _candidates(pricing: Pricing) -> list[Candidate]:
    queued, session = pricing.queued, pricing.session
    home = session.home if session and session.home.deployment in queued.eligible else None
    candidates: list[Candidate] = []
    for spill, tier in queued.eligible.tiers:
        if spill and _needs_no_spill(queued, candidates, home):
            break
        is_large = len(tier) > tuning.SHORTLIST
        legs = shortlist(tier, _legs_at(home), pricing.start) if is_large else tier
        priced = list(map(pricing.candidate, legs, repeat(spill)))
        if is_large and all(each.rejection in CLOSED for each in priced):
            up = (leg for leg in tier if not leg.endpoint.down_reason)
            priced = [pricing.candidate(leg, spill) for leg in up] or priced
        candidates += priced
        if queued.eligible.has_prices:
            _price_dollars(queued, candidates)
    if home and home.endpoint.memory.host.size:
        _price_moves(candidates, home, pricing.now)
    if home and queued.is_rollout and not is_overdue(pricing, 0.0):
        _pin(candidates, home)
    if len(candidates) > 1:
        candidates.sort(key=lambda each: (bool(each.rejection), each.total))
    return candidates


def _needs_no_spill(queued: QueuedRequest, preferred: list[Candidate], home: Leg | None) -> bool:
    if queued.due_at == math.inf:  # Work with no target spills only if it must.
        return any(each.rejection not in CLOSED for each in preferred)
    if home and all(each.endpoint is not home.endpoint for each in preferred):
        return False
    return any(each.total < tuning.SPILL_PRICE and not each.rejection for each in preferred)


def _legs_at(home: Leg | None) -> list[Leg]:
    if home and home.deployment.takes_transfers:
        return [home, home.in_role(Role.DECODE)]
    return [home] if home else []


def _price_dollars(queued: QueuedRequest, candidates: list[Candidate]) -> None:
    """Prices each candidate's dollars as a share of the most expensive candidate's."""
    dearest = max((each.dollars for each in candidates if each.rejection not in CLOSED), default=0)
    # In a class that picks the fastest, dollars only break ties.
    price = tuning.DOLLARS_PRICE / (100 if queued.latency_class.pick == "fastest" else 1)
    for each in candidates if dearest else ():
        each.cost.dollars = price * each.dollars / dearest
        each.total = each.cost.total()


def _price_moves(candidates: list[Candidate], home: Leg, now: float) -> None:
    """Adds a cost for moving a session off its cached prefix when it would be late anyway.

    The new prefill would delay later turns, which no running stream's deadline shows. This applies
    only to engines with a host memory tier. Elsewhere, the cost of evictions already discourages
    such a move.
    """
    at_home = next((each for each in candidates if each.endpoint is home.endpoint), None)
    if not at_home or at_home.rejection in CLOSED:
        return
    cached_share = at_home.prediction.cached_tokens / at_home.prediction.prompt_tokens
    for each in candidates:
        lost = cached_share - each.prediction.cached_tokens / each.prediction.prompt_tokens
        if each.cost.miss and lost > 0 and each.speed.shares_device:
            busy = each.endpoint.prefill_share.per_s(now)
            each.cost.move = tuning.EVICTION_PRICE * busy * lost * each.cost.miss
            each.total = each.cost.total()


def _pin(candidates: list[Candidate], home: Leg) -> None:
    """Keeps a rollout on the engine that has its version of the weights, while that can serve."""
    if any(each.endpoint is home.endpoint and each.rejection not in CLOSED for each in candidates):
        for each in candidates:
            if each.endpoint is not home.endpoint:
                each.rejection = each.rejection or Rejection.PINNED


def _may_be_on_time(queued: QueuedRequest, candidate: Candidate, now: float) -> bool:
    if candidate.rejection in (Rejection.DOWN, Rejection.PINNED):
        return False
    wait_s = candidate.clears_in_s if candidate.rejection is Rejection.BUDGET else 0.0
    return own_miss(queued, candidate, now + wait_s) < 1


def _cost_of_waiting(
    pricing: Pricing, candidates: list[Candidate], stuck_s: float, for_memory: bool
) -> Cost:
    """Prices waiting. It counts as a missed target, unless an endpoint will be free in time."""
    queued, now = pricing.queued, pricing.now
    longest_s = queued.wait_limit_s(for_memory or queued.waits_for_memory)
    if (left := 1 - _waited_share(pricing, stuck_s, longest_s)) <= 0:
        return Cost(wait=math.inf)
    best = Cost(miss=float(queued.due_at < math.inf), wait=tuning.WAIT_PRICE / left)
    for each in candidates if queued.has_deadline else ():
        if 0 < each.clears_in_s < math.inf and each.rejection is not Rejection.PINNED:
            later = replace(each.cost, harm=0.0, headroom=0.0, preemption=0.0)
            # The prompts ahead of it will have been prefilled meanwhile.
            delay_s = max(tuning.TICK_S, each.clears_in_s - each.prediction.backlog_s)
            later.miss = own_miss(queued, each, now + delay_s * tuning.WAIT_OVERRUN)
            later.wait = tuning.SPILL_PRICE * delay_s / (queued.due_at - queued.arrived_at)
            best = min(best, later, key=Cost.total)
    return best


def _waited_share(pricing: Pricing, stuck_s: float, longest_s: float) -> float:
    """Returns the share of its longest allowed wait that a request has used."""
    queued = pricing.queued
    if not queued.has_deadline and pricing.demand.is_owed(queued):
        return 1.0
    share = (pricing.now - queued.arrived_at) / longest_s if longest_s else 1.0
    return max(share, stuck_s / tuning.MAX_STANDSTILL_S) if queued.due_at == math.inf else share


def _refusal(queued: QueuedRequest, candidates: list[Candidate], now: float) -> GatewayError | None:
    """Returns the error for a request whose backends are all down or out of budget, or None if it
    is to wait for them."""
    down = {
        each.rejecting.deployment.backend: each.rejecting.endpoint.down_reason
        for each in candidates
        if each.rejection is Rejection.DOWN
    }
    limited = (each for each in candidates if each.rejection is Rejection.BUDGET)
    soonest = min(limited, key=lambda each: each.clears_in_s, default=None)
    error: GatewayError
    waited_s = now - queued.arrived_at
    if soonest and (soonest_s := soonest.clears_in_s) < math.inf:
        may_wait = waited_s + soonest_s <= queued.longest_wait_s
        cause = _limit_reached(queued, soonest.rejecting, now)
        error = Overloaded(
            f"{cause}; there is room in {rough_duration(soonest_s)}", retry_after_s=soonest_s
        )
    elif down:
        may_wait, longest_s = not queued.late, queued.latency_class.max_wait_s
        if any(each.is_paused for each in down):
            may_wait |= waited_s < (tuning.MAX_RESUME_WAIT_S if longest_s is None else longest_s)
        causes = ", ".join(f"{each.name} ({why})" for each, why in down.items())
        cause = f"no backend that may serve this {queued.class_name} request is up: {causes}"
        error = Unavailable(cause, retry_after_s=2)
    else:
        may_wait, error = False, too_large(queued, "its backends' limits allow")
    return None if may_wait and not (queued.fallback or queued.has_next_model) else error


def _limit_reached(queued: QueuedRequest, candidate: Candidate, now: float) -> str:
    """Names the limit that rejects a candidate. Its size is not the caller's business."""
    deployment, prediction = candidate.deployment, candidate.prediction
    amount = estimate(queued, deployment, prediction.prompt_tokens, prediction.cached_tokens)
    budget = deployment.budget
    wait_s, meter = budget.longest_wait(amount, now)
    if not meter:  # What is left may be kept for more urgent classes.
        wait_s, meter = budget.longest_wait(amount, now, tuning.LOWER_CLASS_RESERVE)
    is_paused = budget.provider.paused_until - now >= wait_s
    limit = meter.name if meter and meter.name and not is_paused else "the provider's rate limit"
    return f"backend {deployment.backend.name} has no room under {limit}"
