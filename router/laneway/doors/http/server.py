"""Accepts connections, and shares out the limits that they have in common."""

import asyncio
import math
import socket
import ssl
from collections.abc import Callable, Collection
from contextlib import suppress
from time import monotonic
from typing import Protocol

from laneway.core.hosts import is_loopback
from laneway.doors.http.connection import LINGER_S, Connection
from laneway.doors.http.exchange import Exchange, Peer
from laneway.doors.tls import http_identity

# Headers that are still arriving, over all connections. Small ones are taken even past this.
MAX_ARRIVING_HEAD_BYTES, SMALL_HEAD_BYTES = 32 << 20, 4 << 10
# The bodies of refused requests are read only so that their senders hear why, and no faster.
DISCARDED_BYTES_A_SECOND = 128 << 20
MAX_DISCARD_DELAY_S = LINGER_S / 2
# The kernel would otherwise take megabytes at a time, and a slow reader would seem to have stopped.
UNSENT_BYTES = 128 << 10
BACKLOG = 4096
# Past this share of the limit on connections, a new TLS handshake ends the oldest.
HANDSHAKES_SHARE, HANDSHAKE_S = 1 / 4, 10.0


class Door(Protocol):
    #: The methods and paths whose handler reads the body itself, as it arrives.
    upload_routes: Collection[tuple[str, str]]
    max_body_bytes: int

    def screen(self, exchange: Exchange, body_bytes: int) -> None:
        """Gives a request an `entry` or a `refusal`, or neither, before its body is read."""

    async def handle(self, exchange: Exchange) -> None:
        """Answers a request, or tells it its `refusal`."""


class HttpServer:
    def __init__(
        self,
        door: Door,
        listener: socket.socket,
        max_connections: int,
        tls: ssl.SSLContext | None = None,
    ) -> None:
        self.door = door
        #: A connection this old is closed after its next reply, so that callers find new replicas.
        self.max_age_s = math.inf
        self._listener, self._max_connections, self._tls = listener, max_connections, tls
        self._handshakes: dict[asyncio.Task[None], None] = {}
        self._connections: set[Connection] = set()
        #: By tenant, from the oldest: those that hold no request that was let in.
        self._idle: dict[str | None, dict[Connection, None]] = {}
        self._peer = Peer(is_local=False, server_port=0)
        self._head_bytes = 0
        self._discarded_until = 0.0

    def stop_listening(self) -> None:
        self._stop_accepting()

    def peer_of(self, transport: asyncio.BaseTransport) -> Peer:
        if not self._tls:
            return self._peer
        identity = http_identity(transport.get_extra_info("ssl_object"))
        return self._peer._replace(has_tls=True, identity=identity)

    def opened(self, connection: Connection) -> bool:
        """Makes room for a connection if it can, at the cost of whoever has the most idle ones."""
        self._connections.add(connection)
        has_room = len(self._connections) <= self._max_connections
        if not has_room and (most := max(self._idle.values(), key=len, default=None)):
            self.closed(oldest := next(iter(most)))
            oldest.transport.abort()
            has_room = True
        self.idle(connection)
        return has_room

    def closed(self, connection: Connection) -> None:
        self._connections.discard(connection)
        self.busy(connection, None)

    def busy(self, connection: Connection, tenant: str | None) -> None:
        self._idle.get(connection.tenant, {}).pop(connection, None)
        connection.tenant = tenant

    def idle(self, connection: Connection) -> None:
        if connection in self._connections:
            self._idle.setdefault(connection.tenant, {})[connection] = None

    def hold_head(self, before_bytes: int, size_bytes: int) -> bool:
        """Counts a connection's unfinished headers anew, and returns whether they may be kept."""
        self._head_bytes += size_bytes - before_bytes
        return size_bytes <= SMALL_HEAD_BYTES or self._head_bytes <= MAX_ARRIVING_HEAD_BYTES

    def discard_delay_s(self, size_bytes: int) -> float:
        """Returns how long a connection is to rest after discarding this much."""
        now = monotonic()
        until = max(now, self._discarded_until) + size_bytes / DISCARDED_BYTES_A_SECOND
        self._discarded_until = min(until, now + MAX_DISCARD_DELAY_S)
        return self._discarded_until - now

    async def __aenter__(self) -> None:
        host, port, *_ = self._listener.getsockname()
        self._peer = Peer(is_loopback(host), port)
        self._listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, UNSENT_BYTES)
        if self._tls:
            self._stop_accepting: Callable[[], object] = asyncio.create_task(
                self._accept_tls()
            ).cancel
        else:
            server = await asyncio.get_running_loop().create_server(
                lambda: Connection(self), sock=self._listener, backlog=BACKLOG
            )
            self._stop_accepting = server.close
        self._sweeper = asyncio.create_task(self._sweep())

    async def __aexit__(self, *_: object) -> None:
        """Closes every connection, after a moment for written replies to leave."""
        self._stop_accepting()
        for task in (self._sweeper, *self._handshakes):
            task.cancel()
        for connection in list(self._connections):
            connection.transport.close()
        give_up_at = monotonic() + LINGER_S
        while self._connections and monotonic() < give_up_at:
            await asyncio.sleep(0.01)
        for connection in list(self._connections):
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
                if len(self._handshakes) > self._max_connections * HANDSHAKES_SHARE:
                    del self._handshakes[oldest := next(iter(self._handshakes))]
                    oldest.cancel()
                self._handshakes[task := asyncio.create_task(self._shake_hands(accepted))] = None
                task.add_done_callback(lambda done: self._handshakes.pop(done, None))
                await asyncio.sleep(0)

    async def _shake_hands(self, accepted: socket.socket) -> None:
        with suppress(OSError):
            accepted.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            await asyncio.get_running_loop().connect_accepted_socket(
                lambda: Connection(self), accepted, ssl=self._tls, ssl_handshake_timeout=HANDSHAKE_S
            )

    async def _sweep(self) -> None:
        """Drops connections past their deadline. A sweep is cheaper than a timer per request."""
        while True:
            await asyncio.sleep(1)
            now = monotonic()
            for connection in list(self._connections):
                if connection.deadline is not None and connection.deadline < now:
                    connection.transport.abort()
