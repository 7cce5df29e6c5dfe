"""Keeps the reports of the latest requests, within a bound, and finds them on any replica."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from heapq import nlargest
from itertools import chain, islice, zip_longest
from time import monotonic
from typing import TypeVar

import msgspec

from laneway.admin.reports import KeptReport, RequestReport, keep
from laneway.cluster.queries import Queries
from laneway.core.errors import NotFound, quote
from laneway.core.slices import gather_in_slices
from laneway.fleet.registry import Fleet
from laneway.telemetry.history import KEPT_S
from laneway.telemetry.observers import Observer
from laneway.telemetry.record import RequestRecord

T = TypeVar("T")

MAX_KEPT, DROPPED_AT_ONCE = 10_000, 100
MAX_FOUND, MAX_MATCHES, SHOWN = 10, 50, 12

_decode = msgspec.msgpack.Decoder(list[RequestReport]).decode

_TOPIC = "report"


class RecentRequests(Observer):
    """The commonest kind of request loses its oldest, so a flood pushes out only its own."""

    def __init__(self, fleet: Fleet, queries: Queries, flush: Callable[[], None]) -> None:
        """`flush` delivers the events that observers have yet to hear of."""
        self._fleet, self._queries, self._flush = fleet, queries, flush
        queries.handlers[_TOPIC] = self._answer_peer
        self._open: set[RequestRecord] = set()
        #: By class, tenant, outcome and cause.
        self._kinds: dict[tuple[str, str, str, str], deque[KeptReport]] = defaultdict(deque)
        self._count = 0

    def request_started(self, record: RequestRecord) -> None:
        self._open.add(record)

    def request_ended(self, record: RequestRecord) -> None:
        self._open.discard(record)
        cause = record.error.code if record.error else record.miss
        kind = record.route.latency_class, record.tenant, record.outcome, cause
        self._kinds[kind].append(keep(record, record.ended_at))
        self._count += 1
        if self._count > MAX_KEPT:
            commonest = max(self._kinds.values(), key=len)
            for _ in range(min(DROPPED_AT_ONCE, len(commonest) // 2 + 1)):
                commonest.popleft()
                self._count -= 1

    async def find(self, request_id: str) -> list[RequestReport]:
        """Returns the newest reports with an id, or raises if no replica has any."""
        answers, silent = await self._queries.ask(_TOPIC, request_id[:128])
        found = [*self._own(request_id), *chain.from_iterable(map(_decode, filter(None, answers)))]
        if not found:
            unheard = f"; {silent} of the replicas did not answer" if silent else ""
            cause = f"no request {quote(request_id)} is among a replica's last {MAX_KEPT:,}"
            raise NotFound(cause + unheard, field="request_id")
        return sorted(found, key=lambda each: -each.arrived_at)[:MAX_FOUND]

    async def search(self, text: str) -> list[RequestReport]:
        """Returns the newest of this process's ended requests that match every word of a text."""
        self._flush()
        words, kept = text.lower().split(), list(chain.from_iterable(self._kinds.values()))
        found = await gather_in_slices(e if _matches(e.report, words) else None for e in kept)
        newest = nlargest(MAX_MATCHES, filter(None, found), key=lambda e: _ended_at(e.report))
        return await gather_in_slices(each.complete(self._fleet) for each in newest)

    async def _answer_peer(self, request_id: str) -> bytes:
        return msgspec.msgpack.encode(self._own(request_id))

    def sample(self) -> list[RequestReport]:
        """Returns a few of the last active minutes, the newest first. Each kind has its turn."""
        latest = (_ended_at(kept[-1].report) for kept in self._kinds.values() if kept)
        since, lines = max(latest, default=0) - KEPT_S, []
        for kept in self._kinds.values():
            if fresh := [d for d in islice(reversed(kept), SHOWN) if _ended_at(d.report) > since]:
                lines.append(fresh)
        lines.sort(
            key=lambda line: (line[0].report.outcome == "on_target", -_ended_at(line[0].report))
        )
        return _newest_first(each.complete(self._fleet) for each in _take_turns(lines))

    def _own(self, request_id: str) -> list[RequestReport]:
        self._flush()
        still_open = (each for each in self._open if each.request_id == request_id)
        ended = chain.from_iterable(map(reversed, self._kinds.values()))
        found = chain(
            (keep(each, monotonic(), is_open=True) for each in still_open),
            (each for each in ended if each.report.request_id == request_id),
        )
        return [each.complete(self._fleet) for each in islice(found, MAX_FOUND)]


def newest_of_each_worker(samples: list[list[RequestReport]]) -> list[RequestReport]:
    """Makes one sample of several, with what went wrong first in line."""
    lines = [sorted(each, key=lambda report: report.outcome == "on_target") for each in samples]
    return _newest_first(_take_turns(lines))


def newest_matches(matches: Iterable[list[RequestReport]]) -> list[RequestReport]:
    """Makes one result of several workers' searches."""
    return _newest_first(chain.from_iterable(matches))[:MAX_MATCHES]


def _matches(report: RequestReport, words: list[str]) -> bool:
    names = report.request_id, report.tenant, report.latency_class, report.model
    backends = (each.backend for each in report.attempts)
    text = " ".join((*names, report.outcome.replace("_", " "), *backends)).lower()
    return all(word in text for word in words)


def _take_turns(lines: list[list[T]]) -> Iterable[T]:
    return islice(filter(None, chain.from_iterable(zip_longest(*lines))), SHOWN)


def _newest_first(reports: Iterable[RequestReport]) -> list[RequestReport]:
    return sorted(reports, key=_ended_at, reverse=True)


def _ended_at(report: RequestReport) -> float:
    return report.arrived_at + report.total_s
