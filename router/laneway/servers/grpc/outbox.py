"""Holds a stream's output between an adapter's callback and grpcio's awaited writes."""

import asyncio
from collections import deque
from collections.abc import Sequence
from itertools import groupby
from operator import attrgetter

import msgspec

from laneway.core.choices import join_deltas
from laneway.core.events import Delta
from laneway.servers.grpc.replies import fill_output
from laneway.servers.grpc.writes import Write, Writes
from laneway.serving.caller import LAST_POLL_S, until_read
from laneway.v1 import inference_pb2 as pb

_ITEM_BYTES = 128  # Roughly what a delta or a log probability takes in memory, beside its text.
# Keeps a merged message far below a client's 4 MiB limit, and shows a slow reader's progress.
_MAX_MESSAGE_BYTES = 64 << 10


class Outbox:
    """A write costs the same whatever it holds, so deltas that wait together leave together."""

    def __init__(self, write: Write) -> None:
        self._writes, self._loop = Writes(write), asyncio.get_running_loop()
        self._deltas: list[Delta] = []
        #: Each message, with the size of its deltas.
        self._ready: deque[tuple[pb.GenerateResponse, int]] = deque()
        self._route: pb.Route | None = None
        self._unread_bytes = self._unsealed_bytes = self._writing_bytes = 0
        #: Whether `_write_again` is due to be called.
        self._is_due = False
        self._has_written = False
        #: Once it is closed, this is done when all has been written.
        self._flushed: asyncio.Future[None] | None = None

    def put_route(self, route: pb.Route) -> None:
        """The route leaves with whatever is put next."""
        self._seal()
        self._route = route

    def was_idle(self) -> bool:
        """Whether nothing has been written since the last call, and nothing waits to be."""
        was_idle, self._has_written = not self._has_written, False
        return was_idle and not (self._is_due or self._writes.is_busy())

    def put_ping(self) -> None:
        self._add()
        self._write_waiting()

    def put_text(self, text: str, is_reasoning: bool) -> int:
        """Writes after this pass's reads, since grpcio takes a sixth less for writes in a row."""
        self._take((Delta("", text) if is_reasoning else Delta(text),))
        if not self._is_due:
            self._is_due = True
            self._loop.call_soon(self._write_again)
        return self._unread_bytes

    def put_deltas(self, deltas: Sequence[Delta]) -> int:
        """Returns about how many bytes have yet to be written."""
        self._take(deltas)
        self._write_waiting()
        return self._unread_bytes

    async def close(self, deltas: Sequence[Delta] = (), finish: pb.Finish | None = None) -> None:
        """Adds the last output, and waits until all has been written, or raises `SlowReader`."""
        self._take(deltas)
        self._seal()
        if finish:
            last = self._ready[-1][0] if self._ready and not self._route else self._add()
            last.finish.CopyFrom(finish)
        self._flushed = self._loop.create_future()
        timer = self._loop.call_later(LAST_POLL_S, self._stop_waiting)
        self._write_waiting()
        await self._flushed
        timer.cancel()
        if self._is_due:
            await until_read(lambda: self._is_due and 1 + self._unread_bytes)

    async def drained(self) -> None:
        def unread() -> int:
            self._write_waiting()
            return self._unread_bytes

        await until_read(unread)

    def discard(self) -> None:
        self._deltas.clear()
        self._ready.clear()
        self._writes.cancel()

    def _take(self, deltas: Sequence[Delta]) -> None:
        for delta in deltas:
            self._deltas.append(delta)
            self._unread_bytes += (size := _size(delta))
            self._unsealed_bytes += size
            if self._unsealed_bytes > _MAX_MESSAGE_BYTES:
                self._seal()

    def _write_waiting(self) -> None:
        """Writes what it can now, and has itself called again if anything must wait."""
        while not self._is_due:
            if self._writes.is_busy():
                if self._writes.awaited and (self._ready or self._deltas or self._flushed):
                    self._is_due = True
                    self._writes.awaited.add_done_callback(self._write_again)
                return
            if not self._ready:
                self._seal()
            if not self._ready:
                self._unread_bytes = self._writing_bytes = 0
                self._stop_waiting()
                return
            self._unread_bytes -= self._writing_bytes
            message, self._writing_bytes = self._ready.popleft()
            self._has_written = True
            self._writes.start(message)
            if not (self._ready or self._deltas or self._flushed):
                return

    def _write_again(self, _: object = None) -> None:
        self._is_due = False
        self._write_waiting()

    def _stop_waiting(self) -> None:
        if self._flushed and not self._flushed.done():
            self._flushed.set_result(None)

    def _seal(self) -> None:
        """Turns the waiting deltas into messages, one for each choice."""
        deltas = self._deltas
        if len(deltas) == 1:
            fill_output(self._add().delta, deltas[0])
        elif deltas:
            for index, own in groupby(sorted(deltas, key=attrgetter("index")), attrgetter("index")):
                fill_output(self._add().delta, join_deltas(list(own), index))
        deltas.clear()

    def _add(self) -> pb.GenerateResponse:
        message = pb.GenerateResponse(route=self._route) if self._route else pb.GenerateResponse()
        self._route = None
        self._ready.append((message, self._unsealed_bytes))
        self._unsealed_bytes = 0
        return message


def _size(delta: Delta) -> int:
    size = _ITEM_BYTES + len(delta.text) + len(delta.reasoning)
    for permit in delta.logprobs:
        size += _ITEM_BYTES * (1 + len(permit.top_logprobs))
    for call in delta.tool_calls:
        size += len(call.arguments)
    return size + len(msgspec.json.encode(delta.extras)) if delta.extras else size
