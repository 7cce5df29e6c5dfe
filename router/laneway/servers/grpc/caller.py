"""A gRPC call as the dispatcher's `Caller`."""

from collections.abc import Sequence

from laneway.core.choices import last_deltas
from laneway.core.events import Delta, Reply, Route
from laneway.core.request import Call
from laneway.core.session_headers import session_in
from laneway.servers.grpc.replies import fill_finish, fill_output, fill_route
from laneway.servers.grpc.requests import (
    AnyRequest,
    read_call,
    read_embedding_call,
    read_rerank_call,
)
from laneway.servers.grpc.rpc import Rpc
from laneway.serving.caller import Caller, trace_context
from laneway.v1 import inference_pb2 as pb

_Streamed = pb.GenerateResponse | pb.TranscribeResponse | pb.SpeakResponse


class GrpcCaller(Caller):
    #: The kind of message that its stream has.
    _Response: type[_Streamed] = pb.GenerateResponse
    _request: AnyRequest
    #: The route of the output so far, and one that is to leave with the next message.
    _route: Route | None = None
    _unsent_route: Route | None = None
    #: Whether output has been sent since the last ping was due.
    _has_sent = False

    def __init__(
        self,
        request: AnyRequest,
        rpc: Rpc,
        streaming: bool,
    ) -> None:
        self._stream = rpc.stream
        self.headers = metadata = rpc.stream.metadata
        self.request_id, self.permit, self.timeout_s = rpc.request_id, rpc.permit, rpc.timeout_s
        self.arrived_at, self._request, self._streaming = rpc.stream.arrived_at, request, streaming
        if "traceparent" in metadata:
            self.traceparent = trace_context(metadata["traceparent"])
        if declared := metadata.get("x-laneway-class"):
            request.latency_class = declared
        if isinstance(request, pb.GenerateRequest) and (session := session_in(metadata)):
            request.session_id = request.session_id or session

    def read(self) -> Call:
        if isinstance(self._request, pb.GenerateRequest):
            return read_call(self._request, self._streaming, self.timeout_s)
        if isinstance(self._request, pb.EmbedRequest):
            return read_embedding_call(self._request)
        assert isinstance(self._request, pb.RerankRequest)
        return read_rerank_call(self._request)

    def route(self, route: Route) -> None:
        if route is not self._route:
            self._route = self._unsent_route = route

    def deltas(self, deltas: Sequence[Delta]) -> int:
        unread_bytes = 0
        for delta in deltas:
            fill_output((message := pb.GenerateResponse()).delta, delta)
            unread_bytes = self._send(message)
        return unread_bytes

    def text(self, text: str, is_reasoning: bool) -> int:
        message = pb.GenerateResponse()
        if is_reasoning:
            message.delta.reasoning = text
        else:
            message.delta.text = text
        return self._send(message)

    async def drained(self) -> None:
        await self._stream.drained()

    def ping(self, may_begin: bool) -> None:
        if may_begin and not (self._has_sent or self._stream.unread_bytes()):
            if self.started_on and not self._route:
                self.route(self.started_on)
            if self._route:  # The first message must have one.
                self._send(self._Response())
        self._has_sent = False

    def finish(self, reply: Reply) -> None:
        self.route(reply.route)
        message = pb.GenerateResponse()
        if reply.finish.extras and (last := last_deltas(reply.finish)):
            self.deltas(last[:-1])
            fill_output(message.delta, last[-1])
        fill_finish(message.finish, reply)
        self._send(message)

    def _send(self, message: _Streamed) -> int:
        if self._unsent_route:
            fill_route(message.route, self._unsent_route, self.request_id)
            self._unsent_route = None
        self._has_sent = True
        return self._stream.send(message.SerializeToString())
