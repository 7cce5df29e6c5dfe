"""A circuit breaker for a backend, or for one data-parallel rank.

A failed or silent request proves little, since its content may be to blame. So either one only
triggers a canary, which is a tiny request of the gateway's own. If the canary fails, the breaker
opens. Further canaries are the half-open probes that close it.
"""

import asyncio
import math
import time
from collections import Counter
from collections.abc import Awaitable, Callable

# After this many of one tenant's requests fail in a row, its next ones avoid the backend.
FAILURES_TO_AVOID = 10
MIN_CANARY_GAP_S = 1.0
FIRST_PAUSE_S = 0.5
LONGEST_PAUSE_S = 10.0
CANARY_TIMEOUT_S = 30.0

#: Takes a time limit. Returns what went wrong, or nothing.
Canary = Callable[[float], Awaitable[str]]


class Breaker:
    def __init__(self, canary: Canary, on_change: Callable[[], None]) -> None:
        #: Why it is open. Empty while it is closed.
        self.down_reason = ""
        #: When a request or a canary last finished here, or a token was last seen.
        self.alive_at = -math.inf
        self._canary = canary
        self._on_change = on_change
        #: By tenant, its failures in a row.
        self._failures: Counter[str] = Counter()
        self._passed_at = -math.inf
        self._pause_s = FIRST_PAUSE_S
        self._task: asyncio.Task[None] | None = None
        self._judged = asyncio.Event()
        self._judged.set()

    def succeeded(self, tenant: str) -> None:
        self._pause_s = FIRST_PAUSE_S
        self._failures.pop(tenant, None)

    def failed(self, tenant: str, counts: bool) -> bool:
        """Notes a failure, and returns whether the tenant's own requests keep failing here."""
        if counts and not self.down_reason:
            self._failures[tenant] += 1
        self.check(CANARY_TIMEOUT_S)
        return self._failures[tenant] >= FAILURES_TO_AVOID

    def check(self, timeout_s: float) -> None:
        """Sends a canary, unless one is under way."""
        if not self.down_reason and self._judged.is_set():
            self._send_canary(timeout_s)

    def warm_up(self) -> Awaitable[None]:
        """Holds traffic back at once, until a canary has passed. Await it for the first verdict."""
        self.down_reason = "it is warming up"
        self._failures.clear()
        self._passed_at = -math.inf
        self._send_canary(CANARY_TIMEOUT_S)
        return self.verdict()

    async def verdict(self) -> None:
        """Waits for the canary that a failure prompted, if it is still under way."""
        await self._judged.wait()

    def reset(self) -> None:
        self.stop()
        self.down_reason = ""

    def stop(self) -> None:
        if self._task:
            self._task.cancel()
        self._judged.set()

    def _send_canary(self, timeout_s: float) -> None:
        if self._task:
            self._task.cancel()
        self._task = asyncio.create_task(self._judge(timeout_s))
        self._judged.clear()

    async def _judge(self, timeout_s: float) -> None:
        if (early_s := self._passed_at + MIN_CANARY_GAP_S - time.monotonic()) > 0:
            await asyncio.sleep(early_s)
        down_reason = await self._canary(timeout_s)
        if not (down_reason or self.down_reason):
            self._passed_at = time.monotonic()
        self._set(down_reason)
        self._judged.set()
        await self._recover()

    async def _recover(self) -> None:
        """Sends canaries until one passes. None waits for the last, which a hang may have lost."""
        canaries: set[asyncio.Task[None]] = set()
        try:
            while self.down_reason:
                await asyncio.sleep(self._pause_s)
                if self.down_reason:
                    self._pause_s = min(2 * self._pause_s, LONGEST_PAUSE_S)
                    canaries.add(canary := asyncio.create_task(self._try_to_close()))
                    canary.add_done_callback(canaries.discard)
        finally:
            for canary in canaries:
                canary.cancel()

    async def _try_to_close(self) -> None:
        down_reason = await self._canary(CANARY_TIMEOUT_S)
        if self.down_reason:
            self._set(down_reason)

    def _set(self, down_reason: str) -> None:
        if down_reason != self.down_reason:
            self.down_reason = down_reason
            self._failures.clear()
            self._on_change()
