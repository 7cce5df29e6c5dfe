"""The interface through which the dispatcher reads a request and writes its reply."""

import asyncio
import random
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from time import monotonic

from laneway.core.errors import SlowReader
from laneway.core.events import Delta, Route
from laneway.core.request import Call
from laneway.serving.permits import Permit
from laneway.telemetry.record import RequestRecord

# Pings keep proxies from closing a silent stream. A ping commits the response to a success status,
# so the first ping waits until a queue would usually have refused the request.
PING_EVERY_S, FIRST_PING_AFTER_S = 5.0, 14.0
STALL_TIMEOUT_S = 60.0
# Where a reader's progress cannot be seen, it is taken to be no slower than this.
SLOWEST_BYTES_A_SECOND = 16 << 10
FIRST_POLL_S, LAST_POLL_S = 0.002, 0.25

_random_bytes = random.Random().randbytes
_REQUEST_ID = re.compile(r"[\w.:-]{1,128}", re.ASCII)
_TRACEPARENT = re.compile(r"00-(?!0{32})[0-9a-f]{32}-(?!0{16})[0-9a-f]{16}-[0-9a-f]{2}")


class Caller(ABC):
    """One request's caller. Each server subclasses this for its protocol."""

    request_id: str
    #: On the `time.monotonic` clock.
    arrived_at: float
    #: The request's tenant, and the slot and memory that the request holds.
    permit: Permit
    #: Its HTTP headers or gRPC metadata, by lower-case name.
    headers: Mapping[str, str] = {}
    #: From `trace_context`.
    traceparent = ""
    #: False for a line of a batch job, whose stored result makes a log line redundant.
    logs_success = True
    #: Whether `fetch` must be awaited before `read`.
    refers_to_state = False
    #: The route of the latest attempt. None until the request leaves the queue.
    started_on: Route | None = None
    _pinger: asyncio.TimerHandle | None = None

    def new_record(self) -> RequestRecord:
        permit = self.permit
        self.record = RequestRecord(
            self.request_id,
            self.arrived_at,
            permit.name,
            permit.credential.key_id,
            self.traceparent,
            self.logs_success,
        )
        self.record.account = permit.credential.account or permit.name
        return self.record

    async def fetch(self) -> None:
        """Loads stored data that `read` needs, such as a previous response."""
        return

    @abstractmethod
    def read(self) -> Call:
        """Translates the request, or raises `InvalidRequest`. It may run on another thread."""

    def accepted(self, call: Call) -> None:
        """Called on the event loop after `read` has succeeded."""
        return

    def started(self, route: Route) -> None:
        """Called each time that an attempt leaves the queue for a backend."""
        self.started_on = route

    def route(self, route: Route) -> None:
        """Announces which backend the next deltas come from.

        This method and the four after it are called only for streams.
        """
        raise NotImplementedError

    def deltas(self, deltas: Sequence[Delta]) -> int:
        """Sends output without waiting, and returns the memory that unread output takes."""
        raise NotImplementedError

    def text(self, text: str, is_reasoning: bool) -> int:
        """A cheaper `deltas` for plain text of the first choice. It is never the first output."""
        raise NotImplementedError

    async def drained(self) -> None:
        """Waits until the caller has taken what was sent, or raises `SlowReader`."""
        raise NotImplementedError

    def ping(self, may_begin: bool) -> None:
        """Sends a keep-alive. If nothing has been sent yet, it does so only with `may_begin`."""
        raise NotImplementedError

    def start_pinging(self) -> None:
        self._pinger = asyncio.get_running_loop().call_later(PING_EVERY_S, self._ping_again)

    def stop_pinging(self) -> None:
        if self._pinger:
            self._pinger.cancel()

    def _ping_again(self) -> None:
        self.start_pinging()
        self.ping(monotonic() - self.arrived_at >= FIRST_PING_AFTER_S)


def stall_timeout_s(unseen_bytes: int) -> float:
    return STALL_TIMEOUT_S + unseen_bytes / SLOWEST_BYTES_A_SECOND


async def until_read(unread: Callable[[], int], unseen_bytes: int = 0) -> None:
    """Waits until nothing is unread. Raises `SlowReader` if that stops falling for too long."""
    last, moved_at, poll_s = 0, monotonic(), FIRST_POLL_S
    while left := unread():
        if left < last:
            moved_at = monotonic()
        elif monotonic() - moved_at > stall_timeout_s(unseen_bytes):
            raise SlowReader(f"the caller has read nothing for {STALL_TIMEOUT_S:g} s")
        await asyncio.sleep(poll_s)
        last, poll_s = left, min(1.5 * poll_s, LAST_POLL_S)


def request_id(offered: str) -> str:
    """Returns the caller's own id if it is fit for a header and a log, or else a new one."""
    return offered if offered and _REQUEST_ID.fullmatch(offered) else _random_bytes(12).hex()


def trace_context(offered: str) -> str:
    """Returns the caller's `traceparent` if it is well formed, and otherwise none."""
    return offered if offered and _TRACEPARENT.fullmatch(offered) else ""
