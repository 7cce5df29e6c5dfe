"""One HTTP/2 connection of a gRPC caller. libnghttp2 does the framing, HPACK and flow control."""

import asyncio
import random
from collections.abc import Callable
from time import monotonic
from typing import cast

import ngh2

from laneway.servers.grpc.stream import Stream
from laneway.servers.port import SEND_TIMEOUT_S, Port

# Metadata past these ends the whole connection, so they are above what any proxy passes on.
FATAL_METADATA_BYTES, FATAL_METADATA_FIELDS = 128 << 10, 1024
MAX_STREAMS = 60_000
# Each stream's own window bounds what it holds, so one that is not read must not block the rest.
CONNECTION_WINDOW_BYTES = 1 << 30
PREFACE_TIMEOUT_S = 10.0
# A caller that is silent for this long is pinged, and then has this long to answer.
KEEPALIVE_S, PING_TIMEOUT_S = 60.0, 20.0
# HPACK can make a thousand times more of its input, so that is parsed in small pieces.
PIECE_BYTES = 4 << 10
# After a read of this size, or this many frames, other connections have their turn.
TURN_BYTES, TURN_FRAMES, FRAMES_PER_CALL = 64 << 10, 640, 8
# A caller that does not read its replies may open this many more calls before it is not heard.
MAX_CALLS_WHILE_BLOCKED = 256
WRITE_BYTES = 64 << 10
# uvloop keeps about 840 bytes for each write that waits, and no tenant is charged for them. A low
# limit keeps output with its stream, where it is counted.
MAX_BUFFERED_BYTES = 1 << 10

