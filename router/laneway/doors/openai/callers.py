"""A call for a completion or for embeddings, as the dispatcher's `Caller`."""

from collections.abc import Sequence
from functools import lru_cache
from string import punctuation
from urllib.parse import quote

from laneway.config.schema import Tenant
from laneway.core.errors import GatewayError, SlowReader
from laneway.core.events import Delta, Reply, Route
from laneway.core.request import Call
from laneway.doors.openai.responder import Responder
from laneway.policy.tenants import Tenants
from laneway.protocols.openai.embeddings import embeddings_body, read_embedding_call
from laneway.protocols.openai.replies import ChatWriter, TextWriter
from laneway.protocols.openai.requests import read_call
from laneway.protocols.openai.statuses import describe_error
from laneway.serving.caller import MAX_UNREAD_BYTES, TOO_MUCH_UNREAD, Caller

_STREAM_HEADERS = {
    "content-type": "text/event-stream; charset=utf-8",
    "cache-control": "no-cache",
    "x-accel-buffering": "no",  # Or nginx holds tokens back.
}


class CompletionCaller(Responder, Caller):
    """Nothing is sent before the first token, so an error until then gets its true status."""

    _route: Route | None = None

    def identify(self, tenants: Tenants) -> Tenant | None:
        return tenants.authenticate(self.authorization)

    def read(self) -> Call:
        exchange = self.exchange
        chat = exchange.path.startswith("/v1/chat/")
        call, self._include_usage = read_call(exchange.body, exchange.headers, chat)
        exchange.body = b""
        self._streaming = call.streaming
        self._writer = (ChatWriter if chat else TextWriter)(self.request_id, call.request.model)
        return call

    def route(self, route: Route) -> None:
        if not self.exchange.begun:
            own = {"x-request-id": self.request_id}
            self.exchange.begin(_STREAM_HEADERS | own | _route_headers(route))
        elif route is not self._route:  # The headers have gone. Clients skip a comment.
            self.exchange.write(f": x-laneway-backend: {route.backend}\n\n".encode())
        self._route = route

    def deltas(self, deltas: Sequence[Delta]) -> None:
        if self.exchange.write(self._writer.events(deltas)) > MAX_UNREAD_BYTES:
            raise SlowReader(TOO_MUCH_UNREAD)

    def text(self, text: str, is_reasoning: bool) -> None:
        if self.exchange.write(self._writer.text_event(text, is_reasoning)) > MAX_UNREAD_BYTES:
            raise SlowReader(TOO_MUCH_UNREAD)

    def finish(self, reply: Reply) -> None:
        if self._streaming:
            self.route(reply.route)
            self.exchange.end(self._writer.last_events(reply.finish, self._include_usage))
        else:
            self.respond(200, _route_headers(reply.route), self._writer.whole(reply))

    def fail(self, error: GatewayError) -> None:
        if self.exchange.begun and not isinstance(error, SlowReader):
            self.exchange.end(b"data: %b\n\n" % describe_error(error)[2])
        else:
            super().fail(error)


class EmbeddingCaller(CompletionCaller):
    def read(self) -> Call:
        call, self._as_base64 = read_embedding_call(self.exchange.body, self.exchange.headers)
        self.exchange.body, self._model = b"", call.request.model
        return call

    def finish(self, reply: Reply) -> None:
        body = embeddings_body(reply, self._model, self._as_base64)
        self.respond(200, _route_headers(reply.route), body)


@lru_cache(1024)
def _header_value(name: str) -> str:
    """Percent-encodes what a header cannot hold, since a model may be named anything."""
    return quote(name, safe=punctuation.replace("%", " "), errors="replace")


def _route_headers(route: Route) -> dict[str, str]:
    return {
        "x-laneway-backend": route.backend,
        "x-laneway-model": _header_value(route.model),
        "x-laneway-class": route.latency_class,
        "x-laneway-reason": route.reason,
    }
