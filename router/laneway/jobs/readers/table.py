"""Reads CSV and similar tables, which are recognised by the heading of the prompt column."""

import csv
from collections.abc import Iterator, Sequence
from itertools import chain, islice

from laneway.core.csv_header import Header, find_header, split_line
from laneway.jobs.job import BadFile
from laneway.jobs.readers.columns import COLUMNS, cell_value
from laneway.jobs.readers.record import MAX_RECORD_CHARACTERS, TOO_LONG, InputRecord

MAX_TITLE_LINES = 10

_NO_DELIMITER = "\x1f"

csv.field_size_limit(MAX_RECORD_CHARACTERS)


def find_table(
    opening: str, columns: Sequence[str], allow_title: bool
) -> tuple[Header, str] | None:
    """Finds the header, and the first of `columns` that one has.

    Only with `allow_title` may text stand above it.
    """
    lines = opening.split("\n")[: MAX_TITLE_LINES + 1]
    for column in columns:
        header = find_header(lines, [column], _normalize)
        if header and (allow_title or not any(map(str.strip, lines[: header.line - 1]))):
            return header, column
    return None


def is_sentence(header: Header, next_line: str) -> bool:
    """Whether a header is only a sentence with commas: it has a phrase, and no row fits it."""
    if header.delimiter == "\t" or not any("_" in each for each in header.headings):
        return False
    return len(split_line(next_line, header.delimiter)) != len(header.headings)


def read_table(
    lines: Iterator[str], header: Header, column: str, id_column: str
) -> Iterator[InputRecord]:
    """Yields each row, with the values that JSON Lines would have for it."""
    records = _read_rows(lines, header, column, id_column)
    first = list(islice(records, 3))
    numbers = [record.value and record.value.get("n") for record in first]
    # A first column `n` that counts up numbers the rows, and is not the number of choices.
    is_numbered = header.headings[0] == "n" and (numbers[:1] == [0] or numbers == [1, 2, 3])
    for record in chain(first, records):
        if is_numbered and record.value and id_column != "n":
            record.value.pop("n", None)
        yield record


def _read_rows(
    lines: Iterator[str], header: Header, column: str, id_column: str
) -> Iterator[InputRecord]:
    row_lines: list[str] = []

    def bounded() -> Iterator[str]:
        for number, line in enumerate(islice(lines, header.line, None), start=header.line + 1):
            if len(line) > MAX_RECORD_CHARACTERS:
                raise BadFile(TOO_LONG, number)
            row_lines.append(line)
            yield line

    places = _column_places(header, column, id_column)
    # With one column, a comma can only be part of a prompt.
    delimiter = header.delimiter if len(header.headings) > 1 else _NO_DELIMITER
    rows = csv.reader(bounded(), delimiter=delimiter, skipinitialspace=True, strict=True)
    while True:
        line = header.line + rows.line_num + 1
        row_lines.clear()
        try:
            cells = next(rows)
        except StopIteration:
            return
        except csv.Error:
            cause = 'a quote is out of place; inside a quoted cell, write it twice ("")'
            if len(row_lines) > 1:  # The open quote has consumed the following lines.
                raise BadFile(cause, line) from None
            yield InputRecord(line, None, cause)
            continue
        if any(cell.strip() for cell in cells):
            text = "".join(row_lines)
            named = {
                name: _unpadded(cells[at], text) for name, at in places.items() if at < len(cells)
            }
            row = {k: v if k == id_column else cell_value(k, v) for k, v in named.items()}
            yield InputRecord(line, row, _width_problem(cells, header, places[column]))


def _unpadded(cell: str, row_text: str) -> str:
    """Strips a cell unless it is quoted in its row, which `csv.reader` does not report."""
    stripped = cell.strip()
    if stripped != cell and '"{}"'.format(cell.replace('"', '""')) in row_text:
        return cell
    return stripped


def _column_places(header: Header, column: str, id_column: str) -> dict[str, int]:
    """Returns the index of each column that is read."""
    named = {name: _normalize(name) for name in (column, id_column) if name}
    if id_column and named[id_column] not in header.headings:
        raise BadFile(f"no column is headed {id_column!r}", header.line)
    wanted = {name: name for name in sorted(COLUMNS.difference(named.values()))} | named
    for name, heading in wanted.items():
        if header.headings.count(heading) > 1:
            raise BadFile(f"two columns are headed {name!r}", header.line)
    return {name: header.headings.index(h) for name, h in wanted.items() if h in header.headings}


def _width_problem(cells: list[str], header: Header, prompt_place: int) -> str:
    """Says why a row does not fit, which is most often a prompt with an unquoted delimiter."""
    width = len(header.headings)
    while not header.headings[width - 1]:  # A spreadsheet pads the header to its widest row.
        width -= 1
    # Even an empty cell too many shows that others have moved, unless the prompt is the last.
    has_moved = len(cells) > len(header.headings) and prompt_place < width - 1
    if has_moved or any(cell.strip() for cell in cells[width:]):
        return (
            f"it has {len(cells)} cells under {width} headings; "
            f"put quotes around a cell that holds {header.delimiter!r}"
        )
    if len(cells) <= prompt_place:
        return f"it ends after {len(cells)} of the {width} columns, before its prompt"
    return ""


def _normalize(heading: str) -> str:
    return "_".join(heading.lower().replace("-", " ").split())
