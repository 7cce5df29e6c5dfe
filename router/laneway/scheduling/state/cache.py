"""The cache index: what an endpoint has in its KV memory, on the device and on its host.

It follows what was sent, and evicts as vLLM and SGLang do. Running sequences and cached prefixes
share the memory, and the least recently used prefix goes first, from its end.
"""

import bisect
import math
from collections import OrderedDict
from collections.abc import Container, Iterable
from itertools import takewhile
from typing import NamedTuple

from laneway.scheduling.state.prefixes import Blocks, BlockSet, Prefixes


class Match(NamedTuple):
    """How much of a prompt is cached, and how much of that would be reloaded from host memory."""

    prompt_bytes: int = 0
    host_bytes: int = 0


class _Idle(NamedTuple):
    tokens: int
    #: When a session last used it. Minus infinity if none is expected back for it.
    wanted_at: float


class Tier:
    """One kind of memory, with the blocks in it that no running sequence holds."""

    def __init__(self, size: float) -> None:
        self.size = size
        #: From the least recently used.
        self.idle: OrderedDict[object, _Idle] = OrderedDict()
        self.idle_tokens = 0

    def wanted_among(self, used_tokens: float, since: float) -> float:
        """Returns the tokens of recent sessions that using `used_tokens` would evict."""
        excess, wanted = used_tokens + self.idle_tokens - self.size, 0.0
        for tokens, wanted_at in self.idle.values():
            if excess <= 0:
                break
            wanted += min(tokens, excess) if wanted_at >= since else 0
            excess -= tokens
        return wanted + max(0.0, excess)

    def take(self, key: object) -> bool:
        """Removes a block, and returns whether it was there."""
        if idle := self.idle.pop(key, None):
            self.idle_tokens -= idle.tokens
        return bool(idle)

    def drop(self, keys: Iterable[int]) -> int:
        """Removes a run of blocks, up to the first that is gone. Returns how many there were."""
        return len(list(takewhile(self.take, keys)))

    def evict(self, used_tokens: float, max_blocks: int) -> None:
        """Drops what the engine must have dropped, and whatever is beyond `max_blocks`."""
        idle = self.idle
        while idle and (used_tokens + self.idle_tokens > self.size or len(idle) > max_blocks):
            self.idle_tokens -= idle.popitem(last=False)[1].tokens


class CacheIndex(Tier):
    """The device's memory. A host tier keeps a copy of all that passes through the device."""

    def __init__(self) -> None:
        super().__init__(math.inf)
        self.running = BlockSet()
        #: Its size is 0 if the engine has none, and infinite until that size is known.
        self.host = Tier(0)
        #: Whether `add_prompt_end` has been used.
        self._has_prompt_ends = False

    def match(self, prefixes: Prefixes) -> Match:
        on_device = self._longest(prefixes, self.idle)
        cached = max(on_device, self._longest(prefixes, self.host.idle)) if self.host.size else 0
        return Match(cached, cached - on_device) if cached else Match(on_device)

    def running_bytes(self, prefixes: Prefixes) -> int:
        """Returns how much of a prompt is held by running sequences."""
        return self._longest(prefixes, ())

    def is_on_device(self, key: int) -> bool:
        return key in self.idle or key in self.running.held

    def open(self, blocks: Blocks) -> int:
        """Enters a prompt that has been sent, and returns how many of its blocks were there."""
        found, host = 0, self.host
        for place, (key, _) in enumerate(blocks):
            if idle := self.idle.pop(key, None):
                self.idle_tokens -= idle.tokens
            is_on_host = host.size and host.take(key)
            found += place == found and bool(idle or is_on_host or key in self.running.held)
        self.running.add(blocks)
        return found

    def close(self, blocks: Blocks, kept: int, wanted_at: float = -math.inf) -> None:
        """Ends a prompt, and leaves its first `kept` blocks cached."""
        for key, tokens in self.running.remove(blocks)[len(blocks) - kept :]:
            self.add_idle(tokens, key, wanted_at)

    def add_idle(self, tokens: int, key: object = None, wanted_at: float = -math.inf) -> None:
        """Enters tokens that take room. With no key, no later prompt is known to share them."""
        if tokens > 0:
            key, idle = key or object(), _Idle(tokens, wanted_at)
            for tier in (self, self.host) if self.host.size else (self,):
                tier.idle[key] = idle
                tier.idle_tokens += tokens

    def add_prompt_end(self, key: int) -> int:
        """Enters another gateway's prompt, of which only the last block's hash is known.

        Returns the key that it is kept under, since it stands for all the blocks before it too.
        """
        self._has_prompt_ends = True
        self.take(~key)
        self.host.take(~key)
        self.add_idle(1, ~key)
        return ~key

    def clear(self) -> None:
        self.evict(0, max_blocks=0)
        self.host.evict(0, max_blocks=0)

    def _longest(self, prefixes: Prefixes, idle: Container[object]) -> int:
        def lacks(prefix: tuple[int, int]) -> bool:
            return not (prefix[1] in idle or prefix[1] in held)

        held = self.running.held
        if not prefixes or lacks(prefixes[0]):
            count = 0
        else:
            count = bisect.bisect_left(prefixes, True, key=lacks)
        if self._has_prompt_ends:
            for end, key in reversed(prefixes[count:]):
                if ~key in idle:
                    return end
        return prefixes[count - 1][0] if count else 0
