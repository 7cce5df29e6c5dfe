"""Parses the requests of one connection, within limits, and has each answered in turn."""

import asyncio
import logging
import re
import socket
from collections.abc import Callable, Collection
from functools import partial
from time import monotonic
from typing import Protocol, cast

import httptools

from laneway.core.errors import GatewayError, InvalidRequest, SlowReader, Unavailable
from laneway.servers.http.exchange import Exchange
from laneway.servers.port import LINGER_S, SEND_TIMEOUT_S, Port

MAX_HEAD_BYTES = 64 << 10
MAX_HEADERS = 256
HEADER_OVERHEAD_BYTES, FREE_HEAD_BYTES = 128, 8 << 10
MAX_PIPELINED = 16
# Each chunk of a body costs a call, so past this many they must be of this mean size.
FREE_CHUNKS, MIN_CHUNK_BYTES = 4096, 16
# Longer than the 60 s of most load balancers, so that they are the ones to close a connection.
IDLE_TIMEOUT_S = 75.0
# The first and the longest pause between checks on a caller that has stopped sending.
FIRST_CHECK_S, LAST_CHECK_S = 0.01, 1.0
UPLOAD_BUFFER_BYTES = 256 << 10
# uvloop reads a full socket 32 times in a row, so a read of this size ends a connection's turn.
TURN_BYTES = 64 << 10

_ORIGIN = re.compile(r"^https?://[^/]*")

log = logging.getLogger(__name__)


class Handler(Protocol):
    #: The methods and paths whose handler reads the body itself, as it arrives.
    upload_routes: Collection[tuple[str, str]]
    max_body_bytes: int

    def screen(self, exchange: Exchange, body_bytes: int) -> None:
        """Admits or refuses a request before its body is read, by setting `permit` or `refusal`."""

    def shed(self, exchange: Exchange) -> Callable[[], None] | None:
        """Returns a function that refuses a request, if the gateway is too busy for it."""
        return None

    async def handle(self, exchange: Exchange) -> None:
        """Answers a request, or tells it its `refusal`."""


class _Refused(Exception):
    """Ends a connection's parsing, with a status that is not the error's own."""

    def __init__(self, status: int, message: str) -> None:
        self.status = status
        kind = Unavailable if status == 503 else InvalidRequest
        self.error = kind(message, retry_after_s=2 if status == 503 else None)


