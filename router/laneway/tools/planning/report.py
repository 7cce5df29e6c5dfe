"""A plan's figures, as the table, the plot and the JSON all give them."""

from collections import Counter
from collections.abc import Mapping

from msgspec import Struct

from laneway.tools.planning.assumptions import find_warnings, state_assumptions
from laneway.tools.planning.fleet_spec import FleetSpec
from laneway.tools.planning.planner import MIX, Plan
from laneway.tools.planning.search import Search


class Choice(Struct):
    #: Units by kind for each pool: `all`, or `live` and `bulk`.
    pools: dict[str, dict[str, int]]
    dollars_per_hour: float
    #: The hourly price of each kind's units, and `tokens` for all that is paid by the token.
    dollars_by_item: dict[str, float]
    on_target: dict[str, float]
    bulk_tokens_per_s: int

    def describe(self, separator: str) -> str:
        return separator.join(
            f"{FleetSpec(**units)}{'' if pool == 'all' else f' for {pool}'}"
            for pool, units in self.pools.items()
        )


class Tried(Struct):
    pool: str
    units: dict[str, int]
    dollars_per_hour: float
    misses: tuple[str, ...]


class Option(Struct):
    #: None if no fleet that was tried keeps the targets.
    cheapest: Choice | None
    tried: list[Tried]
    undecided: int


class Report(Struct):
    emulated: bool
    options: dict[str, Option]
    #: As a share of each baseline's cost; negative where the baseline is cheaper.
    savings: dict[str, float]
    warnings: list[str]
    assumptions: list[str]

    def headline(self) -> str:
        if not (choice := self.options[MIX].cheapest):
            return "No fleet that was tried keeps the targets under Laneway"
        cost = f"${choice.dollars_per_hour:,.2f} per hour"
        return f"Cheapest fleet found for Laneway: {choice.describe('')}, at {cost}"


def build_report(plan: Plan, source: str) -> Report:
    options = {
        name: Option(
            _choice(plan, pools),
            [
                Tried(pool, trial.fleet.units, trial.dollars_per_hour, trial.misses)
                for pool, search in pools.items()
                for trial in search.trials
            ],
            sum(search.undecided for search in pools.values()),
        )
        for name, pools in plan.options.items()
    }
    ours = options[MIX].cheapest
    savings = {
        name: round(1 - ours.dollars_per_hour / theirs.dollars_per_hour, 4)
        for name, option in options.items()
        if name != MIX and ours and (theirs := option.cheapest) and theirs.dollars_per_hour
    }
    return Report(True, options, savings, find_warnings(plan), state_assumptions(plan, source))


def _choice(plan: Plan, pools: Mapping[str, Search]) -> Choice | None:
    best = {pool: trial for pool, search in pools.items() if (trial := search.best)}
    if len(best) < len(pools):
        return None
    units = sum((Counter(trial.fleet.units) for trial in best.values()), Counter[str]())
    dollars = round(sum(trial.dollars_per_hour for trial in best.values()), 2)
    items = {kind: unit.per_hour * units[kind] for kind, unit in plan.price_list.prices.items()}
    items["tokens"] = dollars - sum(items.values())
    return Choice(
        {pool: trial.fleet.units for pool, trial in best.items()},
        dollars,
        {item: round(cost, 2) for item, cost in items.items() if cost >= 0.01},
        {name: share for trial in best.values() for name, share in trial.on_target.items()},
        sum(trial.bulk_tokens_per_s for trial in best.values()),
    )
