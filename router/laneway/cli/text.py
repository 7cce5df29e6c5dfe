"""Formats text and tables for a terminal."""

import re
import time
from collections.abc import Collection, Sequence

from google.protobuf.timestamp_pb2 import Timestamp
from rich.console import Console
from rich.table import Column, Table

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def strip_controls(text: str) -> str:
    """Removes control characters but tab and newline, so that text cannot drive the terminal."""
    return _CONTROL_CHARACTERS.sub("", text)


def one_line(text: str) -> str:
    return " ".join(strip_controls(text).split())


def local_time(stamp: Timestamp) -> str:
    return (
        time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(stamp.seconds)) if stamp.seconds else ""
    )


def dollars(amount: float) -> str:
    """Shows cents, or more digits for an amount that would round to nothing."""
    return f"${amount:.4f}" if 0 < amount < 0.01 else f"${amount:,.2f}"


def print_table(
    headings: Sequence[str],
    rows: Sequence[Sequence[str]],
    if_empty: str,
    numbers: Collection[str] = (),
) -> None:
    """Prints a table so wide that no id is ever cut or folded."""
    columns = (Column(name, justify="right" if name in numbers else "left") for name in headings)
    table = Table(*columns, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*map(one_line, row))
    Console(markup=False, emoji=False, highlight=False, width=1000).print(
        table if rows else if_empty
    )


def sentence(clause: str) -> str:
    """Gives a clause its capital letter and its full stop."""
    return f"{clause[:1].upper()}{clause[1:]}." if clause else ""
