"""Reads CSV and its kin. A table is known by the heading of its prompt column."""

import csv
from collections.abc import Iterator
from itertools import islice

from laneway.core.csv_header import Header, find_header, split_line
from laneway.jobs.job import BadFile
from laneway.jobs.readers.record import MAX_RECORD_CHARACTERS, TOO_LONG, InputRecord

MAX_TITLE_LINES = 10

_NO_DELIMITER = "\x1f"
_ALSO_READ = ("custom_id", "id", "system", "completion")

csv.field_size_limit(MAX_RECORD_CHARACTERS)


def find_table(opening: str, column: str, allow_title: bool) -> Header | None:
    """Finds the header that has `column`. Only with `allow_title` may text stand above it."""
    lines = opening.split("\n")[: MAX_TITLE_LINES + 1]
    header = find_header(lines, [column], _normalize)
    if header and not allow_title and any(map(str.strip, lines[: header.line - 1])):
        return None
    return header


def is_sentence(header: Header, next_line: str) -> bool:
    """Whether a header is only a sentence with commas: it has a phrase, and no row fits it."""
    if header.delimiter == "\t" or not any("_" in each for each in header.headings):
        return False
    return len(split_line(next_line, header.delimiter)) != len(header.headings)


def read_table(
    lines: Iterator[str], header: Header, column: str, id_column: str
) -> Iterator[InputRecord]:
    def bounded() -> Iterator[str]:
        for number, line in enumerate(islice(lines, header.line, None), start=header.line + 1):
            if len(line) > MAX_RECORD_CHARACTERS:
                raise BadFile(TOO_LONG, number)
            yield line

    places = _column_places(header, column, id_column)
    # With one column, a comma can only be part of a prompt.
    delimiter = header.delimiter if len(header.headings) > 1 else _NO_DELIMITER
    rows = csv.reader(bounded(), delimiter=delimiter, skipinitialspace=True, strict=True)
    while True:
        line = header.line + rows.line_num + 1
        try:
            cells = next(rows)
        except StopIteration:
            return
        except csv.Error:
            cause = 'a quote is out of place; inside a quoted cell, write it twice ("")'
            if header.line + rows.line_num > line:  # It has swallowed the lines that follow.
                raise BadFile(cause, line) from None
            yield InputRecord(line, None, cause)
            continue
        if any(cell.strip() for cell in cells):
            named = {name: cells[at].strip() for name, at in places.items() if at < len(cells)}
            yield InputRecord(line, named, _width_problem(cells, header, places[column]))


def _column_places(header: Header, column: str, id_column: str) -> dict[str, int]:
    """Returns the index of each column that is read."""
    wanted = {name: _normalize(name) for name in (*_ALSO_READ, column, id_column) if name}
    if id_column and wanted[id_column] not in header.headings:
        raise BadFile(f"no column is headed {id_column!r}", header.line)
    for name, heading in wanted.items():
        if header.headings.count(heading) > 1:
            raise BadFile(f"two columns are headed {name!r}", header.line)
    return {name: header.headings.index(h) for name, h in wanted.items() if h in header.headings}


def _width_problem(cells: list[str], header: Header, prompt_place: int) -> str:
    width = len(header.headings)
    if any(cell.strip() for cell in cells[width:]):
        return (
            f"it has {len(cells)} cells under {width} headings; "
            f"put quotes around a cell that holds {header.delimiter!r}"
        )
    if len(cells) <= prompt_place:
        return f"it ends after {len(cells)} of the {width} columns, before its prompt"
    return ""


def _normalize(heading: str) -> str:
    return "_".join(heading.lower().replace("-", " ").split())
