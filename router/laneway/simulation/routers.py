"""The policies that can be simulated: Laneway's own, and simple ones to compare it with."""

import itertools
from abc import ABC, abstractmethod
from array import array
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableSequence
from dataclasses import dataclass, field
from functools import cache

from laneway.config.schema import Config
from laneway.core.events import Usage
from laneway.core.lane import Lane
from laneway.core.settings import BackendSettings
from laneway.policy.classify import Verdict
from laneway.policy.lanes import find_lane
from laneway.scheduling.scheduler import Scheduler
from laneway.scheduling.ticket import Lease, Preemption, Refusal, Ticket
from laneway.simulation.clock import Clock
from laneway.simulation.device import Device, Sequence
from laneway.simulation.traffic import BYTES_A_TOKEN, Arrival

SCRAPE_EVERY_S = 1.0


@dataclass(eq=False, slots=True)
class SimRequest:
    """One request's way through the simulation."""

    arrival: Arrival
    arrived_at: float
    verdict: Verdict
    on_end: "Callable[[SimRequest], None]"
    backend: str = ""
    arrivals: MutableSequence[float] = field(default_factory=list)
    predicted_ttft_s: float | None = None
    started_at: float = 0.0
    preemptions: int = 0
    #: `finished`, `refused` or `cancelled`, once it has ended.
    outcome: str = ""
    sequence: Sequence | None = None

    def end(self, outcome: str) -> None:
        self.outcome = outcome
        self.on_end(self)


class Router(ABC):
    def __init__(self, config: Config, devices: Mapping[str, Device], clock: Clock) -> None:
        self.config = config
        self.devices = devices
        self.clock = clock
        self.throttled = 0

    @abstractmethod
    def submit(self, request: SimRequest) -> None: ...

    def serving(self, model: str) -> list[BackendSettings]:
        return [b for b in self.config.backends if not b.models or model in b.models]


@dataclass(slots=True)
class _Attempt:
    router: "Laneway"
    request: SimRequest
    lease: Lease

    def first_token(self) -> None:
        self.router.scheduler.first_token(self.lease, self.router.clock.now)
        self.router.decide_soon()

    def finished(self) -> None:
        arrival = self.request.arrival
        self.lease.usage = Usage(arrival.prompt_tokens, arrival.reply_tokens)
        self.router.retire(self.lease.ticket)
        self.request.end("finished")


class Laneway(Router):
    """Does what `dispatch` does in a real gateway."""

    def __init__(self, config: Config, devices: Mapping[str, Device], clock: Clock) -> None:
        super().__init__(config, devices, clock)
        self.scheduler = Scheduler(config.backends)
        self.requests: dict[Ticket, SimRequest] = {}
        self._decides_at = float("inf")
        self._lane = cache(self._find_lane)
        for name in devices:
            self.scheduler.set_health(name, "")
        self._scrape()

    def submit(self, request: SimRequest) -> None:
        arrival, verdict = request.arrival, request.verdict
        lane = self._lane(arrival.model, verdict.latency_class, verdict.require)
        if not lane.backends:
            request.end("refused")
            return
        owner = arrival.tenant, arrival.model
        ticket = Ticket(
            class_name=verdict.latency_class,
            latency_class=request.verdict.target,
            lane=lane,
            arrived_at=request.arrived_at,
            prompt_bytes=arrival.prompt_tokens * BYTES_A_TOKEN,
            tenant=arrival.tenant,
            model=arrival.model,
            max_tokens=arrival.max_tokens,
            streaming=arrival.streaming,
            prefixes=[(end, hash((owner, key))) for end, key in arrival.prefixes],
        )
        self.requests[ticket] = request
        self.scheduler.submit(ticket, self.clock.now)
        self.decide_soon()

    def cancel(self, ticket: Ticket) -> None:
        request = self.retire(ticket)
        if request.sequence:
            request.sequence.stopped = True
        request.end("cancelled")

    def retire(self, ticket: Ticket) -> SimRequest:
        self.scheduler.retire(ticket, self.clock.now)
        self.decide_soon()
        return self.requests.pop(ticket)

    def decide_soon(self, delay_s: float = 0.0) -> None:
        moment = self.clock.now + max(0.0, delay_s) + 1e-9
        if moment < self._decides_at:
            self._decides_at = moment
            self.clock.at(moment, self._decide)

    def _decide(self) -> None:
        if self.clock.now < self._decides_at:
            return
        self._decides_at = float("inf")
        for decision in self.scheduler.decide(self.clock.now):
            match decision:
                case Refusal(ticket):
                    self.retire(ticket).end("refused")
                case Preemption(lease):
                    request = self.requests[lease.ticket]
                    request.preemptions += 1
                    if request.sequence:
                        request.sequence.stopped = True
                    self.scheduler.submit(lease.ticket, self.clock.now)
                    self.decide_soon()
                case lease:
                    self._start(lease)
        self.decide_soon(self.scheduler.wake_at - self.clock.now)

    def _start(self, lease: Lease) -> None:
        request, device = self.requests[lease.ticket], self.devices[lease.backend]
        limit, wait_s = device.admit(request.arrival)

        def answered() -> None:
            now = self.clock.now
            self.scheduler.rate_limits(lease, [limit] if limit else [], now)
            if wait_s and lease in self.scheduler.ledgers[lease.backend].charges:
                self.throttled += 1
                self.scheduler.throttle(lease.backend, wait_s, now)
                lease.charged = False
                self.scheduler.retire(lease.ticket, now)
                self.scheduler.submit(lease.ticket, now)
                self.decide_soon()

        if limit:
            self.clock.after(device.model.latency_s, answered)
        if not wait_s:
            request.backend, request.arrivals = lease.backend, lease.arrivals
            request.started_at, request.predicted_ttft_s = lease.started_at, lease.predicted_ttft_s
            request.sequence = Sequence(
                request.arrival, _Attempt(self, request, lease), lease.arrivals
            )
            device.start(request.sequence)

    def _find_lane(self, model: str, class_name: str, require: frozenset[str]) -> Lane:
        return find_lane(self.config.classes[class_name], require, self.serving(model))

    def _scrape(self) -> None:
        for name, device in self.devices.items():
            if not self.scheduler.ledgers[name].hosted:
                self.scheduler.scraped(name, device.load(), self.clock.now)
        self.clock.after(SCRAPE_EVERY_S, self._scrape)


