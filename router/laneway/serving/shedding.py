"""Whether the gateway itself is past saturation, and what it refuses if so."""

import asyncio
import math
import resource
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from time import monotonic, process_time

from laneway.core.errors import Overloaded
from laneway.core.settings import LatencyClass
from laneway.telemetry.observers import observe

MAX_OPEN_REQUESTS = 50_000
MAX_OPEN_BYTES = 1 << 30
BULK_SHARE = 0.75
SPARE_DESCRIPTORS = 100

TICK_S = 0.05
# The lag past which it refuses work with no target, other work, and the most urgent class.
BULK_LAG_S, LESSER_LAG_S, URGENT_LAG_S = 0.02, 0.075, 0.2
# A burst or a pause is not saturation: the loop must be behind for this long, and this many ticks.
BEHIND_S, BEHIND_TICKS = 1.0, 4
WARY_S = 5.0
# grpcio takes in one call for each pass of the loop, and queues the rest where no lag shows them.
# So a processor that is this busy with this many of them a tick counts as behind.
BUSY_SHARE, GRPC_CALLS_A_TICK = 0.9, 10


class LoadShedder:
    """It counts the open requests, and measures how late the event loop runs."""

    def __init__(self, classes: Mapping[str, LatencyClass]) -> None:
        self.configure(classes)
        self.open_requests = 0
        self._grpc_calls = 0
        self._open_bytes = 0
        descriptors, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        self._max_open = MAX_OPEN_REQUESTS
        if descriptors != resource.RLIM_INFINITY:  # A request takes two.
            self._max_open = min(self._max_open, max(1, descriptors - SPARE_DESCRIPTORS) // 2)
        self._lags: deque[float] = deque([0.0], maxlen=BEHIND_TICKS)
        self._kept_up_at, self._due_at = monotonic(), math.inf
        self._wary_until = -math.inf

    def configure(self, classes: Mapping[str, LatencyClass]) -> None:
        self._top_priority = max(each.priority for each in classes.values())

    @contextmanager
    def admit(self, latency_class: LatencyClass, size_bytes: int) -> Iterator[None]:
        """Raises `Overloaded`, or counts the request as open."""
        share = 1.0 if latency_class.ttft_s else BULK_SHARE
        too_large = self._open_bytes + size_bytes > share * MAX_OPEN_BYTES
        if too_large or self.open_requests + 1 > share * self._max_open:
            raise Overloaded("the gateway has too many open requests", retry_after_s=2)
        if (now := monotonic()) < self._wary_until and self._is_too_late_for(latency_class, now):
            raise Overloaded("the gateway's processor is saturated", retry_after_s=2)
        self.open_requests += 1
        self._open_bytes += size_bytes
        try:
            yield
        finally:
            self.open_requests -= 1
            self._open_bytes -= size_bytes

    def count_grpc_call(self) -> None:
        self._grpc_calls += 1

    async def run(self, on_lag: Callable[[float], None]) -> None:
        while True:
            self._due_at, used_s, self._grpc_calls = monotonic() + TICK_S, process_time(), 0
            await asyncio.sleep(TICK_S)
            now = monotonic()
            observe(on_lag, lag_s := max(0.0, now - self._due_at))
            busy = process_time() - used_s > BUSY_SHARE * (TICK_S + lag_s)
            backlogged = busy and self._grpc_calls >= GRPC_CALLS_A_TICK
            self.note(max(lag_s, 2 * BULK_LAG_S) if backlogged else lag_s, now)

    def note(self, lag_s: float, now: float) -> None:
        self._lags.append(lag_s)
        if lag_s <= BULK_LAG_S:
            self._kept_up_at = now
        elif now < self._wary_until or (
            now - self._kept_up_at > BEHIND_S and min(self._lags) > BULK_LAG_S
        ):
            self._wary_until = now + WARY_S

    def _is_too_late_for(self, latency_class: LatencyClass, now: float) -> bool:
        """Whether to shed a class. Bulk work goes by this moment's lag, or it would rush in."""
        if not latency_class.ttft_s:
            return max(self._lags[-1], now - self._due_at) > BULK_LAG_S
        urgent = latency_class.priority >= self._top_priority
        return min(self._lags) > (URGENT_LAG_S if urgent else LESSER_LAG_S)
