"""A modelled server: continuous batching, chunked prefill, a prefix cache, rate limits."""

import random
from collections import deque
from collections.abc import MutableSequence
from dataclasses import dataclass
from typing import Literal, Protocol

from pydantic import Field

from laneway.core.events import Load, RateLimit
from laneway.core.section import Section
from laneway.core.settings import Duration
from laneway.tools.simulation.clock import Clock
from laneway.tools.simulation.memory import KvMemory
from laneway.tools.simulation.traffic import Arrival

# Published prefill rates are for prompts up to about this long.
SHORT_CONTEXT_TOKENS = 8192


class Fault(Section):
    """A spell in which a device drops every connection, or holds them all and sends nothing."""

    kind: Literal["crash", "hang"] = "crash"
    at_s: Duration = Field(alias="at")
    lasts_s: Duration = Field(alias="lasts")


class DeviceModel(Section):
    """A step takes `step`, plus its prefill, plus a time for each sequence and context token."""

    step_s: Duration = Field(alias="step", gt=0)
    prefill_tokens_per_s: float = Field(gt=0)
    per_sequence_s: Duration = Field(alias="per_sequence")
    per_1k_context_s: Duration = Field(0.0, alias="per_1k_context")
    #: Each time this much more than a short context is behind a token, its prefill costs that of
    #: one more token.
    attention_tokens: int = Field(50_000, ge=1)
    chunk_tokens: int = Field(2048, ge=1)
    slots: int = Field(256, ge=1)
    kv_tokens: int = Field(ge=1)
    prefix_cache: bool = True
    latency_s: Duration = Field(0.002, alias="latency")
    #: The latency's spread, as the sigma of a log-normal distribution.
    latency_spread: float = Field(0.0, ge=0, le=3)
    #: Each request gets a device of its own, as at a large provider.
    device_per_request: bool = False
    tokens_per_minute: int | None = Field(None, ge=1)
    #: The standard deviation of a step's time, as a share of it.
    jitter: float = Field(0.03, ge=0, le=1)
    faults: tuple[Fault, ...] = Field((), max_length=100)

    def fault_at(self, now: float) -> Fault | None:
        for fault in self.faults:
            if fault.at_s <= now < fault.at_s + fault.lasts_s:
                return fault
        return None


class Listener(Protocol):
    def first_token(self) -> None: ...

    def finished(self) -> None: ...

    def failed(self) -> None: ...


@dataclass(eq=False, slots=True)
class Sequence:
    arrival: Arrival
    listener: Listener
    arrivals: MutableSequence[float]
    cached_tokens: int = 0
    to_prefill: int = 0
    stopped: bool = False


class Device:
    def __init__(self, model: DeviceModel, clock: Clock, dice: random.Random) -> None:
        self.model = model
        self.prefilled_tokens = 0
        self._clock = clock
        self._dice = dice
        self._waiting: deque[Sequence] = deque()
        self._prefilling: list[Sequence] = []
        self._decoding: list[Sequence] = []
        self._memory = KvMemory(model.kv_tokens, model.prefix_cache)
        self._stepping = False
        self._tokens_left, self._tokens_left_at = float(model.tokens_per_minute or 0), 0.0

    def load(self) -> Load:
        running, waiting = len(self._prefilling) + len(self._decoding), len(self._waiting)
        size = self.model.kv_tokens
        return Load(running, waiting, min(1.0, self._memory.used_tokens / size), size)

    def exhaust_rate_limit(self) -> None:
        self._tokens_left, self._tokens_left_at = 0.0, self._clock.now

    def admit(self, arrival: Arrival) -> tuple[RateLimit | None, float]:
        """Charges the rate limit. Returns it, and how long to wait if it was too low."""
        limit, now = self.model.tokens_per_minute, self._clock.now
        if limit is None:
            return None, 0.0
        level = min(limit, self._tokens_left + (now - self._tokens_left_at) * limit / 60)
        short = arrival.prompt_tokens + (arrival.max_tokens or arrival.reply_tokens) - level
        if short <= 0:
            level -= arrival.prompt_tokens + arrival.reply_tokens
        self._tokens_left, self._tokens_left_at = level, now
        return RateLimit("tokens", 60, limit, level), max(0.0, short * 60 / limit)

    def start(self, sequence: Sequence) -> None:
        if self.model.device_per_request:
            single = self.model.model_copy(update={"device_per_request": False})
            Device(single, self._clock, self._dice).start(sequence)
            return

        def arrive() -> None:
            self._waiting.append(sequence)
            if not self._stepping:
                self._begin_step()

        spread = self._dice.lognormvariate(0, self.model.latency_spread)
        self._clock.after(self.model.latency_s * spread, arrive)

    def _begin_step(self) -> None:
        """Plans a step. A fault, or a sequence that was stopped, is noticed only here."""
        model = self.model
        if fault := model.fault_at(self._clock.now):
            if fault.kind == "hang":
                self._stepping = True
                self._clock.at(fault.at_s + fault.lasts_s, self._begin_step)
                return
            self._crash()
        self._prefilling = self._sweep(self._prefilling)
        self._decoding = self._sweep(self._decoding)
        room = model.chunk_tokens - sum(sequence.to_prefill for sequence in self._prefilling)
        while room > 0 and (sequence := self._next_to_start()):
            self._prefilling.append(sequence)
            room -= sequence.to_prefill
        running = len(self._prefilling) + len(self._decoding)
        self._stepping = bool(running)
        if running:
            tokens = model.chunk_tokens - max(0, room)
            seconds = (
                model.step_s
                + (tokens + self._attention(tokens)) / model.prefill_tokens_per_s
                + running * model.per_sequence_s
                + self._memory.context_tokens / 1000 * model.per_1k_context_s
            )
            seconds *= max(0.5, self._dice.gauss(1, model.jitter))
            self._clock.after(seconds, lambda: self._end_step(tokens))

    def _attention(self, tokens: int) -> float:
        """Returns what long contexts add to the prefill of the next `tokens`, in tokens."""
        added = 0.0
        for sequence in self._prefilling:
            taken = min(tokens, sequence.to_prefill)
            behind = sequence.arrival.prompt_tokens - sequence.to_prefill + taken / 2
            added += taken * max(0.0, behind - SHORT_CONTEXT_TOKENS) / self.model.attention_tokens
            tokens -= taken
        return added

    def _crash(self) -> None:
        for sequence in [*self._decoding, *self._prefilling, *self._waiting]:
            if not sequence.stopped:
                sequence.stopped = True
                sequence.listener.failed()
        self._prefilling, self._decoding = (
            self._sweep(self._prefilling),
            self._sweep(self._decoding),
        )
        self._memory.clear()

    def _next_to_start(self) -> Sequence | None:
        while self._waiting and self._waiting[0].stopped:
            self._waiting.popleft()
        running = len(self._prefilling) + len(self._decoding)
        if not self._waiting or running >= self.model.slots:
            return None
        if running and not self._memory.has_room_for(self._waiting[0].arrival):
            return None
        sequence = self._waiting.popleft()
        sequence.cached_tokens = self._memory.take(sequence.arrival)
        sequence.to_prefill = max(1, sequence.arrival.prompt_tokens - sequence.cached_tokens)
        return sequence

    def _end_step(self, tokens: int) -> None:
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
        self._begin_step()

    def _sweep(self, sequences: list[Sequence]) -> list[Sequence]:
        for sequence in sequences:
            if sequence.stopped:
                self._memory.release(sequence.arrival, len(sequence.arrivals))
        return [sequence for sequence in sequences if not sequence.stopped]
