"""Tracks the open requests, so that each is reported once, and a drain can wait for or end them."""

import asyncio
import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from time import monotonic
from typing import Literal, Self, TypeVar

from laneway.core.errors import GatewayError, InternalError, Unavailable
from laneway.serving.scope import CancelScope
from laneway.telemetry.observers import Observers
from laneway.telemetry.record import RequestRecord

T = TypeVar("T")

# A caller whose reply has just ended may be sending its next call on the same connection.
LULL_S = 0.25
POLL_S = 0.02


class OpenRequests:
    def __init__(self, observers: Observers) -> None:
        self.observers = observers
        self.open: set[CancelScope] = set()
        self.ended_at = -math.inf
        self.is_closed = False

    @contextmanager
    def finishing(self) -> Iterator[None]:
        """Keeps a drain waiting for work that follows a request's end, such as storing it."""
        with CancelScope() as scope:
            self.open.add(scope)
            try:
                yield
            finally:
                self.open.remove(scope)
                self.ended_at = monotonic()
        if scope.cancelled:
            raise _shutting_down()

    async def drain(self, grace_s: float) -> None:
        """Waits for open requests to end. After `grace_s`, fails them and refuses new ones."""
        give_up_at = monotonic() + grace_s
        while (now := monotonic()) < give_up_at and (self.open or now < self.ended_at + LULL_S):
            await asyncio.sleep(POLL_S)
        self.is_closed = True
        while self.open:
            for request in self.open:
                request.cancel()
            await asyncio.sleep(POLL_S)


class OpenRequest(CancelScope):
    """The context manager in which a request is served. It reports the request exactly once.

    An unexpected exception becomes an `InternalError`. A drain that runs out of time raises
    `Unavailable`.
    """

    _held: ExitStack | None = None

    def __init__(self, requests: OpenRequests, record: RequestRecord) -> None:
        self._requests, self._record = requests, record

    def __enter__(self) -> Self:
        requests = self._requests
        requests.open.add(self)
        requests.observers.request_started(self._record)
        if requests.is_closed:
            self.__exit__(None, error := _shutting_down(), None)
            raise error
        return super().__enter__()

    def hold(self, held: AbstractContextManager[T]) -> T:
        """Enters a context, which is left just before the request is reported."""
        self._held = self._held or ExitStack()
        return self._held.enter_context(held)

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> Literal[False]:
        requests, record = self._requests, self._record
        try:
            if self._held:
                self._held.close()
            if super().__exit__(kind, error, trace):
                record.failed(unavailable := _shutting_down())
                raise unavailable from None
            if isinstance(error, GatewayError):
                record.failed(error)
            elif isinstance(error, Exception):
                record.failed(internal := InternalError(record.request_id))
                raise internal from error
            return False
        finally:
            requests.open.remove(self)
            requests.ended_at = now = monotonic()
            record.ended(now)
            requests.observers.request_ended(record)


def _shutting_down() -> Unavailable:
    return Unavailable("the gateway is shutting down", retry_after_s=1)
