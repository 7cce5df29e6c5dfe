"""One gRPC call on the wire: its metadata, its messages each way, and its status."""

import asyncio
import struct
from collections.abc import Callable, Coroutine, Sequence
from functools import cached_property
from typing import Protocol

import ngh2

from laneway.core.errors import GatewayFull, InvalidRequest, MessageTooLarge
from laneway.servers.port import SEND_TIMEOUT_S, Peer, Port
from laneway.servers.waiting_writes import WaitingWrites
from laneway.serving.caller import until_read

Fields = Sequence[tuple[bytes, bytes]]

# A message that has been let in may be this far ahead, so that a distant caller is not slow.
MAX_WINDOW_BYTES = 1 << 20
# What a message takes beside its bytes while it waits to be sent.
WAITING_MESSAGE_BYTES = 100

# With this much to send, a stream takes turns with the others. By default it would go first.
SHARING_BYTES = 16 << 10

_IN_TURNS = ngh2.Priority(3, incremental=True)
_PREFIX = struct.Struct(">?I")
_HEAD = (
    (b":status", b"200"),
    (b"content-type", b"application/grpc"),
    (b"grpc-accept-encoding", b"identity,deflate,gzip"),
)


class Connection(Protocol):
    http2: ngh2.Connection
    transport: asyncio.Transport
    port: Port
    peer: Peer
    is_open: bool

    def reset_once_sent(self, number: int) -> None: ...

    def mark_busy(self, tenant: str) -> None: ...

    def flush(self) -> None: ...

    def flush_soon(self) -> None: ...


