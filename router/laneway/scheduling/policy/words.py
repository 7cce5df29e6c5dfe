"""Puts a candidate's cost into words, for `explain` and `why`."""

import math

from laneway.scheduling.state.placement import Candidate, Cost, Rejection
from laneway.scheduling.state.queued import QueuedRequest

#: What it says of an endpoint that each term is the one that decides.
_MEANINGS = {
    "miss": "might miss the target",
    "harm": "would make a running stream late",
    "headroom": "is kept clear for more urgent work",
    "eviction": "would evict a session that is in use",
    "move": "would prefill again what is cached elsewhere, and still be late",
    "memory": "has less free memory",
    "heat": "is hot",
    "rate_limit": "is saving its rate limit for a burst",
    "spill": "is only for spills",
    "dollars": "costs more",
    "preemption": "would need preemption",
    "time": "is slower",
}


def why_lost(candidate: Candidate, chosen: Candidate | None) -> str:
    """Names the term by which a candidate was dearest beside the chosen one."""
    if not chosen or candidate.rejection:
        return why_waiting(candidate)
    term = max(_MEANINGS, key=lambda t: getattr(candidate.cost, t) - getattr(chosen.cost, t))
    return _MEANINGS[term] if candidate.total > chosen.total else "is no better"


def why_waiting(candidate: Candidate) -> str:
    """Names what kept a candidate from taking a request. A miss is no reason to wait."""
    if candidate.rejection is Rejection.DOWN and (cause := candidate.endpoint.down_reason):
        return f"is down ({cause})"
    if candidate.rejection:
        return str(candidate.rejection.value)
    return _MEANINGS[max(list(_MEANINGS)[1:], key=lambda term: getattr(candidate.cost, term))]


def spell_out(cost: Cost) -> str:
    """Returns a cost and its terms, as in "cost 0.042 = spill 0.030 + time 0.012"."""
    terms = [f"{name} {value:.3f}" for name, value in cost.terms() if value >= 0.0005]
    return f"cost {cost.total():.3f}" + (f" = {' + '.join(terms)}" if terms else "")


def reason_for(queued: QueuedRequest, chosen: Candidate, is_overdue: bool) -> str:
    if is_overdue:
        reason = "could wait no longer"
    elif queued.due_at == math.inf:
        reason = "fills spare capacity"
    elif chosen.cost.miss >= 0.5:
        reason = "likely to be late, and waiting would not help"
    else:
        reason = "spilled to keep its target" if chosen.spill else "expected to keep its target"
    if chosen.endpoint.rank is not None:
        reason += f", on rank {chosen.endpoint.rank}"
    if reloaded := chosen.prediction.reloaded_tokens:
        reason += f", reloading {reloaded} tokens from host memory"
    return reason
