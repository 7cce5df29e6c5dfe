"""A model of one backend's KV memory: what is probably in it, and what a new prompt pushes out.

Running sequences and cached prefixes share the memory, and the least recently used prefix goes
first, from its end. That is how vLLM and SGLang behave.
"""

import bisect
import math
from collections import OrderedDict
from dataclasses import dataclass
from itertools import chain

from laneway.scheduling import tuning
from laneway.scheduling.occupancy import Occupancy
from laneway.scheduling.prefixes import Blocks, BlockSet, Prefixes


@dataclass(eq=False, slots=True)
class CacheUse:
    """What one running prompt holds, and what it found when it came."""

    blocks: Blocks
    opened_at: float
    running_tokens: int
    #: How many of its blocks were there, their tokens, and when the last of them was last used.
    found_blocks: int = 0
    found_tokens: int = 0
    found_used_at: float = math.inf


class _Idle:
    """Cached blocks that no running sequence holds, from the least recently used."""

    def __init__(self) -> None:
        #: Its tokens, and when it was last used. Tokens that no prompt can match have any key.
        self.blocks: OrderedDict[object, tuple[int, float]] = OrderedDict()
        self.tokens = 0

    def put(self, key: object, tokens: int, used_at: float) -> None:
        self.blocks[key] = tokens, used_at
        self.tokens += tokens

    def take(self, key: object) -> tuple[int, float] | None:
        if entry := self.blocks.pop(key, None):
            self.tokens -= entry[0]
        return entry


class KvCache:
    def __init__(self, occupancy: Occupancy) -> None:
        #: What the backend says that it can hold, and that as corrected by misses.
        self._stated = self.size = math.inf
        #: The recent share of prefixes that were there when nothing should have evicted them.
        self._reliability = 1.0
        self._occupancy = occupancy
        self._running = BlockSet()
        # Those used within the time in which a session usually returns, and the rest.
        self._recent, self._old = _Idle(), _Idle()

    @property
    def is_reliable(self) -> bool:
        """False for a backend that seems to cache no prefixes."""
        return self._reliability > 0.5

    @property
    def running_tokens(self) -> int:
        return max(0, self._occupancy.context_tokens - self._running.shared_tokens)

    @property
    def long_tokens(self) -> float:
        """The size from which a prompt takes enough of it to be kept to it, or paused."""
        size = self.size if self.size < math.inf else tuning.USUAL_CACHE_TOKENS
        return max(tuning.MIN_PAUSED_TOKENS, size * tuning.LONG_PROMPT_SHARE)

    def state_size(self, tokens: float) -> None:
        """Takes the size that the backend's metrics give."""
        was_corrected = self.size < self._stated < math.inf
        self._stated, self.size = tokens, min(tokens, self.size) if was_corrected else tokens

    def cached_bytes(self, prefixes: Prefixes) -> int:
        """Returns how much of a prompt is probably cached."""
        if not prefixes or self._lacks(prefixes[0]):
            return 0
        return prefixes[bisect.bisect_left(prefixes, True, key=self._lacks) - 1][0]

    def running_bytes(self, prefixes: Prefixes) -> int:
        """Returns how much of a prompt is held by running sequences."""
        held = self._running.held
        count = bisect.bisect_left(prefixes, True, key=lambda prefix: prefix[1] not in held)
        return prefixes[count - 1][0] if count else 0

    def working_set(self, since: float) -> int:
        """Returns the tokens that have been used since then, each once."""
        recent = self._recent
        while recent.blocks:
            key, (tokens, used_at) = next(iter(recent.blocks.items()))
            if used_at >= since:
                break
            recent.take(key)
            self._old.put(key, tokens, used_at)
        return self.running_tokens + recent.tokens

    def open(self, blocks: Blocks, now: float) -> CacheUse:
        """Enters a prompt that has been sent."""
        use = CacheUse(blocks, now, self.running_tokens)
        for place, (key, tokens) in enumerate(blocks):
            idle = self._recent.take(key) or self._old.take(key)
            if place == use.found_blocks and (idle or key in self._running.held):
                use.found_blocks += 1
                use.found_tokens += tokens
                use.found_used_at = idle[1] if idle else now
        self._running.add(blocks)
        return use

    def close(self, use: CacheUse, used_tokens: int, was_computed: bool, now: float) -> None:
        """Leaves a prompt's blocks cached, with the rest of its `used_tokens` behind them."""
        freed = self._running.remove(use.blocks)
        if was_computed:
            self.add_unmatched(used_tokens - sum(tokens for _, tokens in use.blocks), now)
        else:
            freed = freed[len(use.blocks) - use.found_blocks :]
        for key, tokens in freed:
            self._recent.put(key, tokens, now)

    def add_unmatched(self, tokens: int, now: float) -> None:
        """Enters tokens that take room, but that no later prompt is known to share."""
        if tokens > 0:
            self._recent.put(object(), tokens, now)

    def evict(self, max_blocks: int) -> None:
        """Drops what the backend must have dropped, and whatever is beyond `max_blocks`."""
        old, recent, room = self._old, self._recent, self.size - self.running_tokens
        while (idle := old if old.blocks else recent).blocks and (
            old.tokens + recent.tokens > room or len(old.blocks) + len(recent.blocks) > max_blocks
        ):
            idle.take(next(iter(idle.blocks)))

    def clear(self) -> None:
        self._recent, self._old = _Idle(), _Idle()

    def learn(self, use: CacheUse, was_hit: bool) -> None:
        """Corrects the model by whether the prefix that a prompt found was really there."""
        if was_hit:
            self.size = min(self._stated, self.size * tuning.SIZE_REGROWTH)
        elif (depth := self._depth(use)) > self._surely_held(use):
            likely = depth * tuning.MISS_DEPTH_SHARE
            weight = tuning.MISS_SMOOTHING
            self.size = min(self.size, (1 - weight) * min(self.size, 2 * likely) + weight * likely)
            return
        weight = tuning.MISS_SMOOTHING * min(1.0, use.found_tokens / self.long_tokens)
        self._reliability += weight * (was_hit - self._reliability)

    def _surely_held(self, use: CacheUse) -> float:
        """Returns the depth down to which a miss cannot be put down to the memory's size."""
        if self._stated < math.inf:
            return self._stated * tuning.LEAST_SIZE_SHARE
        return use.running_tokens + 2 * use.found_tokens

    def _depth(self, use: CacheUse) -> int:
        """Returns the memory that it would have taken to keep the prefix that a prompt found."""
        idle = chain(self._old.blocks.values(), self._recent.blocks.values())
        newer = sum(tokens for tokens, at in idle if use.found_used_at < at <= use.opened_at)
        return newer + use.running_tokens + use.found_tokens

    def _lacks(self, prefix: tuple[int, int]) -> bool:
        key = prefix[1]
        return not (
            key in self._recent.blocks or key in self._running.held or key in self._old.blocks
        )
