"""Parses a gRPC message, once its bytes have been found within the limits on a request's shape."""

import asyncio
import zlib
from typing import Any, TypeVar

from google.protobuf.message import DecodeError, Message

from laneway.core.errors import BadFraming, InvalidRequest, UnsupportedEncoding, quote
from laneway.core.request import (
    BODY_COPIES,
    MAX_MESSAGES,
    MAX_VALUES,
    parsed_size,
    too_many_messages,
)
from laneway.servers.grpc.stream import too_large
from laneway.serving.permits import Permit

M = TypeVar("M", bound=Message)

# A message up to this size is parsed unweighed, which can take sixty times that for a moment.
UNWEIGHED_BYTES = 16 << 10
FIELDS_A_TURN, UNPACKED_BYTES_A_TURN = 1000, 256 << 10
# Python converts each nested message by itself, while a JSON value is decoded in C.
VALUES_A_MESSAGE = 8
# Protobuf's own limit. Each object in a `Struct` takes three levels.
MAX_DEPTH = 100

_FIXED_BYTES = {1: 8, 5: 4}
_VARINT, _DELIMITED = 0, 2
_NOT_A_VARINTS_END = bytes(range(128, 256))


async def decompress(data: bytes, encoding: str, max_bytes: int, permit: Permit) -> bytes:
    """Unpacks a message a little at a time, and counts its memory as it grows."""
    if encoding in ("", "identity"):
        raise BadFraming("the message is marked as compressed, but the call names no encoding")
    if encoding not in ("gzip", "deflate"):
        raise UnsupportedEncoding(f"the encoding {quote(encoding)} is not gzip or deflate")
    unpacker, unpacked = zlib.decompressobj(zlib.MAX_WBITS | 32), bytearray()
    await asyncio.sleep(permit.parsing_wait_s())
    try:
        for start in range(0, len(data), UNPACKED_BYTES_A_TURN):
            rest = data[start : start + UNPACKED_BYTES_A_TURN]
            while not unpacker.eof and (more := unpacker.decompress(rest, UNPACKED_BYTES_A_TURN)):
                unpacked += more
                rest = unpacker.unconsumed_tail
                if len(unpacked) > max_bytes:
                    raise too_large(max_bytes)
                permit.hold("body", len(data) + BODY_COPIES * len(unpacked))
                await asyncio.sleep(0)
            await asyncio.sleep(0)
    except zlib.error:
        pass
    finally:
        permit.charge_parsing(len(unpacked))
    if not unpacker.eof:
        raise InvalidRequest(f"the message is not valid {encoding}")
    return bytes(unpacked)


async def parse(data: bytes, kind: type[M], permit: Permit) -> M:
    """Parses a message, once its shape has been found within the limits and it has its memory."""
    try:
        if len(data) > UNWEIGHED_BYTES:
            await _weigh(data, kind.DESCRIPTOR, permit)
        try:
            return kind.FromString(data)
        except DecodeError:
            if kind.DESCRIPTOR.full_name.startswith("laneway."):  # A `Struct` may be too deep.
                await _count_values(data[:UNWEIGHED_BYTES], kind.DESCRIPTOR)
            raise
    except (DecodeError, IndexError):
        raise InvalidRequest(f"the request is not a {kind.DESCRIPTOR.name}") from None


async def _weigh(data: bytes, root: Any, permit: Permit) -> None:
    try:
        permit.hold("body", len(data))
        values = await _count_values(data, root)
    except Exception:
        permit.charge_parsing(BODY_COPIES * len(data))
        raise
    # Its parsed form is kept beside the gateway's own.
    permit.hold("body", parsed_bytes := len(data) + parsed_size(data, values))
    await permit.take_turn(parsed_bytes)


async def _count_values(data: bytes, root: Any) -> int:
    """Counts all the values that a message holds, and refuses it as soon as it passes a limit."""
    stack, at, fields, values, messages = [(root, len(data))], 0, 0, 0, 0
    while at < len(data):
        while at >= stack[-1][1]:
            stack.pop()
        tag, at = _varint(data, at)
        field, wire_type = stack[-1][0].fields_by_number.get(tag >> 3), tag & 7
        values += 1
        if wire_type == _DELIMITED:
            size, at = _varint(data, at)
            if field and field.message_type:
                stack.append((field.message_type, at + size))
                values += VALUES_A_MESSAGE - 1
                messages += field.name == "messages"
            else:
                values += _values_within(field, data, at, at + size) if field else 0
                at += size
        elif wire_type == _VARINT:
            at = _varint(data, at)[1]
        elif wire_type in _FIXED_BYTES:
            at += _FIXED_BYTES[wire_type]
        else:
            raise DecodeError
        if len(stack) > MAX_DEPTH + 1:
            raise InvalidRequest(f"a Struct may be nested at most {MAX_DEPTH // 3 - 1} deep")
        if messages > MAX_MESSAGES:
            raise too_many_messages()
        if values > MAX_VALUES:
            raise InvalidRequest(
                f"a request may have at most {MAX_VALUES:,} values, counting the commas and "
                f"brackets of its JSON, and {VALUES_A_MESSAGE} for each nested message"
            )
        if not (fields := fields + 1) % FIELDS_A_TURN:
            await asyncio.sleep(0.001)
    return values


def _values_within(field: Any, data: bytes, start: int, end: int) -> int:
    """Returns the most values in a field of JSON or of packed numbers, and 0 for any other."""
    if field.type not in (field.TYPE_STRING, field.TYPE_BYTES):
        return len(data[start:end].translate(None, _NOT_A_VARINTS_END))
    if field.name.endswith("_json"):
        return sum(data.count(mark, start, end) for mark in b",[{")
    return 0


def _varint(data: bytes, at: int) -> tuple[int, int]:
    value = 0
    for shift in range(0, 70, 7):
        value |= (data[at] & 127) << shift
        at += 1
        if data[at - 1] < 128:
            return value, at
    raise DecodeError
