"""Receives gRPC messages within a bound on memory, and weighs each before it is parsed."""

import asyncio
from itertools import takewhile
from time import monotonic
from typing import Any, TypeVar

import grpc
from google.protobuf.message import DecodeError, Message

from laneway.core.errors import GatewayFull, InvalidRequest
from laneway.core.request import (
    BODY_COPIES,
    MAX_MESSAGES,
    MAX_REQUEST_BYTES,
    MAX_VALUES,
    parsed_size,
)
from laneway.serving.gate import Entry
from laneway.serving.scope import CancelScope

Context = grpc.aio.ServicerContext[Any, Any]
M = TypeVar("M", bound=Message)

SEND_TIMEOUT_S = 60.0
# The time that a message has to arrive while a lighter tenant is waiting to send one.
CONTENDED_TIMEOUT_S = 2.0
SWEEP_S = 0.05
# A message up to this size is parsed unweighed, which can take sixty times that for a moment.
UNWEIGHED_BYTES = 16 << 10
FIELDS_A_TURN = 2000

_FIXED_BYTES = {1: 8, 5: 4}
_VARINT, _DELIMITED = 0, 2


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


async def parse(data: bytes, kind: type[M], entry: Entry | None) -> M:
    """Parses a message, once its shape has been found within the limits and it has its memory."""
    try:
        if len(data) > UNWEIGHED_BYTES:
            if not entry:
                raise InvalidRequest(f"this request may be at most {UNWEIGHED_BYTES >> 10} KiB")
            try:
                entry.hold("body", len(data))
                values = await _count_values(data, kind.DESCRIPTOR)
            except Exception:
                entry.charge_parsing(BODY_COPIES * len(data))
                raise
            # Its parsed form is kept beside the gateway's own.
            entry.hold("body", parsed_bytes := len(data) + parsed_size(data, values))
            await entry.take_turn(parsed_bytes)
        return kind.FromString(data)
    except (DecodeError, IndexError):
        raise InvalidRequest(f"the request is not a {kind.DESCRIPTOR.name}") from None


async def _count_values(data: bytes, root: Any) -> int:
    """Counts a message's fields at every depth, as JSON's values are counted."""
    stack, at, values, messages = [(root, len(data))], 0, 0, 0
    while at < len(data):
        while at >= stack[-1][1]:
            stack.pop()
        tag, at = _varint(data, at)
        descriptor, wire_type = stack[-1][0], tag & 7
        if wire_type == _DELIMITED:
            size, at = _varint(data, at)
            field = descriptor.fields_by_number.get(tag >> 3)
            if field and field.message_type:
                stack.append((field.message_type, at + size))
                messages += field.name == "messages"
            else:
                at += size
        elif wire_type == _VARINT:
            at = _varint(data, at)[1]
        elif wire_type in _FIXED_BYTES:
            at += _FIXED_BYTES[wire_type]
        else:
            raise DecodeError
        if messages > MAX_MESSAGES:
            cause = f"a request may have at most {MAX_MESSAGES} messages"
            raise InvalidRequest(cause, field="messages")
        if (values := values + 1) > MAX_VALUES:
            raise InvalidRequest(f"a request may have at most {MAX_VALUES:,} values")
        if not values % FIELDS_A_TURN:
            await asyncio.sleep(0.001)
    return values


def _varint(data: bytes, at: int) -> tuple[int, int]:
    value = 0
    for shift in range(0, 70, 7):
        value |= (data[at] & 127) << shift
        at += 1
        if data[at - 1] < 128:
            return value, at
    raise DecodeError


def turns_for(memory_bytes: int) -> int:
    """Returns how many messages may arrive at once, in a sixth of the process's memory."""
    return max(2, memory_bytes // 6 // MAX_REQUEST_BYTES)
