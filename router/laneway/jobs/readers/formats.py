"""Turns a file into records, whatever its format. It does not know what a record should hold."""

import io
import json
import re
from collections.abc import Iterator, Sequence
from pathlib import PurePath
from typing import IO

from laneway.core.errors import quote
from laneway.core.text import decode_text, open_text
from laneway.jobs.job import BadFile
from laneway.jobs.readers.record import MAX_RECORD_CHARACTERS, TOO_LONG, InputRecord
from laneway.jobs.readers.table import find_table, is_sentence, read_table

_HEAD_BYTES = 256 << 10
_NOT_TEXT = {
    b"\x1f\x8b": "it is compressed; unpack it first",
    b"PK\x03\x04": "it is a zip file or a workbook; unpack it, or save it as CSV",
    b"\xd0\xcf\x11\xe0": "it is a workbook; save it as CSV",
    b"PAR1": "it is Parquet; convert it to JSON Lines",
}
_SPACE = re.compile(r"[\s\ufeff]*")
_ARRAY_OF_OBJECTS = re.compile(r"\[\s*(?=\{)")
_MESSAGE = re.compile(r'\{\s*"(role|content)"\s*:')
_CUSTOM_ID = re.compile(r'"custom_id"\s*:\s*"([^"\\]*)"')


def read_records(
    file: io.RawIOBase, name: str, column: str, id_column: str = "", others: Sequence[str] = ()
) -> Iterator[InputRecord]:
    """Detects the file's format and yields its records.

    A table is known by its `column`, or in a .csv or .tsv file by one of the `others`.
    """
    buffered = io.BufferedReader(file, _HEAD_BYTES)
    head = buffered.peek()
    for start, cause in _NOT_TEXT.items():
        if head.startswith(start):
            raise BadFile(f"the file is not text: {cause}")
    # A byte that is not UTF-8 spoils only its own record.
    text = open_text(buffered, "surrogateescape")
    opening = io.StringIO(decode_text(head, "ignore"), newline=None).read()
    try:
        yield from _by_format(
            text, opening, PurePath(name).suffix.lower(), [column, *others], id_column
        )
    except UnicodeDecodeError:
        cause = f"the file begins as {text.encoding.upper()}, but is not that throughout"
        raise BadFile(cause) from None


def _by_format(
    text: IO[str], opening: str, suffix: str, columns: Sequence[str], id_column: str
) -> Iterator[InputRecord]:
    column, is_table = columns[0], suffix in (".csv", ".tsv")
    first, second, *_ = [*filter(None, map(str.strip, opening.split("\n", 100))), "", ""]
    if not first:
        return _json_lines(text)
    if suffix == ".txt" and _is_json_then_words(first):
        return _text_lines(text)
    if re.match(r'\{\s*("|$)', first) or (
        first[0] == "[" and suffix not in (".txt", ".csv", ".tsv")
    ):
        # With no second line in sight, the first may only be longer than the opening.
        by_line = _is_json(first) or second[:1] in ("", first[0])
        is_array = first[0] == "[" and not _is_conversation(first, 0, column)
        return _json_lines(text) if by_line and not is_array else _json_values(text, column)
    if suffix in (".jsonl", ".ndjson", ".json"):
        return _json_lines(text)
    table = find_table(opening, columns if is_table else [column], allow_title=is_table)
    if table and not (suffix == ".txt" and is_sentence(table[0], second)):
        return read_table(_lines(text), *table, id_column)
    if suffix == ".txt":
        return _text_lines(text)
    if is_table:
        cause = f"no column is headed {column!r}, only {quote(first)}; give one that heading"
        raise BadFile(f"{cause}, or name it with --column (prompt_column in the API)", 1)
    raise BadFile(
        f"the file is neither JSON nor a table with a column {column!r}; "
        "if it has a prompt on each line, give it a name that ends in .txt"
    )


def _is_json(line: str) -> bool:
    try:
        json.loads(line)
    except (ValueError, RecursionError):
        return False
    return True


def _is_json_then_words(line: str) -> bool:
    try:
        return line[0] == "{" and line[_decode(line, 0)[1] :].lstrip()[:1].isalpha()
    except (ValueError, RecursionError):
        return False


