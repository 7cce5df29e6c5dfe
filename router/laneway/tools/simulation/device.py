"""A modelled server: its rate limit, its latency, and the steps of its data-parallel ranks."""

import random
from functools import partial

from laneway.core.events import Load, RateLimit
from laneway.tools.simulation.clock import Clock
from laneway.tools.simulation.device_model import DeviceModel
from laneway.tools.simulation.rank import Rank, Sequence
from laneway.tools.simulation.traffic import Arrival


class Device:
    def __init__(self, model: DeviceModel, clock: Clock, dice: random.Random) -> None:
        self.ranks = [Rank(model, clock, partial(self._wake, n)) for n in range(model.ranks)]
        self._clock = clock
        self._dice = dice
        #: For each rank, the ranks that step together with it. The first represents the group.
        self._groups = [self.ranks if model.lockstep else [each] for each in self.ranks]
        self._stepping: set[Rank] = set()
        self._tokens_left, self._tokens_left_at = float(model.tokens_per_minute or 0), 0.0

    @property
    def model(self) -> DeviceModel:
        """It may be replaced while the device runs, to change its speed."""
        return self.ranks[0].model

    @model.setter
    def model(self, model: DeviceModel) -> None:
        for each in self.ranks:
            each.model = model

    @property
    def prefilled_tokens(self) -> int:
        return sum(each.prefilled_tokens for each in self.ranks)

    def loads(self) -> list[Load]:
        return [each.load() for each in self.ranks]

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

    def start(self, sequence: Sequence, rank: int | None = None) -> None:
        """Starts a sequence. The default rank is the least busy, as in vLLM."""
        if self.model.device_per_request:
            single = self.model.model_copy(update={"device_per_request": False, "ranks": 1})
            Device(single, self._clock, self._dice).start(sequence)
            return

        def arrive() -> None:
            least_busy = min(self.ranks, key=lambda each: each.requests)
            (least_busy if rank is None else self.ranks[rank]).add(sequence)

        spread = self._dice.lognormvariate(0, self.model.latency_spread)
        self._clock.after(self.model.latency_s * spread, arrive)

    def _wake(self, rank: int) -> None:
        if self._groups[rank][0] not in self._stepping:
            self._begin_step(self._groups[rank])

    def _begin_step(self, group: list[Rank]) -> None:
        """Plans a step. A fault, or a sequence that was stopped, is noticed only here."""
        self._stepping.add(group[0])
        if fault := self.model.fault_at(self._clock.now):
            if fault.kind == "hang":
                self._clock.at(fault.at_s + fault.lasts_s, partial(self._begin_step, group))
                return
            for each in group:
                each.crash()
        if seconds := max([each.begin_step() for each in group]):
            seconds *= max(0.5, self._dice.gauss(1, self.model.jitter))
            self._clock.after(seconds, partial(self._end_step, group))
        else:
            self._stepping.remove(group[0])

    def _end_step(self, group: list[Rank]) -> None:
        for each in group:
            each.end_step()
        self._begin_step(group)
