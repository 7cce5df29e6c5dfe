"""Queue wait and the cause of a late reply, on a clock that the test sets."""

import asyncio
import contextlib
import math

import pytest

from laneway.core.attempt import AttemptOutcome, AttemptResult
from laneway.core.errors import BackendError, Overloaded
from laneway.core.events import Route, Usage
from laneway.core.request import Request
from laneway.policy.classify import Verdict
from laneway.telemetry.metrics import Metrics
from laneway.telemetry.record import RequestRecord
from laneway.telemetry.request_metrics import RequestMetrics
from tests.support.fleets import Bench
from tests.support.rig import total

ROUTE = Route("gpu", "gpu", "interactive", "")


class Story:
    """One request, which arrives at 0 with a target of 10 s and then a token a second."""

    def __init__(self):
        self.now = 0.0
        self.bench = Bench("gpu", classes={"interactive": {"ttft": "10s", "tpot": "1s"}})
        self.metrics = Metrics()
        self.metrics.configure(self.bench.config)
        self.record = RequestRecord("id", 0.0)
        self.record.classified(
            Verdict("interactive", self.bench.config.classes["interactive"], "", frozenset())
        )
        self.record.resolved(Request(model="m"))
        self.record.accepted(self.bench.queued(tokens=1))

    def attempt(self, started_at, tokens_at):
        self.bench.now = started_at
        lease = self.bench.lease(tokens=1)
        self.bench.finish(lease)
        lease.queued, lease.predicted_ttft_s, lease.result = self.record.queued, 0.1, None
        lease.ended_at, lease.arrivals = math.inf, list(tokens_at)
        self.record.granted(lease)
        self.record.started(ROUTE, lease)

    def requeue(self, at, error=None):
        if error:
            self.record.lease.result = AttemptResult(AttemptOutcome.FAILED, Usage(0, 0), 0, error)
        self.record.requeued(at)

    @contextlib.contextmanager
    def told(self, error=None):
        yield
        self.record.failed(error) if error else self.record.finished(None)
        self.record.ended(self.now)
        RequestMetrics(self.metrics).request_ended(self.record)

    def metric(self, name, **labels):
        return total(
            b"".join(asyncio.run(self.metrics.render())).decode(),
            name,
            class_="interactive",
            **labels,
        )


@pytest.fixture
def story():
    return Story()


@pytest.mark.parametrize(
    ("started_at", "tokens_at", "streaming", "cause"),
    [
        (9, [10, 11], True, None),
        (9, [12, 13], True, "queue"),
        (1, [12, 13], True, "first_token"),
        (9, [10, 15], True, "pace"),
        (9, [12, 13], False, "queue"),
        (1, [12, 13], False, "first_token"),
        (1, [2, 15], False, "pace"),
        (9, [10.5, 11], False, None),
    ],
)
def test_a_late_reply_has_one_cause(story, started_at, tokens_at, streaming, cause):
    story.record.queued.streaming = streaming
    with story.told():
        story.attempt(started_at, tokens_at)
    late = story.metric("requests_total", outcome="late")
    assert story.metric("target_misses_total") == late == bool(cause)
    assert story.metric("target_misses_total", cause=cause) == late
    assert story.metric("queue_wait_seconds_sum") == started_at


@pytest.mark.parametrize(("token_at", "misses"), [(12, 1), (9, 0)])
def test_a_failover_is_the_cause_only_if_the_reply_is_late(story, token_at, misses):
    with story.told():
        story.attempt(1, [])
        story.requeue(5, BackendError("it died"))
        story.attempt(7, [token_at])
    assert story.metric("target_misses_total", cause="failover") == misses
    assert story.metric("target_misses_total") == misses
    assert story.metric("queue_wait_seconds_sum") == 1 + 2
    assert story.metric("queue_wait_seconds_count") == 1


def test_a_reload_while_it_waits_loses_none_of_the_wait(story):
    with story.told():
        story.requeue(10)
        story.attempt(11, [12])
    assert story.metric("queue_wait_seconds_sum") == 11
    assert story.metric("target_misses_total", cause="queue") == 1


def test_a_request_that_never_leaves_the_queue_still_has_its_wait_counted(story):
    with story.told(Overloaded("it waited too long")):
        story.now = 18
    assert story.metric("queue_wait_seconds_sum") == 18
    assert story.metric("target_misses_total", cause="refused") == 1
