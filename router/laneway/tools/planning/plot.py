"""Draws a plan on one page, with its assumptions. It needs the `plot` extra."""

import textwrap
from pathlib import Path

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.patches import Patch

from laneway.tools.planning.planner import DISAGGREGATED, GPUS_ALONE, MIX, STATIC_SPLIT
from laneway.tools.planning.report import Report

_ITEMS = {
    "gpu": ("GPUs", "#1b6ca8"),
    "prefill": ("GPUs that prefill", "#6aa5d1"),
    "tpu": ("TPUs", "#2a8f7f"),
    "lpu": ("LPU quota", "#8a4b12"),
    "tokens": ("paid by the token", "#d17a0f"),
}
_TITLES = {
    MIX: "Laneway",
    GPUS_ALONE: "GPUs alone",
    STATIC_SPLIT: "Static split",
    DISAGGREGATED: "Prefill and decode",
}
_GREY, _RED = "#5b616b", "#c0392b"
_NOTE_COLUMNS, _NOTE_LINE_INCHES = 172, 0.175


@rc_context({"text.parse_math": False})  # Two dollar signs would start a formula.
def draw(report: Report, path: Path) -> None:
    notes = [
        line
        for text in (*report.warnings, *report.assumptions)
        for line in textwrap.wrap(text, _NOTE_COLUMNS, initial_indent="• ", subsequent_indent="   ")
    ]
    heights = (0.65, 3.3, len(notes) * _NOTE_LINE_INCHES + 0.2)
    figure = Figure(figsize=(11, sum(heights)), layout=ConstrainedLayoutEngine(w_pad=0.17))
    grid = figure.add_gridspec(3, 1, height_ratios=heights)
    top, middle, bottom = (figure.add_subfigure(grid[row]) for row in range(3))
    top.text(0.015, 0.5, report.headline(), size=15, weight="bold")
    top.text(
        0.015,
        0.08,
        "Emulated devices. Each bar is the cheapest fleet found that keeps the same targets.",
        size=10,
        color=_GREY,
    )
    _draw_costs(middle.subplots(), report)
    bottom.text(0.015, 0.95, "\n".join(notes), size=8.5, color=_GREY, va="top", linespacing=1.45)
    figure.savefig(path, dpi=130)


def _draw_costs(axes: Axes, report: Report) -> None:
    choices = [option.cheapest for option in report.options.values()]
    most = max((choice.dollars_per_hour for choice in choices if choice), default=0) or 1
    labels = []
    for row, (name, choice) in enumerate(zip(report.options, choices, strict=True)):
        labels.append(f"{_TITLES[name]}\n{choice.describe(chr(10)) if choice else ''}".strip())
        if not choice:
            axes.text(most / 100, row, "no fleet found", color=_RED, va="center")
            continue
        left = 0.0
        for item, dollars in choice.dollars_by_item.items():
            axes.barh(row, dollars, 0.52, left, color=_ITEMS[item][1], edgecolor="white")
            if dollars > most / 14:
                middle = left + dollars / 2
                axes.text(middle, row, f"${dollars:,.2f}", color="white", ha="center", va="center")
            left += dollars
        left += most / 70
        total = f"${choice.dollars_per_hour:,.2f}"
        saving = report.savings.get(name)
        axes.text(
            left, row - (0 if saving is None else 0.11), total, size=13, weight="bold", va="center"
        )
        if saving is not None:
            axes.text(left, row + 0.15, _comparison(saving), color=_GREY, va="center")
    bought = {item for choice in choices if choice for item in choice.dollars_by_item}
    keys = [
        Patch(color=colour, label=label)
        for item, (label, colour) in _ITEMS.items()
        if item in bought
    ]
    axes.legend(handles=keys, loc="lower left", bbox_to_anchor=(0, 1), ncols=5, frameon=False)
    axes.set_yticks(range(len(labels)), labels)
    axes.set(xlim=(0, most * 1.25), ylim=(len(labels) - 0.5, -0.45), xlabel="dollars per hour")
    axes.tick_params(axis="y", length=0, pad=8)
    axes.spines[["top", "right", "left"]].set_visible(False)
    axes.spines["bottom"].set_visible(any(choices))
    axes.xaxis.set_visible(any(choices))


def _comparison(saving: float) -> str:
    return f"Laneway saves {saving:.0%}" if saving >= 0 else f"Laneway costs {-saving:.0%} more"
