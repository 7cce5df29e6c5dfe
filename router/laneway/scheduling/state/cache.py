"""What an endpoint has in its KV memory."""

import bisect
import math
from collections import OrderedDict
from collections.abc import Container
from enum import Enum
from typing import NamedTuple, Protocol

from laneway.scheduling.state.prefixes import Blocks, BlockSet, Prefixes


class Tier(Enum):
    DEVICE = "device"


class Match(NamedTuple):
    """How much of a prompt is cached, and where."""

    prompt_bytes: int = 0
    tier: Tier = Tier.DEVICE


class CacheIndex(Protocol):
    def match(self, prefixes: Prefixes) -> Match: ...


class _Idle(NamedTuple):
    tokens: int
    #: When a session last used it. Minus infinity if none is expected back for it.
    wanted_at: float


class InferredCache:
    """A `CacheIndex` that follows what was sent, and evicts as vLLM and SGLang do.

    Running sequences and cached prefixes share the memory, and the least recently used prefix goes
    first, from its end.
    """

    def __init__(self) -> None:
        self.size = math.inf
        self.running = BlockSet()
        #: The blocks that no running sequence holds, from the least recently used.
        self._idle: OrderedDict[object, _Idle] = OrderedDict()
        self._idle_tokens = 0

    def match(self, prefixes: Prefixes) -> Match:
        return Match(_longest(prefixes, self._idle, self.running.held))

    def running_bytes(self, prefixes: Prefixes) -> int:
        """Returns how much of a prompt is held by running sequences."""
        return _longest(prefixes, (), self.running.held)

    def wanted_among(self, used_tokens: float, since: float) -> float:
        """Returns the tokens of recent sessions that would go, were this much of it in use."""
        excess, wanted = used_tokens + self._idle_tokens - self.size, 0.0
        for tokens, wanted_at in self._idle.values():
            if excess <= 0:
                break
            wanted += min(tokens, excess) if wanted_at >= since else 0
            excess -= tokens
        return wanted + max(0.0, excess)

    def open(self, blocks: Blocks) -> int:
        """Enters a prompt that has been sent, and returns how many of its blocks were there."""
        found = 0
        for place, (key, _) in enumerate(blocks):
            if idle := self._idle.pop(key, None):
                self._idle_tokens -= idle.tokens
            found += place == found and bool(idle or key in self.running.held)
        self.running.add(blocks)
        return found

    def close(self, blocks: Blocks, kept: int, wanted_at: float = -math.inf) -> None:
        """Ends a prompt, and leaves its first `kept` blocks cached."""
        for key, tokens in self.running.remove(blocks)[len(blocks) - kept :]:
            self.add_idle(tokens, key, wanted_at)

    def add_idle(self, tokens: int, key: object = None, wanted_at: float = -math.inf) -> None:
        """Enters tokens that take room. With no key, no later prompt is known to share them."""
        if tokens > 0:
            self._idle[key or object()] = _Idle(tokens, wanted_at)
            self._idle_tokens += tokens

    def evict(self, used_tokens: float, max_blocks: int) -> None:
        """Drops what the engine must have dropped, and whatever is beyond `max_blocks`."""
        idle = self._idle
        while idle and (used_tokens + self._idle_tokens > self.size or len(idle) > max_blocks):
            self._idle_tokens -= idle.popitem(last=False)[1].tokens


def _longest(prefixes: Prefixes, one: Container[object], other: Container[object]) -> int:
    def lacks(prefix: tuple[int, int]) -> bool:
        return not (prefix[1] in one or prefix[1] in other)

    if not prefixes or lacks(prefixes[0]):
        return 0
    return prefixes[bisect.bisect_left(prefixes, True, key=lacks) - 1][0]
