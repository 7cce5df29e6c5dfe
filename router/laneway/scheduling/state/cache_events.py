"""Corrects a cache index with an engine's KV events.

An engine hashes tokens and the gateway hashes text, so their hashes of a block differ. Each request
carries a tag, which the engine repeats as it stores that prompt's blocks in order. The tag pairs an
engine hash with each block of the index. The index keeps inferring evictions meanwhile, so it still
works if the events stop.
"""

import math
from collections import OrderedDict
from collections.abc import Iterable
from itertools import islice, takewhile

from msgspec import Struct

from laneway.core.events import CacheEvent
from laneway.scheduling import tuning
from laneway.scheduling.state.cache import CacheIndex
from laneway.scheduling.state.prefixes import Blocks

# The most prompts whose blocks are awaited at once. Only those being prefilled matter.
MAX_AWAITED = 256


class _Awaited(Struct):
    """A prompt whose blocks the engine is about to store."""

    blocks: Blocks
    #: The next block to pair, and how many tokens into the next event it begins.
    place: int
    ahead_tokens: int = 0
    has_begun: bool = False


class CacheEvents:
    def __init__(self, index: CacheIndex) -> None:
        self.count = 0
        self._index = index
        #: By tag, from the oldest.
        self._awaited: OrderedDict[int, _Awaited] = OrderedDict()
        #: By the engine's hash: a prompt's keys, and the first of them that goes with that block.
        self._paired: OrderedDict[int | bytes, tuple[list[int], int]] = OrderedDict()
        self._repeats_tags = False
        #: The last prompt, if no other was being prefilled. An older engine's events have no tag.
        self._lone_tag = 0

    def expect(self, blocks: Blocks, is_alone: bool) -> None:
        """Notes a prompt that is about to enter the index."""
        keys = [key for key, _ in blocks]
        self._lone_tag = keys[-1] if is_alone else 0
        if keys[-1] not in self._index.running.held:
            found = len(list(takewhile(self._index.is_on_device, keys)))
            self._awaited[keys[-1]] = _Awaited(blocks, found)
            self._awaited.move_to_end(keys[-1])
            if len(self._awaited) > MAX_AWAITED:
                self._awaited.popitem(last=False)

    def apply(
        self, events: Iterable[CacheEvent], used_tokens: int, has_peers: bool, max_blocks: int
    ) -> None:
        index, foreign_tokens = self._index, 0
        for event in events:
            self.count += 1
            if event.kind == "cleared":
                index.clear()
                self._paired.clear()
                foreign_tokens = 0
            elif event.kind == "removed":
                self._removed(event, used_tokens)
            elif event.on_host:
                index.host.size = index.host.size or math.inf
            elif event.hashes and self._stored(event, has_peers):
                foreign_tokens += len(event.hashes) * event.block_tokens
        index.add_idle(foreign_tokens)
        while len(self._paired) > max_blocks:
            self._paired.popitem(last=False)

    def _stored(self, event: CacheEvent, has_peers: bool) -> bool:
        """Enters stored blocks, and returns whether they take room that the index has not counted.

        With `has_peers`, other gateways' prompts are counted from their own updates.
        """
        if event.tag is None and self._repeats_tags:
            return True
        self._repeats_tags |= event.tag is not None
        # Blocks of a reply come one at a time, and no later prompt need share them.
        is_of_prompt = len(event.hashes) > 1
        if awaited := self._awaited.get(self._lone_tag if event.tag is None else event.tag):
            if is_of_prompt or not (awaited.has_begun or event.tag is None):
                self._pair(awaited, event)
        elif event.tag and is_of_prompt and not self._index.is_on_device(event.tag):
            middle = event.hashes[len(event.hashes) // 2]
            self._paired[middle] = [self._index.add_prompt_end(event.tag)], 0
            return not has_peers
        return False

    def _pair(self, awaited: _Awaited, event: CacheEvent) -> None:
        """Pairs each block of the prompt with the engine's block in which it should begin."""
        if event.begins_prompt:
            awaited.place = awaited.ahead_tokens = 0
        blocks, size, awaited.has_begun = awaited.blocks, max(1, event.block_tokens), True
        keys, first = [key for key, _ in blocks[awaited.place :]], awaited.place
        last_number = -1
        while awaited.place < len(blocks) and awaited.ahead_tokens < len(event.hashes) * size:
            if (number := awaited.ahead_tokens // size) > last_number:
                self._paired[event.hashes[number]] = keys, awaited.place - first
                self._paired.move_to_end(event.hashes[number])
            last_number = number
            awaited.ahead_tokens += blocks[awaited.place][1]
            awaited.place += 1
        awaited.ahead_tokens -= len(event.hashes) * size

    def _removed(self, event: CacheEvent, used_tokens: int) -> None:
        """Drops each block that was removed, with those after it in its prompt."""
        host = self._index.host
        tier = host if event.on_host else self._index
        for name in filter(self._paired.__contains__, event.hashes):
            keys, first = self._paired[name]
            held_tokens = used_tokens + tier.idle_tokens
            was_there = tier.drop(islice(keys, first, None))
            # The host is full, and holds what came after this block. For another gateway's prompt,
            # whose key is negative, not all of that was seen.
            if event.on_host and host.size and keys[0] >= 0:
                grown = host.size * (1 + tuning.SMOOTHING / 50)
                host.size = max(1.0, min(host.size, held_tokens)) if was_there else grown
            if event.on_host or not host.size:
                del self._paired[name]