class Stream:
    """One HTTP/2 stream. Unread input is not acknowledged, so flow control holds back the rest."""

    is_closed = has_begun = has_ended = _ignores_input = _shares_link = False
    _task: asyncio.Task[None] | None = None
    _unacknowledged_bytes = _wanted_bytes = 0
    _window_bytes = 65_535
    _arrival: asyncio.Future[None] | None = None

    def __init__(self, connection: Connection, request: ngh2.RequestReceived, now: float) -> None:
        self.connection, self.arrived_at = connection, now
        self.metadata = {name.decode(): value.decode("latin-1") for name, value in request.headers}
        self._number, self._is_received = request.stream_id, request.end_stream
        self._input = bytearray()

    def run(self, answer: Coroutine[None, None, None]) -> None:
        """Answers the call in a task, which is cancelled if the caller leaves."""
        self._task = asyncio.create_task(answer)

    def interrupt(self, trailers: Fields) -> None:
        """Ends the call from outside its task."""
        self.end(trailers)
        if self._task:
            self._task.cancel()
        self.close()

    def ignore_input(self) -> None:
        self._ignores_input = True
        self._input.clear()

    def receive(self, data: bytes, is_last: bool) -> None:
        self._is_received = is_last
        self._unacknowledged_bytes += len(data)
        if not self._ignores_input:
            self._input += data
        if is_last or self._arrival:
            self._acknowledge()
        if self._arrival and (is_last or len(self._input) >= self._wanted_bytes):
            self._wake()

    def closed(self) -> None:
        self.is_closed = True
        self._input.clear()
        if self._unacknowledged_bytes:
            self._acknowledge()
        if self._task and not self.has_ended:
            self.connection.port.defer(self._task.cancel)

    def peek(self) -> bytes | None:
        """Returns the next message, if all of it has come and it is not compressed."""
        if len(self._input) >= _PREFIX.size:
            is_compressed, size = _PREFIX.unpack_from(self._input)
            if not is_compressed and len(self._input) >= _PREFIX.size + size:
                return bytes(self._input[_PREFIX.size : _PREFIX.size + size])
        return None

    async def read(
        self, max_bytes: int, make_room: Callable[[int], object]
    ) -> tuple[bool, bytes] | None:
        """Returns whether the next message is compressed, and its bytes, or None at the end.

        `make_room` gets the size of a message that is still to come, and may refuse it.
        """
        if len(self._input) < _PREFIX.size:
            await self._until(_PREFIX.size)
            if not self._input:
                return None
        is_compressed, size = _PREFIX.unpack_from(self._input[: _PREFIX.size].ljust(_PREFIX.size))
        if size > max_bytes:
            raise too_large(max_bytes)
        if len(self._input) < (end := _PREFIX.size + size):
            make_room(size)
            await self._until(end)
            if len(self._input) < end:
                raise InvalidRequest("the call ended in the middle of a message")
        message = bytes(memoryview(self._input)[_PREFIX.size : end])
        del self._input[:end]
        return is_compressed, message

    def send(self, message: bytes) -> int:
        """Queues a message, and returns the memory that unread output takes.

        The first leaves at once. Others leave with those of the connection's other streams.
        """
        if self.is_closed or self.has_ended:
            return 0
        connection, http2, number = self.connection, self.connection.http2, self._number
        if is_first := not self.has_begun:
            self.has_begun = True
            http2.send_response(number, _HEAD)
        waiting_bytes = http2.queued_body_size(number)
        if waiting_bytes + len(message) > SHARING_BYTES and not self._shares_link:
            self._shares_link = http2.set_stream_priority(number, _IN_TURNS)
        http2.send_data(number, framed := _PREFIX.pack(False, len(message)) + message)
        (connection.flush if is_first else connection.flush_soon)()
        size = len(framed)
        return self._waiting.add(size, waiting_bytes + size) if waiting_bytes else size

    def end(self, trailers: Fields, head: Fields = _HEAD) -> None:
        """Sends the status after any messages. `close` must follow."""
        if not (self.is_closed or self.has_ended):
            self.has_ended = True
            self.ignore_input()
            if self.has_begun:
                self.connection.http2.send_trailers(self._number, trailers)
            else:
                self.connection.http2.send_response(
                    self._number, (*head, *trailers), end_stream=True
                )
            (self.connection.flush if self.has_begun else self.connection.flush_soon)()

    def unread_bytes(self) -> int:
        return 0 if self.is_closed else self.connection.http2.queued_body_size(self._number)

    async def drained(self) -> None:
        """Waits until the caller has taken all that was sent, or raises `SlowReader`."""
        self.connection.flush()
        await until_read(self.unread_bytes)

    def close(self) -> None:
        """Drops what the caller has not taken, and stops it if it is still sending."""
        self._task = None
        if self.is_closed:
            return
        if not self.has_ended or self.unread_bytes():
            self.connection.http2.reset_stream(self._number, ngh2.ErrorCode.CANCEL)
            self.connection.flush_soon()
        elif not self._is_received:
            self.connection.reset_once_sent(self._number)

    @cached_property
    def _waiting(self) -> WaitingWrites:
        return WaitingWrites(WAITING_MESSAGE_BYTES)

    async def _until(self, size_bytes: int) -> None:
        if self._is_received and not self.is_closed:
            return
        loop, connection = asyncio.get_running_loop(), self.connection
        self._wanted_bytes, self._arrival = size_bytes, loop.create_future()
        if not self.is_closed:
            self._acknowledge()
            if (window := min(size_bytes, MAX_WINDOW_BYTES)) > self._window_bytes:
                self._window_bytes = window
                connection.http2.set_local_window_size(window, stream_id=self._number)
            connection.flush()
        try:
            async with asyncio.timeout(SEND_TIMEOUT_S):
                await self._arrival
                if self.is_closed:  # Its cancellation is on the way.
                    await loop.create_future()
        except TimeoutError:
            raise GatewayFull("the request did not arrive in time") from None
        finally:
            self._arrival = None

    def _wake(self) -> None:
        arrival, self._arrival = self._arrival, None
        if arrival and not arrival.done():
            arrival.set_result(None)

    def _acknowledge(self) -> None:
        size, self._unacknowledged_bytes = self._unacknowledged_bytes, 0
        if self.connection.is_open:
            self.connection.http2.acknowledge_received_data(size, self._number)


def too_large(max_bytes: int) -> MessageTooLarge:
    size = f"{max_bytes >> 20} MiB" if max_bytes >> 20 else f"{max_bytes >> 10} KiB"
    return MessageTooLarge(f"a request may be at most {size}")
