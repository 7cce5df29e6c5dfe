"""Plays a trace, and a flood of bulk work beside it, through one policy."""

import math
import random
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import count

from laneway.config.schema import Config
from laneway.config.virtual_models import Path
from laneway.core.request import Call, Request
from laneway.core.settings import model_settings
from laneway.policy.classify import Classifier
from laneway.policy.tiers import may_fall_back
from laneway.policy.virtual_models import VirtualModels
from laneway.tools.simulation.clock import Clock
from laneway.tools.simulation.device import Device
from laneway.tools.simulation.device_model import DeviceModel
from laneway.tools.simulation.gateway import Laneway
from laneway.tools.simulation.routers import RoundRobin, Router, SimRequest, StaticSplit
from laneway.tools.simulation.traffic import Arrival, bulk_work

# After the last arrival, requests with a target get this long to finish.
OVERTIME_S = 120.0
RETRY_AFTER_REFUSAL_S = 1.0
POLICIES: dict[str, type[Router]] = {
    "laneway": Laneway,
    "static split": StaticSplit,
    "round robin": RoundRobin,
}


def warm_up_for(seconds: float) -> float:
    return min(20.0, seconds / 5)


@dataclass(frozen=True)
class Scenario:
    config: Config
    devices: Mapping[str, DeviceModel]
    trace: Sequence[Arrival]
    #: How many calls a bulk script keeps open for as long as the trace lasts.
    bulk_calls: int = 0
    warm_up_s: float = 0.0
    seed: int = 0
    #: For traffic that names none. Left out, it is the first that a backend lists.
    model: str = ""

    @property
    def seconds(self) -> float:
        return self.trace[-1].at


class Run:
    def __init__(
        self, scenario: Scenario, policy: type[Router], bulk_source: Iterator[Arrival] | None = None
    ) -> None:
        self.scenario = scenario
        self.clock = Clock()
        dice = random.Random(scenario.seed)
        self.devices = {n: Device(model, self.clock, dice) for n, model in scenario.devices.items()}
        self.router = policy(scenario.config, self.devices, self.clock)
        self.requests: list[SimRequest] = []
        self._classifier = Classifier(scenario.config)
        self._tenants = {tenant.name: tenant for tenant in scenario.config.tenants}
        self._bulk = bulk_source or bulk_work(scenario.seed)
        listed = [model for backend in scenario.config.backends for model in backend.models]
        self._model, self._listed = scenario.model or next(iter(listed), "model"), set(listed)
        self._virtual_models, self._draws = VirtualModels(scenario.config.models), count()
        self._awaited = 0
        # By the `id` of a turn, the one that is sent after it.
        self._next_turns: dict[int, Arrival] = {}

    def play(self) -> None:
        last_turns: dict[int, Arrival] = {}
        for arrival in self.scenario.trace:
            if arrival.pause_s is not None and arrival.session in last_turns:
                self._next_turns[id(last_turns[arrival.session])] = arrival
            else:
                self.clock.at(arrival.at, partial(self._arrive, arrival, False))
            last_turns[arrival.session] = arrival
        for _ in range(self.scenario.bulk_calls):
            self.clock.at(0, self._send_bulk)
        self.clock.run(until=self.scenario.seconds)
        self.clock.run(self.scenario.seconds + OVERTIME_S, done=lambda: not self._awaited)

    def _send_bulk(self) -> None:
        if self.clock.now < self.scenario.seconds:
            self._arrive(next(self._bulk), True)

    def _arrive(self, arrival: Arrival, is_bulk: bool) -> None:
        on_end = partial(self._ended, is_bulk, self._next_turns.pop(id(arrival), None))
        path = self._resolve(arrival)
        if path[-1] != arrival.model:
            arrival = replace(arrival, model=path[-1])
        call = Call(
            request=Request(model=arrival.model),
            virtual_models=path[:-1],
            streaming=arrival.streaming,
            declared_class=arrival.latency_class,
            user=arrival.user,
        )
        now = self.clock.now
        tenant = self._tenants.get(arrival.tenant)
        verdict = self._classifier.classify(call, tenant, now, arrival.prompt_tokens)
        self.requests.append(SimRequest(arrival, now, verdict, on_end))
        self._awaited += not is_bulk
        self._classifier.opened(verdict, now)
        self.router.submit(self.requests[-1])

    def _resolve(self, arrival: Arrival) -> Path:
        """Picks the side of each split, and falls back past models that are down or too small."""
        asked, virtual = arrival.model or self._model, self._virtual_models
        if not (name := virtual.find(asked, asked in self._listed)):
            return (asked,)
        tenant = self._tenants.get(arrival.tenant)
        allowed = virtual.allowed(name, tenant.models if tenant else None)
        sticky = arrival.user or str(arrival.session or f"draw {next(self._draws)}")
        paths = virtual.resolve(name, sticky, lambda path: path[-1] in allowed) or [(asked,)]
        target = self.scenario.config.classes.get(arrival.latency_class)
        serving = [self.router.serving(path[-1]) for path in paths]
        for place, path in enumerate(paths):
            is_open = not target or may_fall_back(target, serving[:place], serving[place])
            if is_open and self._can_answer(path[-1], arrival):
                return path
        return paths[0]

    def _can_answer(self, model: str, arrival: Arrival) -> bool:
        return any(
            not self.devices[each.name].model.fault_at(self.clock.now)
            and arrival.prompt_tokens < (model_settings(each, model).context_tokens or math.inf)
            for each in self.router.serving(model)
        )

    def _ended(self, is_bulk: bool, next_turn: Arrival | None, request: SimRequest) -> None:
        self._classifier.closed(request.verdict, self.clock.now)
        self._awaited -= not is_bulk
        if is_bulk:
            pause_s = 0.001 if request.outcome == "finished" else RETRY_AFTER_REFUSAL_S
            self.clock.after(pause_s, self._send_bulk)
        elif (
            next_turn and (at := self.clock.now + (next_turn.pause_s or 0)) < self.scenario.seconds
        ):
            self.clock.at(at, partial(self._arrive, next_turn, False))
