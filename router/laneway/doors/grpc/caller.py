"""A gRPC call as the dispatcher's `Caller`, and the metadata that every method reads."""

import time
from collections.abc import Sequence
from typing import Any

import grpc

from laneway.config.schema import Tenant
from laneway.core.events import Delta, Reply, Route
from laneway.core.request import Call
from laneway.core.session_headers import session_in
from laneway.doors.grpc.outbox import Outbox
from laneway.doors.grpc.replies import (
    finish_message,
    route_message,
)
from laneway.doors.grpc.requests import read_call, read_embedding_call
from laneway.policy.tenants import Tenants, authorization_in
from laneway.serving.caller import Caller, request_id, trace_context
from laneway.v1 import inference_pb2 as pb

Context = grpc.aio.ServicerContext[Any, Any]


class GrpcCaller(Caller):
    def __init__(
        self, request: pb.GenerateRequest | pb.EmbedRequest, context: Context, streaming: bool
    ) -> None:
        self.arrived_at = time.monotonic()
        self._authorization, self.request_id, metadata = read_metadata(context)
        self.traceparent = trace_context(metadata.get("traceparent", ""))
        if declared := metadata.get("x-laneway-class"):
            request.latency_class = declared
        if isinstance(request, pb.GenerateRequest) and not request.session_id:
            request.session_id = session_in(metadata)
        self.size_bytes = request.ByteSize()
        self.outbox = Outbox()
        self._request = request
        self.timeout_s: float | None = context.time_remaining()
        self._streaming = streaming
        self._route: Route | None = None

    def identify(self, tenants: Tenants) -> Tenant | None:
        return tenants.authenticate(self._authorization)

    def read(self) -> Call:
        if isinstance(self._request, pb.EmbedRequest):
            return read_embedding_call(self._request)
        return read_call(self._request, self._streaming, self.timeout_s)

    def route(self, route: Route) -> None:
        if route is not self._route:
            self._route = route
            self.outbox.put_route(route_message(route, self.request_id))

    def deltas(self, deltas: Sequence[Delta]) -> None:
        self.outbox.put_deltas(deltas)

    def text(self, text: str, is_reasoning: bool) -> None:
        self.outbox.put_deltas([Delta("", text) if is_reasoning else Delta(text)])

    def finish(self, reply: Reply) -> None:
        self.route(reply.route)
        self.outbox.close(finish_message(reply))


def read_metadata(context: Context) -> tuple[str, str, dict[str, str]]:
    """The call's `authorization`, its request id, and all of its metadata."""
    metadata = {key: str(value) for key, value in context.invocation_metadata() or ()}
    return (
        authorization_in(metadata),
        request_id(metadata.get("x-request-id", "")),
        metadata,
    )
