"""Tracks the open calls, so that a gateway that is stopping can wait for them, or end them."""

import asyncio
import math
from time import monotonic
from typing import Literal, Self

from laneway.core.errors import Unavailable
from laneway.serving.scope import CancelScope

# A caller whose reply has just ended may be sending its next call on the same connection.
LULL_S = 0.25
POLL_S = 0.02


class OpenCall(CancelScope):
    """Counts its block as open, and ends it with `Unavailable` if a drain runs out of time."""

    __slots__ = ("_calls",)

    def __init__(self, calls: "OpenCalls") -> None:
        super().__init__()
        self._calls = calls

    def __enter__(self) -> Self:
        if self._calls.is_closed:
            raise _shutting_down()
        self._calls.open.add(self)
        return super().__enter__()

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> Literal[False]:
        self._calls.open.remove(self)
        self._calls.ended_at = monotonic()
        if super().__exit__(kind, error, trace):
            raise _shutting_down() from None
        return False


class OpenCalls:
    def __init__(self) -> None:
        self.open: set[OpenCall] = set()
        self.ended_at = -math.inf
        self.is_closed = False

    async def drain(self, grace_s: float) -> None:
        """Waits for a lull. After `grace_s` it ends open calls with an error, and refuses more."""
        give_up_at = monotonic() + grace_s
        while (now := monotonic()) < give_up_at and (self.open or now < self.ended_at + LULL_S):
            await asyncio.sleep(POLL_S)
        self.is_closed = True
        while self.open:
            for call in self.open:
                call.cancel()
            await asyncio.sleep(POLL_S)


def _shutting_down() -> Unavailable:
    return Unavailable("the gateway is shutting down", retry_after_s=1)
