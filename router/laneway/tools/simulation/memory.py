"""A modelled device's KV memory, which its running sequences and its cached prefixes share."""

from collections import OrderedDict
from itertools import takewhile

from laneway.core.request import BYTES_A_TOKEN
from laneway.scheduling.state.prefixes import Blocks, BlockSet, blocks_of
from laneway.tools.simulation.traffic import Arrival


class KvMemory:
    """The least recently used prefix is evicted first, from its end."""

    def __init__(self, size: int, caches_prefixes: bool) -> None:
        self._size = size
        self._caches_prefixes = caches_prefixes
        #: The tokens of the running sequences, with a shared prefix once for each.
        self.context_tokens = 0
        self._running = BlockSet()
        self._idle: OrderedDict[object, int] = OrderedDict()
        self._idle_tokens = 0

    @property
    def used_tokens(self) -> int:
        return self.context_tokens - self._running.shared_tokens

    def has_room_for(self, arrival: Arrival) -> bool:
        shared = sum(tokens for key, tokens in self._blocks(arrival) if key in self._running.held)
        return self.used_tokens + arrival.prompt_tokens - shared <= self._size

    def take(self, arrival: Arrival) -> int:
        """Gives a prompt its room, and returns how many of its tokens were there already."""
        blocks = self._blocks(arrival)
        found = takewhile(lambda b: b[0] in self._idle or b[0] in self._running.held, blocks)
        cached = sum(tokens for _, tokens in found)
        self._idle_tokens -= sum(self._idle.pop(key, 0) for key, _ in blocks)
        self._running.add(blocks)
        self.grow(arrival.prompt_tokens)
        return cached

    def grow(self, tokens: int) -> None:
        self.context_tokens += tokens
        while self._idle and self.used_tokens + self._idle_tokens > self._size:
            self._idle_tokens -= self._idle.popitem(last=False)[1]

    def release(self, arrival: Arrival, reply_tokens: int) -> None:
        """Frees a sequence's room. If it had begun its reply, all of it stays cached."""
        blocks, tokens = self._blocks(arrival), arrival.prompt_tokens + reply_tokens
        self.context_tokens -= tokens
        freed = self._running.remove(blocks)
        if reply_tokens and self._caches_prefixes:
            # What no later prompt can match still pushes others out.
            rest = object(), tokens - sum(size for _, size in blocks)
            for key, size in (rest, *freed):
                self._idle[key] = size
                self._idle_tokens += size

    def clear(self) -> None:
        self._idle.clear()
        self._idle_tokens = 0

    def _blocks(self, arrival: Arrival) -> Blocks:
        prefixes = arrival.prefixes if self._caches_prefixes else ()
        return blocks_of(prefixes, arrival.prompt_tokens * BYTES_A_TOKEN, arrival.prompt_tokens)
