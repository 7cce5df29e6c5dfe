"""Puts the scheduler's judgement of each deployment into words."""

from laneway.core.events import Candidate, Explanation
from laneway.core.request import Call
from laneway.fleet.registry import Fleet
from laneway.policy.classify import Verdict
from laneway.scheduling.choice import Choice, Hold, Refuse, Send
from laneway.scheduling.lane import Lane
from laneway.scheduling.placement import Objection, Offer
from laneway.scheduling.ranking import Rank, ranks, why_worse
from laneway.scheduling.ticket import Ticket


def explain(
    call: Call, verdict: Verdict, ticket: Ticket, fitting: Lane, fleet: Fleet, now: float
) -> Explanation:
    """Explains a ticket. `fitting` was its lane before its tenant's budget narrowed that."""
    ticket, offers, choice = fleet.scheduler.explain(ticket, now)
    ranked = ranks([offer for offer in offers if offer.is_willing], ticket, now)
    by_deployment, candidates = {offer.deployment: offer for offer in offers}, []
    for deployment in fleet.deployments(ticket.model):
        name, hardware = deployment.backend.name, deployment.hardware
        if offer := by_deployment.get(deployment):
            figures = (
                offer.forecast.ttft_s,
                offer.dollars,
                offer.forecast.cached_tokens,
                offer.move_s,
            )
            candidates.append(Candidate(name, hardware, _verdict(offer, choice, ranked), *figures))
        elif deployment in fitting.deployments:
            reason = "costs more than the tenant's budget has left"
            candidates.append(Candidate(name, hardware, reason))
        else:
            reason = fleet.why_closed(deployment, call.request.features, verdict, call.tuned)
            candidates.append(Candidate(name, hardware, reason or "has too small a context"))
    match choice:
        case Send(offer, reason):
            chosen = offer.deployment.backend.name
        case Refuse(error) if ticket.has_next_model:
            raise error
        case Refuse(error):
            chosen, reason = "", f"it would be refused: {error}"
        case Hold.PAUSE:
            chosen, reason = "", "its session would wait for room in an engine's KV memory"
        case _:
            chosen, reason = "", "it would wait in the gateway's queue"
    if ahead := fleet.scheduler.queue.count[verdict.latency_class]:
        reason += f"; {ahead} of its class are waiting, and would go first"
    return Explanation(
        verdict.latency_class, verdict.reason, chosen, reason, candidates, ticket.model
    )


def _verdict(offer: Offer, choice: Choice, ranked: dict[Offer, Rank]) -> str:
    chosen = choice.offer if isinstance(choice, Send) else None
    if offer is chosen:
        stopped = len(offer.victims)
        return f"chosen, by preempting {stopped} bulk requests" if stopped else "chosen"
    if offer.objection is Objection.DOWN:
        return f"is down ({offer.deployment.backend.down_reason})"
    if not offer.is_willing:
        return str(offer.objection.value)
    if choice is Hold.PAUSE:
        return "has no room for its session"
    if chosen not in ranked:
        return "could take it, but there is time to wait for a better one"
    return why_worse(ranked[offer], ranked[chosen])
