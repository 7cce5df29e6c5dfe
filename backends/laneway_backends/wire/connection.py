"""One HTTP/1.1 connection to a backend, which hands each read straight to a callback.

A library's stream would wake a task for every token, which nearly doubles the cost of relaying it.
"""

import asyncio
import zlib
from collections import deque
from collections.abc import Callable
from enum import Enum
from typing import Protocol, cast
from weakref import WeakKeyDictionary

import httptools

from laneway.adapter import BackendError

MAX_HEAD_BYTES = 64 << 10
# From one read. Some servers compress even when they are asked not to.
MAX_UNZIPPED_BYTES, _ANY_ZIP_HEADER = 64 << 20, zlib.MAX_WBITS | 32
LINGER_S = 1.0
# A connection that has this much to read is behind. It then waits for a turn, of which there are
# only a few in each pass of the loop, so that a flood of tokens does not delay other streams.
# Not with TLS: if the server closes during a pause, uvloop drops what it had not yet decrypted.
TURN_BYTES, TURNS_PER_PASS = 4 << 10, 2

_awaiting_turns: WeakKeyDictionary[asyncio.AbstractEventLoop, deque[Callable[[], None]]]
_awaiting_turns = WeakKeyDictionary()


class ReadState(Enum):
    """Says that a reader has the answer. The rest of the reply then gets `LINGER_S` to come."""

    DONE = "the exchange is over, and the reply's end only frees the connection"
    AWAITING_USAGE = "every choice has finished, but the token counts may follow"


class Reader(Protocol):
    def can_pause(self, pause: Callable[[bool], None]) -> None:
        return

    def head(self, status: int, headers: dict[str, str]) -> None: ...

    def body(self, data: bytes) -> ReadState | None:
        """Takes all of the body that one read brought."""


class ClosedUnanswered(BackendError):
    """The connection closed before any byte of a reply."""


class Connection(asyncio.Protocol):
    def __init__(self, on_idle: Callable[["Connection"], None]) -> None:
        self._on_idle = on_idle
        self._loop = asyncio.get_running_loop()
        self._pieces: list[bytes] = []
        self.on_body = self._pieces.append  # The parser calls it without entering Python.
        self._parser = httptools.HttpResponseParser(self)
        self._reader: Reader | None = None
        self._done: asyncio.Future[None] | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._reusable = self._is_held_back = False
        self._status: int
        self._unzip: Callable[[bytes, int], bytes] | None
        self._reset()

    @property
    def closed(self) -> bool:
        return self.transport.is_closing()

    async def exchange(self, request: list[bytes], reader: Reader) -> None:
        """Sends a request, and returns when the reader is done or the reply ends.

        On an error or cancellation it closes the connection, which makes an engine abort.
        """
        try:
            self.transport.writelines(request)
            self._reset()
            self._reader, self._done = reader, self._loop.create_future()
            if not self._is_tls:
                reader.can_pause(self._hold_back)
            await self._done
        except BaseException:
            self._reader = None
            self.transport.abort()
            raise

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self._is_tls = bool(transport.get_extra_info("sslcontext"))

    def data_received(self, data: bytes) -> None:
        # Unasked-for bytes, such as a 408 before closing; or the exchange was just cancelled.
        if self._complete or not self._done or self._done.cancelled():
            self.transport.abort()
            return
        try:
            self._parse(data)
            if self._in_head:
                self._read_head(len(data))
            if pieces := self._pieces:
                body = b"".join(pieces)
                pieces.clear()
                if self._unzip:
                    body = self._unzip(body, MAX_UNZIPPED_BYTES)
                    if len(body) == MAX_UNZIPPED_BYTES:
                        raise BackendError(f"its reply decompresses to over {len(body) >> 20} MiB")
                if body and self._reader and (state := self._reader.body(body)):
                    self._linger(state)
        except Exception as error:
            garbled = isinstance(
                error, httptools.HttpParserError | httptools.HttpParserUpgrade | zlib.error
            )
            self._settle(BackendError("its reply is not HTTP/1.1") if garbled else error)
            self.transport.abort()
            return
        if self._complete:
            self._settle(None)
            self._stop_timer()
            if self._reusable:
                self._on_idle(self)
            else:
                self.transport.abort()
        elif len(data) >= TURN_BYTES and not (self.closed or self._is_tls or self._timer):
            self.transport.pause_reading()
            if not (waiting := _awaiting_turns.setdefault(self._loop, deque())):
                self._loop.call_soon(_give_turns, waiting)
            waiting.append(self._read_again)

    def connection_lost(self, error: Exception | None) -> None:
        del self._parser  # It refers back to this object, which would wait for the collector.
        self._stop_timer()
        framed = "content-length" in self._headers or "transfer-encoding" in self._headers
        if not self._head_bytes:
            self._settle(ClosedUnanswered("it closed the connection without answering"))
        elif self._status and not framed and error is None:
            self._settle(None)
        else:
            self._settle(BackendError("the connection broke in mid-reply"))
        self._done = None

    def on_message_begin(self) -> None:
        if self._complete:
            raise BackendError("it sent a second reply")

    def on_header(self, name: bytes, value: bytes) -> None:
        if not self._status:
            self._headers[name.decode("latin-1").lower()] = value.decode("latin-1").strip()

    def on_headers_complete(self) -> None:
        if (status := self._parser.get_status_code()) < 200:
            self._headers.clear()
        elif not self._status:
            self._status = status
            if self._headers.get("content-encoding", "").lower() in ("gzip", "deflate"):
                self._unzip = zlib.decompressobj(_ANY_ZIP_HEADER).decompress

    def on_message_complete(self) -> None:
        self._complete = bool(self._status)
        self._reusable = self._parser.should_keep_alive()

    def _parse(self, data: bytes) -> None:
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserError:
            if not self._complete:
                raise
            self._reusable = False  # What follows a whole reply spoils only the connection.

    def _hold_back(self, is_held: bool) -> None:
        self._is_held_back = is_held and bool(self._reader)
        if not self._is_held_back:
            self._read_again()
        elif not self.closed:
            self.transport.pause_reading()

    def _read_again(self) -> None:
        if not (self.closed or self._is_held_back):
            self.transport.resume_reading()

    def _read_head(self, more_bytes: int) -> None:
        self._head_bytes += more_bytes
        if self._status and self._reader:
            self._in_head = False
            self._reader.head(self._status, self._headers)
        elif self._head_bytes > MAX_HEAD_BYTES:
            raise BackendError(f"its headers are over {MAX_HEAD_BYTES >> 10} KiB")

    def _linger(self, state: ReadState) -> None:
        if state is ReadState.DONE:
            self._settle(None)
        if not (self._complete or self._timer):
            self._timer = self._loop.call_later(LINGER_S, self.transport.abort)

    def _stop_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None

    def _reset(self) -> None:
        self._status = self._head_bytes = 0
        self._headers: dict[str, str] = {}
        self._in_head, self._complete = True, False
        self._unzip = None

    def _settle(self, error: Exception | None) -> None:
        self._reader = None
        if self._is_held_back:
            self._hold_back(False)
        if self._done and not self._done.done():
            if error:
                self._done.set_exception(error)
            else:
                self._done.set_result(None)


def _give_turns(waiting: deque[Callable[[], None]]) -> None:
    for _ in range(min(len(waiting), TURNS_PER_PASS)):
        waiting.popleft()()
    if waiting:
        asyncio.get_running_loop().call_soon(_give_turns, waiting)
