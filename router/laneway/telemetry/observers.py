"""How metrics, logs, traces and the sizer hear of requests. None of them can change one."""

import logging
from collections.abc import Callable, Iterable
from typing import Any

from laneway.core.attempt import AttemptResult
from laneway.core.errors import GatewayError
from laneway.scheduling.ticket import Lease
from laneway.telemetry.record import RequestRecord

log = logging.getLogger(__name__)


class Observer:
    """A subclass overrides the events that concern it. Each runs on the loop, so keep it quick."""

    def request_started(self, record: RequestRecord) -> None:
        pass

    def attempt_started(self, record: RequestRecord, lease: Lease) -> str | None:
        """May return a trace context for the backend."""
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
    """Passes each event to every observer. A fault in one is logged, and goes no further."""

    def __init__(self) -> None:
        self._handlers: dict[str, list[Callable[..., Any]]] = {
            event: [] for event in vars(Observer) if not event.startswith("_")
        }

    def add(self, observers: Iterable[Observer | None]) -> None:
        for observer in filter(None, observers):
            for event, handlers in self._handlers.items():
                if getattr(type(observer), event) is not getattr(Observer, event):
                    handlers.append(getattr(observer, event))

    def request_started(self, record: RequestRecord) -> None:
        self._notify("request_started", record)

    def attempt_started(self, record: RequestRecord, lease: Lease) -> str:
        return self._notify("attempt_started", record, lease) or record.traceparent

    def first_token(self, record: RequestRecord) -> None:
        self._notify("first_token", record)

    def attempt_ended(self, record: RequestRecord, lease: Lease, result: AttemptResult) -> None:
        self._notify("attempt_ended", record, lease, result)

    def retrying(self, record: RequestRecord, lease: Lease, error: GatewayError) -> None:
        self._notify("retrying", record, lease, error)

    def request_ended(self, record: RequestRecord) -> None:
        self._notify("request_ended", record)

    def _notify(self, event: str, *arguments: object) -> str | None:
        answer = None
        for handler in self._handlers[event]:
            answer = observe(handler, *arguments) or answer
        return answer


def observe(handler: Callable[..., Any], *arguments: object) -> Any:
    """Calls a function that only observes, and logs any fault in it."""
    try:
        return handler(*arguments)
    except Exception:
        log.exception("an observer crashed")
        return None
