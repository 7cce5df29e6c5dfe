"""Finds the cheapest fleet in few trials. It does not know how a trial is made."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from laneway.tools.planning.fleet_spec import FleetSpec
from laneway.tools.planning.trial import Trial

# The next trial is chosen from an even sample of this many fleets, so that choosing stays cheap.
_SAMPLE = 200


@dataclass(frozen=True)
class Search:
    trials: Sequence[Trial]
    #: Fleets that might still have been cheaper when the trials ran out.
    undecided: int

    @property
    def best(self) -> Trial | None:
        return _cheapest(self.trials)


def find_cheapest(
    largest: FleetSpec,
    rent: Callable[[FleetSpec], float],
    evaluator: Callable[[FleetSpec, float], Trial],
    max_trials: int,
    known: Sequence[Trial] = (),
) -> Search:
    """Searches for the cheapest fleet that keeps the targets.

    `evaluator` gets a fleet and the cost to beat. `known` trials are free.
    """
    every = itertools.starmap(FleetSpec, itertools.product(*(range(most + 1) for most in largest)))
    # Prefill units are there only in a search that is for them, and never alone.
    wanted = (each for each in every if (each.gpu and each.prefill) or not largest.prefill)
    rents = {fleet: round(rent(fleet), 2) for fleet in wanted if any(fleet)}
    candidates = sorted(rents, key=lambda fleet: (rents[fleet], sum(fleet)))
    trials, latest = list(known), known
    while True:
        best = _cheapest(trials)
        to_beat = best.dollars_per_hour if best else math.inf
        candidates = [
            fleet
            for fleet in candidates
            if rents[fleet] < to_beat and not any(_settles(trial, fleet) for trial in latest)
        ]
        if not candidates or len(trials) - len(known) >= max_trials:
            return Search(trials, len(candidates))
        for_tokens = to_beat - rents[best.fleet] if best else 0
        latest = [evaluator(_most_informative(candidates, rents, for_tokens), to_beat)]
        trials += latest


def _cheapest(trials: Sequence[Trial]) -> Trial | None:
    """Returns the cheapest passing trial. Of equals, only the first was run on every seed."""
    kept = (trial for trial in trials if not trial.misses)
    return min(kept, key=lambda trial: trial.dollars_per_hour, default=None)


def _settles(trial: Trial, fleet: FleetSpec) -> bool:
    """Whether a trial rules a fleet out, as smaller than a failure or a pass plus more quota."""
    return fleet.is_within(trial.fleet) if trial.misses else _adds_only_quota(fleet, trial.fleet)


def _adds_only_quota(fleet: FleetSpec, base: FleetSpec) -> bool:
    return fleet._replace(lpu=base.lpu) == base and base.is_within(fleet)


def _most_informative(
    candidates: Sequence[FleetSpec], rents: Mapping[FleetSpec, float], for_tokens: float
) -> FleetSpec:
    """Bisects: picks the fleet that rules out the most others, whether it misses or not.

    `for_tokens` is a guess at what a fleet with quota will spend beyond its rent.
    """
    sample = candidates[:: math.ceil(len(candidates) / _SAMPLE)]

    def worth(tried: FleetSpec) -> int:
        dollars = rents[tried] + (for_tokens if tried.lpu else 0)
        if_missed = sum(fleet.is_within(tried) for fleet in sample)
        if_kept = sum(rents[f] >= dollars or _adds_only_quota(f, tried) for f in sample)
        return if_missed * if_kept

    return max(sample, key=worth)
