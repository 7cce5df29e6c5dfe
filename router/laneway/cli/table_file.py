"""Writes a table that a spreadsheet can open with no cell being taken for a formula."""

import csv
import re
from collections.abc import Callable, Iterable
from typing import IO

_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@\uff1d\uff0b\uff0d\uff20]")


def row_writer(file: IO[str], delimiter: str = ",") -> Callable[[Iterable[object]], object]:
    """Returns a function that writes a row. Text that could be a formula gets a leading `'`."""
    writer = csv.writer(file, delimiter=delimiter, quoting=csv.QUOTE_NONNUMERIC)
    return lambda row: writer.writerow(map(_as_text, row))


def _as_text(cell: object) -> object:
    return f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell
