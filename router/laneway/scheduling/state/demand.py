"""Tracks which classes want which backends on every replica, and how much each class was served."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from laneway.scheduling import tuning
from laneway.scheduling.state.queued import QueuedRequest


class Headroom(NamedTuple):
    """The tightest targets among more urgent classes that have lately wanted a backend."""

    ttft_s: float
    tpot_s: float


class Want(NamedTuple):
    """A class's targets, and the backends that are to keep headroom for it."""

    priority: int
    ttft_s: float
    tpot_s: float | None
    backends: frozenset[str]


class Demand:
    def __init__(self) -> None:
        #: Until when each holds: this replica's own, and with those of the others.
        self.own: dict[Want, float] = {}
        self._wanted: dict[Want, float] = {}
        self._headrooms: dict[int, dict[str, Headroom]] = {}
        self._expires_at = math.inf
        #: The highest priority that is waiting for each backend, here and on other replicas.
        self.awaited: dict[str, int] = {}
        self.awaited_by_peers: dict[str, int] = {}
        self._served: dict[str, dict[str, float]] = defaultdict(lambda: defaultdict(float))
        self._decayed_at = -math.inf

    def note(self, queued: QueuedRequest, now: float) -> None:
        if (target := queued.latency_class).ttft_s:
            want = Want(
                target.priority, target.ttft_s, target.tpot_s, queued.eligible.backend_names
            )
            self.own[want] = until = now + tuning.HEADROOM_KEPT_S
            self.keep_headroom(want, until)

    def keep_headroom(self, want: Want, until: float) -> None:
        if want not in self._wanted:
            self._headrooms.clear()
            self._expires_at = min(self._expires_at, until)
        self._wanted[want] = max(until, self._wanted.get(want, until))

    def headrooms(self, priority: int, now: float) -> dict[str, Headroom]:
        """Returns, for each backend, what work of this priority must leave room for."""
        if now > self._expires_at:
            self._wanted = {want: until for want, until in self._wanted.items() if until > now}
            self.own = {want: until for want, until in self.own.items() if until > now}
            self._expires_at = min(self._wanted.values(), default=math.inf)
            self._headrooms.clear()
        if priority not in self._headrooms:
            headrooms = self._headrooms[priority] = {}
            for want in self._wanted:
                if want.priority > priority:
                    own = Headroom(want.ttft_s, want.tpot_s or math.inf)
                    for name in want.backends:
                        headrooms[name] = Headroom(*map(min, own, headrooms.get(name, own)))
        return self._headrooms[priority]

    def new_round(self) -> None:
        """Forgets what was awaited, before the queue is gone through again."""
        self.awaited.clear()

    def await_backends(self, names: Iterable[str], priority: int) -> None:
        """Reserves backends for a waiting request, so that lower classes cannot take capacity as it
        frees up."""
        for name in names:
            self.awaited[name] = max(priority, self.awaited.get(name, priority))

    def set_awaited_by_peers(self, by_peer: Iterable[Mapping[str, int]]) -> None:
        awaited = self.awaited_by_peers = {}
        for theirs in by_peer:
            for name, priority in theirs.items():
                awaited[name] = max(priority, awaited.get(name, priority))

    def is_awaited(self, name: str, priority: int) -> bool:
        """Whether a request of a higher priority is waiting for a backend."""
        here, elsewhere = self.awaited, self.awaited_by_peers
        return here.get(name, priority) > priority or elsewhere.get(name, priority) > priority

    def served(self, queued: QueuedRequest, tokens: float, now: float) -> None:
        if now - self._decayed_at > tuning.RECENT_S:
            self._decayed_at = now
            for by_class in self._served.values():
                for name in by_class:
                    by_class[name] /= 2
        self._served[queued.model][queued.class_name] += tokens

    def is_owed(self, queued: QueuedRequest) -> bool:
        """Whether its class has had less than `min_share` of its model's recent prompt tokens."""
        if not queued.latency_class.min_share:
            return False
        by_class = self._served[queued.model]
        return by_class[queued.class_name] < queued.latency_class.min_share * sum(by_class.values())
