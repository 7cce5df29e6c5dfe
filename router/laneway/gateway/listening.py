"""Opens the gRPC, HTTP and admin servers, and drains their connections at shutdown."""

import asyncio
import socket
import ssl
from collections.abc import Callable
from contextlib import AsyncExitStack
from dataclasses import dataclass
from functools import partial
from time import monotonic
from typing import cast

from laneway.config.schema import Config
from laneway.config.servers import Address, Listen
from laneway.core.errors import SetupError
from laneway.servers.admin import AdminHandler
from laneway.servers.api.handler import ApiHandler
from laneway.servers.grpc.connection import GrpcConnection
from laneway.servers.grpc.handler import GrpcHandler
from laneway.servers.http.connection import HttpConnection
from laneway.servers.listener import Listener
from laneway.servers.port import Port
from laneway.servers.tls import CertificateStore
from laneway.serving.admission import AdmissionControl

MAX_ADMIN_CONNECTIONS = 256
# How long gRPC callers have to confirm that they will send no more calls.
GOAWAY_TIMEOUT_S = 2.0


@dataclass(slots=True)
class Servers:
    grpc: Listener
    http: Listener
    #: Where each listens. A configured port of 0 is replaced.
    addresses: dict[str, Address]

    async def drain(self, delay_s: float) -> None:
        """Stops listening once load balancers have had `delay_s` to notice. Calls that still come
        on open connections are served, and told to use another connection next."""
        self.http.port.max_age_s = 0
        await asyncio.sleep(delay_s)
        self.http.stop_listening()
        self.grpc.stop_listening()
        give_up_at = monotonic() + GOAWAY_TIMEOUT_S
        while monotonic() < give_up_at:
            connections = cast(set[GrpcConnection], self.grpc.port.connections)
            if not (in_use := [each for each in connections if each.takes_calls]):
                return
            for connection in in_use:
                connection.retire()
            await asyncio.sleep(0.01)

    async def send_replies(self, give_up_at: float) -> None:
        """Waits until callers have taken the replies that have been written, or until that time."""
        while monotonic() < give_up_at and any(
            connection.unsent_bytes()
            for listener in (self.grpc, self.http)
            for connection in listener.port.connections
        ):
            await asyncio.sleep(0.05)


async def open_admin_port(
    stack: AsyncExitStack,
    config: Config,
    certificates: CertificateStore | None,
    handler: AdminHandler,
) -> Address:
    listener = stack.enter_context(_bind("admin", config.listen.admin))
    tls, connect = _tls(config, certificates, "admin"), partial(HttpConnection, handler)
    await stack.enter_async_context(Listener(connect, listener, MAX_ADMIN_CONNECTIONS, tls))
    return config.listen.admin._replace(port=listener.getsockname()[1])


def reserve_ports(stack: AsyncExitStack, listen: Listen) -> Listen:
    """Takes the ports that workers will share, if nothing has them, and chooses any that are 0."""
    chosen = {}
    for port_name in ("grpc", "http"):
        with _bind(port_name, address := getattr(listen, port_name)) as alone:
            chosen[port_name], family = address._replace(port=alone.getsockname()[1]), alone.family
        held = stack.enter_context(socket.socket(family))
        held.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        held.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        held.bind(chosen[port_name])
        # Without this option on it, another gateway's check fails, though no worker listens yet.
        held.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 0)
    return listen.model_copy(update=chosen)


async def open_servers(
    stack: AsyncExitStack,
    config: Config,
    certificates: CertificateStore | None,
    admission: AdmissionControl,
    api: ApiHandler,
    grpc: GrpcHandler,
    shared: Listen | None,
) -> Servers:
    """Opens the ports for callers, at `shared` if other workers listen there too."""
    listeners, addresses = {}, {}
    protocols: dict[str, Callable[[Port], asyncio.Protocol]] = {
        "http": partial(HttpConnection, api),
        "grpc": partial(GrpcConnection, grpc.answer),
    }
    for name, connect in protocols.items():
        address, tls = getattr(shared or config.listen, name), _tls(config, certificates, name)
        bound = stack.enter_context(_bind(name, address, bool(shared)))
        addresses[name] = address._replace(port=bound.getsockname()[1])
        most = admission.permits.max_connections(name, bool(tls))
        listeners[name] = listener = Listener(connect, bound, most, tls, admission.shedder.defer)
        listener.port.max_age_s = config.connection_age_s
        await stack.enter_async_context(listener)
    return Servers(listeners["grpc"], listeners["http"], addresses)


def _tls(config: Config, certificates: CertificateStore | None, name: str) -> ssl.SSLContext | None:
    has_tls = config.tls and name in config.tls.doors
    return certificates.context(is_grpc=name == "grpc") if certificates and has_tls else None


def _bind(port_name: str, address: Address, is_shared: bool = False) -> socket.socket:
    family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
    try:
        # As gRPC servers do, that one takes IPv4 too on `[::]`.
        is_dual = port_name == "grpc" and address.host == "::"
        return socket.create_server(
            address, family=family, reuse_port=is_shared, dualstack_ipv6=is_dual
        )
    except OSError as error:
        cause = str(error.strerror).partition(" (while")[0].lower()
        raise SetupError(f"cannot listen on {address} (listen.{port_name}): {cause}") from None
