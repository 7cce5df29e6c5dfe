"""Opens the three servers at their configured addresses, and sends callers on when it stops."""

import asyncio
import socket
from contextlib import AsyncExitStack
from dataclasses import dataclass

from laneway.config.schema import Config
from laneway.config.sections import Address, Listen
from laneway.core.errors import SetupError
from laneway.servers.admin import AdminHandler
from laneway.servers.api.handler import ApiHandler
from laneway.servers.grpc.server import GrpcServer, Services
from laneway.servers.http.server import HttpServer
from laneway.servers.tls import CertificateStore

MAX_ADMIN_CONNECTIONS = 256


@dataclass(slots=True)
class Servers:
    grpc: GrpcServer
    http: HttpServer
    #: Where each listens. A configured port of 0 is replaced.
    addresses: dict[str, Address]

    async def drain(self, delay_s: float) -> None:
        """Stops listening once load balancers have had `delay_s` to notice. Calls that still come
        on open connections are served, and told to use another connection next."""
        self.http.port.max_age_s = 0
        if delay_s:
            await asyncio.sleep(delay_s)
            await self.grpc.wait_for_callers_to_leave()
        self.http.stop_listening()
        self.grpc.stop_listening()


async def open_admin_port(
    stack: AsyncExitStack,
    config: Config,
    certificates: CertificateStore | None,
    port_name: AdminHandler,
) -> Address:
    listener = stack.enter_context(_bind("admin", config.listen.admin))
    context = certificates.http if certificates and _has_tls(config, "admin") else None
    await stack.enter_async_context(HttpServer(port_name, listener, MAX_ADMIN_CONNECTIONS, context))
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
    api: ApiHandler,
    services: Services,
    shared: Listen | None,
) -> Servers:
    """Opens the servers for callers, at `shared` if other workers listen there too."""
    listen, permits = shared or config.listen, services.dispatcher.permits
    listener = stack.enter_context(_bind("http", listen.http, bool(shared)))
    context = certificates.http if certificates and _has_tls(config, "http") else None
    http = HttpServer(api, listener, permits.max_connections("http", bool(context)), context)
    http.port.max_age_s = config.connection_age_s
    await stack.enter_async_context(http)
    if not shared:
        _bind("grpc", listen.grpc).close()  # grpcio's own error does not give the cause.
    credentials = certificates.grpc if certificates and _has_tls(config, "grpc") else None
    try:
        grpc = GrpcServer(
            services, str(listen.grpc), bool(shared), credentials, config.connection_age_s
        )
    except RuntimeError:
        raise SetupError(f"cannot listen on {listen.grpc} (listen.grpc)") from None
    await stack.enter_async_context(grpc)
    addresses = {
        "http": listen.http._replace(port=listener.getsockname()[1]),
        "grpc": listen.grpc._replace(port=grpc.port),
    }
    return Servers(grpc, http, addresses)


def _has_tls(config: Config, port_name: str) -> bool:
    return bool(config.tls and port_name in config.tls.doors)


def _bind(port_name: str, address: Address, is_shared: bool = False) -> socket.socket:
    family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
    try:
        return socket.create_server(address, family=family, reuse_port=is_shared)
    except OSError as error:
        cause = str(error.strerror).partition(" (while")[0].lower()
        raise SetupError(f"cannot listen on {address} (listen.{port_name}): {cause}") from None