def _is_conversation(text: str, at: int, column: str) -> bool:
    """Whether the array at `at` holds messages. A data set's rows may have a `role` too."""
    if not (array := _ARRAY_OF_OBJECTS.match(text, at)):
        return False
    try:
        first, _ = _decode(text, array.end())
    except (ValueError, RecursionError):  # It may go on past the end of `text`.
        return bool(_MESSAGE.match(text, array.end())) and column != "content"
    return "role" in first and "content" in first and column not in first


def _lines(text: IO[str]) -> Iterator[str]:
    """Yields each line, but only the start of one that is too long."""
    while line := text.readline(MAX_RECORD_CHARACTERS + 1):
        rest = line
        while len(rest) > MAX_RECORD_CHARACTERS and not rest.endswith("\n"):
            rest = text.readline(MAX_RECORD_CHARACTERS + 1)
        yield line


def _text_lines(text: IO[str]) -> Iterator[InputRecord]:
    for number, line in enumerate(_lines(text), start=1):
        if len(line) > MAX_RECORD_CHARACTERS:
            yield InputRecord(number, None, TOO_LONG)
        elif prompt := line.strip():
            yield InputRecord(number, prompt)


def _json_lines(text: IO[str]) -> Iterator[InputRecord]:
    for number, line, problem in _text_lines(text):
        if problem:
            yield InputRecord(number, None, problem)
        # Files that were joined keep their byte-order marks.
        elif line := line.lstrip("\ufeff").removesuffix(","):
            yield _json_line(number, line)


def _json_line(number: int, line: str) -> InputRecord:
    try:
        return InputRecord(number, json.loads(line, parse_constant=_not_a_number))
    except (ValueError, RecursionError) as error:
        salvaged = _CUSTOM_ID.search(line)
        return InputRecord(number, salvaged and {"custom_id": salvaged[1]}, _why_not_json(error))


def _json_values(text: IO[str], column: str) -> Iterator[InputRecord]:
    """Reads JSON values that may span lines. An array yields its items, unless they are messages.

    An error here leaves no telling where the next value begins, so it fails the whole file.
    """
    buffer, at, line, in_array, more = "", 0, 1, False, True

    def advance(to: int) -> None:
        nonlocal at, line
        at, line = to, line + buffer.count("\n", at, to)

    def read_on() -> None:
        nonlocal buffer, at, more
        if len(buffer) - at > MAX_RECORD_CHARACTERS:
            raise BadFile(f"{TOO_LONG}, or is not valid JSON", line)
        more = bool(piece := text.read(max(_HEAD_BYTES, len(buffer) - at)))
        buffer, at = buffer[at:] + piece, 0

    while True:
        advance(_SPACE.match(buffer, at).end())  # type: ignore[union-attr]
        if more and len(buffer) - at < 1000:
            read_on()
        elif at == len(buffer):
            break
        elif buffer[at] == ",":
            at += 1
        elif buffer[at] == "[]"[in_array] and not _is_conversation(buffer, at, column):
            at, in_array = at + 1, not in_array
        else:
            try:
                value, end = _decode(buffer, at)
            except json.JSONDecodeError as error:
                cut_off = error.msg.startswith("Unterminated") or len(buffer) - error.pos < 20
                if more and cut_off:
                    read_on()
                    continue
                advance(error.pos)
                raise BadFile(f"not valid JSON: {error.msg.removesuffix(' at')}", line) from None
            except (ValueError, RecursionError) as error:
                raise BadFile(_why_not_json(error), line) from None
            yield InputRecord(line, value)
            advance(end)
    if in_array:
        raise BadFile("the array is never closed; is the file cut short?", line)


def _not_a_number(_: str) -> None:
    """Reads `NaN` and `Infinity` as null. Python writes the first for a value that is missing."""


_decode = json.JSONDecoder(parse_constant=_not_a_number).raw_decode


def _why_not_json(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        return f"not valid JSON: {error.msg.removesuffix(' at')} at column {error.colno}"
    return "nested too deeply" if isinstance(error, RecursionError) else f"not valid JSON: {error}"
