"""The last few minutes of ended requests, in slices of time, for the status page.

Every request passes through here, so it only counts; sums and percentiles wait for a viewer.
"""

from collections import Counter, defaultdict, deque
from collections.abc import Callable
from functools import cached_property
from math import floor, inf, log2

from msgspec import Struct

from laneway.telemetry.decisions import Decision, Decisions
from laneway.telemetry.observers import Observer
from laneway.telemetry.record import RequestRecord
from laneway.telemetry.tally import STEPS_AN_OCTAVE, Figures, Tally, figures

SLICE_S = 2
KEPT_S = 180
WINDOW_S = 60


class Point(Struct, kw_only=True):
    start_s: float
    classes: dict[str, Figures]
    dollars: float


class Flow(Struct):
    latency_class: str
    hardware: str
    backend: str
    requests: int


class Recent(Struct, kw_only=True):
    """Times are in seconds since the history began. The class of a request that had none is ''."""

    uptime_s: float
    slice_s: float
    kept_s: float
    #: The whole slices in which a request ended, from the oldest.
    points: list[Point]
    #: What `classes`, `flows` and `dollars` cover: about a minute, up to now.
    window_s: float
    classes: dict[str, Figures]
    flows: list[Flow]
    #: Paid by the token, by backend.
    dollars: dict[str, float]
    decisions: list[Decision]


class _Slice:
    def __init__(self, start_s: float) -> None:
        self.start_s, self.end_s = start_s, start_s + SLICE_S
        self.tallies: defaultdict[str, Tally] = defaultdict(Tally)
        self.flows: defaultdict[tuple[str, str, str], int] = defaultdict(int)
        self.dollars: defaultdict[str, float] = defaultdict(float)

    @cached_property
    def point(self) -> Point:
        """Only for a slice that is over."""
        classes = {name: figures([tally]) for name, tally in self.tallies.items()}
        return Point(start_s=self.start_s, classes=classes, dollars=sum(self.dollars.values()))


class History(Observer):
    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._began_at = clock()
        self._slices = deque([_Slice(0)], maxlen=KEPT_S // SLICE_S + 1)
        self._decisions = Decisions()

    def request_ended(self, record: RequestRecord) -> None:
        now_s, current = self._clock() - self._began_at, self._slices[-1]
        if now_s >= current.end_s:
            self._slices.append(current := _Slice(now_s - now_s % SLICE_S))
            self._decisions.forget_before(now_s - KEPT_S)
        route, ttft_s, outcome = record.route, record.ttft_s, record.outcome
        tally = current.tallies[route.latency_class]
        tally.outcomes[outcome] += 1
        tally.tokens += record.tokens
        tally.queue_s += record.queue_s
        if ttft_s:
            tally.ttft_steps[floor(log2(ttft_s) * STEPS_AN_OCTAVE)] += 1
        if route.backend:
            current.flows[route.latency_class, route.hardware, route.backend] += 1
        for lease in record.leases:
            if lease.result and lease.result.dollars:
                current.dollars[lease.backend] += lease.result.dollars
        due_s = record.ticket.due_at - record.arrived_at if record.ticket else inf
        self._decisions.add(Decision(now_s, route, record.model, outcome, ttft_s, due_s))

    def view(self) -> Recent:
        now_s = self._clock() - self._began_at
        since_s = max(0, now_s - now_s % SLICE_S - WINDOW_S)
        tallies: defaultdict[str, list[Tally]] = defaultdict(list)
        flows: Counter[tuple[str, str, str]] = Counter()
        dollars: defaultdict[str, float] = defaultdict(float)
        for each in self._slices:
            if each.start_s >= since_s:
                flows.update(each.flows)
                for name, tally in each.tallies.items():
                    tallies[name].append(tally)
                for name, spent in each.dollars.items():
                    dollars[name] += spent
        return Recent(
            uptime_s=now_s,
            slice_s=SLICE_S,
            kept_s=KEPT_S,
            points=[s.point for s in self._slices if s.tallies and 0 <= now_s - s.end_s < KEPT_S],
            window_s=max(now_s - since_s, SLICE_S),
            classes={name: figures(own) for name, own in tallies.items()},
            flows=[Flow(*way, requests) for way, requests in flows.items()],
            dollars=dollars,
            decisions=self._decisions.sample(),
        )
