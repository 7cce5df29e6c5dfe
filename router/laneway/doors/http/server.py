"""Accepts connections and parses their requests, within limits."""

import asyncio
import logging
import math
import re
import socket
import ssl
from collections.abc import Callable, Collection, Coroutine
from time import monotonic
from typing import Any, cast

import httptools

from laneway.core.errors import GatewayError, InvalidRequest, Unavailable
from laneway.core.request import MAX_REQUEST_BYTES
from laneway.doors.http.exchange import Exchange

MAX_HEAD_BYTES = 64 << 10
MAX_PIPELINED = 16
MAX_CONNECTIONS = 60_000
# Bodies that are still arriving, over all connections. Small ones are taken even past this.
MAX_ARRIVING_BYTES = 256 << 20
SMALL_BODY_BYTES = 16 << 10
# Longer than the 60 s of most load balancers, so that they are the ones to close a connection.
IDLE_TIMEOUT_S = 75.0
SEND_TIMEOUT_S = 60.0
LINGER_S = 2.0
UPLOAD_BUFFER_BYTES = 256 << 10

Handler = Callable[[Exchange], Coroutine[Any, Any, None]]
#: Answers with a status and an error. The exchange has as much of its request as was read.
Refuser = Callable[[Exchange, int, GatewayError], None]

_ORIGIN = re.compile(r"^https?://[^/]*")

log = logging.getLogger(__name__)


class _Refused(Exception):
    def __init__(self, status: int, message: str) -> None:
        self.status = status
        self.message = message


class _Connection(asyncio.Protocol):
    def __init__(self, server: "HttpServer") -> None:
        #: When to give up on the caller. None while a request is being answered.
        self.deadline: float | None = None
        self._server = server
        self._opened_at = monotonic()
        self._parser = httptools.HttpRequestParser(self)
        self._waiting: list[Exchange] = []
        self._task: asyncio.Task[None] | None = None
        self._target = b""
        self._body: list[bytes] = []
        self._head_bytes = 0
        self._body_bytes = 0
        # Read since the parser last made progress. It gathers a header or a trailer unseen.
        self._unparsed_bytes = 0
        self._in_body = False
        self._refusal: _Refused | None = None
        #: An upload whose end has not come, and whether its handler is done with it.
        self._upload: asyncio.StreamReader | None = None
        self._discarding = False

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self.deadline = monotonic() + IDLE_TIMEOUT_S
        self._server.connections.add(self)
        if len(self._server.connections) > MAX_CONNECTIONS:
            self._refuse(_Refused(503, "the gateway has too many open connections"))

    def connection_lost(self, _: Exception | None) -> None:
        self._server.connections.discard(self)
        self._take_body()
        del self._parser  # It refers back to this object, which would wait for the collector.
        if self._task:
            self._task.cancel()

    def data_received(self, data: bytes) -> None:
        if self._refusal:
            return
        try:
            self._unparsed_bytes += len(data)
            self._parser.feed_data(data)
            self._check_head(self._unparsed_bytes)
        except httptools.HttpParserUpgrade as upgrade:
            self._decline_upgrade(data[upgrade.args[0] :])
        except _Refused as refusal:
            self._refuse(refusal)
        except httptools.HttpParserError as error:
            cause = error.__context__
            malformed = _Refused(
                400, f"expected HTTP/1.1, and TLS only if it is configured: {error}"
            )
            self._refuse(cause if isinstance(cause, _Refused) else malformed)

    def on_message_begin(self) -> None:
        self._incoming = Exchange(self.transport)
        self._target, self._head_bytes = b"", 0
        if not self._task:
            self.deadline = monotonic() + SEND_TIMEOUT_S

    def on_url(self, piece: bytes) -> None:
        self._target += piece

    def on_header(self, name: bytes, value: bytes) -> None:
        self._head_bytes += len(name) + len(value)
        self._check_head(self._head_bytes + len(self._target))
        if not self._in_body:  # A trailer must not pass for a header.
            self._incoming.headers[name.decode("latin-1").lower()] = value.decode("latin-1").strip()

    def on_headers_complete(self) -> None:
        exchange = self._incoming
        exchange.method = self._parser.get_method().decode()
        path, _, exchange.query = self._target.decode("latin-1").partition("?")
        exchange.path = path if path.startswith("/") else _ORIGIN.sub("", path)
        exchange.chunked = self._parser.get_http_version() != "1.0"
        exchange.keep_alive = exchange.chunked and self._parser.should_keep_alive()
        self._in_body, self._body_bytes, self._unparsed_bytes = True, 0, 0
        route = exchange.method, exchange.path.rstrip("/")
        uploads = route in self._server.upload_routes and not self._parser.should_upgrade()
        if not uploads:
            self._check_size(int(exchange.headers.get("content-length", 0)))
        expects = exchange.headers.pop("expect", "").lower() == "100-continue"
        if expects and not self._task:
            self.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        if uploads:
            exchange.upload = self._upload = asyncio.StreamReader(UPLOAD_BUFFER_BYTES)
            self._upload.set_transport(self.transport)
            self._enqueue(exchange)
            self.deadline = monotonic() + SEND_TIMEOUT_S

    def on_body(self, piece: bytes) -> None:
        self._unparsed_bytes = 0
        if self._upload:
            if not self._discarding:
                self._upload.feed_data(piece)
                self.deadline = monotonic() + SEND_TIMEOUT_S
            return
        self._body_bytes += len(piece)
        self._check_size(self._body_bytes)
        self._body.append(piece)
        self._server.arriving_bytes += len(piece)
        if self._server.arriving_bytes > MAX_ARRIVING_BYTES and self._body_bytes > SMALL_BODY_BYTES:
            raise _Refused(503, "the gateway is receiving too many large requests at once")

    def on_message_complete(self) -> None:
        self._in_body, self._unparsed_bytes = False, 0
        if self._upload:
            self._upload.feed_eof()
            self._upload, self._discarding = None, False
            self.deadline = None if self._task else monotonic() + LINGER_S
        elif not self._parser.should_upgrade():
            self._incoming.body = b"".join(self._take_body())
            self._enqueue(self._incoming)

    def _enqueue(self, exchange: Exchange) -> None:
        exchange.arrived_at = monotonic()
        if exchange.arrived_at - self._opened_at > self._server.max_age_s:
            exchange.keep_alive = False
        self._waiting.append(exchange)
        if len(self._waiting) > MAX_PIPELINED:
            raise _Refused(400, f"at most {MAX_PIPELINED} requests may be pipelined")
        if not self._task:
            self.deadline = None
            self._task = asyncio.create_task(self._answer_all())

    def _take_body(self) -> list[bytes]:
        body, self._body = self._body, []
        self._server.arriving_bytes -= sum(map(len, body))
        return body

    def _check_head(self, head_bytes: int) -> None:
        if head_bytes > MAX_HEAD_BYTES:
            raise _Refused(431, f"headers may be at most {MAX_HEAD_BYTES >> 10} KiB")

    def _check_size(self, body_bytes: int) -> None:
        if body_bytes + sum(len(exchange.body) for exchange in self._waiting) > MAX_REQUEST_BYTES:
            raise _Refused(413, f"a request may be at most {MAX_REQUEST_BYTES >> 20} MiB")

    def _decline_upgrade(self, rest: bytes) -> None:
        """Parses a request again without its `upgrade` header.

        Java's client offers HTTP/2 on every request, and the parser then skips the body.
        """
        exchange = self._incoming
        if exchange.headers.pop("upgrade", None) is None:
            self._refuse(_Refused(405, "this is not a proxy"))
            return
        lines = [f"{exchange.method} {exchange.path}?{exchange.query} HTTP/1.1"]
        lines += [f"{name}: {value}" for name, value in exchange.headers.items()]
        self._parser = httptools.HttpRequestParser(self)
        self.data_received("\r\n".join([*lines, "", ""]).encode("latin-1") + rest)

    def _refuse(self, refusal: _Refused) -> None:
        """Answers, then discards input for a while: closing at once could reset the answer away."""
        self._refusal = refusal
        self._take_body()
        if self._upload:  # Its handler must not take what has come for the whole.
            self.transport.abort()
        elif not self._task:
            exchange = Exchange(self.transport)
            if self._in_body:
                exchange.path, exchange.headers = self._incoming.path, self._incoming.headers
            self._respond_with_error(exchange, refusal.status, refusal.message)
            self.deadline = monotonic() + LINGER_S

    async def _answer_all(self) -> None:
        keep_alive = True
        while self._waiting and keep_alive:
            exchange = self._waiting.pop(0)
            try:
                await self._server.handler(exchange)
            except Exception:
                log.exception("an HTTP handler crashed")
                exchange.keep_alive = False
                if not exchange.begun:
                    self._respond_with_error(exchange, 500, "internal error")
            keep_alive = exchange.keep_alive
            if exchange.upload:
                self.transport.resume_reading()
        self._task, self.deadline = None, monotonic() + IDLE_TIMEOUT_S
        if self._upload:  # It was refused early. Most clients read that only after sending all.
            self._discarding, self.deadline = True, monotonic() + SEND_TIMEOUT_S
        elif not keep_alive:
            self.transport.close()
        elif self._refusal:
            self._refuse(self._refusal)

    def _respond_with_error(self, exchange: Exchange, status: int, message: str) -> None:
        kind = {500: GatewayError, 503: Unavailable}.get(status, InvalidRequest)
        error = kind(message, retry_after_s=2 if status == 503 else None)
        self._server.refuser(exchange, status, error)


