"""One HTTP/2 connection of a gRPC caller. libnghttp2 does the framing, HPACK and flow control."""

import asyncio
import random
from collections.abc import Callable
from time import monotonic
from typing import cast

import ngh2

from laneway.servers.grpc.stream import Stream
from laneway.servers.port import Port

MAX_METADATA_BYTES, MAX_METADATA_FIELDS = 16 << 10, 256
MAX_STREAMS = 60_000
# Each stream's own window bounds what it holds, so one that is not read must not block the rest.
CONNECTION_WINDOW_BYTES = 1 << 30
PREFACE_TIMEOUT_S = 10.0
# A caller that is silent for this long is pinged, and then has this long to answer.
KEEPALIVE_S, PING_TIMEOUT_S = 60.0, 20.0
# HPACK can make a thousand times more of its input, so that is parsed in small pieces.
PIECE_BYTES = 4 << 10
# After this much input or this many new calls, other connections have their turn.
TURN_BYTES, TURN_CALLS = 256 << 10, 64
WRITE_BYTES = 64 << 10

_SETTINGS = {
    ngh2.Setting.MAX_CONCURRENT_STREAMS: MAX_STREAMS,
    ngh2.Setting.MAX_HEADER_LIST_SIZE: MAX_METADATA_BYTES,
}
_CONFIGURATION = ngh2.Configuration(
    auto_window_update=False,
    max_inbound_header_list_size=MAX_METADATA_BYTES,
    max_inbound_header_count=MAX_METADATA_FIELDS,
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
        #: Whether a new call may still come.
        self.takes_calls = True
        self._loop = asyncio.get_running_loop()
        self._streams: dict[int, Stream] = {}
        self._unparsed = memoryview(b"")
        self._is_blocked = self._will_flush = self._is_retiring = False
        self._awaits_answer = True

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self.peer = self.port.peer_of(transport)
        # The jitter keeps callers that came together from all moving together.
        self._ager = self._loop.call_later(
            self.port.max_age_s * random.uniform(0.9, 1), self.retire
        )
        self.http2.initiate_connection(_SETTINGS)
        self.http2.set_local_window_size(CONNECTION_WINDOW_BYTES)
        if not self.port.opened(self):
            self.http2.terminate_connection(ngh2.ErrorCode.ENHANCE_YOUR_CALM)
        self.flush()

    def connection_lost(self, _: Exception | None) -> None:
        self.port.closed(self)
        self._ager.cancel()
        self._end_streams()

    def data_received(self, data: bytes) -> None:
        self._unparsed = memoryview(bytes(self._unparsed) + data if self._unparsed else data)
        self._parse()

    def pause_writing(self) -> None:
        """Output then waits with its own stream, and a caller that does not read is not heard."""
        self._is_blocked = True
        self.transport.pause_reading()

    def resume_writing(self) -> None:
        self._is_blocked = False
        self._loop.call_soon(self._resume)

    def expire(self) -> None:
        """Finds callers that vanished without closing, so that their work stops."""
        if self._awaits_answer or self.transport.is_closing():
            self.transport.abort()
        else:
            self._awaits_answer, self.deadline = True, monotonic() + PING_TIMEOUT_S
            self.http2.ping()
            self.flush()

    def retire(self) -> None:
        """Sends the caller elsewhere for its next calls, and closes once the open ones have ended.

        No call is lost, since calls are taken until the answer to a ping shows that it has heard.
        """
        if self.takes_calls and not (self._is_retiring or self.transport.is_closing()):
            self._is_retiring = True
            self.http2.send_shutdown_notice()
            self.flush()  # A ping would overtake it.
            if self.takes_calls:
                self.http2.ping(_RETIRING)
                self.flush()

    def mark_busy(self, tenant: str) -> None:
        self.port.busy(self, tenant)

    def flush_soon(self) -> None:
        """Writes after this pass of the event loop, so that many streams share one system call."""
        if not self._will_flush:
            self._will_flush = True
            self._loop.call_soon(self.flush)

    def flush(self) -> None:
        self._will_flush, transport = False, self.transport
        while not (self._is_blocked or transport.is_closing()):
            if data := self.http2.data_to_send(WRITE_BYTES):
                transport.write(data)
            if events := self.http2.events():
                self._handle(events)
            if len(data) < WRITE_BYTES:
                return

    def _resume(self) -> None:
        if not self.transport.is_closing():
            self._parse()
        if not (self._unparsed or self._is_blocked or self.transport.is_closing()):
            self.transport.resume_reading()

    def _parse(self) -> None:
        opened: list[Stream] = []
        data, at, now = self._unparsed, 0, monotonic()
        try:
            while at < min(len(data), TURN_BYTES) and len(opened) < TURN_CALLS:
                if self.transport.is_closing():
                    return
                self.http2.receive_data(data[at : (at := at + PIECE_BYTES)])
                opened += self._handle(self.http2.events(), now)
        except ngh2.NGH2Error:
            self.transport.abort()
            self._end_streams()
            return
        self._unparsed = data[at:] if at < len(data) else memoryview(b"")
        if self._unparsed and not self.transport.is_closing():
            self.transport.pause_reading()
            if not self._is_blocked:
                self._loop.call_soon(self._resume)
        if not self._awaits_answer:
            self.deadline = now + KEEPALIVE_S
        for stream in opened:
            if not stream.is_closed:
                self._answer(stream)
        self.flush()

    def _handle(self, events: list[ngh2.Event], now: float = 0.0) -> list[Stream]:
        """Acts on what has been read or written, and returns the calls that it has opened."""
        opened, streams = [], self._streams
        if isinstance(events[-1] if events else None, ngh2.ConnectionClosed):
            self.transport.close()
            self.deadline = monotonic() + PING_TIMEOUT_S
            self._end_streams()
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
            elif isinstance(event, ngh2.TrailersReceived) and event.stream_id in streams:
                streams[event.stream_id].receive(b"", is_last=True)
            elif isinstance(event, ngh2.PingAcknowledged | ngh2.SettingsReceived):
                self._awaits_answer = False
                if isinstance(event, ngh2.PingAcknowledged) and event.opaque_data == _RETIRING:
                    self._take_no_more()
        return opened

    def _take_no_more(self) -> None:
        if self.takes_calls:
            self.takes_calls = False
            self.http2.send_goaway()

    def _end_streams(self) -> None:
        self.takes_calls, streams, self._streams = False, self._streams, {}
        for stream in streams.values():
            stream.closed()
