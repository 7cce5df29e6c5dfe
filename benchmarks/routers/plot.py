"""Draws a row of panels for each scenario, with a bar for each gateway."""

from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine

from benchmarks.routers.report import Measure, Results, measures
from benchmarks.routers.scenarios import SCENARIOS

_COLOURS = {"laneway": "#1b6ca8", "smg": "#e08a1e", "vllm-router": "#8a8f98"}


def draw(by_scenario: dict[str, Results], path: Path) -> None:
    figure = Figure(
        figsize=(16, 0.3 + 2.9 * len(by_scenario)), layout=ConstrainedLayoutEngine(wspace=0.08)
    )
    note = "Real vLLM on modelled GPUs. Bars are medians, and lines the range over the seeds."
    figure.supxlabel(note, x=0.005, ha="left", fontsize="small", color="#555")
    rows = figure.subfigures(len(by_scenario), squeeze=False, hspace=0.06)[:, 0]
    for row, (name, results) in zip(rows, by_scenario.items(), strict=True):
        shown = measures(SCENARIOS[name])
        row.suptitle(SCENARIOS[name].title, x=0.005, ha="left", fontweight="bold")
        for axes, measure in zip(row.subplots(1, len(shown)), shown, strict=True):
            _panel(axes, measure, results)
    figure.savefig(path, dpi=130)


def _panel(axes: Axes, measure: Measure, results: Results) -> None:
    for gateway, runs in results.items():
        middle, least, most = measure.spread(runs)
        bar = axes.bar(
            gateway, middle, yerr=[[middle - least], [most - middle]], color=_COLOURS[gateway]
        )
        axes.bar_label(bar, [format(middle, measure.format)], padding=2)
    better = "higher" if measure.higher_is_better else "lower"
    axes.set_title(f"{measure.label}\n({better} is better)", fontsize="medium")
    axes.set(ylim=(0, max(1, axes.get_ylim()[1] * 1.1)), yticks=[])
    axes.tick_params(length=0, labelsize="small")
    axes.spines[["top", "right", "left"]].set_visible(False)
