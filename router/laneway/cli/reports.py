"""How `simulate` and `plan` give their findings: as a table, as JSON or as a plot."""

import importlib.util
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

import msgspec
from rich.table import Table

from laneway.core.errors import SetupError

T = TypeVar("T")


def side_by_side(columns: Mapping[str, Mapping[str, str]]) -> Table:
    """Builds a table from columns, each of which maps a row's label to its cell."""
    table = Table("")
    for heading in columns:
        table.add_column(heading, justify="right")
    for label in dict.fromkeys(label for cells in columns.values() for label in cells):
        table.add_row(label, *(cells.get(label, "-") for cells in columns.values()))
    return table


def print_json(report: object) -> None:
    print(msgspec.json.format(msgspec.json.encode(report)).decode())


def check_plot(path: Path | None) -> None:
    """Refuses a plot that cannot be written, before the simulation, which may be long."""
    if not path:
        return
    if not importlib.util.find_spec("matplotlib"):
        raise SetupError("--plot needs Laneway's `plot` extra, as in: pip install '.[plot]'")
    if not path.parent.is_dir():
        raise SetupError(f"cannot write {path}: there is no folder {path.parent}")
    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise SetupError(f"cannot write {path}: end its name with .png, .svg or .pdf")


@contextmanager
def writing_plot(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        raise SetupError(f"cannot write {path}: {error}") from None


def as_keys(by_label: Mapping[str, T]) -> dict[str, T]:
    """Turns labels into JSON keys, with underscores for spaces."""
    return {label.replace(" ", "_"): value for label, value in by_label.items()}
