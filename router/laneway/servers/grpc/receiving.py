"""Receives gRPC messages within a bound on memory."""

import asyncio
from itertools import takewhile
from time import monotonic
from typing import Any

import grpc

from laneway.core.errors import GatewayFull
from laneway.core.request import MAX_REQUEST_BYTES
from laneway.serving.scope import CancelScope

Context = grpc.aio.ServicerContext[Any, Any]

SEND_TIMEOUT_S = 60.0
# The time that a message has to arrive while a lighter tenant is waiting to send one.
CONTENDED_TIMEOUT_S = 2.0
SWEEP_S = 0.05


class _Read(CancelScope):
    __slots__ = ("began_at", "owner", "turn")

    def __init__(self, owner: str) -> None:
        super().__init__()
        self.owner, self.began_at = owner, monotonic()
        self.turn: asyncio.Future[None] | None = None


class Receiver:
    """Lets only a few messages arrive at once, and has flow control hold back the rest.

    grpcio shows a message's size only once it has all of it, so each is taken to be the largest.
    """

    def __init__(self, at_once: int, each_at_once: int, own_timeout_s: float) -> None:
        """A message has `own_timeout_s` to arrive while only its owner's other calls wait."""
        self._at_once, self._each_at_once, self._own_timeout_s = (
            at_once,
            each_at_once,
            own_timeout_s,
        )
        self._arriving: list[_Read] = []
        #: By owner, and each from the oldest. Owners take turns.
        self._waiting: dict[str, dict[_Read, None]] = {}
        self._sweeper: asyncio.TimerHandle | None = None

    async def read(self, context: Context, owner: str) -> bytes | None:
        """Returns a call's next message, or None if there are no more."""
        if not self._sweeper:
            self._sweeper = asyncio.get_running_loop().call_later(SWEEP_S, self._sweep)
        with _Read(owner) as read:
            try:
                if self._has_room(owner):
                    self._arriving.append(read)
                else:
                    read.turn = asyncio.get_running_loop().create_future()
                    self._waiting.setdefault(owner, {})[read] = None
                    await read.turn
                data = await context.read()
                return data if isinstance(data, bytes) else None
            finally:
                self._end(read)
        raise GatewayFull("the request did not arrive in time")

    def _count(self, owner: str) -> int:
        return sum(each.owner == owner for each in self._arriving)

    def _has_room(self, owner: str) -> bool:
        arriving = len(self._arriving)
        return arriving < self._each_at_once or (
            arriving < self._at_once and self._count(owner) < self._each_at_once
        )

    def _end(self, read: _Read) -> None:
        if read not in self._arriving:
            self._leave_line(read)
            return
        self._arriving.remove(read)
        if (
            owner := min(filter(self._has_room, self._waiting), key=self._count, default=None)
        ) is not None:
            # After one that never came, those that have waited long are likely to be its like.
            line = self._waiting[owner] = self._waiting.pop(owner)
            self._leave_line(chosen := next(reversed(line) if read.cancelled else iter(line)))
            chosen.began_at = monotonic()
            self._arriving.append(chosen)
            if chosen.turn and not chosen.turn.done():
                chosen.turn.set_result(None)

    def _leave_line(self, read: _Read) -> None:
        del (line := self._waiting[read.owner])[read]
        if not line:
            del self._waiting[read.owner]

    def _sweep(self) -> None:
        """Ends the reads that have run out of time, which is short for one in another's way."""
        now = monotonic()
        for reads in (self._arriving, *self._waiting.values()):
            for read in takewhile(lambda each: now - each.began_at > SEND_TIMEOUT_S, reads):
                read.cancel()
        for owner in self._waiting:
            oldest = max(self._arriving, key=lambda each: self._count(each.owner))
            timeout_s = CONTENDED_TIMEOUT_S
            if self._count(owner) >= self._count(oldest.owner):
                oldest = next(each for each in self._arriving if each.owner == owner)
                timeout_s = self._own_timeout_s
            if now - oldest.began_at > timeout_s:
                oldest.cancel()
        loop = asyncio.get_running_loop()
        self._sweeper = loop.call_later(SWEEP_S, self._sweep) if self._arriving else None


def turns_for(memory_bytes: int) -> int:
    """Returns how many messages may arrive at once, in a sixth of the process's memory."""
    return max(2, memory_bytes // 6 // MAX_REQUEST_BYTES)