_SETTINGS = {
    ngh2.Setting.MAX_CONCURRENT_STREAMS: MAX_STREAMS,
    ngh2.Setting.NO_RFC7540_PRIORITIES: 1,
}
_CONFIGURATION = ngh2.Configuration(
    auto_window_update=False,
    max_inbound_header_list_size=FATAL_METADATA_BYTES,
    max_inbound_header_count=FATAL_METADATA_FIELDS,
    # A proxy may rightly cancel all of its calls at once.
    stream_reset_rate_limit=(MAX_STREAMS, MAX_STREAMS // 10),
)
_RETIRING = b"retiring"


class GrpcConnection(asyncio.Protocol):
    tenant: str | None = None

    def __init__(self, answer: Callable[[Stream], None], port: Port) -> None:
        """`answer` gets each call once its metadata, and all that came with that, has been read."""
        self.port, self._answer = port, answer
        self.http2 = ngh2.Connection(ngh2.Role.SERVER, _CONFIGURATION)
        self.deadline: float | None = monotonic() + PREFACE_TIMEOUT_S
        #: Whether a new call may still come, and whether HTTP/2 may still be spoken.
        self.takes_calls = self.is_open = True
        self._loop = asyncio.get_running_loop()
        self._streams: dict[int, Stream] = {}
        #: The calls that have ended, though their callers are still sending.
        self._to_reset: list[int] = []
        self._unparsed = memoryview(b"")
        self._is_blocked = self._will_flush = self._is_retiring = self._owes_ping = False
        self._calls_while_blocked = 0
        self._awaits_answer = True

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self.transport.set_write_buffer_limits(MAX_BUFFERED_BYTES)
        self.peer = self.port.peer_of(transport)
        # The jitter keeps callers that came together from all moving together.
        self._ager = self._loop.call_later(
            self.port.max_age_s * random.uniform(0.9, 1), self.retire
        )
        self.http2.initiate_connection(_SETTINGS)
        self.http2.set_local_window_size(CONNECTION_WINDOW_BYTES)
        self.flush()
        if not self.port.opened(self):
            self.transport.abort()

    def connection_lost(self, _: Exception | None) -> None:
        self.port.closed(self)
        self._ager.cancel()
        self._end_streams()

    def data_received(self, data: bytes) -> None:
        self._unparsed = memoryview(bytes(self._unparsed) + data if self._unparsed else data)
        self._parse()
        if self._unparsed or len(data) >= TURN_BYTES:
            self._pause_reading()

    def pause_writing(self) -> None:
        """Output then waits with its own stream, which counts it against its tenant."""
        self._is_blocked = True

    def resume_writing(self) -> None:
        self._is_blocked, self._calls_while_blocked = False, 0
        self._loop.call_soon(self._resume)

    def unsent_bytes(self) -> int:
        waiting_bytes = self.http2.queued_body_size() if self.is_open else 0
        return waiting_bytes + self.transport.get_write_buffer_size()

    def close(self) -> None:
        self.flush()
        if self.is_open:
            self.http2.terminate_connection()
            self.flush()

    def expire(self) -> None:
        """Finds callers that vanished without closing, so that their work stops."""
        if self._awaits_answer or not self.is_open:
            self.transport.abort()
        else:
            self._awaits_answer, self.deadline = True, monotonic() + PING_TIMEOUT_S
            self.http2.ping()
            self.flush()

    def retire(self) -> None:
        """Sends the caller elsewhere for its next calls, and closes once the open ones have ended.

        No call is lost, since calls are taken until the answer to a ping shows that it has heard.
        """
        if self.takes_calls and not self._is_retiring:
            self._is_retiring = self._owes_ping = True
            self.http2.send_shutdown_notice()
            self.flush()

    def mark_busy(self, tenant: str) -> None:
        if self._streams:
            self.port.busy(self, tenant)

    def reset_once_sent(self, number: int) -> None:
        """Stops a call's input. A reset at once would drop its status, if that is still queued."""
        self._to_reset.append(number)
        self.flush_soon()

    def flush_soon(self) -> None:
        """Writes after this pass of the event loop, so that many streams share one system call."""
        if not self._will_flush:
            self._will_flush = True
            self._loop.call_soon(self.flush)

    def flush(self) -> None:
        self._will_flush, http2, transport = False, self.http2, self.transport
        while self.is_open and not (self._is_blocked or transport.is_closing()):
            if data := http2.data_to_send(WRITE_BYTES):
                transport.write(data)
            if events := http2.events():
                self._handle(events)
            if len(data) < WRITE_BYTES and not (self.is_open and self._queue_followers()):
                return

    def _queue_followers(self) -> bool:
        """Queues the frames that would have overtaken those just sent. Returns whether any were."""
        if not (self._to_reset or self._owes_ping):
            return False
        for number in filter(self._streams.__contains__, self._to_reset):
            self.http2.reset_stream(number, ngh2.ErrorCode.NO_ERROR)
        if self._owes_ping:
            self.http2.ping(_RETIRING)
        self._to_reset, self._owes_ping = [], False
        return True

    def _pause_reading(self) -> None:
        if not self.transport.is_closing():
            self.transport.pause_reading()
            if self._calls_while_blocked < MAX_CALLS_WHILE_BLOCKED:
                self._loop.call_soon(self._resume)

    def _resume(self) -> None:
        self._parse()
        if self._unparsed:
            self._pause_reading()
        elif not self.transport.is_closing():
            self.transport.resume_reading()

    def _parse(self) -> None:
        """Takes one turn's worth of the input."""
        opened: list[Stream] = []
        data, at, frames, now = self._unparsed, 0, 0, monotonic()
        if self._calls_while_blocked >= MAX_CALLS_WHILE_BLOCKED:
            return
        try:
            while at < len(data) and frames + FRAMES_PER_CALL * len(opened) < TURN_FRAMES:
                if not self.is_open:
                    break
                self.http2.receive_data(data[at : (at := at + PIECE_BYTES)])
                frames += len(events := self.http2.events())
                opened += self._handle(events, now)
        except ngh2.NGH2Error:
            self.transport.abort()
            self._end_streams()
        self._unparsed = data[at:] if self.is_open and at < len(data) else memoryview(b"")
        if data and self.is_open and not self._awaits_answer:
            self.deadline = now + KEEPALIVE_S
        self._calls_while_blocked += self._is_blocked and len(opened)
        for stream in opened:
            if not stream.is_closed:
                self._answer(stream)
        self.flush()

    def _handle(self, events: list[ngh2.Event], now: float = 0.0) -> list[Stream]:
        """Acts on what has been read or written, and returns the calls that it has opened."""
        opened, streams = [], self._streams
        if events and isinstance(events[-1], ngh2.ConnectionClosed):
            self._linger()
            return []
        for event in events:
            if isinstance(event, ngh2.DataReceived):
                if stream := streams.get(event.stream_id):
                    stream.receive(event.data, event.end_stream)
                else:
                    self.http2.acknowledge_received_data(len(event.data), event.stream_id)
            elif isinstance(event, ngh2.RequestReceived):
                stream = streams[event.stream_id] = Stream(self, event, now)
                opened.append(stream)
            elif isinstance(event, ngh2.StreamClosed):
                if stream := streams.pop(event.stream_id, None):
                    stream.closed()
                if not streams:
                    self.port.idle(self)
            elif isinstance(event, ngh2.PingAcknowledged):
                self._awaits_answer = False
                if event.opaque_data == _RETIRING and self.takes_calls:
                    self.takes_calls = False
                    self.http2.send_goaway()
            elif isinstance(event, ngh2.SettingsReceived):
                self._awaits_answer = False
            elif isinstance(event, ngh2.TrailersReceived) and event.stream_id in streams:
                streams[event.stream_id].receive(b"", is_last=True)
        return opened

    def _linger(self) -> None:
        """Waits for the caller to close. Closing first could reset the end of a reply away."""
        self._end_streams()
        self.port.idle(self)
        self.deadline = monotonic() + SEND_TIMEOUT_S
        if not (self.peer.has_tls or self.transport.is_closing()):
            self.transport.write_eof()

    def _end_streams(self) -> None:
        self.takes_calls = self.is_open = False
        streams, self._streams = self._streams, {}
        for stream in streams.values():
            stream.closed()
