"""Finds a CSV file's header and delimiter from the columns that it must have.

`csv.Sniffer` goes by how often each character occurs, which prose and title rows mislead.
"""

import csv
from collections.abc import Callable, Collection, Iterable
from typing import NamedTuple

_DELIMITERS = ",;\t|"


class Header(NamedTuple):
    #: Counted from 1.
    line: int
    delimiter: str
    #: Normalized.
    headings: list[str]


def find_header(
    lines: Iterable[str], required: Collection[str], normalize: Callable[[str], str]
) -> Header | None:
    """Returns the first line with every required heading, split into the most columns."""
    wanted = set(map(normalize, required))
    for number, line in enumerate(lines, start=1):
        splits = (Header(number, d, list(map(normalize, split_line(line, d)))) for d in _DELIMITERS)
        if matches := [split for split in splits if wanted.issubset(split.headings)]:
            return max(matches, key=lambda match: len(match.headings))
    return None


def split_line(line: str, delimiter: str) -> list[str]:
    try:
        return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    except csv.Error:  # A cell is over the size limit, so this is no header.
        return []
