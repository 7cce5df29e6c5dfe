"""One rank of a modelled server: continuous batching, chunked prefill and a prefix cache."""

import math
from collections import deque
from collections.abc import Callable, MutableSequence
from dataclasses import dataclass
from functools import partial
from typing import Protocol

from laneway.core.events import Load
from laneway.tools.simulation.clock import Clock
from laneway.tools.simulation.device_model import DeviceModel
from laneway.tools.simulation.memory import KvMemory
from laneway.tools.simulation.traffic import Arrival

# Published prefill rates are for prompts up to about this long.
SHORT_CONTEXT_TOKENS = 8192


class Listener(Protocol):
    def first_token(self) -> None: ...

    def finished(self) -> None: ...

    def failed(self) -> None: ...


@dataclass(eq=False, slots=True)
class Sequence:
    arrival: Arrival
    listener: Listener
    arrivals: MutableSequence[float]
    #: Whether another device has prefilled it.
    is_transferred: bool = False
    cached_tokens: int = 0
    #: Those of the cached that came from host memory.
    reloaded_tokens: int = 0
    to_prefill: int = 0
    stopped: bool = False


class Rank:
    def __init__(self, model: DeviceModel, clock: Clock, on_work: Callable[[], None]) -> None:
        self.model = model
        self.prefilled_tokens = 0
        self._clock, self._on_work = clock, on_work
        self._waiting: deque[Sequence] = deque()
        #: These hold their memory, and take no part in a step.
        self._reloading: list[Sequence] = []
        self._prefilling: list[Sequence] = []
        self._decoding: list[Sequence] = []
        self._memory = KvMemory(model.kv_tokens, model.host_tokens, model.prefix_cache)
        self._step_tokens = 0
        self._reloads_end_at = -math.inf

    @property
    def requests(self) -> int:
        return self._running + len(self._waiting)

    @property
    def _running(self) -> int:
        return len(self._reloading) + len(self._prefilling) + len(self._decoding)

    def load(self) -> Load:
        size, host_tokens = self.model.kv_tokens, self.model.host_tokens
        usage = min(1.0, self._memory.used_tokens / size)
        return Load(self._running, len(self._waiting), usage, size, host_tokens)

    def add(self, sequence: Sequence) -> None:
        self._waiting.append(sequence)
        self._on_work()

    def begin_step(self) -> float:
        """Plans a step, and returns how long it takes. With nothing to do, that is 0."""
        model = self.model
        self._prefilling = self._sweep(self._prefilling)
        self._decoding = self._sweep(self._decoding)
        room = model.chunk_tokens - sum(sequence.to_prefill for sequence in self._prefilling)
        while room > 0 and (sequence := self._next_to_start()):
            if sequence.reloaded_tokens or sequence.is_transferred:
                self._reload(sequence)
            else:
                self._prefilling.append(sequence)
                room -= sequence.to_prefill
        self._step_tokens = tokens = model.chunk_tokens - max(0, room)
        if not (running := len(self._prefilling) + len(self._decoding)):
            return 0.0
        return (
            model.step_s
            + (tokens + self._attention(tokens)) / model.prefill_tokens_per_s
            + running * model.per_sequence_s
            + self._memory.context_tokens / 1000 * model.per_1k_context_s
        )

    def end_step(self) -> None:
        tokens = self._step_tokens
        self.prefilled_tokens += tokens
        begun = []
        while self._prefilling and tokens:
            first = self._prefilling[0]
            taken = min(tokens, first.to_prefill)
            first.to_prefill, tokens = first.to_prefill - taken, tokens - taken
            if not first.to_prefill:
                begun.append(self._prefilling.pop(0))
        self._decoding += begun
        now, finished, written = self._clock.now, [], 0
        for sequence in self._decoding:
            if not sequence.stopped:
                sequence.arrivals.append(now)
                written += 1
                if len(sequence.arrivals) >= sequence.arrival.reply_tokens:
                    finished.append(sequence)
        self._memory.grow(written)
        for sequence in begun:
            if not sequence.stopped:
                sequence.listener.first_token()
        for sequence in finished:
            if not sequence.stopped:
                sequence.stopped = True
                sequence.listener.finished()

    def crash(self) -> None:
        for sequence in [*self._decoding, *self._prefilling, *self._reloading, *self._waiting]:
            if not sequence.stopped:
                sequence.stopped = True
                sequence.listener.failed()
        self._prefilling = self._sweep(self._prefilling)
        self._decoding = self._sweep(self._decoding)
        self._memory.clear()

    def _reload(self, sequence: Sequence) -> None:
        """Copies a prefix from the host or a prefill device, after those already being copied."""
        self._reloading.append(sequence)
        seconds = sequence.reloaded_tokens / self.model.reload_tokens_per_s
        if sequence.is_transferred:  # Only its last token is computed again.
            seconds += sequence.to_prefill / self.model.transfer_tokens_per_s
            sequence.to_prefill = 1
        self._reloads_end_at = max(self._reloads_end_at, self._clock.now) + seconds
        self._clock.at(self._reloads_end_at, partial(self._reloaded, sequence))

    def _reloaded(self, sequence: Sequence) -> None:
        self._reloading.remove(sequence)
        self._prefilling.append(sequence)
        self._on_work()

    def _attention(self, tokens: int) -> float:
        """Returns what long contexts add to the prefill of the next `tokens`, in tokens."""
        added = 0.0
        for sequence in self._prefilling:
            taken = min(tokens, sequence.to_prefill)
            behind = sequence.arrival.prompt_tokens - sequence.to_prefill + taken / 2
            added += taken * max(0.0, behind - SHORT_CONTEXT_TOKENS) / self.model.attention_tokens
            tokens -= taken
        return added

    def _next_to_start(self) -> Sequence | None:
        while self._waiting and self._waiting[0].stopped:
            self._waiting.popleft()
        running = self._running
        if not self._waiting or running >= self.model.slots:
            return None
        if running and not self._memory.has_room_for(self._waiting[0].arrival):
            return None
        sequence = self._waiting.popleft()
        sequence.cached_tokens, sequence.reloaded_tokens = self._memory.take(sequence.arrival)
        sequence.to_prefill = max(1, sequence.arrival.prompt_tokens - sequence.cached_tokens)
        return sequence

    def _sweep(self, sequences: list[Sequence]) -> list[Sequence]:
        for sequence in sequences:
            if sequence.stopped:
                self._memory.release(sequence.arrival, len(sequence.arrivals))
        return [sequence for sequence in sequences if not sequence.stopped]
