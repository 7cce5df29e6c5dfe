"""A block of one task that others can cut short. It costs a fraction of `asyncio.timeout`."""

import asyncio
from typing import Any, Self

from laneway.core.errors import GatewayError


class Scope:
    __slots__ = ("_cancelled", "_earlier_cancels", "_task", "reason")

    def __init__(self) -> None:
        self.reason: GatewayError | None = None
        self._task: asyncio.Task[Any] | None = None
        self._cancelled = False

    def cut_short(self, reason: GatewayError) -> None:
        """The block is cancelled, and raises `reason`. Only the first reason counts."""
        if self._task and not self.reason:
            self.reason = reason
            # Not at once: the task may be the one that is running, and about to leave the block.
            self._task.get_loop().call_soon(self._cancel)

    def __enter__(self) -> Self:
        self._task = task = asyncio.current_task()
        self._earlier_cancels = task.cancelling() if task else 0
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        task, self._task = self._task, None
        only_ours = self._cancelled and task and task.uncancel() <= self._earlier_cancels
        caused = isinstance(error, asyncio.CancelledError) and only_ours
        if self.reason and (caused or isinstance(error, GatewayError)):
            raise self.reason from None

    def _cancel(self) -> None:
        if self._task:
            self._cancelled = True
            self._task.cancel()
