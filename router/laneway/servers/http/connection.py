"""Parses the requests of one connection, within limits, and has each answered in turn."""

import asyncio
import logging
import re
import socket
from time import monotonic
from typing import cast

import httptools

from laneway.core.errors import GatewayError, InvalidRequest, SlowReader, Unavailable
from laneway.servers.http.exchange import Exchange
from laneway.servers.http.port import LINGER_S, Port

MAX_HEAD_BYTES = 64 << 10
MAX_HEADERS = 256
HEADER_OVERHEAD_BYTES, FREE_HEAD_BYTES = 128, 8 << 10
MAX_PIPELINED = 16
# Each chunk of a body costs a call, so past this many they must be of this mean size.
FREE_CHUNKS, MIN_CHUNK_BYTES = 4096, 16
# Longer than the 60 s of most load balancers, so that they are the ones to close a connection.
IDLE_TIMEOUT_S = 75.0
SEND_TIMEOUT_S = 60.0
# The first and the longest pause between checks on a caller that has stopped sending.
FIRST_CHECK_S, LAST_CHECK_S = 0.01, 1.0
UPLOAD_BUFFER_BYTES = 256 << 10
# uvloop reads a full socket 32 times in a row, so a read of this size ends a connection's turn.
TURN_BYTES = 64 << 10

_ORIGIN = re.compile(r"^https?://[^/]*")

log = logging.getLogger(__name__)


class _Refused(Exception):
    """Ends a connection's parsing, with a status that is not the error's own."""

    def __init__(self, status: int, message: str) -> None:
        self.status = status
        kind = Unavailable if status == 503 else InvalidRequest
        self.error = kind(message, retry_after_s=2 if status == 503 else None)


