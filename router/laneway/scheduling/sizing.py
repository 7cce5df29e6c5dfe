"""How much of a backend a request takes, and how much work will be arriving a while from now."""

import math

from laneway.scheduling import tuning
from laneway.scheduling.deployment import Deployment


def backend_seconds(
    deployment: Deployment, prompt_tokens: float, reply_tokens: float, tpot_s: float | None
) -> float:
    """Returns a request's share of a backend as full as its slots, cache and target allow."""
    latency, capacity = deployment.latency, deployment.backend.capacity
    base_s, context_tokens = latency.step_base_s, prompt_tokens + reply_tokens / 2
    own_s = prompt_tokens * latency.prefill_s_per_token
    own_s += reply_tokens * (latency.step_s(1, context_tokens) - base_s)
    fitting = capacity.likely_cache_tokens / max(1.0, context_tokens)
    batch = max(1.0, min(capacity.slots, tuning.USUAL_SLOTS, fitting))
    # To keep a pace, it must take a step, and so pay a step's base, at least that often.
    headroom = max(tuning.MIN_HEADROOM, 1 - base_s / (tuning.PACE_SHARE * tpot_s)) if tpot_s else 1
    return max(own_s + reply_tokens * base_s / batch, own_s / headroom)


class Trend:
    """A rate, from two averages that forget at different speeds. Their gap is its slope."""

    def __init__(self, now: float) -> None:
        self._started_at = self._at = now
        self._recent = self._earlier = 0.0

    def add(self, amount: float, now: float) -> None:
        self._recent = self._recent * math.exp((self._at - now) / tuning.RECENT_S) + amount
        self._earlier = self._earlier * math.exp((self._at - now) / tuning.EARLIER_S) + amount
        self._at = now

    def rate(self, lead_s: float, now: float) -> float:
        """Returns what it will be after `lead_s` if it is rising; otherwise what it is."""
        self.add(0.0, now)
        watched_s = max(tuning.MIN_WATCHED_S, now - self._started_at)
        recent, earlier = (
            total / (memory_s * -math.expm1(-watched_s / memory_s))
            for total, memory_s in (
                (self._recent, tuning.RECENT_S),
                (self._earlier, tuning.EARLIER_S),
            )
        )
        slope = max(0.0, recent - earlier) / (tuning.EARLIER_S - tuning.RECENT_S)
        return min(tuning.MAX_GROWTH * recent, recent + slope * (tuning.RECENT_S + lead_s))
