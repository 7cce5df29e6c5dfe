"""How metrics, logs, traces and the sizer hear of requests. None of them can change one."""

import asyncio
import logging
from collections.abc import Callable, Iterable
from time import monotonic
from typing import Any, ClassVar

from msgspec.structs import replace

from laneway.core.attempt import AttemptOutcome, AttemptResult
from laneway.core.errors import GatewayError, Saturated
from laneway.core.request import Call, Request
from laneway.policy.classify import Verdict
from laneway.scheduling.state.queued import Lease
from laneway.telemetry.record import RequestRecord

MAX_DELAY_S, MAX_BATCH = 0.05, 64

log = logging.getLogger(__name__)


class Observer:
    """A subclass overrides the events that concern it. Each runs on the loop, so keep it quick."""

    #: Whether it hears of each event at once. Others may hear up to `MAX_DELAY_S` later, in order.
    is_immediate: ClassVar[bool] = False

    def request_started(self, record: RequestRecord) -> None:
        pass

    def attempt_started(
        self, record: RequestRecord, lease: Lease, call: Call, request: Request
    ) -> str | None:
        """Only for an immediate observer, which may return a trace context for the backend.

        `request` is the call's, as it was fitted to this attempt.
        """
        return None

    def first_token(self, record: RequestRecord) -> None:
        """Follows the first token of each attempt that takes the lead."""

    def attempt_ended(self, record: RequestRecord, lease: Lease, result: AttemptResult) -> None:
        """For a hedge that has lost, it may follow `request_ended`."""

    def retrying(self, record: RequestRecord, lease: Lease, error: GatewayError) -> None:
        pass

    def request_ended(self, record: RequestRecord) -> None:
        pass


class Observers(Observer):
    """Passes each event to every observer. A fault in one is logged, and goes no further.

    Events go in batches, which keeps the work off the token path and takes a third of the time,
    since the code stays in the processor's cache. A failure ends a batch: the record is about to
    change, and its error keeps the request's memory.
    """

    def __init__(self) -> None:
        events = [name for name, member in vars(Observer).items() if callable(member)]
        self._immediate: dict[str, list[Callable[..., Any]]] = {event: [] for event in events}
        self._batched: dict[str, list[Callable[..., Any]]] = {event: [] for event in events}
        self._batch: list[tuple[str, tuple[object, ...]]] = []
        #: The record in the batch that counts the calls shed for each tenant, key and class.
        self._shed: dict[tuple[str, str, str], RequestRecord] = {}
        self._timer: asyncio.TimerHandle | None = None

    def add(self, observers: Iterable[Observer | None]) -> None:
        for observer in filter(None, observers):
            by_event = self._immediate if observer.is_immediate else self._batched
            for event, handlers in by_event.items():
                if getattr(type(observer), event) is not getattr(Observer, event):
                    handlers.append(getattr(observer, event))

    def request_started(self, record: RequestRecord) -> None:
        self._notify("request_started", record)

    def attempt_started(
        self, record: RequestRecord, lease: Lease, call: Call, request: Request
    ) -> str:
        traceparent = record.traceparent
        for handler in self._immediate["attempt_started"]:
            traceparent = observe(handler, record, lease, call, request) or traceparent
        return traceparent

    def first_token(self, record: RequestRecord) -> None:
        self._notify("first_token", record)

    def attempt_ended(self, record: RequestRecord, lease: Lease, result: AttemptResult) -> None:
        self._notify("attempt_ended", record, lease, result)
        if result.outcome is not AttemptOutcome.FINISHED:
            self.flush()

    def retrying(self, record: RequestRecord, lease: Lease, error: GatewayError) -> None:
        self._notify("retrying", record, lease, error)
        self.flush()

    def request_ended(self, record: RequestRecord) -> None:
        self._notify("request_ended", record)
        if record.error or len(self._batch) >= MAX_BATCH:
            self.flush()

    def shed(self, request_id: str, tenant: str, key_id: str, verdict: Verdict) -> None:
        """Reports a call that was refused unread. A record for each would add to the overload."""
        if record := self._shed.get(key := (tenant, key_id, verdict.latency_class)):
            record.count += 1
            return
        record = self._shed[key] = RequestRecord(request_id, monotonic(), tenant, key_id)
        record.classified(replace(verdict, reason="it was refused before it was classified"))
        record.failed(Saturated())
        self._notify("request_started", record)
        self._notify("request_ended", record)

    def flush(self) -> None:
        """Delivers the events that are waiting. Call it before reading what an observer keeps."""
        if self._timer:
            self._timer.cancel()
        batch, self._batch, self._timer = self._batch, [], None
        self._shed.clear()
        for event, arguments in batch:
            for handler in self._batched[event]:
                observe(handler, *arguments)

    def _notify(self, event: str, *arguments: object) -> None:
        for handler in self._immediate[event]:
            observe(handler, *arguments)
        self._batch.append((event, arguments))
        if not self._timer:
            self._timer = asyncio.get_running_loop().call_later(MAX_DELAY_S, self.flush)


def observe(handler: Callable[..., Any], *arguments: object) -> Any:
    """Calls a function that only observes, and logs any fault in it."""
    try:
        return handler(*arguments)
    except Exception:
        log.exception("an observer crashed")
        return None
