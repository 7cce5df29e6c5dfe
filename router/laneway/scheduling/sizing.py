"""How much of a backend a request takes, and how much work will be arriving a while from now."""

import math

from laneway.scheduling.capacity import USUAL_CACHE_TOKENS
from laneway.scheduling.deadlines import PACE_SHARE
from laneway.scheduling.ledger import Ledger

USUAL_SLOTS = 256
# The least share of its time that a backend is taken to have for work, however tight the target.
MIN_HEADROOM = 0.2
RECENT_S, EARLIER_S = 30.0, 120.0
#: A trend is followed to at most this many times the recent rate.
MAX_GROWTH = 2.0


def backend_seconds(
    ledger: Ledger, prompt_tokens: float, reply_tokens: float, tpot_s: float | None
) -> float:
    """The request's share of a backend that is as full as its slots, cache and target allow."""
    base_s, per_sequence_s, per_context_s = ledger.predictor.step.weights
    context_tokens, capacity = prompt_tokens + reply_tokens / 2, ledger.capacity
    own_s = prompt_tokens * ledger.predictor.first_token.weights[1]
    own_s += reply_tokens * (per_sequence_s + per_context_s * context_tokens)
    cache_tokens = capacity.cache_tokens if capacity.cache_tokens < math.inf else USUAL_CACHE_TOKENS
    batch = max(1.0, min(capacity.slots, USUAL_SLOTS, cache_tokens / max(1.0, context_tokens)))
    # To keep a pace, it must take a step, and so pay a step's base, at least that often.
    headroom = max(MIN_HEADROOM, 1 - base_s / (PACE_SHARE * tpot_s)) if tpot_s else 1.0
    return max(own_s + reply_tokens * base_s / batch, own_s / headroom)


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
        """What it will be after `lead_s` if it is rising; otherwise what it is."""
        self.add(0.0, now)
        watched_s = max(RECENT_S / 3, now - self._started_at)
        recent, earlier = (
            total / (memory_s * -math.expm1(-watched_s / memory_s))
            for total, memory_s in ((self._recent, RECENT_S), (self._earlier, EARLIER_S))
        )
        slope = max(0.0, recent - earlier) / (EARLIER_S - RECENT_S)
        return min(MAX_GROWTH * recent, recent + slope * (RECENT_S + lead_s))
