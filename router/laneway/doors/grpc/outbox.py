"""Holds a stream's output between an adapter's callback and grpcio's awaited writes."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from itertools import groupby
from operator import attrgetter

from laneway.core.choices import join_deltas
from laneway.core.errors import SlowReader
from laneway.core.events import Delta
from laneway.doors.grpc.replies import fill_output
from laneway.serving.caller import MAX_UNREAD_BYTES, TOO_MUCH_UNREAD
from laneway.v1 import inference_pb2 as pb

_ITEM_BYTES = 128  # Roughly what a delta or a log probability takes in memory, beside its text.
_MAX_DELTAS_A_MESSAGE = 512  # Keeps a merged message far below a client's 4 MiB limit.


class Outbox:
    """A write costs the same whatever it holds, so deltas that wait together leave together."""

    def __init__(self) -> None:
        self._deltas: list[Delta] = []
        self._ready: list[pb.GenerateResponse] = []
        self._route: pb.Route | None = None
        self._unread_bytes = 0
        self._closed = False
        self._wake: asyncio.Future[None] | None = None

    def put_route(self, route: pb.Route) -> None:
        """The route leaves with whatever is put next."""
        self._seal()
        self._route = route

    def put_deltas(self, deltas: Sequence[Delta]) -> None:
        if self._wake is None:  # The writer is busy, or stuck behind a reader that has stalled.
            self._unread_bytes += sum(map(_size, deltas))
            if self._unread_bytes > MAX_UNREAD_BYTES:
                raise SlowReader(TOO_MUCH_UNREAD)
        self._deltas += deltas
        self._wake_writer()

    def close(self, finish: pb.Finish | None) -> None:
        self._seal()
        if finish:
            (self._ready[-1] if self._ready and not self._route else self._add()).finish.CopyFrom(
                finish
            )
        self._closed = True
        self._wake_writer()

    async def write_all(self, write: Callable[[pb.GenerateResponse], Awaitable[None]]) -> None:
        while True:
            self._seal()
            if self._ready:
                ready, self._ready, self._unread_bytes = self._ready, [], 0
                for message in ready:
                    await write(message)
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
            for start in range(0, len(deltas), _MAX_DELTAS_A_MESSAGE):
                part = sorted(
                    deltas[start : start + _MAX_DELTAS_A_MESSAGE], key=attrgetter("index")
                )
                for index, own in groupby(part, attrgetter("index")):
                    fill_output(self._add().delta, join_deltas(list(own), index))
        deltas.clear()

    def _add(self) -> pb.GenerateResponse:
        message = pb.GenerateResponse(route=self._route) if self._route else pb.GenerateResponse()
        self._route = None
        self._ready.append(message)
        return message


def _size(delta: Delta) -> int:
    items = 1 + sum(1 + len(entry.top_logprobs) for entry in delta.logprobs)
    arguments = sum(len(call.arguments) for call in delta.tool_calls)
    return items * _ITEM_BYTES + len(delta.text) + len(delta.reasoning) + arguments
