"""A block of a task that other tasks can cancel, at a fraction of `asyncio.timeout`'s cost."""

import asyncio
from typing import Any, Self


class CancelScope:
    """A context manager that `cancel` ends early. Any other cancellation propagates as usual."""

    cancelled = _delivered = False
    _task: asyncio.Task[Any] | None = None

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
        if not (self._delivered and task):
            return False
        only_ours = task.uncancel() <= self._earlier_cancels
        return only_ours and isinstance(error, asyncio.CancelledError)

    def _deliver(self) -> None:
        if self._task:
            self._delivered = True
            self._task.cancel()
