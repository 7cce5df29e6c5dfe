"""The standard `grpc.health.v1.Health` service, whose `List` grpcio does not implement."""

from collections.abc import Sequence
from typing import Any

from grpc_health.v1 import health, health_pb2

_pb: Any = health_pb2  # Its type stubs do not have the messages of `List`.


class HealthService:
    def __init__(self, services: Sequence[str]) -> None:
        self._services, self._status = services, _pb.HealthCheckResponse.NOT_SERVING
        self._standard: Any = health.aio.HealthServicer()
        self.Check, self.Watch = self._standard.Check, self._standard.Watch

    async def List(self, _: object, __: object) -> Any:
        each = _pb.HealthCheckResponse(status=self._status)
        return _pb.HealthListResponse(statuses=dict.fromkeys(self._services, each))

    async def set_serving(self, serving: bool) -> None:
        states = _pb.HealthCheckResponse
        self._status = states.SERVING if serving else states.NOT_SERVING
        for service in self._services:
            await self._standard.set(service, self._status)