class Connection(asyncio.Protocol):
    def __init__(self, port: Port) -> None:
        #: When to give up on the caller. None while a request is being answered.
        self.deadline: float | None = None
        #: The tenant of its last request. None until one has been let in.
        self.tenant: str | None = None
        self._port = port
        self._opened_at = monotonic()
        self._raw_headers: dict[bytes, bytes] = {}
        self.on_header = self._raw_headers.__setitem__  # The parser does not enter Python for it.
        self._parser = httptools.HttpRequestParser(self)
        #: The request that is arriving, and those that are to be answered.
        self._incoming: Exchange | None = None
        self._waiting: list[Exchange] = []
        self._answering: Exchange | None = None
        self._task: asyncio.Task[None] | None = None
        #: Runs once the caller has closed its half of the connection.
        self._watcher: asyncio.Task[None] | None = None
        self._target = b""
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

    def eof_received(self) -> bool:
        """Keeps the connection open for the replies that are due. asyncio's TLS cannot."""
        is_cut_short = self._incoming and self._incoming.upload
        if not self._task or is_cut_short or self._peer.has_tls:
            return False
        self._watcher = self._watcher or asyncio.create_task(self._abort_if_left())
        return True

    def connection_lost(self, _: Exception | None) -> None:
        self._port.closed(self)
        self._hold_head(0)
        for exchange in filter(None, (self._incoming, *self._waiting)):
            exchange.close()
        self._waiting.clear()
        self._incoming = None
        del self._parser  # It refers back to this object, which would wait for the collector.
        if self._watcher:
            self._watcher.cancel()
            self._watcher = None
        if self._task:
            self._task.cancel()
            self._task = None  # So would it, by its traceback, with all that its request holds.

    def data_received(self, data: bytes) -> None:
        if not self._discard_until:
            self._parse(data)
        if self._discard_until:
            if not self._task:
                self.deadline = min(self._discard_until, monotonic() + LINGER_S)
            self._pause(self._port.discard_delay_s(len(data)))
        elif len(data) >= TURN_BYTES and not (self._incoming and self._incoming.upload):
            self._pause(0)

    def on_message_begin(self) -> None:
        self._incoming = Exchange(self.transport, self._peer)
        self._target, self._head_bytes = b"", 0
        if not self._task:
            self.deadline = monotonic() + SEND_TIMEOUT_S

    def on_url(self, piece: bytes) -> None:
        self._target += piece

    def on_headers_complete(self) -> None:
        exchange = self._arriving
        self._take_headers(exchange)
        exchange.method = self._parser.get_method().decode()
        path, _, exchange.query = self._target.decode("latin-1").partition("?")
        exchange.path = path if path.startswith("/") else _ORIGIN.sub("", path)
        exchange.chunked = self._parser.get_http_version() != "1.0"
        self._in_body, self._chunks, self._unparsed_bytes = True, 0, 0
        if exchange.headers.get("transfer-encoding", "chunked").lower() != "chunked":
            raise _Refused(501, "the only transfer coding that is served is `chunked`")
        if self._parser.should_upgrade():
            return
        if exchange.chunked and "host" not in exchange.headers:
            raise _Refused(400, "an HTTP/1.1 request needs a `host` header")
        uploads = (exchange.method, exchange.path.rstrip("/")) in self._port.handler.upload_routes
        size_bytes = 0 if uploads else int(exchange.headers.get("content-length", 0))
        self._check_size(size_bytes)
        self._port.handler.screen(exchange, UPLOAD_BUFFER_BYTES * 4 if uploads else size_bytes)
        if exchange.refusal:
            if self._waiting:  # No tenant would answer for a long line of them.
                raise exchange.refusal
            self._enqueue(exchange)
            return
        if self._head_bytes > FREE_HEAD_BYTES:
            if exchange.permit:
                exchange.permit.hold("head", self._head_bytes)
            elif self._waiting:
                raise _Refused(431, "requests with large headers may not be pipelined here")
        self._port.busy(self, exchange.permit.name if exchange.permit else None)
        expects = exchange.headers.get("expect", "").lower() == "100-continue"
        if expects and exchange.chunked and not self._task:
            self.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        if uploads:
            exchange.upload = asyncio.StreamReader(UPLOAD_BUFFER_BYTES)
            exchange.upload.set_transport(self.transport)
            self._enqueue(exchange)
            self.deadline = monotonic() + SEND_TIMEOUT_S

    def on_body(self, piece: bytes) -> None:
        exchange = self._arriving
        self._unparsed_bytes, self._chunks = 0, self._chunks + 1
        exchange.body_bytes += len(piece)
        if self._chunks > FREE_CHUNKS + exchange.body_bytes // MIN_CHUNK_BYTES:
            raise _Refused(400, f"a body's chunks must average {MIN_CHUNK_BYTES} bytes or more")
        if exchange.upload:
            exchange.upload.feed_data(piece)
            self.deadline = monotonic() + SEND_TIMEOUT_S
        elif not exchange.refusal:
            if "content-length" not in exchange.headers:
                self._check_size(exchange.body_bytes)
                exchange.hold_body()
            self._body += piece

    def on_message_complete(self) -> None:
        exchange = self._arriving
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
            exchange.body, self._body = bytes(self._body), bytearray()
            self._enqueue(exchange)
        self._incoming = None

    @property
    def _arriving(self) -> Exchange:
        assert self._incoming
        return self._incoming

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

    def _take_headers(self, exchange: Exchange) -> None:
        raw = self._raw_headers
        self._head_bytes = self._raw_head_bytes()
        self._check_head(self._head_bytes)
        exchange.headers = {
            name.decode("latin-1").lower(): value.strip().decode("latin-1")
            for name, value in raw.items()
        }
        self._head_bytes += HEADER_OVERHEAD_BYTES * len(raw)
        raw.clear()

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
        exchange.arrived_at = monotonic()
        self._waiting.append(exchange)
        if not self._task:
            self.deadline = None
            self._task = asyncio.create_task(self._answer_all())
        elif len(self._waiting) > MAX_PIPELINED and not self._discard_until:
            self._waiting.pop()
            raise _Refused(400, f"at most {MAX_PIPELINED} requests may be pipelined")

    def _check_head(self, head_bytes: int) -> None:
        if head_bytes > MAX_HEAD_BYTES:
            raise _Refused(431, f"headers may be at most {MAX_HEAD_BYTES >> 10} KiB")
        if len(self._raw_headers) > MAX_HEADERS:
            raise _Refused(431, f"a request may have at most {MAX_HEADERS} headers")

    def _check_size(self, body_bytes: int) -> None:
        if body_bytes > (most := self._port.handler.max_body_bytes):
            raise _Refused(413, f"a request may be at most {most / 2**20:.3g} MiB")

    def _decline_upgrade(self, rest: bytes) -> None:
        """Parses a request again without its `upgrade` header.

        Java's client offers HTTP/2 on every request, and the parser then skips the body.
        """
        exchange = self._arriving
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
        elif exchange not in self._waiting:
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
            asyncio.get_running_loop().call_later(delay_s, self._resume)

    def _resume(self) -> None:
        if not self.transport.is_closing():
            self.transport.resume_reading()

    async def _abort_if_left(self) -> None:
        """Tells a caller that has left, whose work must stop, from one that only stopped sending.

        The two look alike until something is sent. Later probes find a caller that left after that.
        """
        waited_s, probe_at_s, delay_s = 0.0, 0.0, FIRST_CHECK_S
        while not self.transport.is_closing():
            sock = self.transport.get_extra_info("socket")
            if self._answering and waited_s >= probe_at_s:
                self._answering.probe()
                probe_at_s = 3 * (waited_s + delay_s)
            if sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
                self.transport.abort()
            await asyncio.sleep(delay_s)
            waited_s, delay_s = waited_s + delay_s, min(1.5 * delay_s, LAST_CHECK_S)

    async def _answer_all(self) -> None:
        keep_alive = True
        while self._waiting and keep_alive:
            exchange = self._answering = self._waiting.pop(0)
            exchange.on_refused = self._note_if_idle
            try:
                await self._answer(exchange)
            finally:
                self._answering = None
                exchange.close()
            keep_alive = exchange.keep_alive
        self._task = None
        self._note_if_idle()
        # Most clients read a refusal only once they have sent all.
        if (self._incoming is exchange or self._discard_until) and not self._watcher:
            self._discard()
            self._resume()
            self.deadline = monotonic() + LINGER_S
        else:
            self.deadline = monotonic() + IDLE_TIMEOUT_S
            if self._watcher or not keep_alive:
                self.transport.close()

    def _note_if_idle(self) -> None:
        is_receiving = self._in_body and self._incoming and self._incoming.permit
        if not (is_receiving or (self._task and self._waiting)):
            self._port.idle(self)

    async def _answer(self, exchange: Exchange) -> None:
        try:
            await self._port.handler.handle(exchange)
            await exchange.drained()
        except SlowReader:
            exchange.abort()
        except Exception:
            log.exception("an HTTP handler crashed")
            exchange.keep_alive = False
            if not exchange.begun:
                exchange.refusal = GatewayError("internal error")
                await self._port.handler.handle(exchange)
        if exchange.upload:
            self._resume()
