"""Decodes users' bytes: UTF-8, UTF-16 or UTF-32, with or without a byte-order mark.

`json.detect_encoding` alone picks the encoding. `errors` names a standard codec error handler.
"""

import io
from json import detect_encoding


def decode_text(content: bytes, errors: str = "strict") -> str:
    return content.decode(detect_encoding(content), errors)


def open_text(file: "io.BufferedReader[io.RawIOBase]", errors: str) -> io.TextIOWrapper:
    """Decodes a file as it is read, with universal newlines."""
    return io.TextIOWrapper(file, detect_encoding(file.peek()), errors)


def utf8_or_text(content: bytes) -> bytes | str:
    """Returns plain UTF-8 as it is, for a parser that validates it, and decodes anything else."""
    return content if detect_encoding(content) == "utf-8" else decode_text(content)
