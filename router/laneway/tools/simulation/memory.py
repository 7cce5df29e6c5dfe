"""A modelled device's KV memory, which its running sequences and its cached prefixes share."""

import math
from collections import OrderedDict
from itertools import takewhile

from laneway.core.request import BYTES_A_TOKEN
from laneway.scheduling.state.prefixes import Blocks, BlockSet, blocks_of
from laneway.tools.simulation.traffic import Arrival


class _Prefixes:
    """The idle blocks in one kind of memory, from the least recently used."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.blocks: OrderedDict[object, int] = OrderedDict()
        self.tokens = 0

    def make_room(self, used_tokens: float) -> None:
        while self.blocks and used_tokens + self.tokens > self.size:
            self.tokens -= self.blocks.popitem(last=False)[1]


class KvMemory:
    """The least recently used prefix is evicted first, from its end. The host keeps a copy."""

    def __init__(self, size: int, host_size: int, caches_prefixes: bool) -> None:
        self._caches_prefixes = caches_prefixes
        #: The tokens of the running sequences, with a shared prefix once for each.
        self.context_tokens = 0
        self._running = BlockSet()
        self._tiers = [_Prefixes(each) for each in (size, host_size) if each]

    @property
    def used_tokens(self) -> int:
        return self.context_tokens - self._running.shared_tokens

    def has_room_for(self, arrival: Arrival) -> bool:
        shared = sum(tokens for key, tokens in self._blocks(arrival) if key in self._running.held)
        return self.used_tokens + arrival.prompt_tokens - shared <= self._tiers[0].size

    def take(self, arrival: Arrival) -> tuple[int, int]:
        """Gives a prompt its room. Returns its cached tokens, and those only the host had."""
        blocks = self._blocks(arrival)
        cached = [self._take_from(tier, blocks) for tier in self._tiers]
        self._running.add(blocks)
        self.grow(arrival.prompt_tokens)
        return max(cached), max(cached) - cached[0]

    def grow(self, tokens: int) -> None:
        self.context_tokens += tokens
        for tier in self._tiers:
            tier.make_room(self.used_tokens)

    def release(self, arrival: Arrival, reply_tokens: int) -> None:
        """Frees a sequence's room. If it had begun its reply, all of it stays cached."""
        blocks, tokens = self._blocks(arrival), arrival.prompt_tokens + reply_tokens
        self.context_tokens -= tokens
        freed = self._running.remove(blocks)
        if reply_tokens and self._caches_prefixes:
            # What no later prompt can match still pushes others out.
            rest = object(), tokens - sum(size for _, size in blocks)
            for tier in self._tiers:
                tier.blocks.update((rest, *freed))
                tier.tokens += sum(size for _, size in (rest, *freed))

    def clear(self) -> None:
        for tier in self._tiers:
            tier.make_room(math.inf)

    def _take_from(self, tier: _Prefixes, blocks: Blocks) -> int:
        found = takewhile(lambda b: b[0] in tier.blocks or b[0] in self._running.held, blocks)
        cached = sum(tokens for _, tokens in found)
        tier.tokens -= sum(tier.blocks.pop(key, 0) for key, _ in blocks)
        return cached

    def _blocks(self, arrival: Arrival) -> Blocks:
        prefixes = arrival.prefixes if self._caches_prefixes else ()
        return blocks_of(prefixes, arrival.prompt_tokens * BYTES_A_TOKEN, arrival.prompt_tokens)
