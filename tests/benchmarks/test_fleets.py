import pytest

from benchmarks import fleets


@pytest.mark.parametrize("case", fleets.CASES)
def test_every_case_can_be_played(case, monkeypatch):
    monkeypatch.setattr(fleets, "SECONDS", 5)
    monkeypatch.setattr(fleets, "WARM_UP_S", 0)
    assert fleets.play(*case, "laneway", seed=1).classes["interactive"].on_target > 0
