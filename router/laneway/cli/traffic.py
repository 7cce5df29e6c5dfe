"""The traffic that the flags of `simulate` and `plan` describe."""

from collections.abc import Container, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from laneway.core.errors import SetupError
from laneway.tools.simulation.traces import read_trace
from laneway.tools.simulation.traffic import GENERATORS, MAX_REQUESTS, Arrival

CHATS_PER_S = 5.0


@dataclass(frozen=True)
class Traffic:
    """Which traces to play, which part of each, and how fast."""

    traces: Sequence[str]
    start_s: float
    seconds: float
    speed: float

    def __str__(self) -> str:
        names = " and ".join(Path(name).name for name in self.traces)
        start = f" from {self.start_s:g} s" if self.start_s else ""
        return names + start + (f" at {self.speed:g} times its rate" if self.speed != 1 else "")

    def arrivals(self, classes: Container[str], seed: int) -> list[Arrival]:
        trace = [a for n, name in enumerate(self.traces) for a in self._read(name, seed + 10 * n)]
        trace.sort(key=lambda arrival: arrival.at)
        if not trace or not trace[-1].at:
            raise SetupError(
                "the trace has too few requests in this window; see --start and --seconds"
            )
        _check_size(len(trace))
        for name in (arrival.latency_class for arrival in trace):
            if name and name not in classes:
                raise SetupError(f"the trace has the class {name!r}, and `classes` does not")
        return trace

    def _read(self, name: str, seed: int) -> list[Arrival]:
        if name in GENERATORS:
            _check_size(CHATS_PER_S * self.speed * self.seconds)
            return GENERATORS[name](CHATS_PER_S * self.speed, self.seconds, seed)
        if not Path(name).exists():
            raise SetupError(f"{name} is neither a file nor one of {', '.join(GENERATORS)}")
        moved = map(self._retimed, read_trace(Path(name)))
        return [arrival for arrival in moved if 0 <= arrival.at < self.seconds]

    def _retimed(self, arrival: Arrival) -> Arrival:
        at, pause_s = (arrival.at - self.start_s) / self.speed, arrival.pause_s
        return replace(arrival, at=at, pause_s=pause_s and pause_s / self.speed)


def _check_size(requests: float) -> None:
    if requests > MAX_REQUESTS:
        raise SetupError(f"at most {MAX_REQUESTS:,} requests can be simulated; lower --seconds")
