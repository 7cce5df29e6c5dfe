"""A scenario's figures as a Markdown table."""

from statistics import median
from typing import NamedTuple

from benchmarks.routers.scenarios import Scenario

#: By gateway, the figures of each run.
Results = dict[str, list[dict[str, float]]]


class Measure(NamedTuple):
    key: str
    label: str
    higher_is_better: bool
    format: str = ",.0f"

    def spread(self, runs: list[dict[str, float]]) -> tuple[float, float, float]:
        """Returns the median, the least and the most."""
        values = [run[self.key] for run in runs]
        return median(values), min(values), max(values)


_LATENCY = (
    Measure("on_target", "On target, %", True, ".1f"),
    Measure("ttft_p50", "TTFT p50, ms", False),
    Measure("ttft_p99", "TTFT p99, ms", False),
    Measure("failed", "Failed calls", False),
)
_BULK = (
    Measure("bulk", "Bulk tokens a second", True),
    Measure("spend", "Provider spend, $ an hour", False, ".2f"),
)
_AGENTS = (
    Measure("turns", "Turns finished", True),
    Measure("cached", "Prompt tokens cached, %", True, ".1f"),
)
_LAG = Measure("lag", "The harness's own lag p99, ms", False)


def measures(scenario: Scenario) -> tuple[Measure, ...]:
    return _LATENCY + (_AGENTS if scenario.agents else _BULK)


def table(scenario: Scenario, results: Results) -> str:
    rows = [[scenario.title, *results], ["---"] * (1 + len(results))]
    for measure in (*measures(scenario), _LAG):
        rows.append([measure.label, *(_cell(measure, runs) for runs in results.values())])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def _cell(measure: Measure, runs: list[dict[str, float]]) -> str:
    middle, least, most = (format(value, measure.format) for value in measure.spread(runs))
    return middle if least == most else f"{middle} ({least} to {most})"
