"""What a door gives the dispatcher: one caller, whatever protocol it speaks."""

import os
import re
from collections.abc import Sequence
from typing import Protocol

from laneway.config.schema import Tenant
from laneway.core.events import Delta, Route
from laneway.core.request import Call
from laneway.policy.tenants import Tenants

MAX_UNREAD_BYTES = 4 << 20
TOO_MUCH_UNREAD = f"the caller left over {MAX_UNREAD_BYTES >> 20} MiB unread"

_REQUEST_ID = re.compile(r"[\w.:-]{1,128}", re.ASCII)
_TRACEPARENT = re.compile(r"00-(?!0{32})[0-9a-f]{32}-(?!0{16})[0-9a-f]{16}-[0-9a-f]{2}")


class Caller(Protocol):
    request_id: str
    #: On the `time.monotonic` clock.
    arrived_at: float
    size_bytes: int
    #: From `trace_context`.
    traceparent: str
    #: False for a line of a job, whose stored result says all that a log line would.
    logs_success: bool = True

    def identify(self, tenants: Tenants) -> Tenant | None:
        """Returns whose call it is, or raises `Unauthenticated`."""

    async def fetch(self, tenant: str) -> None:
        """Fetches what the request refers to and does not hold, for `read`."""
        return

    def read(self) -> Call:
        """Translates the request, or raises `InvalidRequest`."""

    def started(self, route: Route) -> None:
        """Tells that it has left the queue for a backend, perhaps not for the last time."""
        return

    def billed(self, dollars: float) -> None:
        """Tells what its attempts cost, however it has ended."""
        return

    def route(self, route: Route) -> None:
        """Tells where the deltas that follow come from. For streaming calls only."""

    def deltas(self, deltas: Sequence[Delta]) -> None:
        """Sends output without waiting. Raises `SlowReader` past `MAX_UNREAD_BYTES`."""

    def text(self, text: str, is_reasoning: bool) -> None:
        """A cheaper `deltas` for plain text of the first choice. It is never the first output."""


def request_id(offered: str) -> str:
    """Returns the caller's own id if it is fit for a header and a log, or else a new one."""
    return offered if _REQUEST_ID.fullmatch(offered) else os.urandom(12).hex()


def trace_context(offered: str) -> str:
    """Returns the caller's `traceparent` if it is well formed, and otherwise none."""
    return offered if offered and _TRACEPARENT.fullmatch(offered) else ""
