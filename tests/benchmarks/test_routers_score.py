import pytest

from benchmarks.routers.score import Call, on_target, score
from laneway.core.settings import LatencyClass
from laneway.simulation.traffic import Arrival

TARGET = LatencyClass.model_validate({"ttft": "1s", "tpot": "100ms"})
CHAT, BULK = Arrival(0, 100, 3), Arrival(0, 90, 10, streaming=False)


@pytest.mark.parametrize(
    ("token_times", "outcome", "ended_at", "expected"),
    [
        ([0.1, 1.05, 1.15], "whole", 9, True),
        ([0.1, 0.2, 1.25], "whole", 9, False),
        ([0.1], "failed", 0.2, False),
        ([0.1], "open", 1.05, True),
        ([0.1], "open", 1.15, False),
        ([], "open", 0.5, False),
    ],
)
def test_a_call_is_on_target_if_no_token_is_late_or_lost(token_times, outcome, ended_at, expected):
    assert on_target(Call(CHAT, 0, token_times, 0, outcome, ended_at), TARGET) is expected


def test_streams_count_by_when_they_were_sent_and_bulk_work_by_when_it_ended():
    calls = [
        Call(CHAT, 9, outcome="failed", ended_at=11),
        Call(CHAT, 19.9, [20.1] * 3, outcome="whole", ended_at=20.1),
        Call(CHAT, 15, outcome="open", ended_at=30),
        Call(BULK, 5, outcome="whole", ended_at=12),
        Call(BULK, 15, outcome="whole", ended_at=21),
        Call(BULK, 15, outcome="failed", ended_at=16),
    ]
    figures = score(calls, TARGET, 10, 20)
    assert (figures["on_target"], figures["ttft_p99"]) == (50, 15_000)
    assert (figures["bulk"], figures["failed"]) == (10, 1)
