"""Decodes users' bytes: UTF-8, UTF-16 or UTF-32, with or without a byte-order mark.

`json.detect_encoding` alone picks the encoding. `errors` names a standard codec error handler.
"""

import io
import re
from json import detect_encoding

# An escaped backslash, a whole escaped pair, or in the group, half of one.
_ESCAPES = re.compile(rb"\\\\|\\u[dD][89abAB]..\\u[dD][c-fC-F]..|(\\u[dD][89a-fA-F]..)")


def decode_text(content: bytes, errors: str = "strict") -> str:
    return content.decode(detect_encoding(content), errors)


def open_text(file: "io.BufferedReader[io.RawIOBase]", errors: str) -> io.TextIOWrapper:
    """Decodes a file as it is read, with universal newlines."""
    return io.TextIOWrapper(file, detect_encoding(file.peek()), errors)


def utf8_or_text(content: bytes) -> bytes | str:
    """Returns plain UTF-8 as it is, for a parser that validates it, and decodes anything else."""
    return content if detect_encoding(content) == "utf-8" else decode_text(content)


def without_half_characters(json: bytes) -> bytes:
    """Replaces each escaped lone surrogate, which JavaScript leaves where it cuts a string."""
    return _ESCAPES.sub(lambda found: b"\\ufffd" if found[1] else found[0], json)


def short_duration(seconds: float) -> str:
    return f"{seconds * 1000:.0f} ms" if seconds < 0.9995 else f"{seconds:.1f} s"
