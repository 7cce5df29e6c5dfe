import itertools
import random

import pytest

from laneway.tools.planning.fleet_spec import FleetSpec
from laneway.tools.planning.search import find_cheapest
from laneway.tools.planning.trial import Trial

LARGEST = FleetSpec(6, 6, 3)
EVERY = [
    FleetSpec(*units) for units in itertools.product(range(7), range(7), range(4)) if any(units)
]


def market(seed):
    """Tokens cost more with more quota, and less with more owned units."""
    dice = random.Random(seed)
    rents = dice.randint(5, 20), dice.randint(5, 20), dice.choice((0, 3))
    speeds, needed = [dice.uniform(0.5, 2) for _ in rents], dice.uniform(1, 14)

    def rent(fleet):
        return sum(units * price for units, price in zip(fleet[:3], rents, strict=True))

    def evaluator(fleet, to_beat=0):
        speed = sum(units * each for units, each in zip(fleet[:3], speeds, strict=True))
        tokens = 30 * fleet.lpu / (1 + fleet.gpu + fleet.tpu)
        return Trial(fleet, () if speed >= needed else ("slow",), rent(fleet) + tokens)

    return rent, evaluator


@pytest.mark.parametrize("seed", range(20))
def test_the_search_agrees_with_brute_force_in_a_third_of_the_trials(seed):
    rent, evaluator = market(seed)
    search = find_cheapest(LARGEST, rent, evaluator, len(EVERY) // 3)
    costs = [trial.dollars_per_hour for trial in map(evaluator, EVERY) if not trial.misses]
    assert (search.best and search.best.dollars_per_hour) == min(costs, default=None)
    assert search.undecided == 0
    assert len({trial.fleet for trial in search.trials}) == len(search.trials)


def test_a_fleet_that_misses_says_nothing_of_one_with_fewer_kinds():
    def evaluator(fleet, to_beat):
        return Trial(fleet, () if fleet.tpu >= 3 and not fleet.gpu else ("slow",), sum(fleet))

    assert find_cheapest(LARGEST, sum, evaluator, 100).best.fleet == FleetSpec(tpu=3)


def test_a_search_that_runs_out_of_trials_counts_what_it_left():
    search = find_cheapest(LARGEST, *market(1), 2)
    assert len(search.trials) == 2
    assert search.undecided > 0


def test_known_trials_are_not_repeated():
    first = find_cheapest(LARGEST, *market(2), 100)
    assert find_cheapest(LARGEST, *market(2), 100, first.trials) == first
