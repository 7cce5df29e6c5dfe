"""Stops reading from a backend while its caller is behind."""

import asyncio
from collections.abc import Callable
from time import monotonic

from laneway.core.attempt import AttemptOutcome
from laneway.core.errors import GatewayError, SlowReader
from laneway.scheduling.state.queued import Lease
from laneway.serving.caller import Caller
from laneway.serving.queueing import Queueing

# Unread output counts against the tenant's memory above the first size, and pauses the backend
# above the second.
UNCOUNTED_BYTES, PAUSE_BYTES = 16 << 10, 1 << 20


class BackPressure:
    """Applies back pressure to one attempt. `pause` is None if the adapter cannot stop reading."""

    def __init__(
        self,
        lease: Lease,
        caller: Caller,
        queueing: Queueing,
        pause: Callable[[bool], None] | None,
    ) -> None:
        self._lease, self._caller, self._queueing, self._pause = lease, caller, queueing, pause
        self._waiting: asyncio.Task[None] | None = None

    def fell_behind(self, unread_bytes: int) -> int:
        """Accounts for the unread output, and returns the size at which to be called again."""
        permit, must_wait = self._caller.permit, unread_bytes > PAUSE_BYTES
        try:
            permit.hold("unread output", 2 * unread_bytes)
        except GatewayError:
            if not self._pause:
                raise SlowReader("the gateway has no memory to buffer the reply") from None
            permit.hold("unread output", unread_bytes, must=True)
            must_wait = True
        if must_wait and not self._waiting:
            self._set_paused(True)
            self._waiting = asyncio.create_task(self._wait_for_caller())
        return min(2 * unread_bytes, PAUSE_BYTES)

    def stop(self) -> None:
        if self._waiting:
            self._waiting.cancel()

    async def _wait_for_caller(self) -> None:
        try:
            await self._caller.drained()
        except SlowReader as error:
            self._queueing.interrupt(self._lease, AttemptOutcome.CANCELLED, error)
        else:
            self._waiting = None
            self._set_paused(False)

    def _set_paused(self, is_paused: bool) -> None:
        if self._pause:
            self._queueing.scheduler.hold_back(self._lease, is_paused, monotonic())
            self._pause(is_paused)
