"""Opens the three doors at their configured addresses, and sends callers on when it stops."""

import asyncio
import socket
from contextlib import AsyncExitStack
from dataclasses import dataclass

from laneway.config.schema import Address, Config
from laneway.core.errors import SetupError
from laneway.doors.admin import AdminDoor
from laneway.doors.api.door import ApiDoor
from laneway.doors.grpc.admin import AdminService
from laneway.doors.grpc.server import GrpcServer
from laneway.doors.http.server import Door, HttpServer
from laneway.doors.tls import CertificateStore
from laneway.jobs.service import Jobs
from laneway.serving.dispatcher import Dispatcher

MAX_ADMIN_CONNECTIONS = 256


@dataclass(slots=True)
class Doors:
    grpc: GrpcServer
    http: HttpServer
    #: Where each listens. A configured port of 0 is replaced.
    addresses: dict[str, Address]

    async def drain(self, delay_s: float) -> None:
        """Stops listening once load balancers have had `delay_s` to notice. Calls that still come
        on open connections are served, and told to use another connection next."""
        self.http.max_age_s = 0
        if delay_s:
            await asyncio.sleep(delay_s)
            await self.grpc.wait_for_callers_to_leave()
        self.http.stop_listening()
        self.grpc.stop_listening()


async def open_doors(
    stack: AsyncExitStack,
    config: Config,
    certificates: CertificateStore | None,
    dispatcher: Dispatcher,
    jobs: Jobs,
    api: ApiDoor,
    admin: AdminDoor,
    admin_service: AdminService,
) -> Doors:
    listen, addresses, servers = config.listen, {}, {}
    secured = config.tls.doors if config.tls else frozenset()
    doors: dict[str, tuple[Door, int]] = {
        "admin": (admin, MAX_ADMIN_CONNECTIONS),
        "http": (api, dispatcher.gate.max_connections("http", "http" in secured)),
    }
    for door, (routes, max_connections) in doors.items():
        address = getattr(listen, door)
        listener = stack.enter_context(_bind(door, address))
        addresses[door] = address._replace(port=listener.getsockname()[1])
        context = certificates.http if certificates and door in secured else None
        servers[door] = HttpServer(routes, listener, max_connections, context)
        await stack.enter_async_context(servers[door])
    servers["http"].max_age_s = config.connection_age_s
    _bind("grpc", listen.grpc).close()  # grpcio's own error does not give the cause.
    credentials = certificates.grpc if certificates and "grpc" in secured else None
    try:
        server = GrpcServer(
            dispatcher, jobs, admin_service, str(listen.grpc), credentials, config.connection_age_s
        )
    except RuntimeError:
        raise SetupError(f"cannot listen on {listen.grpc} (listen.grpc)") from None
    addresses["grpc"] = listen.grpc._replace(port=server.port)
    await stack.enter_async_context(server)
    return Doors(server, servers["http"], addresses)


def _bind(door: str, address: Address) -> socket.socket:
    family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
    try:
        return socket.create_server(address, family=family)
    except OSError as error:
        cause = str(error.strerror).partition(" (while")[0].lower()
        raise SetupError(f"cannot listen on {address} (listen.{door}): {cause}") from None
