"""The `Caller` of an HTTP request."""

from abc import abstractmethod
from collections.abc import Sequence
from functools import lru_cache
from string import punctuation
from urllib.parse import quote

from laneway.core.errors import GatewayError, SlowReader, shorten
from laneway.core.events import Delta, Reply, Route
from laneway.core.request import Call
from laneway.protocols.agent_request import AgentCall
from laneway.protocols.anthropic.replies import MessageWriter
from laneway.protocols.anthropic.requests import read_messages_call, shows_thinking, tool_names
from laneway.protocols.body import decode_body
from laneway.protocols.codecs import Codec
from laneway.protocols.openai.speech import read_speech
from laneway.protocols.writer import Writer
from laneway.servers.api.responder import Responder
from laneway.servers.http.exchange import Exchange
from laneway.serving.caller import Caller
from laneway.serving.dispatcher import Dispatcher

_COST = "x-laneway-cost"
_BUDGET_LEFT = "x-laneway-budget-left"
_STREAM_HEADERS = {
    "content-type": "text/event-stream; charset=utf-8",
    "cache-control": "no-cache",
    "x-accel-buffering": "no",  # Or nginx holds tokens back.
}


class HttpCaller(Responder, Caller):
    """Writes an HTTP reply. Headers wait for a token or ping, so early errors get a status."""

    _writer: Writer
    _streaming = False
    #: The route of the output so far.
    _route: Route | None = None

    async def answer(self, dispatcher: Dispatcher) -> None:
        try:
            self._finish(await dispatcher.serve(self))
        finally:
            self.stop_pinging()

    def accepted(self, call: Call) -> None:
        self.exchange.body, self._streaming = b"", call.streaming
        if call.streaming:
            self.start_pinging()

    def route(self, route: Route) -> None:
        if not self.exchange.begun:
            self._begin(route)
        elif route is not self._route:  # The headers have gone. Clients skip a comment.
            comment = f": x-laneway-backend: {route.backend}\n\n"
            if not self._route or route.model != self._route.model:
                comment += f": x-laneway-model: {_header_value(route.model)}\n\n"
            self._writer.routed(route)
            self.exchange.write(self._writer.moved() + comment.encode())
        self._route = route

    def deltas(self, deltas: Sequence[Delta]) -> int:
        return self.exchange.write(self._writer.events(deltas))

    def text(self, text: str, is_reasoning: bool) -> int:
        return self.exchange.write(self._writer.text_event(text, is_reasoning))

    async def drained(self) -> None:
        await self.exchange.drained()

    def ping(self, may_begin: bool) -> None:
        if may_begin and not self.exchange.begun:
            self._begin(self.started_on)
        if self.exchange.begun:
            self.exchange.write(self._writer.ping())

    def fail(self, error: GatewayError, status: int = 0) -> None:
        if self.exchange.begun and not isinstance(error, SlowReader):
            self.exchange.end(self._writer.error_events(error))
        else:
            super().fail(error, status)

    @abstractmethod
    def read(self) -> Call:
        """Reads the body, and sets `_writer`."""

    def _finish(self, reply: Reply) -> None:
        if self._streaming:
            if reply.route is not self._route:
                self.route(reply.route)
            events = self._writer.last_events(reply.finish)
            if reply.cost_dollars or reply.dollars_left is not None:  # Clients skip a comment.
                lines = (f": {name}: {value}\n\n" for name, value in _cost_headers(reply).items())
                events = "".join(lines).encode() + events
            self.exchange.end(events)
        else:
            headers = _route_headers(reply.route) | _cost_headers(reply)
            headers["content-type"] = self._writer.media_type
            self.respond(200, headers, self._writer.whole(reply))

    def _note_omitted(self, read: AgentCall) -> Call:
        if names := ", ".join(dict.fromkeys(read.omitted_tools)):
            self.exchange.reply_headers["x-laneway-omitted-tools"] = _header_value(
                shorten(names, 500)
            )
        return read.call

    def _begin(self, route: Route | None) -> None:
        self.exchange.begin(_STREAM_HEADERS | _route_headers(route) if route else _STREAM_HEADERS)
        if route:
            self._writer.routed(route)
        if first := self._writer.first_events():
            self.exchange.write(first)


class CodecCaller(HttpCaller):
    def __init__(self, codec: Codec, exchange: Exchange) -> None:
        super().__init__(exchange)
        self._codec = codec

    def read(self) -> Call:
        call, writer = self._codec(self.exchange.body, self.exchange.headers, self.request_id)
        self._writer = writer  # type: ignore[assignment]
        return call


class MessageCaller(HttpCaller):
    def read(self) -> Call:
        fields = decode_body(self.exchange.body, self.exchange.headers)
        call = self._note_omitted(read_messages_call(fields, self.exchange.headers))
        self._writer = MessageWriter(call.request, shows_thinking(fields), tool_names(fields))
        return call


class SpeechCaller(HttpCaller):
    """Writes speech as events if asked, or else as plain audio, which holds no ping or error."""

    _is_bare = True

    def read(self) -> Call:
        call, writer = read_speech(self.exchange.body, self.exchange.headers)
        if writer:
            self._writer, self._is_bare = writer, False
        return call

    def route(self, route: Route) -> None:
        if self._is_bare:
            self._route = route
        else:
            super().route(route)

    def deltas(self, deltas: Sequence[Delta]) -> int:
        if not self._is_bare:
            return super().deltas(deltas)
        sounds = [each.sound for each in deltas if each.sound]
        if self._route and not self.exchange.begun:
            headers = _route_headers(self._route) | {"content-type": sounds[0].media_type}
            if (dollars := self.record.speech_dollars) is not None:
                headers[_COST] = _dollars(dollars)
            self.exchange.begin(_STREAM_HEADERS | headers)
        return self.exchange.write(b"".join(each.data for each in sounds))

    def ping(self, may_begin: bool) -> None:
        if not self._is_bare:
            super().ping(may_begin)

    def fail(self, error: GatewayError, status: int = 0) -> None:
        (Responder if self._is_bare else HttpCaller).fail(self, error, status)

    def _finish(self, reply: Reply) -> None:
        if self._is_bare:
            self.exchange.end(b"")
        else:
            super()._finish(reply)


@lru_cache(1024)
def _header_value(name: str) -> str:
    """Percent-encodes what a header cannot hold, since a model may be named anything."""
    return quote(name, safe=punctuation.replace("%", " "), errors="replace")


def _route_headers(route: Route) -> dict[str, str]:
    headers = {
        "x-laneway-backend": route.backend,
        "x-laneway-class": route.latency_class,
        "x-laneway-reason": route.reason,
    }
    if route.model:
        headers["x-laneway-model"] = _header_value(route.model)
    if route.dollars_left is not None:
        headers[_BUDGET_LEFT] = _dollars(route.dollars_left)
    return headers


def _cost_headers(reply: Reply) -> dict[str, str]:
    headers = {_COST: _dollars(reply.cost_dollars)}
    if reply.dollars_left is not None:
        headers[_BUDGET_LEFT] = _dollars(reply.dollars_left)
    return headers


def _dollars(amount: float) -> str:
    return f"{amount:.9f}".rstrip("0").rstrip(".")
