"""Receives gRPC messages within a bound on memory, and weighs each before it is parsed."""

import asyncio
import math
from collections import Counter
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
from laneway.core.turns import Turns
from laneway.serving.gate import Entry

Context = grpc.aio.ServicerContext[Any, Any]
M = TypeVar("M", bound=Message)

SEND_TIMEOUT_S = 60.0
# The time that a message has to arrive while other calls are waiting to send theirs.
CONTENDED_TIMEOUT_S = 2.0
# A message up to this size is parsed unweighed, which can take sixty times that for a moment.
UNWEIGHED_BYTES = 16 << 10
FIELDS_A_TURN = 2000

_FIXED_BYTES = {1: 8, 5: 4}
_VARINT, _DELIMITED = 0, 2


class Receiver:
    """grpcio shows a message's size only once it has all of it, so each that is arriving is taken
    to be of the largest size, and only a few arrive at once. Flow control holds back the rest."""

    def __init__(self, at_once: int, each_at_once: int) -> None:
        self._turns = Turns(at_once, each_at_once)
        #: By owner, how many calls want to receive a message; and when each that does began to.
        self._wanting: Counter[str] = Counter()
        self._each_at_once, self._at_once = each_at_once, at_once
        self._arriving: dict[asyncio.Timeout, tuple[str, float]] = {}

    async def read(self, context: Context, owner: str) -> bytes | None:
        """Returns a call's next message, or None if there are no more."""
        self._wanting[owner] += 1
        try:
            async with asyncio.timeout(SEND_TIMEOUT_S) as timeout:
                self._hurry()
                async with self._turns.take(owner):
                    self._arriving[timeout] = owner, asyncio.get_running_loop().time()
                    try:
                        self._hurry()
                        data = await context.read()
                    finally:
                        del self._arriving[timeout]
        except TimeoutError:
            raise GatewayFull("the request did not arrive in time") from None
        finally:
            self._wanting[owner] -= 1
        return data if isinstance(data, bytes) else None

    def _hurry(self) -> None:
        """Shortens the time of each message that another call is waiting behind."""
        is_full = len(self._arriving) >= self._at_once and self._wanting.total() > self._at_once
        for timeout, (owner, began_at) in self._arriving.items():
            if (is_full or self._wanting[owner] > self._each_at_once) and not timeout.expired():
                timeout.reschedule(min(began_at + CONTENDED_TIMEOUT_S, timeout.when() or math.inf))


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
            await entry.before_parsing(len(data) + parsed_size(data, values))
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
