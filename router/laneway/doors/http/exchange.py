"""One HTTP request, and the means to answer it."""

import asyncio
from http import HTTPStatus
from time import monotonic

STALL_TIMEOUT_S = 60.0
UNREAD_BYTES = 1 << 20

_STATUS_LINES = {s.value: f"HTTP/1.1 {s.value} {s.phrase}\r\n" for s in HTTPStatus}


class Exchange:
    """A request, to be answered with `respond`, or with `begin`, `write` and `end`.

    Header values are sent as given, so none may come unchecked from a caller.
    """

    def __init__(self, transport: asyncio.Transport) -> None:
        self.method = ""
        self.path = ""
        self.query = ""
        self.headers: dict[str, str] = {}
        self.body = b""
        #: For a route that takes uploads, in place of `body`: the body as it arrives.
        self.upload: asyncio.StreamReader | None = None
        self.arrived_at = 0.0
        #: Sent with whatever the reply is.
        self.reply_headers: dict[str, str] = {}
        self.begun = False
        self.keep_alive = False
        self.chunked = True
        self._transport = transport
        self._unsent_head = b""

    def respond(self, status: int, headers: dict[str, str], body: bytes) -> None:
        length = {} if status == 204 else {"content-length": str(len(body))}
        head = self._head(status, headers | length)
        if not self._transport.is_closing():
            self._transport.write(head if self.method == "HEAD" else head + body)

    def begin(self, headers: dict[str, str]) -> None:
        """Starts a streamed 200. The head leaves with the first write."""
        framing = {"transfer-encoding": "chunked"} if self.chunked else {}
        self._unsent_head = self._head(200, headers | framing)

    def write(self, data: bytes, tail: bytes = b"") -> int:
        """Sends part of a streamed reply, and returns how many bytes the caller has yet to take."""
        if self.chunked and data:  # An empty chunk would be the end.
            data = b"%b%x\r\n%b\r\n%b" % (self._unsent_head, len(data), data, tail)
        else:
            data = self._unsent_head + data + tail
        self._unsent_head = b""
        if not self._transport.is_closing():
            self._transport.write(data)
        return self._transport.get_write_buffer_size()

    def end(self, data: bytes) -> None:
        self.write(data, b"0\r\n\r\n" if self.chunked else b"")

    async def send(self, data: bytes) -> None:
        """Writes, and waits until the caller has taken most of it. Drops one that has stalled."""
        self.write(data)
        unread, moved_at = 0, monotonic()
        while (left := self._transport.get_write_buffer_size()) > UNREAD_BYTES:
            if left != unread:
                unread, moved_at = left, monotonic()
            elif monotonic() - moved_at > STALL_TIMEOUT_S:
                self.abort()
            await asyncio.sleep(0.01)

    def abort(self) -> None:
        """Drops the connection, and whatever it has not yet sent."""
        self._transport.abort()

    def _head(self, status: int, headers: dict[str, str]) -> bytes:
        self.begun = True
        lines = "".join(
            [f"{name}: {value}\r\n" for name, value in (self.reply_headers | headers).items()]
        )
        closing = "" if self.keep_alive else "connection: close\r\n"
        return f"{_STATUS_LINES[status]}{lines}{closing}\r\n".encode("latin-1")
