"""A gRPC call as the dispatcher's `Caller`."""

from collections.abc import Sequence

from laneway.core.events import Delta, Reply, Route
from laneway.core.request import Call
from laneway.core.session_headers import session_in
from laneway.doors.grpc.outbox import Outbox
from laneway.doors.grpc.replies import finish_message, route_message
from laneway.doors.grpc.requests import read_call, read_embedding_call
from laneway.doors.grpc.screening import Rpc
from laneway.serving.caller import Caller, trace_context
from laneway.serving.gate import Entry
from laneway.v1 import inference_pb2 as pb


class GrpcCaller(Caller):
    def __init__(
        self, request: pb.GenerateRequest | pb.EmbedRequest, rpc: Rpc, streaming: bool
    ) -> None:
        self.arrived_at, self.request_id, self._entry = rpc.arrived_at, rpc.request_id, rpc.entry
        metadata = rpc.metadata
        self.traceparent = trace_context(metadata.get("traceparent", ""))
        if declared := metadata.get("x-laneway-class"):
            request.latency_class = declared
        if isinstance(request, pb.GenerateRequest) and not request.session_id:
            request.session_id = session_in(metadata)
        self.outbox = Outbox()
        self._request = request
        self.timeout_s: float | None = rpc.context.time_remaining()
        self._streaming = streaming
        self._route: Route | None = None

    @property
    def entry(self) -> Entry:
        return self._entry

    def read(self) -> Call:
        if isinstance(self._request, pb.EmbedRequest):
            return read_embedding_call(self._request)
        return read_call(self._request, self._streaming, self.timeout_s)

    def route(self, route: Route) -> None:
        if route is not self._route:
            self._route = route
            self.outbox.put_route(route_message(route, self.request_id))

    def deltas(self, deltas: Sequence[Delta]) -> int:
        return self.outbox.put_deltas(deltas)

    def text(self, text: str, is_reasoning: bool) -> int:
        return self.outbox.put_deltas([Delta("", text) if is_reasoning else Delta(text)])

    async def drained(self) -> None:
        await self.outbox.drained()

    def finish(self, reply: Reply) -> None:
        self.route(reply.route)
        self.outbox.close(finish_message(reply))
