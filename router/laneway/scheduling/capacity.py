"""How many sequences, and how much context, a backend can hold. Nobody has to state either."""

import math

from laneway.core.events import Load

UNKNOWN_SLOTS = 1024
MIN_TRIAL_GAP_S = 5.0
MAX_TRIAL_GAP_S = 120.0
USUAL_CACHE_TOKENS = 400_000
COLD_SLOTS = 4
RAMP_S = 8.0
KV_CEILING = 0.92  # Past this an engine starts to evict running sequences and redo their work.


class Capacity:
    def __init__(self) -> None:
        self.slots = UNKNOWN_SLOTS
        #: Sequences of other clients, as of the last scrape.
        self.foreign_running = 0
        self.foreign_waiting = 0
        #: What its KV cache can safely hold, and how much of that others leave to the gateway.
        self.cache_tokens = self.context_tokens = math.inf
        self.cold_since = -math.inf
        #: Above 1 while it is shared with replicas that cannot be heard.
        self.sharers = 1
        self._declared = False
        self._trial_gap_s = MIN_TRIAL_GAP_S
        self._next_trial_at = -math.inf

    def declare(self, slots: int) -> None:
        self.slots, self._declared = slots, True

    def warm_slots(self, now: float) -> float:
        """A cold backend takes a few sequences at first, and twice as many each second."""
        warm_s = now - self.cold_since
        return COLD_SLOTS * 2**warm_s if warm_s < RAMP_S else math.inf

    def on_trial(self, now: float) -> bool:
        """A learned limit is tried a little higher now and then, and less often while it holds."""
        return not self._declared and now >= self._next_trial_at

    def saturated(self, running: int, now: float) -> None:
        """The engine went on decoding `running` sequences while another waited to begin."""
        if self._declared:
            return
        if self.on_trial(now):
            confirmed = running + self.foreign_running <= self.slots < UNKNOWN_SLOTS
            self._trial_gap_s = (
                min(2 * self._trial_gap_s, MAX_TRIAL_GAP_S) if confirmed else MIN_TRIAL_GAP_S
            )
        self.slots = max(1, running + self.foreign_running)
        self._next_trial_at = now + self._trial_gap_s

    def coped(self, running: int) -> None:
        if not self._declared:
            self.slots = max(self.slots, running + self.foreign_running)

    def count_others(self, load: Load, ours: int) -> None:
        """`ours` is the most that the gateway has had open there since the last scrape."""
        foreign = max(0, load.running + load.waiting - ours)
        self.foreign_waiting = min(foreign, load.waiting)
        self.foreign_running = foreign - self.foreign_waiting

    def size_cache(self, usage: float, decoding_tokens: float, unanswered_tokens: float) -> None:
        """Any part of the unanswered prompts may be in the cache, so this is only a range."""
        if self.foreign_running or self.foreign_waiting:
            room = (1 - usage / KV_CEILING) * self.cache_tokens if usage < KV_CEILING else 0.0
            self.context_tokens = decoding_tokens + room
            return
        if usage > 0.2 and decoding_tokens > 0:
            least = decoding_tokens * KV_CEILING / usage
            most = (decoding_tokens + unanswered_tokens) * KV_CEILING / usage
            self.cache_tokens = min(most, max(least, self.cache_tokens))
        elif usage <= 0.2 and self.cache_tokens < max(USUAL_CACHE_TOKENS, 5 * decoding_tokens):
            self.cache_tokens *= 1.5  # A small figure may be wrong, and is learned again in time.
        self.context_tokens = self.cache_tokens
