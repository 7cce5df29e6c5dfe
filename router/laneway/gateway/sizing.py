"""How much of a backend a request takes, and how much work will be arriving a while from now."""

import math

from laneway.scheduling import tuning
from laneway.scheduling.state.backend import Deployment, Role

# vLLM's usual number of sequences, and the KV cache of a 70B model on four H100s.
USUAL_SLOTS, USUAL_CACHE_TOKENS = 256, 400_000
# The most of a `tpot` that a step may take, and the least share of its time that is left for work.
PACE_SHARE, MIN_HEADROOM = 0.9, 0.2
# A trend is the gap between averages over these times, once it has been watched for a while.
RECENT_S, EARLIER_S, MIN_WATCHED_S = 30.0, 120.0, 10.0
# It is followed to at most this many times the recent rate.
MAX_GROWTH = 2.0


def backend_seconds(
    deployment: Deployment,
    role: Role,
    prompt_tokens: float,
    reply_tokens: float,
    tpot_s: float | None,
) -> float:
    """Returns a request's share of a backend as full as its slots, cache and target allow."""
    endpoint = deployment.legs[0].endpoint
    speed, size = endpoint.speeds[deployment.model], endpoint.memory.size
    base_s, context_tokens = speed.base_s, prompt_tokens + reply_tokens / 2
    own_s = 0.0 if role is Role.DECODE else prompt_tokens * speed.token_s
    if role is Role.PREFILL:
        return own_s / len(deployment.legs)
    own_s += reply_tokens * (speed.step_s(1, context_tokens) - base_s)
    cache_tokens = size * tuning.KV_CEILING if size < math.inf else USUAL_CACHE_TOKENS
    batch = max(1.0, min(endpoint.slots, USUAL_SLOTS, cache_tokens / max(1.0, context_tokens)))
    # To keep a pace, it must take a step, and so pay a step's base, at least that often.
    headroom = max(MIN_HEADROOM, 1 - base_s / (PACE_SHARE * tpot_s)) if tpot_s else 1
    return max(own_s + reply_tokens * base_s / batch, own_s / headroom) / len(deployment.legs)


class Trend:
    """A rate, from two averages that forget at different speeds. Their gap is its slope."""

    def __init__(self, now: float) -> None:
        self._started_at = self._at = now
        self._recent = self._earlier = 0.0

    def add(self, amount: float, now: float) -> None:
        self._recent = self._recent * math.exp((self._at - now) / RECENT_S) + amount
        self._earlier = self._earlier * math.exp((self._at - now) / EARLIER_S) + amount
        self._at = now

    def rate(self, lead_s: float, now: float) -> float:
        """Returns what it will be after `lead_s` if it is rising; otherwise what it is."""
        self.add(0.0, now)
        watched_s = max(MIN_WATCHED_S, now - self._started_at)
        recent, earlier = (
            total / (memory_s * -math.expm1(-watched_s / memory_s))
            for total, memory_s in (
                (self._recent, RECENT_S),
                (self._earlier, EARLIER_S),
            )
        )
        slope = max(0.0, recent - earlier) / (EARLIER_S - RECENT_S)
        return min(MAX_GROWTH * recent, recent + slope * (RECENT_S + lead_s))
