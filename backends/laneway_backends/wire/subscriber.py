"""Follows one rank's KV events over ZeroMQ, in a small share of the event loop's time."""

import asyncio
import logging
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from time import monotonic, thread_time

import zmq

from laneway.adapter import CacheEvent
from laneway_backends.wire.kv_events import EventDecoder

# A socket is read this often, for this long at a time. All readers together get this share.
READ_EVERY_S, SLICE_S, LOOP_SHARE = 0.2, 0.001, 0.05
# What ZeroMQ may hold unread for one socket. It drops a connection that sends a larger message.
MAX_UNREAD, MAX_MESSAGE_BYTES = 64, 4 << 20
# After this long without catching up, or without a message, the connection is made afresh.
MAX_LAG_S, MAX_SILENCE_S = 10.0, 30.0
# An engine looks for a replay request ten times a second.
REPLAY_SILENCE_S = 1.0
# It sends a whole replay at once, and its socket drops what is beyond 1,000 messages.
MAX_REPLAYED = 900

log = logging.getLogger(__name__)


class _LoopShare:
    """Makes each reader pay for its time with a rest. The rests of all readers add up."""

    def __init__(self) -> None:
        self._free_at = 0.0

    def rest_s(self, spent_s: float) -> float:
        now = monotonic()
        self._free_at = max(self._free_at, now) + spent_s / LOOP_SHARE
        return self._free_at - now


_loop_share = _LoopShare()


class Subscriber:
    def __init__(
        self, backend: str, address: str, replay: str, on_events: Callable[[list[CacheEvent]], None]
    ) -> None:
        """`on_events` is called at once and after each read, even one that found nothing."""
        self._address, self._replay_address = address, replay
        self._backend, self._on_events = backend, on_events
        self._decoder = EventDecoder()
        self._events: list[CacheEvent] = []
        #: The number of the next batch. None after a backlog was dropped, which is not replayed.
        self._next: int | None = 0
        self._has_warned = False
        #: The CPU time of the loop's thread when this reader last woke.
        self._woke_at_cpu_s = thread_time()

    async def run(self) -> None:
        while True:
            self._woke_at_cpu_s = thread_time()
            try:
                await self._follow()
            except Exception as error:
                log.warning(
                    "KV events cannot be read",
                    extra={"backend": self._backend, "cause": repr(error)},
                )
                await asyncio.sleep(MAX_SILENCE_S)

    async def _follow(self) -> None:
        with _connect(zmq.SUB, self._address) as socket:
            socket.subscribe(b"")
            async with aclosing(self._read(socket, MAX_SILENCE_S)) as batches:
                async for number, payload in batches:
                    if self._next is not None and number < self._next:  # The engine restarted.
                        self._decoder, self._next = EventDecoder(), 0
                        self._events.append(CacheEvent("cleared"))
                    if self._next is not None and number > self._next and self._replay_address:
                        await self._replay(max(self._next, number - MAX_REPLAYED), number)
                    await self._take(number, payload)

    async def _replay(self, first: int, before: int) -> None:
        """Asks for the batches that were missed. The engine may have only the later ones."""
        with _connect(zmq.DEALER, self._replay_address) as socket:
            socket.send_multipart([b"", first.to_bytes(8)], zmq.NOBLOCK)
            async with aclosing(self._read(socket, REPLAY_SILENCE_S)) as batches:
                async for number, payload in batches:
                    if number >= before:  # So is the number that ends a replay.
                        return
                    if number >= first:
                        await self._take(number, payload)

    async def _take(self, number: int, payload: bytes) -> None:
        self._next = number + 1
        try:
            pieces = self._decoder.decode(payload)
        except (ValueError, RecursionError):
            self._warn("a batch is malformed")
            return
        for piece in pieces:
            self._events += piece
            await self._rest_if_due()

    async def _read(
        self, socket: "zmq.Socket[bytes]", silence_s: float
    ) -> AsyncGenerator[tuple[int, bytes], None]:
        """Yields each batch with its number, until the socket is silent or too far ahead."""
        heard_at = caught_up_at = monotonic()
        while True:
            try:
                frames = socket.recv_multipart(zmq.NOBLOCK)
            except zmq.Again:
                if monotonic() > heard_at + silence_s:
                    return
                await self._rest(READ_EVERY_S)
                caught_up_at = monotonic()
                continue
            # Some versions leave out the topic, so frames are counted from the end.
            if len(frames) >= 2 and len(frames[-2]) == 8:
                yield int.from_bytes(frames[-2]), frames[-1]
            else:
                self._warn("a message has no sequence number")
            if (heard_at := monotonic()) > caught_up_at + MAX_LAG_S:
                self._warn("they come faster than they can be read")
                self._next = None
                return
            await self._rest_if_due()

    async def _rest_if_due(self) -> None:
        if thread_time() > self._woke_at_cpu_s + SLICE_S:
            await self._rest(0)

    async def _rest(self, least_s: float) -> None:
        events, self._events = self._events, []
        self._on_events(events)
        await asyncio.sleep(max(least_s, _loop_share.rest_s(thread_time() - self._woke_at_cpu_s)))
        self._woke_at_cpu_s = thread_time()

    def _warn(self, cause: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            log.warning("KV events were skipped", extra={"backend": self._backend, "cause": cause})


def _connect(kind: int, address: str) -> "zmq.Socket[bytes]":
    socket: zmq.Socket[bytes] = zmq.Context.instance().socket(kind)
    socket.linger, socket.rcvhwm, socket.maxmsgsize = 0, MAX_UNREAD, MAX_MESSAGE_BYTES
    socket.reconnect_ivl, socket.reconnect_ivl_max = 250, 10_000
    socket.ipv6 = "[" in address
    try:
        socket.connect(address)
    except zmq.ZMQError:
        socket.close()
        raise
    return socket
