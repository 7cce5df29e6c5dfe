"""One entry of a file, in any format."""

from typing import Any, NamedTuple

from laneway.core.request import MAX_REQUEST_BYTES

MAX_RECORD_CHARACTERS = MAX_REQUEST_BYTES
TOO_LONG = f"it is over {MAX_REQUEST_BYTES >> 20} MiB"


class InputRecord(NamedTuple):
    #: Where it begins in the file, counted from 1.
    line: int
    #: A JSON value; for a row of a table, its cells by heading.
    value: Any
    problem: str = ""
