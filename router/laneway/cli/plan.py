"""Makes a plan from the command line, shows its progress, and reports."""

from collections import Counter
from pathlib import Path

from msgspec.structs import replace
from rich.console import Console
from rich.table import Table

from laneway.cli.reports import as_keys, check_plot, print_json, side_by_side, writing_plot
from laneway.cli.traffic import Traffic
from laneway.config.loading import load_file
from laneway.tools.planning.fleet_spec import FleetSpec, configure, kind_of
from laneway.tools.planning.planner import MIX, make_plan
from laneway.tools.planning.prices import PriceList
from laneway.tools.planning.report import Report, build_report
from laneway.tools.planning.workload import build_workload
from laneway.tools.simulation.catalog import device_models

# The generators draw from seeds just above the one given, so the second is far from the first.
SECOND_SEED_OFFSET = 1000


def run_plan(
    prices: Path,
    traffic: Traffic,
    devices: Path | None,
    seed: int,
    max_trials: int,
    as_json: bool,
    plot: Path | None,
) -> bool:
    """Makes and reports a plan, and returns whether a fleet was found."""
    check_plot(plot)
    price_list = load_file(prices, PriceList.model_validate)
    one_of_each = configure(FleetSpec(**dict.fromkeys(price_list.prices, 1)), price_list)
    models = device_models(one_of_each, devices)
    workloads = [
        build_workload(traffic.arrivals(price_list.classes, each), price_list, each)
        for each in (seed, seed + SECOND_SEED_OFFSET)
    ]
    trials: Counter[str] = Counter()
    with Console(stderr=True).status("") as status:

        def show(option: str, fleet: FleetSpec) -> None:
            trials[option] += 1
            status.update(f"{option}, trial {trials[option]}: {fleet}")

        by_kind = {kind_of(backend): models[backend.name] for backend in one_of_each.backends}
        plan = make_plan(price_list, by_kind, workloads, max_trials, show)
    report = build_report(plan, str(traffic))
    if as_json:
        print_json(
            replace(report, options=as_keys(report.options), savings=as_keys(report.savings))
        )
    else:
        _print(report)
    if plot:
        from laneway.tools.planning.plot import draw

        with writing_plot(plot):
            draw(report, plot)
    return report.options[MIX].cheapest is not None


def _print(report: Report) -> None:
    console = Console(highlight=False, markup=False, emoji=False)
    console.print(f"{report.headline()} (emulated).", style="bold")
    console.print(_table(report))
    for line in report.warnings:
        console.print(line, style="yellow")
    console.print("Assumptions", style="bold")
    notes = Table.grid(padding=(0, 1))
    for line in report.assumptions:
        notes.add_row("-", line)
    console.print(notes)


def _table(report: Report) -> Table:
    columns: dict[str, dict[str, str]] = {}
    for name, option in report.options.items():
        cells = columns[name] = {"units": "none found"}
        if choice := option.cheapest:
            cells["units"] = choice.describe("\n")
            cells["cost per hour"] = f"${choice.dollars_per_hour:,.2f}"
            cells["Laneway saves"] = (
                f"{report.savings[name]:.1%}" if name in report.savings else "-"
            )
            cells |= {f"{c}: on target": f"{share:.1%}" for c, share in choice.on_target.items()}
            cells["bulk tokens per second"] = f"{choice.bulk_tokens_per_s:,}"
    table = side_by_side(columns)
    table.add_row("fleets tried", *(str(len(option.tried)) for option in report.options.values()))
    return table
