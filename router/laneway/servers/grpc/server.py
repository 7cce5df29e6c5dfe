"""The gRPC server: Laneway's services beside standard health and reflection."""

import asyncio
from functools import partial
from time import monotonic
from typing import Any, NamedTuple

import grpc
from grpc_health.v1 import health, health_pb2
from grpc_reflection.v1alpha import reflection, reflection_pb2

from laneway.core.request import MAX_REQUEST_BYTES
from laneway.jobs.service import Jobs
from laneway.servers.grpc.admin import AdminService
from laneway.servers.grpc.health import HealthService
from laneway.servers.grpc.inference import InferenceService
from laneway.servers.grpc.intake import Intake
from laneway.servers.grpc.jobs import JobService
from laneway.servers.grpc.screening import GENERATING, Screening
from laneway.servers.grpc.wakeups import merged_wakeups
from laneway.serving.dispatcher import Dispatcher
from laneway.v1 import admin_pb2, inference_pb2, jobs_pb2

_SERVICES = ("laneway.v1.InferenceService", "laneway.v1.JobService", "laneway.v1.AdminService")
MAX_CALLS = 60_000
LULL_S = 1.0
_AGE_JITTER = 1.1  # grpcio's own.
_LONGER_THAN_ANY_DRAIN_S = 7 * 86_400.0
_OPTIONS = (
    ("grpc.max_receive_message_length", MAX_REQUEST_BYTES),
    # Past these it cancels calls that wait to be taken in, at random and with no cause given.
    ("grpc.server.max_pending_requests", MAX_CALLS),
    ("grpc.server.max_pending_requests_hard_limit", MAX_CALLS),
    # It would widen each stream's window to megabytes, which a caller can fill before it is let in.
    ("grpc.http2.bdp_probe", 0),
    ("grpc.server_handshake_timeout_ms", 10_000),
    # A client that pings through a long wait for its first token must not be sent away.
    ("grpc.http2.min_ping_interval_without_data_ms", 5_000),
    ("grpc.keepalive_permit_without_calls", 1),
    # Finds callers that vanished without closing, so that their work stops.
    ("grpc.keepalive_time_ms", 60_000),
)


class Services(NamedTuple):
    dispatcher: Dispatcher
    jobs: Jobs
    admin: AdminService


class GrpcServer:
    def __init__(
        self,
        services: Services,
        address: str,
        shares_port: bool,
        tls: grpc.ServerCredentials | None,
        max_age_s: float,
    ) -> None:
        """Binds the address, or raises RuntimeError.

        At `max_age_s` a connection takes no new call, so that callers find new replicas.
        """
        self._max_age_s, (dispatcher, jobs, admin) = max_age_s, services
        options = (
            *_OPTIONS,
            ("grpc.so_reuseport", int(shares_port)),  # By default any server could share it.
            ("grpc.max_connection_age_ms", int(max_age_s * 1000)),
            (
                "grpc.max_allowed_incoming_connections",
                dispatcher.permits.max_connections("grpc", bool(tls)),
            ),
        )
        self._stopping: asyncio.Task[None] | None = None
        with merged_wakeups():
            self._server = grpc.aio.server(options=options, maximum_concurrent_rpcs=MAX_CALLS)
        self._health = HealthService(("", *_SERVICES))
        self._screening = screening = Screening(dispatcher, bool(tls))
        described: Any = reflection.aio.ReflectionServicer(
            [*_SERVICES, health.SERVICE_NAME, reflection.SERVICE_NAME]
        )
        server = self._server
        for module, servicer, handlers_of in (
            (inference_pb2, InferenceService(dispatcher), screening.with_keys),
            (jobs_pb2, JobService(jobs), screening.with_keys),
            (admin_pb2, admin, partial(screening.with_keys, let_in=admin.let_in)),
            (health_pb2, self._health, screening.without_keys),
            (reflection_pb2, described, screening.without_keys),
        ):
            (service,) = module.DESCRIPTOR.services_by_name.values()
            handlers = handlers_of(service, servicer)
            if module is inference_pb2:
                busiest = {name: handlers.pop(name) for name in GENERATING}
                self._intake = Intake(server, service.full_name, busiest, screening.refusal)
            server.add_generic_rpc_handlers(
                [grpc.method_handlers_generic_handler(service.full_name, handlers)]
            )
        # The newer version of reflection, which is the loop's last service, differs only in name.
        newer = grpc.method_handlers_generic_handler(
            service.full_name.replace("v1alpha", "v1"), handlers
        )
        server.add_generic_rpc_handlers([newer])
        self.port = (
            server.add_secure_port(address, tls) if tls else server.add_insecure_port(address)
        )

    async def __aenter__(self) -> None:
        await self.set_serving(False)
        await self._server.start()
        self._intake.start()

    async def __aexit__(self, *_: object) -> None:
        self._intake.stop()
        await self._server.stop(grace=1)
        if self._stopping:
            await self._stopping

    async def wait_for_callers_to_leave(self) -> None:
        """grpcio cancels calls that are on their way when it stops. A connection that ends of old
        age loses none, so this waits for a lull, or until all have aged."""
        give_up_at = monotonic() + _AGE_JITTER * self._max_age_s + LULL_S
        while monotonic() < min(give_up_at, self._screening.called_at + LULL_S):
            await asyncio.sleep(0.05)

    def stop_listening(self) -> None:
        """Open calls go on, and each connection is told to send no more."""
        self._intake.stop()
        self._stopping = asyncio.create_task(self._server.stop(grace=_LONGER_THAN_ANY_DRAIN_S))

    async def set_serving(self, serving: bool) -> None:
        await self._health.set_serving(serving)
