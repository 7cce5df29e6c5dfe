"""Puts the scheduler's judgement of each backend into words."""

from laneway.core.events import Candidate, Explanation
from laneway.fleet.registry import Fleet
from laneway.scheduling.choice import Refuse, Send
from laneway.scheduling.cooling import SHUNNED_HEAT
from laneway.scheduling.placement import Objection, Offer
from laneway.scheduling.scheduler import Scheduler
from laneway.serving.intake import Accepted


def explain(accepted: Accepted, fleet: Fleet, scheduler: Scheduler, now: float) -> Explanation:
    request, verdict, tuned = accepted.call.request, accepted.verdict, accepted.call.tuned
    offers, outcome = scheduler.explain(accepted.ticket, now)
    by_name = {offer.forecast.ledger.name: offer for offer in offers}
    sent = outcome if isinstance(outcome, Send) else None
    if sent:
        by_name[sent.offer.forecast.ledger.name] = sent.offer
    candidates, open_to_it = [], set(fleet.lane(request, verdict, tuned).backends)
    for backend in fleet.serving(request.model):
        name, hardware = backend.name, backend.settings.hardware
        if offer := by_name.get(name):
            plan = offer.forecast
            figures = plan.ttft_s, offer.dollars, round(plan.cached_tokens)
            candidates.append(Candidate(name, hardware, _judgement(offer, sent), *figures))
        else:
            reason = "costs more than the tenant's budget has left"
            if accepted.can_afford(backend.settings.price) or name not in open_to_it:
                reason = fleet.why_closed(backend, request, verdict, tuned)
            candidates.append(Candidate(name, hardware, reason))
    match outcome:
        case Send(offer, reason):
            chosen = offer.forecast.ledger.name
        case Refuse(error):
            chosen, reason = "", f"it would be refused: {error}"
        case _:
            chosen, reason = "", "it would wait in the gateway's queue"
    if ahead := scheduler.queued(verdict.latency_class):
        reason += f"; {ahead} of its class are waiting, and would go first"
    return Explanation(verdict.latency_class, verdict.reason, chosen, reason, candidates)


def _judgement(offer: Offer, sent: Send | None) -> str:
    if offer.objection is Objection.DOWN:
        return f"is down ({offer.forecast.ledger.down_reason})"
    if offer.objection is not Objection.NONE and not (sent and sent.offer is offer):
        return str(offer.objection.value)
    if sent is None:
        return "could take it, but there is time to wait for a better one"
    best = sent.offer
    if offer is best:
        stopped = len(offer.forecast.victims)
        return f"chosen, by preempting {stopped} bulk requests" if stopped else "chosen"
    reasons = (
        (offer.risky > best.risky, "has too little margin"),
        (
            offer.forecast.ledger.cooling.heat >= SHUNNED_HEAT > best.forecast.ledger.cooling.heat,
            "is hot",
        ),
        (offer.scarcity > best.scarcity, "is saving its allowance for a burst"),
        (offer.spill > best.spill, "is only for spills"),
        (offer.dollars > best.dollars, "costs more"),
        (
            offer.forecast.ttft_s <= best.forecast.ttft_s
            and offer.displacement > best.displacement,
            "would slow more bulk work",
        ),
        (bool(offer.forecast.victims) > bool(best.forecast.victims), "would need preemption"),
    )
    return next((words for applies, words in reasons if applies), "is no better")
