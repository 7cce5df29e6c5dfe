"""Predicts what a request would do to the others on its endpoint."""

import math
from typing import NamedTuple

from laneway.scheduling import tuning
from laneway.scheduling.predict.first_token import chance_late
from laneway.scheduling.state.endpoint import Endpoint
from laneway.scheduling.state.placement import Candidate, Prediction
from laneway.scheduling.state.queued import QueuedRequest


class Misses(NamedTuple):
    """How many more streams would be late, and how long it would take for none to be."""

    own_class: float = 0.0
    more_urgent: float = 0.0
    clears_in_s: float = 0.0


def streams_made_late(
    endpoint: Endpoint, prediction: Prediction, rank: int, slack_s: float, now: float
) -> Misses:
    """Counts the streams of at least this rank that a prefill would make late.

    Streams of a higher rank must also keep `slack_s` of slack.
    """
    backlog_s, step_s, margin_s = prediction.backlog_s, prediction.step_s, prediction.margin_s / 2
    stall_s = backlog_s + prediction.prefill_s + prediction.steps * step_s
    own = urgent = clears_in_s = 0.0
    limit = now + stall_s + slack_s + margin_s
    for other, due_at, tpot_s in endpoint.deadlines.before(limit, rank, now):
        # Each step of the prefill still gives every stream a token, and so a later deadline.
        spare_s = due_at - now + prediction.steps * tpot_s - stall_s - step_s
        if other > rank:
            urgent += chance_late(spare_s := spare_s - slack_s, margin_s)
        else:
            before = chance_late(due_at - now + tpot_s - backlog_s, margin_s) if backlog_s else 0.0
            own += max(0.0, chance_late(spare_s, margin_s) - before)
        if (short_s := margin_s - spare_s) > 0:  # A stream gains `tpot_s` with every step.
            gain = tpot_s / step_s - 1
            clears_in_s = max(clears_in_s, backlog_s + short_s / gain if gain > 0 else math.inf)
    return Misses(own, urgent, clears_in_s)


def delay_to_later_prompts(candidate: Candidate, tpot_s: float | None, now: float) -> float:
    """Returns the total delay that a prefill would add to later prompts.

    As in any queue, the delay grows without limit as the device's spare time runs out. Both
    prefills and decoding steps use up that time.
    """
    endpoint, prediction = candidate.endpoint, candidate.prediction
    busy = endpoint.prefill_share.per_s(now)
    if tpot_s and endpoint.streams:
        busy += prediction.step_s / tpot_s
    return prediction.prefill_s * busy / max(tuning.NOISE_SHARE, 1 - busy)


def unshared_tokens(queued: QueuedRequest, endpoint: Endpoint, prediction: Prediction) -> float:
    """Returns the prompt's tokens that no running sequence holds already."""
    if not prediction.cached_tokens:
        return prediction.prompt_tokens
    held_share = endpoint.memory.running_bytes(queued.prefixes) / queued.prompt_bytes
    return prediction.prompt_tokens * (1 - held_share)


def time_lost_to_evictions(
    candidate: Candidate, ttft_s: float, idle_before: float, now: float
) -> float:
    """Returns how many active sessions a prompt would evict, weighted by the cost of each.

    A session that must be prefilled again is weighted by the share of time that the engine spends
    on prefills. A session that stays in host memory costs nothing while its reload, including any
    wait, takes under half of `ttft_s`. A reload delays no stream.
    """
    endpoint, prediction, speed = candidate.endpoint, candidate.prediction, candidate.speed
    memory, sessions = endpoint.memory, endpoint.working_set
    needed = endpoint.used_tokens + prediction.prompt_tokens - prediction.cached_tokens
    off_device = lost = memory.wanted_among(needed + prediction.reloaded_tokens, idle_before)
    if not (off_device and speed.caches(prediction.prompt_tokens)):
        return 0.0
    if memory.host.size > memory.size:
        lost = min(lost, memory.host.wanted_among(needed, idle_before))
    tokens = max(tuning.MIN_SESSION_TOKENS, sessions.tokens / len(sessions))
    busy = endpoint.reload_share.per_s(now)
    reload_s = speed.reload_s(tokens) / (1 - busy) if busy < 1 else math.inf
    reloads = (off_device - lost) * busy * chance_late(ttft_s - reload_s, ttft_s / 2)
    return (lost * endpoint.prefill_share.per_s(now) + reloads) / tokens
