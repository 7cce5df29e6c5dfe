"""Tracks the open calls, so that a gateway that is stopping can wait for them, or end them."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from time import monotonic

from laneway.core.errors import Unavailable
from laneway.serving.scope import CancelScope

# A caller whose reply has just ended may be sending its next call on the same connection.
LULL_S = 0.25
POLL_S = 0.02


class OpenCalls:
    def __init__(self) -> None:
        self._scopes: set[CancelScope] = set()
        self._lull_at = 0.0
        self._closed = False

    @contextmanager
    def track(self) -> Iterator[None]:
        """Counts a call as open, and ends it with `Unavailable` if a drain runs out of time."""
        if not self._closed:
            with CancelScope() as scope:
                self._scopes.add(scope)
                try:
                    yield
                    return
                finally:
                    self._scopes.remove(scope)
                    self._lull_at = monotonic() + LULL_S
        raise Unavailable("the gateway is shutting down", retry_after_s=1)

    async def drain(self, grace_s: float) -> None:
        """Waits for a lull. After `grace_s` it ends open calls with an error, and refuses more."""
        give_up_at = monotonic() + grace_s
        while (now := monotonic()) < give_up_at and (self._scopes or now < self._lull_at):
            await asyncio.sleep(POLL_S)
        self._closed = True
        while self._scopes:
            for scope in self._scopes:
                scope.cancel()
            await asyncio.sleep(POLL_S)
