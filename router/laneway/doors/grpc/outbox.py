"""Holds a stream's output between an adapter's callback and grpcio's awaited writes."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from itertools import groupby
from operator import attrgetter

import msgspec

from laneway.core.choices import join_deltas
from laneway.core.events import Delta
from laneway.doors.grpc.replies import fill_output
from laneway.serving.caller import LAST_POLL_S, until_read
from laneway.v1 import inference_pb2 as pb

_ITEM_BYTES = 128  # Roughly what a delta or a log probability takes in memory, beside its text.
# Keeps a merged message far below a client's 4 MiB limit, and shows a slow reader's progress.
_MAX_MESSAGE_BYTES = 64 << 10


class Outbox:
    """A write costs the same whatever it holds, so deltas that wait together leave together."""

    def __init__(self) -> None:
        self._deltas: list[Delta] = []
        #: Each message, with the size of its deltas.
        self._ready: deque[tuple[pb.GenerateResponse, int]] = deque()
        self._route: pb.Route | None = None
        self._unread_bytes = self._unsealed_bytes = 0
        self._closed = self._has_written = False
        self._wake: asyncio.Future[None] | None = None

    def put_route(self, route: pb.Route) -> None:
        """The route leaves with whatever is put next."""
        self._seal()
        self._route = route

    def was_idle(self) -> bool:
        """Whether nothing has been written since the last call, and nothing waits to be."""
        was_idle, self._has_written = not self._has_written, False
        return was_idle and bool(self._wake)

    def put_ping(self) -> None:
        self._add()
        self._wake_writer()

    def put_deltas(self, deltas: Sequence[Delta]) -> int:
        """Returns about how many bytes wait for the writer."""
        if self._wake and len(deltas) == 1:  # The writer is about to take it.
            self._deltas += deltas
        else:
            for delta in deltas:
                self._deltas.append(delta)
                self._unread_bytes += (size := _size(delta))
                self._unsealed_bytes += size
                if self._unsealed_bytes > _MAX_MESSAGE_BYTES:
                    self._seal()
        self._wake_writer()
        return self._unread_bytes

    def close(self, finish: pb.Finish | None) -> None:
        self._seal()
        if finish:
            last = self._ready[-1][0] if self._ready and not self._route else self._add()
            last.finish.CopyFrom(finish)
        self._closed = True
        self._wake_writer()

    async def drained(self) -> None:
        await until_read(lambda: self._unread_bytes)

    async def wait_for(self, writer: asyncio.Task[None]) -> None:
        """Waits for the task that runs `write_all` to end, or raises `SlowReader`."""
        await asyncio.wait([writer], timeout=LAST_POLL_S)
        await until_read(lambda: 0 if writer.done() else 1 + self._unread_bytes)
        writer.result()

    async def write_all(self, write: Callable[[pb.GenerateResponse], Awaitable[None]]) -> None:
        while True:
            if not self._ready:
                self._seal()
            if self._ready:
                message, size = self._ready.popleft()
                await write(message)
                self._unread_bytes, self._has_written = self._unread_bytes - size, True
            elif self._closed:
                return
            else:
                self._wake = asyncio.get_running_loop().create_future()
                await self._wake

    def _wake_writer(self) -> None:
        wake, self._wake = self._wake, None
        if wake is not None and not wake.done():
            wake.set_result(None)

    def _seal(self) -> None:
        """Turns the waiting deltas into messages, one for each choice."""
        deltas = self._deltas
        if len(deltas) == 1:
            fill_output(self._add().delta, deltas[0])
        else:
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
    items = 1 + sum(1 + len(entry.top_logprobs) for entry in delta.logprobs)
    arguments = sum(len(call.arguments) for call in delta.tool_calls)
    arguments += len(msgspec.json.encode(delta.extras)) if delta.extras else 0
    return items * _ITEM_BYTES + len(delta.text) + len(delta.reasoning) + arguments
