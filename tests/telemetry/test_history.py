from types import SimpleNamespace

import pytest

from laneway.core.audio import AudioSize
from laneway.core.events import Route
from laneway.telemetry.history import KEPT_S, SLICE_S, WINDOW_S, History


class Bench:
    def __init__(self):
        self.now = 1000.0
        self.history = History(lambda: self.now)

    def end(self, class_name="interactive", outcome="on_target", backend="a", dollars=0, **fields):
        usual = {"ttft_s": 0.1, "tokens": 10, "queue_s": 0, "miss": "", "tenant": "t", "count": 1}
        known = {"route": Route(backend, "gpu", class_name, "why"), "outcome": outcome}
        queued = SimpleNamespace(streaming=False, audio=fields.get("audio"))
        record = SimpleNamespace(queued=queued, **known | usual | fields)
        lease, result = SimpleNamespace(backend=backend), SimpleNamespace(dollars=dollars)
        self.history.attempt_ended(record, lease, result)
        self.history.request_ended(record)


@pytest.fixture
def bench():
    return Bench()


def test_figures_add_up_over_slices(bench):
    for n in range(1, 101):
        bench.now += 0.1
        bench.end(ttft_s=n / 100, queue_s=n % 2, dollars=0.01, backend="ab"[n > 75])
    bench.end(outcome="refused", backend="", ttft_s=None, tokens=0, queue_s=0.5)
    recent = bench.history.view()
    figures = recent.classes["interactive"]
    assert figures.outcomes == {"on_target": 100, "refused": 1}
    assert (figures.ttft_p50_s, figures.ttft_p95_s) == pytest.approx((0.5, 0.95), rel=0.03)
    assert (figures.tokens, figures.mean_queue_s) == (1000, 0.5)
    assert {flow.backend: flow.requests for flow in recent.flows} == {"a": 75, "b": 25}
    assert recent.dollars == pytest.approx({"a": 0.75, "b": 0.25})
    assert recent.tenant_dollars == pytest.approx({"t": 1})


def test_a_slice_is_a_point_only_once_it_is_over(bench):
    bench.end()
    assert not bench.history.view().points
    bench.end()
    bench.now += SLICE_S
    (point,) = bench.history.view().points
    assert point.classes["interactive"].outcomes == {"on_target": 2}


def test_figures_age_out_though_no_request_comes(bench):
    bench.end()
    bench.now += WINDOW_S + SLICE_S
    recent = bench.history.view()
    assert (recent.classes, recent.flows, len(recent.points)) == ({}, [], 1)
    bench.now += KEPT_S
    assert not bench.history.view().points


def test_it_keeps_only_a_few_minutes(bench):
    bench.end("gone")
    for _ in range(3600):
        bench.now += 1
        bench.end()
    recent = bench.history.view()
    assert len(recent.points) == KEPT_S / SLICE_S
    assert list(recent.classes) == ["interactive"]


def test_a_long_recording_is_left_out_of_the_ttft(bench):
    bench.end(ttft_s=0.5, audio=AudioSize(5))
    bench.end(ttft_s=60, audio=AudioSize(600))
    assert bench.history.view().classes["interactive"].ttft_p95_s == pytest.approx(0.5, rel=0.03)
