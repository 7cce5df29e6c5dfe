import pytest

from benchmarks.routers.report import by_scenario, table
from benchmarks.routers.scenarios import AGENTS
from benchmarks.routers.score import Call, score
from laneway.tools.simulation.traffic import Arrival

CHAT, BULK = Arrival(0, 100, 3), Arrival(0, 90, 10, streaming=False)


@pytest.mark.parametrize(
    ("token_times", "outcome", "ended_at", "expected"),
    [
        ([0.1, 1.04, 1.09], "whole", 9, True),
        ([0.1, 0.2, 1.11], "whole", 9, False),
        ([0.1], "failed", 0.2, False),
        ([0.1], "open", 1.04, True),
        ([0.1], "open", 1.06, False),
        ([], "open", 0.5, False),
    ],
)
def test_a_call_is_on_target_if_no_token_is_late_or_lost(token_times, outcome, ended_at, expected):
    assert Call(CHAT, 0, "", token_times, outcome, ended_at).is_on_target(1) is expected


@pytest.mark.parametrize(
    ("text", "if_ended", "if_cut_off"),
    [
        (" w1 w2 w3", "whole", "open"),
        (" w1 w2", "failed", "open"),
        (" w1 w1 w2", "failed", "failed"),
        (" w1 w2 w3 w4", "failed", "failed"),
    ],
)
def test_a_reply_with_a_token_lost_or_repeated_has_failed(text, if_ended, if_cut_off):
    ended, cut_off = Call(CHAT, 0, text), Call(CHAT, 0, text)
    ended.end(1)
    cut_off.cut_off(1)
    assert (ended.outcome, cut_off.outcome) == (if_ended, if_cut_off)


def test_each_token_of_a_delta_is_timed():
    call = Call(CHAT, 0)
    for now, text in enumerate(["", " w1", " w2 w3"]):
        call.receive(text, now)
    assert call.token_times == [1, 2, 2]


def test_streams_count_by_when_they_were_sent_and_bulk_work_by_when_it_ended():
    calls = [
        Call(CHAT, 5, outcome="failed", ended_at=6),
        Call(CHAT, 19.9, token_times=[20.1] * 3, outcome="whole", ended_at=20.1),
        Call(CHAT, 15, outcome="open", ended_at=30),
        Call(BULK, 5, outcome="whole", ended_at=12),
        Call(BULK, 15, outcome="whole", ended_at=21),
        Call(BULK, 15, outcome="failed", ended_at=16),
    ]
    figures = score(calls, 1, 10, 20)
    assert (figures["on_target"], figures["ttft_p99"]) == (50, 15_000)
    assert (figures["bulk"], figures["failed"]) == (10, 1)


def test_a_call_that_is_held_since_the_warm_up_is_not_hidden():
    calls = [Call(CHAT, 2, ended_at=24), Call(CHAT, 3, outcome="failed", ended_at=18)]
    figures = score(calls, 1, 10, 20)
    assert (figures["ttft_max"], figures["failed"]) == (22_000, 1)


def test_a_cell_is_the_median_and_range_of_the_last_run_of_each_seed():
    run = score([], 1, 0, 1) | {"scenario": "agents", "gateway": "smg", "cached": 0, "idle_cpu": 0}
    records = [run | {"seed": seed, "turns": n} for seed, n in ((1, 1), (1, 5), (2, 9), (3, 6))]
    assert "| Turns finished | 6 (5 to 9) |" in table(AGENTS, by_scenario(records)["agents"])
