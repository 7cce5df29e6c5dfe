"""The last few minutes of requests, in slices of time, for the status page.

Every request passes through here, so it only counts; sums and percentiles wait for a viewer.
"""

from collections import Counter, defaultdict, deque
from collections.abc import Callable
from functools import cached_property
from math import floor, log2

from msgspec import Struct

from laneway.core.attempt import AttemptResult
from laneway.scheduling.ticket import Lease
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
    #: The same by tenant, since the history began.
    tenant_dollars: dict[str, float]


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
        self._tenant_dollars: defaultdict[str, float] = defaultdict(float)

    def first_token(self, record: RequestRecord) -> None:
        if record.ticket and record.ticket.streaming and not record.earlier_arrivals:
            self._count_ttft(record)

    def attempt_ended(self, record: RequestRecord, lease: Lease, result: AttemptResult) -> None:
        if result.dollars:
            self._current().dollars[lease.backend] += result.dollars
            if record.tenant:
                self._tenant_dollars[record.tenant] += result.dollars

    def request_ended(self, record: RequestRecord) -> None:
        current, route = self._current(), record.route
        tally = current.tallies[route.latency_class]
        tally.outcomes[record.outcome] += 1
        tally.misses += bool(record.miss)
        tally.tokens += record.tokens
        tally.queue_s += record.queue_s
        if record.ticket and not record.ticket.streaming:
            self._count_ttft(record)
        if route.backend:
            current.flows[route.latency_class, route.hardware, route.backend] += 1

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
            tenant_dollars=self._tenant_dollars,
        )

    def _current(self) -> _Slice:
        if (now_s := self._clock() - self._began_at) >= self._slices[-1].end_s:
            self._slices.append(_Slice(now_s - now_s % SLICE_S))
        return self._slices[-1]

    def _count_ttft(self, record: RequestRecord) -> None:
        if ttft_s := record.ttft_s:
            steps = self._current().tallies[record.route.latency_class].ttft_steps
            steps[floor(log2(ttft_s) * STEPS_AN_OCTAVE)] += 1
