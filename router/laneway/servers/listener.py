"""Accepts connections, and closes those that have run out of time."""

import asyncio
import socket
import ssl
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from time import monotonic

from laneway.core.hosts import is_loopback
from laneway.servers.port import LINGER_S, Defer, OpenConnection, Peer, Port

# The kernel would otherwise take megabytes at a time, and a slow reader would seem to have stopped.
UNSENT_BYTES = 128 << 10
BACKLOG = 4096
# uvloop accepts one connection for each descriptor in a pass, which would leave a queue unseen.
ACCEPTS_PER_PASS = 8
# Past this share of the limit on connections, a new TLS handshake ends the oldest.
HANDSHAKES_SHARE, HANDSHAKE_S = 1 / 4, 10.0


class Listener:
    def __init__(
        self,
        new_connection: Callable[[Port], asyncio.Protocol],
        listener: socket.socket,
        max_connections: int,
        tls: ssl.SSLContext | None = None,
        defer: Defer = lambda work: work(),
    ) -> None:
        host, number, *_ = listener.getsockname()
        self.port = Port(max_connections, Peer(is_loopback(host), number, bool(tls)), defer)
        self._new_connection = partial(new_connection, self.port)
        self._listener, self._tls = listener, tls
        self._handshakes: dict[asyncio.Task[None], None] = {}
        self._stop_accepting: list[Callable[[], object]] = []

    def stop_listening(self) -> None:
        while self._stop_accepting:
            self._stop_accepting.pop()()

    async def __aenter__(self) -> None:
        self._listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, UNSENT_BYTES)
        if self._tls:
            self._stop_accepting.append(asyncio.create_task(self._accept_tls()).cancel)
        else:
            copies = [self._listener.dup() for _ in range(ACCEPTS_PER_PASS - 1)]
            for each in (self._listener, *copies):
                server = await asyncio.get_running_loop().create_server(
                    self._new_connection, sock=each, backlog=BACKLOG
                )
                self._stop_accepting.append(server.close)
        self._sweeper = asyncio.create_task(self._sweep())

    async def __aexit__(self, *_: object) -> None:
        """Closes every connection, after a moment for written replies to leave."""
        self.stop_listening()
        for task in (self._sweeper, *self._handshakes):
            task.cancel()
        for connection in list(self.port.connections):
            connection.close()
        give_up_at = monotonic() + LINGER_S
        while self.port.connections and monotonic() < give_up_at:
            await asyncio.sleep(0.01)
        for connection in list(self.port.connections):
            connection.transport.abort()

    async def _accept_tls(self) -> None:
        """Bounds the handshakes under way, which the event loop's own server would not show."""
        loop = asyncio.get_running_loop()
        with self._listener as listener:
            listener.setblocking(False)
            listener.listen(BACKLOG)
            while True:
                try:
                    accepted, _ = await loop.sock_accept(listener)
                except OSError:  # There is no descriptor to spare.
                    await asyncio.sleep(0.1)
                    continue
                if len(self._handshakes) > self.port.max_connections * HANDSHAKES_SHARE:
                    del self._handshakes[oldest := next(iter(self._handshakes))]
                    oldest.cancel()
                self._handshakes[task := asyncio.create_task(self._shake_hands(accepted))] = None
                task.add_done_callback(lambda done: self._handshakes.pop(done, None))
                await asyncio.sleep(0)

    async def _shake_hands(self, accepted: socket.socket) -> None:
        with suppress(OSError):
            accepted.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            await asyncio.get_running_loop().connect_accepted_socket(
                self._new_connection,
                accepted,
                ssl=self._tls,
                ssl_handshake_timeout=HANDSHAKE_S,
            )

    async def _sweep(self) -> None:
        """Finds connections past their deadline. A sweep is cheaper than a timer per request."""
        while True:
            await asyncio.sleep(1)
            now = monotonic()
            for connection in list(self.port.connections):
                if (connection.deadline or now) < now:
                    self.port.defer(partial(_expire_if_due, connection))


def _expire_if_due(connection: OpenConnection) -> None:
    if connection.deadline is not None and connection.deadline < monotonic():
        connection.expire()
