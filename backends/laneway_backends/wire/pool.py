"""The idle connections to one backend. It has no limit of its own, and does not know HTTP."""

import asyncio
import contextlib
from collections import deque
from collections.abc import Awaitable, Callable
from time import monotonic

from laneway.adapter import BackendError, Overloaded
from laneway_backends.wire.connection import Connection

IDLE_TIMEOUT_S = 4.0  # vLLM and SGLang close an idle connection after 5 s.
WARM_IDLE_TIMEOUT_S = 50.0  # Most load balancers do so after 60 s.
SPARES = 4


class ConnectionPool:
    """Keeps idle connections. If `warm`, it opens spares, so no token waits for a handshake.

    That is for TLS alone: a plain connection is quick to open, and on llama.cpp holds a thread.
    """

    def __init__(self, connect: Callable[[], Awaitable[Connection]], warm: bool) -> None:
        self._connect = connect
        self._warm = warm
        self._timeout_s = WARM_IDLE_TIMEOUT_S if warm else IDLE_TIMEOUT_S
        self._idle: deque[tuple[float, Connection]] = deque()
        self._warming: asyncio.Task[None] | None = None

    def take(self, urgent: bool) -> Connection | None:
        """Returns an idle connection. A health check is not `urgent`, and renews the oldest."""
        idle, stale_at = self._idle, monotonic() - self._timeout_s
        while idle and idle[0][0] < stale_at:
            idle.popleft()[1].transport.abort()
        oldest = self._warm and not urgent and len(idle) <= SPARES + 1
        while idle:
            _, connection = idle.popleft() if oldest else idle.pop()
            if not connection.closed:
                if self._warm:
                    self._top_up()
                return connection
        return None

    def keep(self, connection: Connection) -> None:
        self._idle.append((monotonic(), connection))
        if self._warm:
            self._top_up()

    def close(self) -> None:
        self._warm = False
        if self._warming:
            self._warming.cancel()
        while self._idle:
            self._idle.pop()[1].transport.abort()

    def _top_up(self) -> None:
        if len(self._idle) < SPARES and not self._warming:
            self._warming = asyncio.create_task(self._open_spares())

    async def _open_spares(self) -> None:
        try:
            with contextlib.suppress(BackendError, Overloaded):  # A request will report the cause.
                while len(self._idle) < SPARES:
                    self.keep(await self._connect())
        finally:
            self._warming = None
