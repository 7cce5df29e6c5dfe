"""Prints the usage of a period as a table, JSON or CSV."""

import contextlib
import sys
from datetime import UTC, datetime, timedelta

from laneway.cli.connect import call_admin
from laneway.cli.reports import print_json
from laneway.cli.table_file import row_writer
from laneway.cli.text import print_table
from laneway.core.durations import parse_duration
from laneway.core.errors import SetupError
from laneway.v1.admin_pb2 import GetUsageRequest

_COUNTS = ("requests", "errors", "prompt_tokens", "cached_tokens", "completion_tokens")
_DOLLARS = ("dollars", "hardware_dollars")


def show_usage(address: str, by: list[str], since: str, until: str, form: str) -> None:
    request = GetUsageRequest(group_by=by)
    for field, text in ((request.start_time, since), (request.end_time, until)):
        if text.strip():
            field.FromDatetime(_moment(text.strip()))
    headings = *by, *_COUNTS, *_DOLLARS
    rows = [
        [
            *(row.group[name] for name in by),
            *(getattr(row, name) for name in _COUNTS),
            *(round(getattr(row, name), 9) for name in _DOLLARS),
        ]
        for row in call_admin(address, "GetUsage", request).rows
    ]
    if form == "json":
        print_json([dict(zip(headings, row, strict=True)) for row in rows])
    elif form == "csv":
        write = row_writer(sys.stdout)
        for row in (headings, *rows):
            write(row)
    else:
        if len(rows) > 1:
            totals = map(sum, zip(*(row[len(by) :] for row in rows), strict=True))
            rows.append(["total", *[" "] * (len(by) - 1), *totals])
        cells = [list(map(_cell, row)) for row in rows]
        print_table(headings, cells, "Nothing was used in that period.", _COUNTS + _DOLLARS)


def _cell(value: str | float) -> str:
    if isinstance(value, str):
        return value or "-"
    return f"{value:,}" if isinstance(value, int) else f"${value:,.4f}"


def _moment(text: str) -> datetime:
    with contextlib.suppress(ValueError, OverflowError):
        return datetime.now(UTC) - timedelta(seconds=parse_duration(text))
    try:
        moment = datetime.fromisoformat(
            f"{text}-01" if len(text) == len("2026-01") else text.upper()
        )
        return moment.replace(tzinfo=moment.tzinfo or UTC).astimezone(UTC)
    except (ValueError, OverflowError):
        raise SetupError(
            f"{text!r} is not a time; write 2026-01, 2026-01-31, 2026-01-31T09:00 or 7d"
        ) from None
