"""Queue wait and the cause of a late reply, on a clock that the test sets."""

import asyncio
from types import SimpleNamespace

import pytest

from laneway.config.schema import Config
from laneway.core.errors import BackendError, Overloaded
from laneway.core.events import Route
from laneway.core.lane import Lane
from laneway.scheduling.ticket import Lease, Ticket
from laneway.telemetry.metrics import Metrics
from laneway.telemetry.record import Record, Recorder
from tests.support.rig import total

CONFIG = {
    "backends": [{"name": "a", "adapter": "vllm", "url": "http://127.0.0.1:1", "models": ["m"]}],
    "classes": {"interactive": {"ttft": "10s", "tpot": "1s"}},
}
ROUTE = Route("a", "gpu", "interactive", "")


class Story:
    """One request, which arrives at 0 with a target of 10 s and then a token a second."""

    def __init__(self):
        self.now = 0.0
        self.metrics, config = Metrics(), Config.model_validate(CONFIG)
        self.metrics.configure(config)
        self.record = Record(Recorder(self.metrics, None, None, []), "id", 0.0)
        self.record.classified("interactive")
        self.record.model = "m"
        self.record.ticket = Ticket(
            class_name="interactive",
            latency_class=config.classes["interactive"],
            lane=Lane(("a",)),
            arrived_at=0.0,
            prompt_bytes=4,
        )

    def attempt(self, started_at, tokens_at):
        lease = Lease(self.record.ticket, "a", "", started_at, 1, 1, 0.1, list(tokens_at))
        self.record.started(ROUTE, lease)
        if tokens_at:
            self.record.first_token(ROUTE, lease)

    def requeue(self, at, error=None):
        self.now = at
        self.record.gave_up(error)

    def metric(self, name, **labels):
        return total(
            asyncio.run(self.metrics.render()).decode(), name, class_="interactive", **labels
        )


@pytest.fixture
def story(monkeypatch):
    story = Story()
    clock = SimpleNamespace(monotonic=lambda: story.now)
    monkeypatch.setattr("laneway.telemetry.record.time", clock)
    return story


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
    story.record.ticket.streaming = streaming
    with story.record:
        story.attempt(started_at, tokens_at)
    late = story.metric("requests_total", outcome="late")
    assert story.metric("target_misses_total") == late == bool(cause)
    assert story.metric("target_misses_total", cause=cause) == late
    assert story.metric("queue_wait_seconds_sum") == started_at


@pytest.mark.parametrize(("token_at", "misses"), [(12, 1), (9, 0)])
def test_a_failover_is_the_cause_only_if_the_reply_is_late(story, token_at, misses):
    with story.record:
        story.attempt(1, [])
        story.requeue(5, BackendError("it died"))
        story.attempt(7, [token_at])
    assert story.metric("target_misses_total", cause="failover") == misses
    assert story.metric("target_misses_total") == misses
    assert story.metric("queue_wait_seconds_sum") == 1 + 2
    assert story.metric("queue_wait_seconds_count") == 1


def test_a_reload_while_it_waits_loses_none_of_the_wait(story):
    with story.record:
        story.requeue(10)
        story.attempt(11, [12])
    assert story.metric("queue_wait_seconds_sum") == 11
    assert story.metric("target_misses_total", cause="queue") == 1


def test_a_request_that_never_leaves_the_queue_still_has_its_wait_counted(story):
    story.now = 18
    with pytest.raises(Overloaded), story.record:
        raise Overloaded("it waited too long")
    assert story.metric("queue_wait_seconds_sum") == 18
    assert story.metric("target_misses_total", cause="refused") == 1
