"""Runs each fuzz target on its seeds, so that the targets keep up with the source."""

import pytest

from tests.fuzz.seeds import SEEDS


@pytest.mark.parametrize("target", SEEDS)
def test_a_fuzz_target_passes_on_its_seeds(target):
    for seed in SEEDS[target]:
        target(seed)
