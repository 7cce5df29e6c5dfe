"""The limits that the connections to one port share."""

import asyncio
import math
from collections.abc import Callable
from time import monotonic
from typing import NamedTuple, Protocol

from laneway.policy.tenants import Certificate
from laneway.servers.tls import identity_of

# Headers that are still arriving, over all connections. Small ones are taken even past this.
MAX_ARRIVING_HEAD_BYTES, SMALL_HEAD_BYTES = 32 << 20, 4 << 10
# The bodies of refused requests are read only so that their senders hear why, and no faster.
DISCARDED_BYTES_A_SECOND = 128 << 20
# How long a connection that is to be closed stays open for its caller to finish sending.
LINGER_S = 2.0
MAX_DISCARD_DELAY_S = LINGER_S / 2
#: How long a caller may take to send a request.
SEND_TIMEOUT_S = 60.0

#: Runs work that can wait, at once or when the event loop has time for it.
Defer = Callable[[Callable[[], object]], object]


class Peer(NamedTuple):
    """What is known of a caller from its connection."""

    #: Whether the port listens on loopback, so that the caller is on this machine.
    is_local: bool
    server_port: int
    has_tls: bool = False
    #: That of its certificate, if it showed one.
    identity: Certificate | None = None


class OpenConnection(Protocol):
    transport: asyncio.Transport
    #: The tenant of its last request. None until one has been let in.
    tenant: str | None
    #: When to call `expire`, if at all.
    deadline: float | None

    def expire(self) -> None: ...

    def unsent_bytes(self) -> int: ...

    def close(self) -> None:
        """Closes it once what has been written has left."""


class Port:
    def __init__(self, max_connections: int, peer: Peer, defer: Defer) -> None:
        """`peer` is what is known of every caller."""
        self.max_connections, self._peer, self.defer = max_connections, peer, defer
        #: A connection this old takes no further request, so that callers find new replicas.
        self.max_age_s = math.inf
        self.connections: set[OpenConnection] = set()
        #: By tenant, from the oldest: those that hold no request that was let in.
        self._idle: dict[str | None, dict[OpenConnection, None]] = {}
        self._head_bytes = 0
        self._discarded_until = 0.0

    def peer_of(self, transport: asyncio.BaseTransport) -> Peer:
        if not self._peer.has_tls:
            return self._peer
        identity = identity_of(transport.get_extra_info("ssl_object"))
        return self._peer._replace(identity=identity)

    def opened(self, connection: OpenConnection) -> bool:
        """Adds a connection, and returns whether it fits. At the limit, an idle connection is
        closed.

        That connection is taken from the tenant with the most idle ones.
        """
        self.connections.add(connection)
        has_room = len(self.connections) <= self.max_connections
        if not has_room and (most := max(self._idle.values(), key=len, default=None)):
            self.closed(oldest := next(iter(most)))
            oldest.transport.abort()
            has_room = True
        self.idle(connection)
        return has_room

    def closed(self, connection: OpenConnection) -> None:
        self.connections.discard(connection)
        self.busy(connection, None)

    def busy(self, connection: OpenConnection, tenant: str | None) -> None:
        self._idle.get(connection.tenant, {}).pop(connection, None)
        connection.tenant = tenant

    def idle(self, connection: OpenConnection) -> None:
        if connection in self.connections:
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
