"""Puts a candidate's cost into words, for `explain` and `why`."""

import math

from laneway.scheduling.state.placement import Candidate, Cost, Rejection
from laneway.scheduling.state.queued import QueuedRequest

NOT_PREFERRED = "takes this class only when the preferred backends cannot"
ONLY_PREFILLS = "only prefills prompts for other engines"
#: What it says of an endpoint that each term is the one that decides.
_MEANINGS = {
    "miss": "might miss the latency target",
    "harm": "would make a running stream late",
    "headroom": "is keeping room for more urgent requests",
    "eviction": "would evict an active session from its KV cache",
    "move": "would prefill again what is cached elsewhere, and still be late",
    "memory": "has less free KV cache",
    "heat": "is running hot",
    "rate_limit": "is saving its rate limit for a burst",
    "transfer": "has recently failed KV cache transfers",
    "spill": NOT_PREFERRED,
    "dollars": "charges more per token",
    "preemption": "would have to preempt running requests",
    "congestion": "has less time to spare for prefills",
    "time": "is predicted to be slower",
}


def why_lost(candidate: Candidate, chosen: Candidate | None) -> str:
    """Names the term by which a candidate was dearest beside the chosen one."""
    if not chosen or candidate.rejection:
        return why_waiting(candidate)
    term = max(_MEANINGS, key=lambda t: getattr(candidate.cost, t) - getattr(chosen.cost, t))
    words = (
        _MEANINGS[term]
        if candidate.total > chosen.total
        else "is no better than the chosen backend"
    )
    return words + _as_what(candidate, chosen)


def why_waiting(candidate: Candidate) -> str:
    """Names what kept a candidate from taking a request. A miss is no reason to wait."""
    if (part := candidate.rejecting) is not candidate:
        return f"needs a prefill on {part.deployment.backend.name}, which {why_waiting(part)}"
    if candidate.rejection is Rejection.DOWN and (cause := candidate.endpoint.down_reason):
        return f"is down ({cause})"
    if candidate.rejection:
        return str(candidate.rejection.value)
    term = max(list(_MEANINGS)[1:], key=lambda term: getattr(candidate.cost, term))
    return _MEANINGS[term] + _as_what(candidate, None)


def _as_what(candidate: Candidate, chosen: Candidate | None) -> str:
    """Tells apart the two ways in which one engine could serve a request."""
    if candidate.prefill:
        return f", if {candidate.prefill.deployment.backend.name} does the prefill"
    return ", if it does the prefill itself" if chosen and chosen.prefill else ""


def spell_out(cost: Cost) -> str:
    """Returns a cost and its terms, as in "0.042 = spill 0.030 + time 0.012"."""
    terms = [f"{name} {value:.3f}" for name, value in cost.terms() if value >= 0.0005]
    return f"{cost.total():.3f}" + (f" = {' + '.join(terms)}" if terms else "")


def reason_for(queued: QueuedRequest, chosen: Candidate, is_overdue: bool) -> str:
    """Says why a request goes to the chosen candidate."""
    if is_overdue:
        reason = "the request could wait no longer"
    elif queued.due_at == math.inf:
        reason = "the request has no latency target, so it uses spare capacity"
    elif chosen.cost.miss >= 0.5:
        reason = "the request is likely to be late, and waiting would not help"
    elif chosen.spill:
        reason = "this backend is not a preferred one, but is the best that should meet the target"
    else:
        reason = "this is the best backend that should meet the target"
    if chosen.endpoint.rank is not None:
        reason += f", on data-parallel rank {chosen.endpoint.rank}"
    if prefill := chosen.prefill:
        rank = "" if prefill.endpoint.rank is None else f"rank {prefill.endpoint.rank} of "
        reason += f", after a prefill on {rank}{prefill.deployment.backend.name}"
    if reloaded := chosen.prediction.reloaded_tokens:
        reason += f", reloading {reloaded} tokens from host memory"
    return reason