@dataclass(slots=True)
class _Unwatched:
    request: SimRequest
    open_calls: Counter[str]

    def first_token(self) -> None:
        pass

    def finished(self) -> None:
        self.open_calls[self.request.backend] -= 1
        self.request.end("finished")


class RoundRobin(Router):
    """Sends everything at once, to each backend in turn. A rate limit passes it to the next."""

    def __init__(self, config: Config, devices: Mapping[str, Device], clock: Clock) -> None:
        super().__init__(config, devices, clock)
        self._turns: dict[tuple[str, ...], Iterator[str]] = {}
        self.open_calls: Counter[str] = Counter()

    def candidates(self, request: SimRequest) -> list[BackendSettings]:
        return [b for b in self.serving(request.arrival.model) if b.tags >= request.verdict.require]

    def in_order(self, names: tuple[str, ...]) -> Iterable[str]:
        return itertools.islice(self._turns.setdefault(names, itertools.cycle(names)), len(names))

    def submit(self, request: SimRequest) -> None:
        for name in self.in_order(tuple(backend.name for backend in self.candidates(request))):
            if self.devices[name].admit(request.arrival)[1]:
                self.throttled += 1
                continue
            request.backend, request.arrivals = name, array("d")
            self.open_calls[name] += 1
            listener = _Unwatched(request, self.open_calls)
            self.devices[name].start(Sequence(request.arrival, listener, request.arrivals))
            return
        request.end("refused")


class LeastBusy(RoundRobin):
    """A load balancer's least connections: the backend with the fewest calls open comes first."""

    def in_order(self, names: tuple[str, ...]) -> Iterable[str]:
        return sorted(names, key=lambda name: self.open_calls[name])


class StaticSplit(RoundRobin):
    """What a careful operator does by hand: the GPUs for bulk work, and the rest for chat.

    A fleet of one kind is cut in half.
    """

    def candidates(self, request: SimRequest) -> list[BackendSettings]:
        serving = super().candidates(request)
        bulk = [backend for backend in serving if backend.hardware == "gpu"]
        if len(bulk) in (0, len(serving)):
            bulk = serving[len(serving) // 2 :]
        chat = [backend for backend in serving if backend not in bulk]
        return chat if chat and request.verdict.target.ttft_s else bulk


POLICIES: dict[str, type[Router]] = {
    "laneway": Laneway,
    "static split": StaticSplit,
    "round robin": RoundRobin,
}
