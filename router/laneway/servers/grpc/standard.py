"""gRPC's standard services: health, and reflection as grpcio implements it."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from typing import Any

from grpc_health.v1 import health_pb2
from grpc_reflection.v1alpha import reflection

from laneway.core.errors import NotFound, quote
from laneway.servers.grpc.rpc import Rpc

_pb: Any = health_pb2  # Its type stubs do not have the messages of `List`.


class HealthService:
    def __init__(self, services: Sequence[str]) -> None:
        self._services, self._status = services, _pb.HealthCheckResponse(status="NOT_SERVING")
        self._changed = asyncio.Event()

    def set_serving(self, is_serving: bool) -> None:
        status = _pb.HealthCheckResponse(status="SERVING" if is_serving else "NOT_SERVING")
        if status != self._status:
            self._changed.set()
            self._status, self._changed = status, asyncio.Event()

    async def Check(self, request: Any, _: Rpc) -> Any:
        if request.service not in self._services:
            raise NotFound(f"there is no service {quote(request.service)}")
        return self._status

    async def List(self, _: object, __: Rpc) -> Any:
        return _pb.HealthListResponse(statuses=dict.fromkeys(self._services, self._status))

    async def Watch(self, request: Any, rpc: Rpc) -> None:
        sent, unknown = None, _pb.HealthCheckResponse(status="SERVICE_UNKNOWN")
        while True:
            changed = self._changed
            if sent != (status := self._status if request.service in self._services else unknown):
                await rpc.write(sent := status)
            await changed.wait()


class ReflectionService:
    def __init__(self, services: Sequence[str]) -> None:
        self._servicer: Any = reflection.aio.ReflectionServicer(list(services))

    async def ServerReflectionInfo(self, first: Any, rpc: Rpc) -> None:
        async def requests() -> AsyncIterator[Any]:
            request = first
            while request is not None:
                yield request
                await asyncio.sleep(0)  # Thousands may have come together.
                request = await rpc.read()

        async for response in self._servicer.ServerReflectionInfo(requests(), None):
            await rpc.write(response)
