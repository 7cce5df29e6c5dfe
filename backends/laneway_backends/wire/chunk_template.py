"""Finds the template of a stream's text events, so that later ones need not be parsed.

Nearly all the events of a reply are the same bytes around one JSON string.
"""

import re
from typing import NamedTuple

import msgspec

from laneway_backends.wire.chunks import ChatDelta, Choice, Chunk

_FIELD = re.compile(rb'"(content|text|reasoning|reasoning_content)": ?("(?:[^"\\]|\\.)+")')
_MAX_EVENT_BYTES = 4096
_SAMPLE = "\0"

_decode_chunk = msgspec.json.Decoder(Chunk).decode


class ChunkTemplate(NamedTuple):
    #: An event up to the string's opening quote, and from its closing quote.
    start: bytes
    end: bytes
    #: Where the string is, with its quotes.
    string: slice
    #: What stands between the strings of two events. Taking it out joins them into one.
    separator: bytes
    is_reasoning: bool


def find_template(payload: bytes) -> ChunkTemplate | None:
    """Returns an event's template, or None if the event carries more than one string of text."""
    if len(payload) > _MAX_EVENT_BYTES or b"\n" in payload or not (field := _FIELD.search(payload)):
        return None
    name, before, after = field[1].decode(), payload[: field.start(2)], payload[field.end(2) :]
    try:
        chunk = _decode_chunk(before + msgspec.json.encode(_SAMPLE) + after)
    except (ValueError, RecursionError):
        return None
    if name == "text":
        plain = Choice(index=0, text=_SAMPLE)
    else:
        plain = Choice(index=0, delta=msgspec.convert({name: _SAMPLE}, ChatDelta))
    if chunk != Chunk([plain]):
        return None
    start, end = b'data: %b"' % before, b'"%b\n\n' % after
    string = slice(len(start) - 1, 1 - len(end))
    return ChunkTemplate(start, end, string, end + start, name.startswith("reasoning"))
