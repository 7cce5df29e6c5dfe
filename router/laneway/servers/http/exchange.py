"""One HTTP request, and the means to answer it."""

import asyncio
from collections.abc import Callable
from email.utils import formatdate
from functools import cached_property, lru_cache
from http import HTTPStatus
from time import time

from laneway.core.errors import GatewayError
from laneway.core.request import BODY_COPIES
from laneway.policy.tenants import NOBODY
from laneway.servers.port import Peer
from laneway.servers.waiting_writes import WaitingWrites
from laneway.serving.caller import until_read
from laneway.serving.permits import Permit

_STATUS_LINES = {s.value: f"HTTP/1.1 {s.value} {s.phrase}\r\n" for s in HTTPStatus}
_KEPT_HEADERS = ("x-request-id", "anthropic-version", "origin", "access-control-request-headers")
_KEPT_CHARS = 2048
# uvloop's TLS does not report what it has passed to the socket's buffer, if that was in one write.
_TLS_SHOWS_BYTES = 256 << 10
_PARTS_A_WRITE = 128
# uvloop was measured to keep about 840 bytes for each write that waits, beside its data.
_WAITING_WRITE_BYTES = 900
_PROTOCOL = b"HTTP/1.1 "


class Exchange:
    """A request, to be answered with `respond`, or with `begin`, `write` and `end`.

    Header values are sent as given, so none may come unchecked from a caller.
    """

    method = path = query = ""
    body, body_bytes = b"", 0
    #: For a route that takes uploads, in place of `body`: the body as it arrives.
    upload: asyncio.StreamReader | None = None
    credential = NOBODY
    #: The request's permit, or else its refusal and any status that overrides the error's own.
    permit: Permit | None = None
    refusal: GatewayError | None = None
    refusal_status = 0
    #: Set while its token cannot be verified yet: what to wait for before it is screened again.
    awaits: asyncio.Event | None = None
    #: A handler calls it before it delays a refusal. The connection may then be taken away.
    on_refused: Callable[[], None]
    arrived_at = 0.0
    begun = keep_alive = _is_between_chunks = False
    chunked = True
    _unsent_head = b""
    _unseen_bytes = _probes = 0

    def __init__(self, transport: asyncio.Transport, peer: Peer) -> None:
        self._transport, self.peer = transport, peer
        self.headers: dict[str, str] = {}
        #: Sent with whatever the reply is.
        self.reply_headers: dict[str, str] = {}

    def respond(self, status: int, headers: dict[str, str], body: bytes) -> None:
        length = {} if status == 204 else {"content-length": str(len(body))}
        head = self._head(status, headers | length)
        if not self._transport.is_closing():
            self._send(head if self.method == "HEAD" else head + body)

    async def respond_in_parts(self, headers: dict[str, str], parts: list[bytes]) -> None:
        """Sends a 200 that may be megabytes long, and lets other tasks run between its writes."""
        head = self._head(200, headers | {"content-length": str(sum(map(len, parts)))})
        parts = [head] if self.method == "HEAD" else [head, *parts]
        for start in range(0, len(parts), _PARTS_A_WRITE):
            if not self._transport.is_closing():
                self._send(b"".join(parts[start : start + _PARTS_A_WRITE]))
                await asyncio.sleep(0)

    def begin(self, headers: dict[str, str]) -> None:
        """Starts a streamed 200. The head leaves with the first write."""
        framing = {"transfer-encoding": "chunked"} if self.chunked else {}
        self._unsent_head = self._head(200, headers | framing)
        self._is_between_chunks = self.chunked

    def write(self, data: bytes, tail: bytes = b"") -> int:
        """Sends part of a streamed reply, and returns the memory that unread output takes."""
        if self.chunked and data:  # An empty chunk would be the end.
            data = b"%b%x\r\n%b\r\n%b" % (self._unsent_head, len(data), data, tail)
        else:
            data = self._unsent_head + data + tail
        self._unsent_head = b""
        if not self._transport.is_closing():
            (self._transport.write if len(data) < _TLS_SHOWS_BYTES else self._send)(data)
        unread_bytes = self._transport.get_write_buffer_size()
        return unread_bytes and self._waiting.add(len(data), unread_bytes)

    def end(self, data: bytes) -> None:
        self.write(data, b"0\r\n\r\n" if self.chunked else b"")
        self._is_between_chunks = False

    def probe(self) -> None:
        """Sends a byte that changes no reply's meaning. A socket that has closed answers a reset.

        It is the next byte of the status line, or a zero before the size of the next chunk.
        """
        if self._probes == len(_PROTOCOL):
            return
        if not self.begun:
            byte = _PROTOCOL[self._probes : self._probes + 1]
        elif self._unsent_head:
            byte, self._unsent_head = self._unsent_head[:1], self._unsent_head[1:]
        else:
            byte = b"0" if self._is_between_chunks else b""
        self._probes += 1
        self._transport.write(byte)

    async def drained(self) -> None:
        """Waits until the caller has taken all that was written, or raises `SlowReader`."""
        if unread_bytes := self._transport.get_write_buffer_size():
            if self.permit:
                held_bytes = self._waiting.memory_bytes(unread_bytes) + self._unseen_bytes
                self.permit.hold("unread output", held_bytes, must=True)
            await until_read(self._transport.get_write_buffer_size, self._unseen_bytes)

    def hold_body(self) -> None:
        """Takes memory for as much of a body of unknown length as has come, or raises."""
        if self.permit:
            self.permit.hold("body", BODY_COPIES * self.body_bytes)

    def refuse(self, error: GatewayError, status: int = 0) -> None:
        """Marks it as refused, and keeps only what its answer needs, since that may be delayed."""
        self.refusal, self.refusal_status = error.with_traceback(None), status
        self.path, self.query = self.path[:_KEPT_CHARS], ""
        self.headers = {k: v[:_KEPT_CHARS] for k, v in self.headers.items() if k in _KEPT_HEADERS}

    def close(self) -> None:
        self.body = b""
        if self.permit:
            self.permit.close()

    def abort(self) -> None:
        """Drops the connection, and whatever it has not yet sent."""
        self._transport.abort()

    @cached_property
    def _waiting(self) -> WaitingWrites:
        return WaitingWrites(_WAITING_WRITE_BYTES)

    def _send(self, data: bytes) -> None:
        if len(data) >= _TLS_SHOWS_BYTES and self._transport.get_extra_info("sslcontext"):
            self._unseen_bytes = len(data)
            self._transport.write(memoryview(data)[:-1])
            data = data[-1:]  # This waits where it is seen, until the rest has left.
        self._transport.write(data)

    def _head(self, status: int, headers: dict[str, str]) -> bytes:
        self.begun = True
        fields = self.reply_headers | headers
        if not self.keep_alive:
            fields["connection"] = "close"
        fields["date"] = _date(int(time()))
        lines = "\r\n".join(map(": ".join, fields.items()))
        return f"{_STATUS_LINES[status]}{lines}\r\n\r\n".encode("latin-1")[self._probes :]


@lru_cache(1)
def _date(unix_time: int) -> str:
    return formatdate(unix_time, usegmt=True)
