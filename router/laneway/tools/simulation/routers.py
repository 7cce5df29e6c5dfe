"""What a simulated router is, and the simple ones with which Laneway is compared."""

import itertools
from abc import ABC, abstractmethod
from array import array
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from collections.abc import Sequence as Times
from dataclasses import dataclass, field

from laneway.config.schema import Config
from laneway.core.settings import BackendSettings, model_settings
from laneway.policy.classify import Verdict
from laneway.tools.simulation.clock import Clock
from laneway.tools.simulation.device import Device
from laneway.tools.simulation.rank import Sequence
from laneway.tools.simulation.traffic import Arrival


@dataclass(eq=False, slots=True)
class SimRequest:
    """One request's way through the simulation."""

    arrival: Arrival
    arrived_at: float
    verdict: Verdict
    on_end: "Callable[[SimRequest], None]"
    #: These three are of the attempt that leads.
    backend: str = ""
    started_at: float = 0.0
    predicted_ttft_s: float | None = None
    #: The tokens that its caller had from attempts that then failed.
    earlier_arrivals: list[float] = field(default_factory=list)
    cached_tokens: int = 0
    reloaded_tokens: int = 0
    preemptions: int = 0
    hedges: int = 0
    failovers: int = 0
    #: `finished`, `refused`, `failed` or `cancelled`, once it has ended.
    outcome: str = ""
    _arrivals: Times[float] = ()

    @property
    def arrivals(self) -> Times[float]:
        """When each token came."""
        return (
            [*self.earlier_arrivals, *self._arrivals] if self.earlier_arrivals else self._arrivals
        )

    def lead(
        self, backend: str, arrivals: Times[float], at: float, predicted_ttft_s: float | None = None
    ) -> None:
        self.backend, self._arrivals = backend, arrivals
        self.started_at, self.predicted_ttft_s = at, predicted_ttft_s

    def requeued(self) -> None:
        if self.arrival.streaming:
            self.earlier_arrivals += self._arrivals
        self._arrivals = ()

    def end(self, outcome: str) -> None:
        self.outcome = outcome
        self.on_end(self)


class Router(ABC):
    def __init__(self, config: Config, devices: Mapping[str, Device], clock: Clock) -> None:
        self.config = config
        self.devices = devices
        self.clock = clock
        self.throttled = 0
        #: When each attempt that cost something ended, and its dollars.
        self.bills: list[tuple[float, float]] = []

    @abstractmethod
    def submit(self, request: SimRequest) -> None: ...

    def serving(self, model: str) -> list[BackendSettings]:
        return [b for b in self.config.backends if not b.models or model in b.models]

    def bill(self, dollars: float) -> None:
        if dollars:
            self.bills.append((self.clock.now, dollars))


@dataclass(slots=True)
class _Proxied:
    router: "RoundRobin"
    request: SimRequest
    backend: BackendSettings
    sequence: Sequence = field(init=False)

    def first_token(self) -> None:
        pass

    def finished(self) -> None:
        arrival = self.request.arrival
        price = model_settings(self.backend, arrival.model).price
        self.request.cached_tokens = cached = self.sequence.cached_tokens
        self.request.reloaded_tokens = self.sequence.reloaded_tokens
        self.router.bill(price.dollars(arrival.prompt_tokens, arrival.reply_tokens, cached))
        self._end("finished")

    def failed(self) -> None:
        self._end("failed")

    def _end(self, outcome: str) -> None:
        self.router.open_calls[self.backend.name] -= 1
        self.request.end(outcome)


class RoundRobin(Router):
    """Sends everything at once, to each backend in turn. One that has crashed, or is at its rate
    limit, passes the request to the next."""

    def __init__(self, config: Config, devices: Mapping[str, Device], clock: Clock) -> None:
        super().__init__(config, devices, clock)
        self._turns: dict[tuple[str, ...], Iterator[str]] = {}
        self.open_calls: Counter[str] = Counter()

    def candidates(self, request: SimRequest) -> list[BackendSettings]:
        return [b for b in self.serving(request.arrival.model) if b.tags >= request.verdict.require]

    def in_order(self, names: tuple[str, ...]) -> Iterable[str]:
        return itertools.islice(self._turns.setdefault(names, itertools.cycle(names)), len(names))

    def submit(self, request: SimRequest) -> None:
        backends = {backend.name: backend for backend in self.candidates(request)}
        for name in self.in_order(tuple(backends)):
            device = self.devices[name]
            if (fault := device.model.fault_at(self.clock.now)) and fault.kind == "crash":
                continue
            if device.admit(request.arrival)[1]:
                self.throttled += 1
                continue
            request.lead(name, arrivals := array("d"), self.clock.now)
            self.open_calls[name] += 1
            proxied = _Proxied(self, request, backends[name])
            proxied.sequence = Sequence(request.arrival, proxied, arrivals)
            device.start(proxied.sequence)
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
