"""Predicts a request's own times: its first token, and each one after it."""

import math

from laneway.scheduling import tuning
from laneway.scheduling.state.backend import Leg
from laneway.scheduling.state.endpoint import Endpoint
from laneway.scheduling.state.placement import Prediction
from laneway.scheduling.state.queued import QueuedRequest
from laneway.scheduling.state.sequence import Sequence
from laneway.scheduling.state.sessions import Session


def predict(
    queued: QueuedRequest,
    session: Session | None,
    leg: Leg,
    now: float,
    without: tuple[Sequence, ...] = (),
) -> Prediction:
    """Predicts a request that is sent now, with the requests in `without` preempted."""
    deployment, endpoint, _ = leg
    speed, tokens = (
        endpoint.speeds[deployment.model],
        deployment.tokens.in_prompt(queued.prompt_bytes),
    )
    cached = reloaded = 0
    if queued.prefixes or session:
        cached, reloaded = _cached_tokens(queued, session, endpoint, tokens)
    sequences, context, backlog_s = queued.choice_count, tokens, endpoint.prefills.backlog_s(now)
    for victim in without:
        sequences -= victim.choice_count
        context -= victim.prompt_tokens
        left_s = backlog_s - endpoint.prefills.pending.get(victim, 0.0)
        # The step that is under way cannot be stopped.
        backlog_s = max(left_s, min(backlog_s, speed.chunk_tokens * speed.token_s / 2))
    if speed.in_lockstep:  # A sibling's step must end first. Its later steps run beside this one's.
        for each in endpoint.siblings:
            beside_s = min(each.prefills.backlog_s(now), speed.chunk_tokens * speed.token_s)
            backlog_s = max(backlog_s, beside_s)
    if endpoint.foreign_waiting:
        backlog_s += endpoint.foreign_waiting * speed.prefill_s(tuning.MIN_SESSION_TOKENS, 0)
    step_s, steps = endpoint.step_s(speed, sequences, context), 1
    if speed.shares_device:
        steps = math.ceil((tokens - cached) / speed.chunk_tokens)
    prefill_s = speed.prefill_s(tokens - cached, cached)
    terms = speed.first_token_terms(tokens, prefill_s, backlog_s, reloaded)
    known_s = (steps + bool(endpoint.sequences)) * step_s
    ttft_s = speed.first_token_s(terms) + known_s
    margin_s = speed.margin_s(ttft_s)
    times = ttft_s, margin_s, step_s, backlog_s, prefill_s
    return Prediction(tokens, cached, *times, steps, terms, known_s, reloaded)


def chance_late(spare_s: float, margin_s: float) -> float:
    """Returns the chance of a miss, for something that is expected `spare_s` before its deadline.

    The error is taken to be within the margin, and likeliest to be none.
    """
    if spare_s >= margin_s:
        return 0.0
    tail = max(0.0, 1 - abs(spare_s) / margin_s) ** 2 / 2
    return tail if spare_s > 0 else 1 - tail


def _cached_tokens(
    queued: QueuedRequest, session: Session | None, endpoint: Endpoint, tokens: int
) -> tuple[int, int]:
    """Returns the tokens that are cached, and those of them that are only in host memory."""
    cached_bytes, host_bytes = endpoint.memory.match(queued.prefixes)
    if session and session.home.endpoint is endpoint and cached_bytes == session.blocked_bytes:
        cached_bytes = session.prompt_bytes  # The end of its last prompt is there too.
    size = max(1, queued.prompt_bytes)
    return min(tokens - 1, tokens * cached_bytes // size), tokens * host_bytes // size
