"""A run's figures as a line, and a scenario's as a Markdown table."""

from statistics import median
from typing import Any, NamedTuple

from benchmarks.routers.scenarios import SCENARIOS, Scenario

#: A run's scenario, gateway, seed and figures.
Record = dict[str, Any]
#: By gateway, the figures of each run.
Results = dict[str, list[Record]]


class Measure(NamedTuple):
    key: str
    label: str
    higher_is_better: bool
    format: str = ",.0f"

    def spread(self, runs: list[Record]) -> tuple[float, float, float]:
        """Returns the median, the least and the most."""
        values = [run[self.key] for run in runs]
        return median(values), min(values), max(values)


_LATENCY = (
    Measure("on_target", "On target, %", True, ".1f"),
    Measure("ttft_p50", "TTFT p50, ms", False),
    Measure("ttft_p99", "TTFT p99, ms", False),
    Measure("ttft_max", "TTFT max, ms", False),
    Measure("failed", "Failed calls", False),
)
_BULK = Measure("bulk", "Bulk tokens per second", True)
_TURNS = Measure("turns", "Turns finished", True)
_CACHED = Measure("cached", "Prompt tokens cached, %", True, ".1f")
_IDLE_CPU = Measure("idle_cpu", "Host CPU idle, %", True)


def measures(scenario: Scenario) -> tuple[Measure, ...]:
    """Chat and bulk prompts share no prefix, so only agents have a share that is cached."""
    return (*_LATENCY, _TURNS, _CACHED) if scenario.agents else (*_LATENCY, _BULK)


def by_scenario(records: list[Record]) -> dict[str, Results]:
    """Groups the runs. A run that was repeated counts once, with its last figures."""
    results: dict[str, Results] = {}
    latest = {(each["scenario"], each["gateway"], each["seed"]): each for each in records}
    for (scenario, gateway, _), record in latest.items():
        results.setdefault(scenario, {}).setdefault(gateway, []).append(record)
    return results


def summary(record: Record) -> str:
    shown = (*measures(SCENARIOS[record["scenario"]]), _IDLE_CPU)
    figures = "; ".join(f"{each.label}: {_cell(each, [record])}" for each in shown)
    return f"{record['scenario']}, {record['gateway']}, seed {record['seed']}. {figures}"


def table(scenario: Scenario, results: Results) -> str:
    rows = [[scenario.title, *results], ["---"] * (1 + len(results))]
    for measure in (*measures(scenario), _IDLE_CPU):
        rows.append([measure.label, *(_cell(measure, runs) for runs in results.values())])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def _cell(measure: Measure, runs: list[Record]) -> str:
    middle, least, most = (format(value, measure.format) for value in measure.spread(runs))
    return middle if least == most else f"{middle} ({least} to {most})"
