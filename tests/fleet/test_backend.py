import pytest

from laneway.adapter import Adapter, BackendError, BackendSettings, Finish, Status
from laneway.fleet.backend import Backend


class Flaky(Adapter):
    outcome = "+"

    async def probe(self):
        if self.outcome == "-":
            raise BackendError("no")
        return Status(models={"m": None})

    async def generate(self, request, receiver):
        return Finish(["stop"])


@pytest.mark.parametrize(
    ("probes", "states"),
    [
        ("+", "U"),
        ("--+", "DDU"),
        ("+-+--+", "UUUUUU"),
        ("+---", "UUUD"),
        ("+---+-++", "UUUDDDDU"),
    ],
)
async def test_health_has_a_threshold_both_ways(probes, states):
    settings = BackendSettings(name="a", adapter="x")
    backend = Backend(settings, Flaky(settings), lambda _: None)
    seen = ""
    for backend.adapter.outcome in probes:
        await backend.probe()
        seen += "U" if backend.up else "D"
    assert seen == states
