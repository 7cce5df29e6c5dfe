"""How many sequences, and how much context, a backend can hold. Nobody has to state either."""

import math

from laneway.core.events import Load
from laneway.scheduling import tuning


class Capacity:
    def __init__(self) -> None:
        self.slots = tuning.UNKNOWN_SLOTS
        #: Sequences of other clients, as of the last scrape.
        self.foreign_running = 0
        self.foreign_waiting = 0
        #: What its KV cache can safely hold, and how much of that others leave to the gateway.
        self.cache_tokens = self.context_tokens = math.inf
        #: Above 1 while it is shared with replicas that cannot be heard.
        self.sharers = 1
        self._declared = self._cache_is_stated = False
        self._cold_since = -math.inf
        self._probe_gap_s = tuning.MIN_PROBE_GAP_S
        self._next_probe_at = -math.inf

    @property
    def likely_cache_tokens(self) -> float:
        return self.cache_tokens if self.cache_tokens < math.inf else tuning.USUAL_CACHE_TOKENS

    def declare(self, slots: int) -> None:
        self.slots, self._declared = slots, True

    def adopt(self, slots: int) -> None:
        """Takes another replica's figure, for want of its own."""
        if self.slots == tuning.UNKNOWN_SLOTS:
            self.slots = slots

    def share_among(self, sharers: int) -> None:
        self.sharers = sharers

    def slow_start(self, now: float) -> None:
        self._cold_since = now

    def warm_slots(self, now: float) -> float:
        """Returns what a cold backend may take: a few sequences, and twice as many each second."""
        warm_s = now - self._cold_since
        return tuning.COLD_SLOTS * 2**warm_s if warm_s < tuning.SLOW_START_S else math.inf

    def seen_warm(self, running: int, now: float) -> None:
        """Ends the slow start of a backend that already runs more than that for another replica."""
        if running > self.warm_slots(now):
            self._cold_since = -math.inf

    def is_due_a_probe(self, now: float) -> bool:
        """Whether to try a few more slots than were learned: less often while those hold."""
        return not self._declared and now >= self._next_probe_at

    def saturated(self, running: int, now: float) -> None:
        """Learns that the engine went on decoding `running` sequences while another waited."""
        if self._declared:
            return
        if self.is_due_a_probe(now):
            confirmed = running + self.foreign_running <= self.slots < tuning.UNKNOWN_SLOTS
            longer_s = min(2 * self._probe_gap_s, tuning.MAX_PROBE_GAP_S)
            self._probe_gap_s = longer_s if confirmed else tuning.MIN_PROBE_GAP_S
        self.slots = max(1, running + self.foreign_running)
        self._next_probe_at = now + self._probe_gap_s

    def coped(self, running: int) -> None:
        if not self._declared:
            self.slots = max(self.slots, running + self.foreign_running)

    def count_others(self, load: Load, ours: int) -> None:
        """Counts other clients' load. `ours` is the gateway's peak since the last scrape."""
        foreign = max(0, load.running + load.waiting - ours)
        self.foreign_waiting = min(foreign, load.waiting)
        self.foreign_running = foreign - self.foreign_waiting

    def state_cache(self, tokens: int) -> None:
        self.cache_tokens = self.context_tokens = tokens * tuning.KV_CEILING
        self._cache_is_stated = True

    def size_cache(self, usage: float, decoding_tokens: float, unanswered_tokens: float) -> None:
        """Learns the KV cache's size from the share in use.

        Any part of the unanswered prompts may be in the cache, so a sample gives only a range.
        """
        ceiling, telling = tuning.KV_CEILING, tuning.TELLING_KV_USAGE
        if self.foreign_running or self.foreign_waiting:
            room = (1 - usage / ceiling) * self.cache_tokens if usage < ceiling else 0.0
            self.context_tokens = decoding_tokens + room
            return
        if self._cache_is_stated:
            return
        if usage > telling and decoding_tokens > 0:
            least = decoding_tokens * ceiling / usage
            most = (decoding_tokens + unanswered_tokens) * ceiling / usage
            self.cache_tokens = min(most, max(least, self.cache_tokens))
        elif usage <= telling and self.cache_tokens < max(
            tuning.USUAL_CACHE_TOKENS, decoding_tokens / telling
        ):
            self.cache_tokens *= tuning.CACHE_REGROWTH
        self.context_tokens = self.cache_tokens
