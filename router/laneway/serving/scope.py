"""A block of one task that others can cancel. It costs a fraction of `asyncio.timeout`."""

import asyncio
from typing import Any, Self


class CancelScope:
    """Its own cancellation ends the block and goes no further. Any other passes through."""

    __slots__ = ("_delivered", "_earlier_cancels", "_task", "cancelled")

    def __init__(self) -> None:
        self.cancelled = self._delivered = False
        self._task: asyncio.Task[Any] | None = None

    def cancel(self) -> None:
        if self._task and not self.cancelled:
            self.cancelled = True
            # Not at once: the task may be the one that is running, and about to leave the block.
            self._task.get_loop().call_soon(self._deliver)

    def __enter__(self) -> Self:
        self._task = task = asyncio.current_task()
        self._earlier_cancels = task.cancelling() if task else 0
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> bool:
        task, self._task = self._task, None
        only_ours = self._delivered and task and task.uncancel() <= self._earlier_cancels
        return bool(only_ours) and isinstance(error, asyncio.CancelledError)

    def _deliver(self) -> None:
        if self._task:
            self._delivered = True
            self._task.cancel()