class HttpServer:
    def __init__(
        self,
        handler: Handler,
        refuser: Refuser,
        listener: socket.socket,
        upload_routes: Collection[tuple[str, str]] = (),
        tls: ssl.SSLContext | None = None,
    ) -> None:
        """Serves `listener`. The handler reads the body itself on `upload_routes`."""
        self.handler = handler
        self.refuser = refuser
        self.upload_routes = upload_routes
        self._listener = listener
        self._tls = tls
        self.connections: set[_Connection] = set()
        self.arriving_bytes = 0
        #: A connection this old is closed after its next reply, so that callers find new replicas.
        self.max_age_s = math.inf

    def stop_listening(self) -> None:
        self._server.close()

    async def __aenter__(self) -> None:
        self._server = await asyncio.get_running_loop().create_server(
            lambda: _Connection(self), sock=self._listener, backlog=4096, ssl=self._tls
        )
        self._sweeper = asyncio.create_task(self._sweep())

    async def __aexit__(self, *_: object) -> None:
        """Closes every connection, after a moment for written replies to leave."""
        self._server.close()
        self._sweeper.cancel()
        for connection in list(self.connections):
            connection.transport.close()
        give_up_at = monotonic() + LINGER_S
        while self.connections and monotonic() < give_up_at:
            await asyncio.sleep(0.01)
        for connection in list(self.connections):
            connection.transport.abort()

    async def _sweep(self) -> None:
        """Drops connections past their deadline. A sweep is cheaper than a timer per request."""
        while True:
            await asyncio.sleep(1)
            now = monotonic()
            for connection in list(self.connections):
                if connection.deadline is not None and connection.deadline < now:
                    connection.transport.abort()
