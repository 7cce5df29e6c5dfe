"""A gRPC call as the dispatcher's `Caller`."""

import asyncio
from collections.abc import Sequence
from time import monotonic

from laneway.core.choices import last_deltas
from laneway.core.events import Delta, Reply, Route
from laneway.core.request import Call
from laneway.core.session_headers import session_in
from laneway.servers.grpc.outbox import Outbox
from laneway.servers.grpc.replies import finish_message, route_message
from laneway.servers.grpc.requests import read_call, read_embedding_call, read_rerank_call
from laneway.servers.grpc.screening import Rpc
from laneway.serving.caller import FIRST_PING_AFTER_S, PING_EVERY_S, Caller, trace_context
from laneway.serving.permits import Permit
from laneway.v1 import inference_pb2 as pb


class GrpcCaller(Caller):
    def __init__(
        self,
        request: pb.GenerateRequest | pb.EmbedRequest | pb.RerankRequest,
        rpc: Rpc,
        streaming: bool,
    ) -> None:
        self.arrived_at, self.request_id, self._permit = rpc.arrived_at, rpc.request_id, rpc.permit
        metadata = rpc.metadata
        self.traceparent = trace_context(metadata.get("traceparent", ""))
        if declared := metadata.get("x-laneway-class"):
            request.latency_class = declared
        if isinstance(request, pb.GenerateRequest) and not request.session_id:
            request.session_id = session_in(metadata)
        self.outbox = Outbox(rpc.context.write)
        self._request = request
        self.timeout_s: float | None = rpc.context.time_remaining()
        self._streaming = streaming
        #: That of the latest attempt, and that of the output so far.
        self._started: Route | None = None
        self._route: Route | None = None
        self._pinger: asyncio.TimerHandle | None = None

    @property
    def permit(self) -> Permit:
        return self._permit

    def read(self) -> Call:
        if isinstance(self._request, pb.EmbedRequest):
            return read_embedding_call(self._request)
        if isinstance(self._request, pb.RerankRequest):
            return read_rerank_call(self._request)
        return read_call(self._request, self._streaming, self.timeout_s)

    def started(self, route: Route) -> None:
        self._started = route

    def keep_pinging(self) -> None:
        if monotonic() - self.arrived_at >= FIRST_PING_AFTER_S and self.outbox.was_idle():
            if self._started and not self._route:
                self.route(self._started)
            if self._route:  # The first message must have one.
                self.outbox.put_ping()
        self._pinger = asyncio.get_running_loop().call_later(PING_EVERY_S, self.keep_pinging)

    def stop_pinging(self) -> None:
        if self._pinger:
            self._pinger.cancel()

    def route(self, route: Route) -> None:
        if route is not self._route:
            self._route = route
            self.outbox.put_route(route_message(route, self.request_id))

    def deltas(self, deltas: Sequence[Delta]) -> int:
        return self.outbox.put_deltas(deltas)

    def text(self, text: str, is_reasoning: bool) -> int:
        return self.outbox.put_text(text, is_reasoning)

    async def drained(self) -> None:
        await self.outbox.drained()

    async def finish(self, reply: Reply) -> None:
        self.route(reply.route)
        await self.outbox.close(last_deltas(reply.finish), finish_message(reply))
