"""Draws runs side by side. It needs the `plot` extra."""

from collections.abc import Mapping
from pathlib import Path

from matplotlib.figure import Figure

from laneway.tools.simulation.run import Run
from laneway.tools.simulation.summary import Summary, measured, ttft_s

_COLOURS = ("#1b6ca8", "#e08a1e", "#8a8f98")


def draw(runs: Mapping[str, Run], summaries: Mapping[str, Summary], path: Path) -> None:
    """Shows the most urgent class that has traffic."""
    classes = next(iter(runs.values())).scenario.config.classes
    present = {name for summary in summaries.values() for name in summary.classes}
    urgent = max(present, key=lambda name: classes[name].priority, default="")
    figure = Figure(figsize=(11, 3.4), layout="constrained")
    figure.suptitle("Emulated devices", x=0.005, ha="left", fontsize="small", color="#555")
    curve, share, bulk = figure.subplots(1, 3, width_ratios=(2, 1, 1))

    for (policy, run), colour in zip(runs.items(), _COLOURS, strict=False):
        requests = [request for request in measured(run) if request.verdict.latency_class == urgent]
        times = sorted(ttft_s(request) for request in requests if request.outcome == "finished")
        curve.plot(
            times,
            [100 * n / len(requests) for n in range(1, len(times) + 1)],
            color=colour,
            label=policy,
        )
        summary = summaries[policy]
        on_target = 100 * summary.classes[urgent].on_target if urgent in summary.classes else 0
        label = policy.replace(" ", "\n")
        share.bar_label(share.bar(label, on_target, color=colour), fmt="%.1f")
        bulk.bar_label(bulk.bar(label, summary.bulk_tokens_per_s, color=colour), fmt="{:,.0f}")
    if urgent:
        curve.axvline(classes[urgent].ttft_s, color="#c0392b", linestyle="--", label="target")
    curve.set(
        title=f"TTFT of {urgent} requests", xscale="log", xlabel="seconds", ylabel="% at or under"
    )
    curve.xaxis.set_major_formatter("{x:g}")
    curve.legend(frameon=False)
    share.set(title="% on target", ylim=(0, 110))
    bulk.set(title="Bulk tokens per second")
    bulk.margins(y=0.1)
    for axes in (curve, share, bulk):
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=130)
