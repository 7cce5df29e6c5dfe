"""A circuit breaker that asks the backend itself. It does not know what a request is.

A failed request proves little, since its content may be to blame, and so does a silent one. Either
only prompts a canary: a tiny request of the gateway's own. If that fails the breaker opens, and
further canaries are the half-open probes that close it.
"""

import asyncio
import math
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any

# This many requests that fail with no success between them open it, even if canaries pass. One
# tenant's count for only half of that, since its requests may be to blame.
FAILURES_TO_OPEN = 10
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
        self._canary = canary
        self._on_change = on_change
        #: By tenant: the failures since any request succeeded, and since one of its own did.
        self._failures: Counter[str] = Counter()
        self._own_failures: Counter[str] = Counter()
        self._passed_at = -math.inf
        self._pause_s = FIRST_PAUSE_S
        self._task: asyncio.Task[None] | None = None
        self._judged = asyncio.Event()
        self._judged.set()

    def succeeded(self, tenant: str) -> None:
        self._pause_s = FIRST_PAUSE_S
        self._failures.clear()
        self._own_failures.pop(tenant, None)

    def failed(self, cause: str, tenant: str, counts: bool) -> bool:
        """Notes a failure, and returns whether the tenant's own requests keep failing here."""
        if counts and not self.down_reason:
            self._failures[tenant] = min(self._failures[tenant] + 1, FAILURES_TO_OPEN // 2)
            self._own_failures[tenant] += 1
        if self._failures.total() >= FAILURES_TO_OPEN:
            self._set(f"its requests keep failing: {cause}")
            self._run(self._recover())
        else:
            self.check(CANARY_TIMEOUT_S)
        return self._own_failures[tenant] >= FAILURES_TO_OPEN

    def check(self, timeout_s: float) -> None:
        """Sends a canary, unless one is under way."""
        if not self.down_reason and self._judged.is_set():
            self._run(self._judge(timeout_s), judging=True)

    async def warm_up(self) -> None:
        """Holds traffic back until a canary has passed. Returns at the first verdict."""
        self.down_reason = "it is warming up"
        self._failures.clear()
        self._passed_at = -math.inf
        self._run(self._judge(CANARY_TIMEOUT_S), judging=True)
        await self.verdict()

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

    def _run(self, work: Coroutine[Any, Any, None], judging: bool = False) -> None:
        if self._task:
            self._task.cancel()
        self._task = asyncio.create_task(work)
        (self._judged.clear if judging else self._judged.set)()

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
        while self.down_reason:
            await asyncio.sleep(self._pause_s)
            self._pause_s = min(2 * self._pause_s, LONGEST_PAUSE_S)
            self._set(await self._canary(CANARY_TIMEOUT_S))

    def _set(self, down_reason: str) -> None:
        if down_reason != self.down_reason:
            self.down_reason = down_reason
            self._failures.clear()
            if down_reason:  # So it was the backend.
                self._own_failures.clear()
            self._on_change()
