"""The retry policy, run by the simulator against devices that fail."""

import pytest

from laneway.tools.simulation.routers import RoundRobin
from laneway.tools.simulation.summary import summarize
from laneway.tools.simulation.traffic import steady_chat
from tests.support.fleets import configure, played


def outage(kind, **options):
    devices = {"tpu": {"faults": [{"kind": kind, "at": "30s", "lasts": "15s"}]}}
    config = configure("tpu gpu", **options.pop("sections", {}))
    return played(config, steady_chat(3, 70, seed=1), devices=devices, **options)


@pytest.mark.parametrize("kind", ["crash", "hang"])
def test_every_stream_outlives_its_backend_which_is_then_used_again(kind):
    run = outage(kind)
    assert all(len(each.arrivals) == each.arrival.reply_tokens for each in run.requests)
    assert summarize(run).failovers > 0
    assert any(each.earlier_arrivals for each in run.requests)
    assert {each.backend for each in run.requests if 33 < each.arrived_at < 45} == {"gpu"}
    assert "tpu" in {each.backend for each in run.requests if each.arrived_at > 50}


def test_a_first_token_that_hangs_is_hedged_unless_hedges_are_off():
    hedged, plain = (
        summarize(outage("hang", sections={"failover": {"hedge_share": share}})) for share in (1, 0)
    )
    assert hedged.hedges > plain.hedges == 0
    assert (
        hedged.classes["interactive"].ttft_ms["p99"] < plain.classes["interactive"].ttft_ms["p99"]
    )


@pytest.mark.parametrize(
    "options", [{"policy": RoundRobin}, {"sections": {"failover": {"continue_replies": False}}}]
)
def test_without_continuation_a_crash_loses_streams(options):
    assert summarize(outage("crash", **options)).classes["interactive"].finished < 1