class HttpConnection(asyncio.Protocol):
    def __init__(self, handler: Handler, port: Port) -> None:
        #: When to give up on the caller. None while a request is being answered.
        self.deadline: float | None = None
        self.tenant: str | None = None
        self._handler, self._port = handler, port
        self._loop, self._opened_at = asyncio.get_running_loop(), monotonic()
        self._raw_headers: dict[bytes, bytes] = {}
        self._target = bytearray()
        # The parser does not enter Python for these.
        self.on_header, self.on_url = self._raw_headers.__setitem__, self._target.extend
        self._parser = httptools.HttpRequestParser(self)
        #: The request that is arriving, the one that is being answered, and those between.
        self._incoming: Exchange | None = None
        self._answering: Exchange | None = None
        self._waiting: list[Exchange] = []
        self._task: asyncio.Task[None] | None = None
        #: Whether the caller has closed its half of the connection.
        self._has_stopped_sending = False
        self._body = bytearray()
        self._head_bytes = self._chunks = self._held_head_bytes = 0
        # Read since the parser last made progress. It gathers a header or a trailer unseen.
        self._unparsed_bytes = 0
        self._in_body = False
        #: Once set, input is discarded until then at the latest, and no further request is read.
        self._discard_until = 0.0

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self._peer = self._port.peer_of(transport)
        self.deadline = monotonic() + IDLE_TIMEOUT_S
        if not self._port.opened(self):
            self._refuse(_Refused(503, "the gateway has too many open connections"))

    def expire(self) -> None:
        self.transport.abort()

    def unsent_bytes(self) -> int:
        return self.transport.get_write_buffer_size()

    def close(self) -> None:
        self.transport.close()

    def eof_received(self) -> bool:
        """Keeps the connection open for the replies that are due. asyncio's TLS cannot."""
        is_cut_short = self._incoming and self._incoming.upload
        if is_cut_short or self._peer.has_tls:
            return False
        if not self._answering:
            self._port.defer(self.transport.close)
        elif not self._has_stopped_sending:
            self._has_stopped_sending = True
            self._port.defer(self._abort_if_left)
        return True

    def connection_lost(self, _: Exception | None) -> None:
        self._port.closed(self)
        self._hold_head(0)
        for exchange in filter(None, (self._incoming, *self._waiting)):
            exchange.close()
        self._waiting.clear()
        self._incoming = None
        del self._parser  # It refers back to this object, which would wait for the collector.
        if self._task:
            self._port.defer(self._cancel_answer)

    def data_received(self, data: bytes) -> None:
        if not self._discard_until:
            self._parse(data)
        if self._discard_until:
            if not self._answering:
                self.deadline = min(self._discard_until, monotonic() + LINGER_S)
            self._pause(self._port.discard_delay_s(len(data)))
        elif len(data) >= TURN_BYTES and not (self._incoming and self._incoming.upload):
            self._pause(0)

    def on_message_begin(self) -> None:
        self._incoming, self._head_bytes = Exchange(self.transport, self._peer), 0
        self._target.clear()
        if not self._answering:
            self.deadline = monotonic() + SEND_TIMEOUT_S

    def on_headers_complete(self) -> None:
        exchange, parser, handler = self._incoming, self._parser, self._handler
        assert exchange
        exchange.headers = headers = self._take_headers()
        exchange.method = parser.get_method().decode()
        path, _, exchange.query = self._target.decode("latin-1").partition("?")
        exchange.path = path = path if path.startswith("/") else _ORIGIN.sub("", path)
        exchange.chunked = parser.get_http_version() != "1.0"
        self._in_body, self._chunks, self._unparsed_bytes = True, 0, 0
        if "transfer-encoding" in headers and headers["transfer-encoding"].lower() != "chunked":
            raise _Refused(501, "the only transfer coding that is served is `chunked`")
        if parser.should_upgrade():
            return
        if exchange.chunked and "host" not in headers:
            raise _Refused(400, "an HTTP/1.1 request needs a `host` header")
        uploads = (exchange.method, path.rstrip("/")) in handler.upload_routes
        size_bytes = 0 if uploads else int(headers.get("content-length", 0))
        if size_bytes > handler.max_body_bytes:
            raise self._too_large()
        handler.screen(exchange, UPLOAD_BUFFER_BYTES * 4 if uploads else size_bytes)
        if exchange.refusal:
            if self._answering:  # No tenant would answer for a long line of them.
                raise exchange.refusal
            self._enqueue(exchange)
            return
        if self._head_bytes > FREE_HEAD_BYTES:
            if exchange.permit:
                exchange.permit.hold("head", self._head_bytes)
            elif self._answering:
                raise _Refused(431, "requests with large headers may not be pipelined here")
        self._port.busy(self, exchange.permit.name if exchange.permit else None)
        expects = "expect" in headers and headers["expect"].lower() == "100-continue"
        if expects and exchange.chunked and not self._answering:
            self.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        if uploads:
            exchange.upload = asyncio.StreamReader(UPLOAD_BUFFER_BYTES)
            exchange.upload.set_transport(self.transport)
            self._enqueue(exchange)
            self.deadline = monotonic() + SEND_TIMEOUT_S

    def on_body(self, piece: bytes) -> None:
        exchange = self._incoming
        assert exchange
        self._unparsed_bytes, self._chunks = 0, self._chunks + 1
        exchange.body_bytes += len(piece)
        if self._chunks > FREE_CHUNKS + exchange.body_bytes // MIN_CHUNK_BYTES:
            raise _Refused(400, f"a body's chunks must average {MIN_CHUNK_BYTES} bytes or more")
        if exchange.upload:
            exchange.upload.feed_data(piece)
            self.deadline = monotonic() + SEND_TIMEOUT_S
        elif not exchange.refusal:
            if "content-length" not in exchange.headers:
                if exchange.body_bytes > self._handler.max_body_bytes:
                    raise self._too_large()
                exchange.hold_body()
            self._body += piece

    def on_message_complete(self) -> None:
        exchange = self._incoming
        assert exchange
        self._in_body, self._unparsed_bytes = False, 0
        self._raw_headers.clear()
        if self._parser.should_upgrade():
            return
        # Until now, a reply would have had to end the connection.
        is_young = monotonic() - self._opened_at <= self._port.max_age_s
        wanted = exchange.chunked and self._parser.should_keep_alive()
        exchange.keep_alive = wanted and is_young and not exchange.begun
        if exchange.upload:
            exchange.upload.feed_eof()
            self.deadline = None
        elif not exchange.refusal:
            exchange.body, self._body, self._incoming = bytes(self._body), bytearray(), None
            self._enqueue(exchange)
        self._incoming = None

    def _parse(self, data: bytes) -> None:
        try:
            self._unparsed_bytes += len(data)
            self._parser.feed_data(data)
            if self._incoming or self._held_head_bytes:
                self._note_unfinished()
        except httptools.HttpParserUpgrade as upgrade:
            self._decline_upgrade(data[upgrade.args[0] :])
        except _Refused as refusal:
            self._refuse(refusal)
        except httptools.HttpParserError as error:
            cause = error.__context__
            malformed = _Refused(
                400, f"expected HTTP/1.1, and TLS only if it is configured: {error}"
            )
            self._refuse(cause if isinstance(cause, _Refused | GatewayError) else malformed)

    def _take_headers(self) -> dict[str, str]:
        """Decodes all the names, and then all the values, at once. Neither can hold a NUL."""
        raw = self._raw_headers
        names, values = b"\0".join(raw), b"\0".join(map(bytes.strip, raw.values()))
        head_bytes = len(self._target) + len(names) + len(values) - 2 * (len(raw) - 1)
        if head_bytes > MAX_HEAD_BYTES or len(raw) > MAX_HEADERS:
            self._check_head(head_bytes)
        self._head_bytes = head_bytes + HEADER_OVERHEAD_BYTES * len(raw)
        raw.clear()
        lower_names = names.lower().decode("latin-1").split("\0") if names else ()
        return dict(zip(lower_names, values.decode("latin-1").split("\0"), strict=False))

    def _note_unfinished(self) -> None:
        """Bounds what is held of a request that a read has left unfinished."""
        exchange = self._incoming
        # A head that began in the same read as another request's end is not among the unparsed.
        arriving_bytes = max(self._unparsed_bytes, 0 if self._in_body else self._raw_head_bytes())
        self._check_head(arriving_bytes)
        if self._in_body:
            self._raw_headers.clear()  # Those are trailers, which are ignored.
        if exchange and exchange.refusal:
            self._discard()
        held_bytes = 0
        if exchange and not self._discard_until:
            held_bytes = self._head_bytes + arriving_bytes
            held_bytes += HEADER_OVERHEAD_BYTES * len(self._raw_headers)
        if not self._hold_head(held_bytes):
            raise _Refused(503, "the gateway is receiving too many large headers at once")

    def _raw_head_bytes(self) -> int:
        raw = self._raw_headers
        return len(self._target) + sum(map(len, raw)) + sum(map(len, raw.values()))

    def _hold_head(self, size_bytes: int) -> bool:
        before, self._held_head_bytes = self._held_head_bytes, size_bytes
        return self._port.hold_head(before, size_bytes)

    def _enqueue(self, exchange: Exchange) -> None:
        if not self._answering:
            self._start(exchange)
        elif len(self._waiting) < MAX_PIPELINED - 1 or self._discard_until:
            self._waiting.append(exchange)
        else:
            self._incoming = exchange  # It is the one to be refused.
            raise _Refused(400, f"at most {MAX_PIPELINED} requests may be pipelined")

    def _check_head(self, head_bytes: int) -> None:
        if head_bytes > MAX_HEAD_BYTES:
            raise _Refused(431, f"headers may be at most {MAX_HEAD_BYTES >> 10} KiB")
        if len(self._raw_headers) > MAX_HEADERS:
            raise _Refused(431, f"a request may have at most {MAX_HEADERS} headers")

    def _too_large(self) -> _Refused:
        most = self._handler.max_body_bytes
        return _Refused(413, f"a request may be at most {most / 2**20:.3g} MiB")

    def _decline_upgrade(self, rest: bytes) -> None:
        """Parses a request again without its `upgrade` header.

        Java's client offers HTTP/2 on every request, and the parser then skips the body.
        """
        exchange = self._incoming
        assert exchange
        if exchange.headers.pop("upgrade", None) is None:
            self._refuse(_Refused(405, "this is not a proxy"))
            return
        target, version = self._target.decode("latin-1"), self._parser.get_http_version()
        lines = [f"{exchange.method} {target} HTTP/{version}"]
        lines += [f"{name}: {value}" for name, value in exchange.headers.items()]
        self._parser = httptools.HttpRequestParser(self)
        self._parse("\r\n".join([*lines, "", ""]).encode("latin-1") + rest)

    def _refuse(self, refusal: _Refused | GatewayError) -> None:
        """Answers the arriving request with an error, after any before it, and reads no more."""
        exchange = self._incoming or Exchange(self.transport, self._peer)
        self._discard()
        if exchange.upload:  # Its handler must not take what has come for the whole.
            self.transport.abort()
        elif exchange is not self._answering and exchange not in self._waiting:
            exchange.close()
            exchange.keep_alive = False
            if isinstance(refusal, _Refused):
                exchange.refuse(refusal.error, refusal.status)
            else:
                exchange.refuse(refusal)
            self._enqueue(exchange)

    def _discard(self) -> None:
        """Ignores further input for a while, since closing at once could reset the answer away."""
        self._discard_until, self._body = monotonic() + SEND_TIMEOUT_S, bytearray()
        self._raw_headers.clear()
        self._hold_head(0)

    def _pause(self, delay_s: float) -> None:
        if not self.transport.is_closing():
            self.transport.pause_reading()
            self._loop.call_later(delay_s, self._resume)

    def _resume(self) -> None:
        if not self.transport.is_closing():
            self.transport.resume_reading()

    def _abort_if_left(
        self, waited_s: float = 0.0, probe_at_s: float = 0.0, delay_s: float = FIRST_CHECK_S
    ) -> None:
        """Aborts the connection if the caller has left, and not merely closed its sending side.

        The two cases look alike until something is sent, so this method sends a harmless byte. It
        repeats that later, in case the caller leaves afterwards.
        """
        if self.transport.is_closing():
            return
        sock = self.transport.get_extra_info("socket")
        if self._answering and waited_s >= probe_at_s:
            self._answering.probe()
            probe_at_s = 3 * (waited_s + delay_s)
        if sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
            self.transport.abort()
        else:
            later = waited_s + delay_s, probe_at_s, min(1.5 * delay_s, LAST_CHECK_S)
            self._loop.call_later(delay_s, self._port.defer, partial(self._abort_if_left, *later))

    def _start(self, exchange: Exchange) -> None:
        self._answering, self.deadline, exchange.arrived_at = exchange, None, monotonic()
        if refuse := self._handler.shed(exchange):
            self._port.defer(partial(self._answer_with, refuse, exchange))
        else:
            self._task = self._loop.create_task(self._answer(exchange))

    def _answer_with(self, refuse: Callable[[], None], exchange: Exchange) -> None:
        refuse()
        if self.transport.get_write_buffer_size() > TURN_BYTES:  # It reads none of its replies.
            self.transport.abort()
        self._go_on(exchange)

    async def _answer(self, exchange: Exchange) -> None:
        exchange.on_refused = self._note_if_idle
        try:
            await self._handler.handle(exchange)
            if self.transport.get_write_buffer_size():
                await exchange.drained()
        except SlowReader:
            exchange.abort()
        except Exception:
            log.exception("an HTTP handler crashed")
            exchange.keep_alive = False
            if not exchange.begun:
                exchange.refusal = GatewayError("internal error")
                await self._handler.handle(exchange)
        finally:
            exchange.close()
        if exchange.upload:
            self._resume()
        self._go_on(exchange)

    def _cancel_answer(self) -> None:
        # The task would otherwise wait for the collector, with all that its request holds.
        task, exchange, self._task, self._answering = self._task, self._answering, None, None
        if task and exchange:
            task.cancel()
            exchange.close()  # Its task may not have started.

    def _go_on(self, answered: Exchange) -> None:
        self._task = self._answering = None
        if self._waiting and answered.keep_alive:
            self._start(self._waiting.pop(0))
            return
        if not (self._in_body and self._incoming and self._incoming.permit):
            self._port.idle(self)
        # Most clients read a refusal only once they have sent all.
        if (self._incoming is answered or self._discard_until) and not self._has_stopped_sending:
            self._discard()
            self._resume()
            self.deadline = monotonic() + LINGER_S
        else:
            self.deadline = monotonic() + IDLE_TIMEOUT_S
            if self._has_stopped_sending or not answered.keep_alive:
                self.transport.close()

    def _note_if_idle(self) -> None:
        if not (self._waiting or (self._in_body and self._incoming and self._incoming.permit)):
            self._port.idle(self)
