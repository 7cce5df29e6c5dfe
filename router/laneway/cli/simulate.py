"""Builds a scenario from the command line, plays it through each policy, and reports."""

import time
from collections.abc import Mapping
from pathlib import Path

from rich.console import Console
from rich.table import Table

from laneway.cli.reports import as_keys, check_plot, print_json, side_by_side, writing_plot
from laneway.cli.traffic import Traffic
from laneway.config.schema import Config
from laneway.core.errors import SetupError
from laneway.policy.virtual_models import VirtualModels
from laneway.tools.simulation.catalog import device_models
from laneway.tools.simulation.run import POLICIES, Run, Scenario, warm_up_for
from laneway.tools.simulation.summary import Summary, summarize


def build_scenario(
    config: Config, traffic: Traffic, bulk: int, devices: Path | None, seed: int, model: str = ""
) -> Scenario:
    trace = traffic.arrivals(config.classes, seed)
    known = config.listed_models() | config.models.keys()
    find_virtual = VirtualModels(config.models).find
    for name in sorted({model, *(arrival.model for arrival in trace)} - known):
        if name and config.lists_every_model() and not find_virtual(name, False):
            raise SetupError(f"the trace has the model {name!r}, and the configuration does not")
    warm_up_s = warm_up_for(trace[-1].at)
    return Scenario(config, device_models(config, devices), trace, bulk, warm_up_s, seed, model)


def run_simulation(scenario: Scenario, as_json: bool, plot: Path | None) -> None:
    check_plot(plot)
    runs, speeds = {}, {}
    for name, policy in POLICIES.items():
        run = runs[name] = Run(scenario, policy)
        started_at = time.perf_counter()
        run.play()
        speeds[name] = run.clock.now / (time.perf_counter() - started_at)
    summaries = {name: summarize(run) for name, run in runs.items()}
    if as_json:
        report = {
            "emulated": True,
            "seconds": round(scenario.seconds, 1),
            "policies": as_keys(summaries),
        }
        print_json(report)
    else:
        console = Console(highlight=False, markup=False)
        console.print(_table(summaries))
        console.print(
            f"Emulated devices: {len(scenario.trace):,} requests in {scenario.seconds:.0f} s, "
            f"less {scenario.warm_up_s:.0f} s of warm-up. "
            f"Laneway ran at {speeds['laneway']:.0f} times real time."
        )
    if plot:
        from laneway.tools.simulation.plot import draw

        with writing_plot(plot):
            draw(runs, summaries, plot)


def _table(summaries: Mapping[str, Summary]) -> Table:
    columns: dict[str, dict[str, str]] = {}
    for policy, summary in summaries.items():
        cells = columns[policy] = {}
        for name, figures in summary.classes.items():
            cells[f"{name}: on target"] = f"{figures.on_target:.1%}"
            cells[f"{name}: finished"] = f"{figures.finished:.1%}"
            if any(
                name in each.classes and each.classes[name].cached for each in summaries.values()
            ):
                cells[f"{name}: requests"] = f"{figures.requests:,}"
                cells[f"{name}: prompts cached"] = f"{figures.cached:.1%}"
            if any(c.reloaded for each in summaries.values() for c in each.classes.values()):
                cells[f"{name}: prompts reloaded from the host"] = f"{figures.reloaded:.1%}"
            if len(figures.models) > 1:
                cells |= {f"{name}: by {model}": f"{n:,}" for model, n in figures.models.items()}
            cells |= {f"{name}: TTFT {p}": f"{ms:,} ms" for p, ms in figures.ttft_ms.items()}
        cells["bulk tokens per second"] = f"{summary.bulk_tokens_per_s:,}"
        if any(each.hedges or each.failovers for each in summaries.values()):
            cells["hedges, failovers"] = f"{summary.hedges:,}, {summary.failovers:,}"
        cells["providers, per hour"] = f"${summary.provider_dollars_per_hour:,.2f}"
        cells["whole fleet, per hour"] = f"${summary.total_dollars_per_hour:,.2f}"
    return side_by_side(columns)
