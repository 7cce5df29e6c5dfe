"""Finds the size of an engine's host tier. SGLang states it, but vLLM gives only its bytes."""

import math

from laneway.core.events import Load, PromptTokens
from laneway.scheduling import tuning
from laneway.scheduling.state.cache import CacheIndex
from laneway.scheduling.state.sequence import Sequence


class HostSize:
    """Compares the hits that the index expected with those that the engine counted.

    A size that is too large expects reloads that turn out to be prefills, and one that is too small
    misses reloads that happen.
    """

    def __init__(self, index: CacheIndex) -> None:
        self._index = index
        #: Lately: the tokens expected from the host and from any tier, and those that were found.
        self._reloaded = self._cached = self._found = self._found_on_host = 0.0
        self._counted: PromptTokens | None = None
        self._compare_at = -math.inf

    def answered(self, sequence: Sequence) -> None:
        self._cached += sequence.cached_tokens
        self._reloaded += sequence.reloaded_tokens

    def scraped(self, load: Load, used_tokens: int, now: float) -> None:
        host = self._index.host
        if 0 < load.host_tokens < math.inf:
            host.size = load.host_tokens
            return
        host.size = host.size or load.host_tokens
        if not (host.size and load.prompt_tokens and now >= self._compare_at):
            return
        before, counted = self._counted, load.prompt_tokens
        self._counted, self._compare_at = counted, now + tuning.RECENT_S / 3
        kept = 0.0
        if before and counted.total >= before.total:
            self._found_on_host += counted.host - before.host
            self._found += counted.host - before.host + counted.device - before.device
            # The two sides count a prompt at different moments, so a difference is carried over.
            kept = 0.0 if self._resize(used_tokens) else 0.8
        self._reloaded, self._cached = kept * self._reloaded, kept * self._cached
        self._found, self._found_on_host = kept * self._found, kept * self._found_on_host

    def _resize(self, used_tokens: int) -> bool:
        host, shortfall = self._index.host, self._cached - self._found
        if abs(shortfall) <= tuning.NOISE_SHARE * (self._cached + self._reloaded):
            return False
        if shortfall > 0 and self._reloaded:
            missed_share = min(1.0, shortfall / self._reloaded)
            held_tokens = min(host.size, used_tokens + host.idle_tokens)
            host.size = max(1.0, held_tokens * (1 - missed_share / 2))
        elif shortfall < 0:
            host.size += min(-shortfall, self._found_on_host) / 2
        return True
