"""Puts the scheduler's judgement of each deployment into words."""

from collections.abc import Iterator

from laneway.core import events
from laneway.core.events import Explanation
from laneway.core.request import Call
from laneway.fleet.registry import Fleet
from laneway.policy.classify import Verdict
from laneway.scheduling.policy.choice import Choice
from laneway.scheduling.policy.words import ONLY_PREFILLS, reason_for, spell_out, why_lost
from laneway.scheduling.state.backend import Deployment
from laneway.scheduling.state.eligible import Eligible
from laneway.scheduling.state.placement import Candidate
from laneway.scheduling.state.queued import QueuedRequest


def explain(
    call: Call, verdict: Verdict, queued: QueuedRequest, fitting: Eligible, fleet: Fleet, now: float
) -> Explanation:
    """Explains a request. `fitting` were eligible before its tenant's budget was counted."""
    choice = fleet.scheduler.explain(queued, now)
    priced, rows = {each.deployment: each for each in reversed(choice.candidates)}, []
    session = fleet.scheduler.sessions.find(queued.session, queued.prefixes)
    home = priced.get(session.home.deployment) if session else None
    for deployment in fleet.deployments(queued.model):
        name, hardware = deployment.backend.name, deployment.hardware
        if candidate := priced.get(deployment):
            prediction = candidate.prediction
            move_s = _move_s(candidate, home) if home and home is not candidate else None
            figures = prediction.ttft_s, candidate.dollars, prediction.cached_tokens, move_s
            words = " ".join([_verdict(candidate, choice), *_details(candidate)])
            rows.append(events.Candidate(name, hardware, words, *figures))
            continue
        if deployment in queued.eligible:
            reason = _part_in_disaggregation(deployment, choice)
        elif deployment in fitting.deployments:
            reason = "would charge more than is left of the tenant's budget"
        else:
            reason = fleet.why_closed(deployment, call.request.features, verdict, call.tuned)
        words = f"It {reason or 'has too short a context length for the request'}."
        rows.append(events.Candidate(name, hardware, " ".join([words, *_role(deployment)])))
    chosen = choice.chosen.deployment.backend.name if choice.chosen else ""
    if choice.chosen:
        reason = reason_for(queued, choice.chosen, choice.is_forced)
    elif choice.refusal and queued.has_next_model:
        raise choice.refusal
    elif choice.refusal:
        reason = f"the request would be refused: {choice.refusal}"
    else:
        where = "for room in an engine's KV cache" if choice.waits_for_memory else "in the queue"
        reason = f"the request would wait {where}"
        reason += f", at a cost of {spell_out(choice.wait)}" if choice.wait.total() else ""
    if ahead := fleet.scheduler.queue.count[verdict.latency_class]:
        reason += f"; the {ahead} waiting in its class would go first"
    return Explanation(verdict.latency_class, verdict.reason, chosen, reason, rows, queued.model)


def _verdict(candidate: Candidate, choice: Choice) -> str:
    if candidate is not choice.chosen:
        words = why_lost(candidate, choice.chosen)
    elif stopped := len(candidate.victims):
        words = f"is chosen, and would preempt {stopped} of its less urgent requests"
    else:
        words = "is chosen"
    cost = "" if candidate.rejection else f" Its cost is {spell_out(candidate.cost)}."
    return f"It {words}.{cost}"


def _details(candidate: Candidate) -> Iterator[str]:
    """Yields a sentence each on a candidate's role, rank and cache tiers, where it has any."""
    yield from _role(candidate.deployment)
    if (rank := candidate.endpoint.rank) is not None:
        ranks = len(candidate.deployment.backend.endpoints)
        yield f"Rank {rank} is the best of its {ranks} data-parallel ranks."
    prediction = candidate.prediction
    if cached := prediction.cached_tokens:
        on_host = prediction.reloaded_tokens
        tiers = f"{cached - on_host:,} in device memory and {on_host:,} in host memory"
        yield f"It should have {cached:,} prompt tokens cached{f', {tiers}' if on_host else ''}."


def _role(deployment: Deployment) -> list[str]:
    role = "both prefill and decode" if deployment.role == "both" else deployment.role
    return [f"Its role is {role}."] if role else []


def _part_in_disaggregation(deployment: Deployment, choice: Choice) -> str:
    """Describes a deployment that is open to the request, and could not write its reply."""
    if not deployment.prefills_for_others:
        return "has no compatible prefill engine"
    prefill = choice.chosen and choice.chosen.prefill
    is_chosen = prefill and prefill.deployment is deployment
    return "is chosen for the prefill" if is_chosen else ONLY_PREFILLS


def _move_s(candidate: Candidate, home: Candidate) -> float:
    """Returns the time that leaving a session's cache adds to this request and those it stalls."""

    def to_all_s(each: Candidate) -> float:
        stalled = each.endpoint.sequences if "owned" in each.deployment.tags else 0
        return each.prediction.ttft_s + each.prediction.prefill_s * stalled

    return to_all_s(candidate) - to_all_s(home)
