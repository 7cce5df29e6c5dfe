"""The last few minutes of requests, in slices of time, for the status page.

Every request passes through here, so it only counts; sums and percentiles wait for a viewer.
"""

from collections import Counter, defaultdict
from collections.abc import Callable
from math import floor, log2

from msgspec import Struct

from laneway.core.attempt import AttemptResult
from laneway.policy.classify import SHORT_CLIP_S
from laneway.scheduling.state.queued import Lease
from laneway.telemetry.observers import Observer
from laneway.telemetry.record import RequestRecord
from laneway.telemetry.tally import STEPS_AN_OCTAVE, Figures, Tally, add_counts, figures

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


class Activity(Struct):
    """The last minute in which any request ended, however long ago."""

    ended_s: float
    outcomes: dict[str, int]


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
    last_activity: Activity | None


class _Slice:
    def __init__(self, start_s: float) -> None:
        self.start_s, self.end_s = start_s, start_s + SLICE_S
        self.tallies: defaultdict[str, Tally] = defaultdict(Tally)
        self.flows: defaultdict[tuple[str, str, str], int] = defaultdict(int)
        self.dollars: defaultdict[str, float] = defaultdict(float)
        self._point: Point | None = None

    def add(self, other: "_Slice") -> None:
        for name, tally in other.tallies.items():
            self.tallies[name].add(tally)
        add_counts(self.flows, other.flows)
        add_counts(self.dollars, other.dollars)
        self._point = None

    @property
    def point(self) -> Point:
        """Only for a slice that is over."""
        if not self._point:
            classes = {name: figures([tally]) for name, tally in self.tallies.items()}
            self._point = Point(
                start_s=self.start_s, classes=classes, dollars=sum(self.dollars.values())
            )
        return self._point


#: Slices, and tenants' dollars.
Gains = tuple[list[_Slice], dict[str, float]]


class History(Observer):
    def __init__(self, clock: Callable[[], float], began_at: float | None = None) -> None:
        self._clock = clock
        self._began_at = clock() if began_at is None else began_at
        self._slices: dict[float, _Slice] = {}
        self._tenant_dollars: defaultdict[str, float] = defaultdict(float)

    def first_token(self, record: RequestRecord) -> None:
        if record.queued and record.queued.streaming and not record.earlier_arrivals:
            self._count_ttft(record)

    def attempt_ended(self, record: RequestRecord, lease: Lease, result: AttemptResult) -> None:
        if result.dollars:
            self._current().dollars[lease.backend] += result.dollars
            if record.tenant:
                self._tenant_dollars[record.tenant] += result.dollars

    def request_ended(self, record: RequestRecord) -> None:
        current, route = self._current(), record.route
        tally = current.tallies[route.latency_class]
        tally.outcomes[record.outcome] += record.count
        tally.misses += record.count * bool(record.miss)
        tally.tokens += record.tokens
        tally.queue_s += record.queue_s
        if record.queued and not record.queued.streaming:
            self._count_ttft(record)
        if route.backend:
            current.flows[route.latency_class, route.hardware, route.backend] += 1

    def take(self) -> Gains:
        """Hands over all that has been counted since the last call, for another's `add`."""
        gains = list(self._slices.values()), self._tenant_dollars
        self._slices, self._tenant_dollars = {}, defaultdict(float)
        return gains

    def add(self, gains: Gains) -> None:
        for each in gains[0]:
            self._slice_at(each.start_s).add(each)
        add_counts(self._tenant_dollars, gains[1])

    def view(self) -> Recent:
        now_s = self._clock() - self._began_at
        since_s = max(0, now_s - now_s % SLICE_S - WINDOW_S)
        tallies: defaultdict[str, list[Tally]] = defaultdict(list)
        flows: Counter[tuple[str, str, str]] = Counter()
        dollars: defaultdict[str, float] = defaultdict(float)
        slices = [self._slices[start_s] for start_s in sorted(self._slices)]
        for each in slices:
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
            points=[s.point for s in slices if s.tallies and 0 <= now_s - s.end_s < KEPT_S],
            window_s=max(now_s - since_s, SLICE_S),
            classes={name: figures(own) for name, own in tallies.items()},
            flows=[Flow(*way, requests) for way, requests in flows.items()],
            dollars=dollars,
            tenant_dollars=self._tenant_dollars,
            last_activity=_last_activity([each for each in slices if each.tallies]),
        )

    def _current(self) -> _Slice:
        return self._slice_at((self._clock() - self._began_at) // SLICE_S * SLICE_S)

    def _slice_at(self, start_s: float) -> _Slice:
        if not (found := self._slices.get(start_s)):
            self._slices = {at: each for at, each in self._slices.items() if at >= start_s - KEPT_S}
            found = self._slices[start_s] = _Slice(start_s)
        return found

    def _count_ttft(self, record: RequestRecord) -> None:
        audio = record.queued and record.queued.audio
        if audio and audio.seconds > SHORT_CLIP_S:  # Its wait grows with its length.
            return
        if ttft_s := record.ttft_s:
            steps = self._current().tallies[record.route.latency_class].ttft_steps
            steps[floor(log2(ttft_s) * STEPS_AN_OCTAVE)] += 1


def _last_activity(slices: list[_Slice]) -> Activity | None:
    """Old slices are dropped only to make room for a new one, so the last are always there."""
    if not slices:
        return None
    ended_s = slices[-1].end_s
    tallies = [t for s in slices if s.start_s >= ended_s - WINDOW_S for t in s.tallies.values()]
    return Activity(ended_s, figures(tallies).outcomes)
