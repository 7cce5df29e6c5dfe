"""Predicts a request's time to first token and its time per output token."""

import math

from msgspec.structs import replace

from laneway.scheduling import tuning
from laneway.scheduling.state.backend import Leg
from laneway.scheduling.state.endpoint import Endpoint
from laneway.scheduling.state.placement import Candidate, Prediction
from laneway.scheduling.state.queued import QueuedRequest
from laneway.scheduling.state.sequence import Sequence
from laneway.scheduling.state.sessions import Session
from laneway.scheduling.state.speed import Speed


def predict(
    queued: QueuedRequest,
    session: Session | None,
    leg: Leg,
    speed: Speed,
    now: float,
    without: tuple[Sequence, ...] = (),
) -> Prediction:
    """Predicts a request that is sent now, with the requests in `without` preempted."""
    deployment, endpoint, _ = leg
    tokens = deployment.tokens.in_prompt(queued.prompt_bytes, queued.media)
    if queued.media.size:  # Whatever its headers claim, an engine reads no more than its context.
        tokens = min(tokens, deployment.context_tokens or tokens)
    cached = reloaded = 0
    if queued.prefixes or session:
        cached, reloaded = _cached_tokens(queued, session, leg, tokens)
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


def after_prefill(
    whole: Prediction, prefill: Prediction, endpoint: Endpoint, speed: Speed
) -> Prediction:
    """Predicts a disaggregated request, from its prefill and its prediction on the decode engine.

    The decode engine parses the request as usual, and fetches only the tokens that it has not
    cached. It then takes one step, after any step that is under way.
    """
    terms = 1.0, whole.prompt_tokens - whole.cached_tokens, endpoint.transfers.tokens
    known_s = speed.latency_s(whole.prompt_tokens) + 2 * whole.step_s
    after_s = known_s + speed.transfer_s(terms) + max(0.0, whole.backlog_s - prefill.ttft_s)
    return replace(
        whole,
        ttft_s=prefill.ttft_s + after_s,
        margin_s=prefill.margin_s + speed.margin_s(after_s),
        prefill_s=0.0,
        steps=1,
        terms=terms,
        known_s=known_s,
    )


def chance_late(spare_s: float, margin_s: float) -> float:
    """Returns the chance of missing a deadline, for an event expected `spare_s` before it.

    The prediction's error is modelled as a triangular distribution within `margin_s`.
    """
    if spare_s >= margin_s:
        return 0.0
    tail = max(0.0, 1 - abs(spare_s) / margin_s) ** 2 / 2
    return tail if spare_s > 0 else 1 - tail


def chance_of_falling_behind(queued: QueuedRequest, candidate: Candidate, now: float) -> float:
    """Returns the chance that the endpoint's recent rate of prefills would make a stream late.

    The stream is late if its reply lasts longer than its slack. Reply lengths are modelled as
    exponential.
    """
    prediction, tpot_s = candidate.prediction, queued.latency_class.tpot_s or math.inf
    if candidate.deployment.prefills_for_others:  # It keeps time in hand for those.
        tpot_s *= tuning.STEP_SHARE
    free_share = max(tuning.NOISE_SHARE, 1 - candidate.endpoint.prefill_share.per_s(now))
    if (lost_s := prediction.step_s / free_share - tpot_s) <= 0:
        return 0.0
    tokens = max(0.0, queued.due_at - now - prediction.ttft_s) / lost_s
    is_too_short = queued.max_tokens and tokens >= queued.max_tokens
    return 0.0 if is_too_short else math.exp(-tokens / candidate.deployment.reply_length.tokens)


def _cached_tokens(
    queued: QueuedRequest, session: Session | None, leg: Leg, tokens: int
) -> tuple[int, int]:
    """Returns the tokens that are cached, and those of them that are only in host memory."""
    deployment, endpoint, _ = leg
    cached_bytes, host_bytes = endpoint.memory.match(queued.prefixes)
    if session and session.home.endpoint is endpoint and cached_bytes == session.blocked_bytes:
        cached_bytes = session.prompt_bytes  # The end of its last prompt is there too.
    if queued.media.size:  # A byte of its media is not worth as many tokens as a byte of text.
        cached, on_device = (
            min(tokens - 1, end and deployment.tokens.in_prompt(end, queued.media.up_to(end)))
            for end in (cached_bytes, cached_bytes - host_bytes)
        )
        return cached, cached - on_device
    size = max(1, queued.prompt_bytes)
    return min(tokens - 1, tokens * cached_bytes // size), tokens * host_bytes // size
