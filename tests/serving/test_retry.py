"""The retry policy's decisions, on a clock that moves only when a test steps it."""

import pytest

from laneway.core.errors import (
    BackendError,
    ContextTooLong,
    InvalidRequest,
    Overloaded,
    SlowReader,
    Unreachable,
)
from laneway.core.events import Delta, Finish
from laneway.core.request import build_request
from laneway.scheduling.state.backend import Listing
from laneway.serving.retry import (
    HEDGES_IN_RESERVE,
    RETRIES_IN_RESERVE,
    CheckHealth,
    Retry,
    RetryLimits,
    RetryPolicy,
)
from tests.support.fleets import Bench
from tests.support.rig import HI


class Story(Bench):
    """One request at a time, from its first lease."""

    def begin(self, class_name="interactive", max_tokens=None, **fields):
        self.limits = getattr(self, "limits", None) or RetryLimits(self.config.failover)
        queued = self.queued(class_name, max_tokens=max_tokens, **fields)
        request = build_request("m", HI, None, max_tokens, {})
        self.policy = RetryPolicy(self.limits, request, queued, lambda: self.eligible(class_name))
        return self.run(queued)

    def run(self, queued):
        self.scheduler.submit(queued, self.now)
        (lease,) = self.decide()
        self.policy.started(lease)
        return lease

    def again(self):
        return self.run(self.policy.next_queued())

    def stream(self, lease, *words):
        self.answer(lease, len(words))
        self.policy.transcript.pass_on([Delta(word) for word in words])

    def breaks(self, lease, error=None):
        self.fail(lease, error := error or BackendError("it broke"))
        return self.policy.after_failure(lease, error, self.now)


def test_a_failed_request_tries_each_backend_once_and_ends_at_its_fourth_failure():
    story = Story("gpu-a gpu-b gpu-c gpu-d gpu-e")
    tried = [story.begin()]
    for _ in range(3):
        assert story.breaks(tried[-1]) == Retry()
        tried.append(story.again())
    assert len({lease.backend for lease in tried}) == 4
    with pytest.raises(BackendError, match=f"backend {tried[-1].backend} failed"):
        story.breaks(tried[-1])


def test_a_retry_keeps_the_requests_deadline():
    story = Story("gpu-a gpu-b")
    first = story.begin()
    story.now += 0.2
    story.breaks(first, Unreachable("refused"))
    assert story.again().queued.due_at == first.queued.due_at == 0.5


def test_a_retry_goes_back_if_the_others_would_refuse_it():
    story = Story("tpu gpu")
    story.breaks(story.begin())
    assert story.breaks(story.again(), Overloaded("no room", retry_after_s=100)) == Retry()
    assert story.again().backend == "tpu"


@pytest.mark.parametrize("error", [InvalidRequest("no such tool"), SlowReader("too slow")])
def test_what_is_not_the_backends_fault_is_not_retried(error):
    story = Story("gpu-a gpu-b")
    with pytest.raises(type(error)):
        story.breaks(story.begin(), error)


def test_with_no_budget_a_stream_may_only_leave_a_backend_that_is_down():
    story, error = Story("gpu-a gpu-b", failover={"retry_share": 0}), BackendError("it broke")
    lease = story.begin()
    assert isinstance(story.breaks(lease, error), CheckHealth)
    with pytest.raises(BackendError):
        story.policy.after_health_check(lease, error)
    story.scheduler.set_health(lease.backend, "its canary failed")
    assert story.policy.after_health_check(lease, error) == Retry()


@pytest.mark.parametrize("is_deployed_again", [True, False])
def test_with_no_budget_a_stream_may_leave_a_rank_that_is_gone(is_deployed_again):
    story, error = Story("gpu", failover={"retry_share": 0}), Unreachable("no such rank")
    scheduler, models = story.scheduler, {"m": Listing()}
    scheduler.deploy("gpu", models, ranks=2)
    scheduler.set_health("gpu", "", of_ranks=["it is warming up", ""])
    lease = story.begin()
    scheduler.set_health("gpu", "", of_ranks=["", ""])
    assert isinstance(story.breaks(lease, error), CheckHealth)
    if is_deployed_again:  # A large fleet is deployed again only after a delay.
        scheduler.deploy("gpu", models, ranks=1)
    scheduler.set_health("gpu", "", of_ranks=[""])
    assert story.policy.after_health_check(lease, error) == Retry()


def test_leaving_a_backend_that_is_down_does_not_use_the_budget():
    story = Story("tpu gpu")
    for _ in range(2 * RETRIES_IN_RESERVE):
        story.scheduler.set_health("tpu", "")
        story.scheduler.set_health("gpu", "it is starting")
        lease = story.begin()
        story.scheduler.set_health("gpu", "")
        story.scheduler.set_health("tpu", "its canary failed")
        assert story.breaks(lease) == Retry()


def test_with_no_budget_bulk_work_backs_off():
    story, error = Story("gpu", failover={"retry_share": 0}), BackendError("it broke")
    story.breaks(lease := story.begin("batch"), error)
    assert 0.5 <= story.policy.after_health_check(lease, error).after_s <= 1.5


def test_a_stream_goes_on_with_the_tokens_left_and_the_slack_that_it_had_earned():
    story = Story("tpu gpu")
    story.stream(lease := story.begin(max_tokens=50), *["a "] * 40)
    assert story.breaks(lease) == Retry()
    assert (story.policy.request.max_tokens, len(story.policy.request.reply_so_far)) == (10, 79)
    rest = story.again()
    assert (rest.backend, rest.queued.due_at) == ("gpu", pytest.approx(0.5 + 40 * 0.05))


def test_a_stream_that_has_all_its_tokens_just_ends():
    story = Story("tpu gpu")
    story.stream(lease := story.begin(max_tokens=2), "a", "b")
    step = story.breaks(lease)
    assert isinstance(step, Finish)
    assert (step.reasons, step.usage.completion_tokens) == (["length"], 2)


def test_a_hedge_is_due_only_after_the_prediction_and_goes_elsewhere_with_a_fresh_target():
    story = Story("tpu gpu")
    slow = story.begin()
    delay_s = story.policy.hedge_delay_s(slow)
    assert delay_s > slow.predicted_ttft_s
    story.now += delay_s
    hedge = story.run(story.policy.hedge(slow, story.now))
    assert (hedge.backend, hedge.queued.due_at) == ("gpu", story.now + 0.5)
    assert story.policy.hedge_delay_s(hedge) is None


@pytest.mark.parametrize("event", ["answer", "finish", "not_streamed"])
def test_there_is_no_hedge_once_no_first_token_is_awaited(event):
    story = Story("tpu gpu")
    lease = story.begin()
    if event == "not_streamed":
        story.scheduler.not_streamed(lease, story.now)
    else:
        getattr(story, event)(lease)
    assert story.policy.hedge(lease, story.now + 5) is None


@pytest.mark.parametrize(("first_token_s", "is_hedged"), [(0.1, True), (1.0, False)])
def test_no_hedge_is_paid_for_at_providers_that_are_slower_than_the_target(
    first_token_s, is_hedged
):
    story = Story("lpu-a lpu-b")
    for _ in range(5):
        lease = story.lease(only="lpu-a")
        story.now += first_token_s
        story.finish(story.answer(lease))
    slow = story.begin(only="lpu-a")
    assert bool(story.policy.hedge(slow, story.now + 2)) is is_hedged


def test_hedges_stop_when_their_budget_is_spent():
    story, hedged = Story("tpu gpu"), 0
    for _ in range(20):
        slow = story.begin()
        if queued := story.policy.hedge(slow, story.now):
            hedged += 1
            story.finish(story.answer(story.run(queued)))
        story.finish(story.answer(slow))
    assert hedged == HEDGES_IN_RESERVE


def test_a_refusal_that_does_not_name_the_length_is_not_taken_to_an_unknown_context():
    story = Story("tpu gpu", {"tpu": {"models": {"m": {"context_tokens": 200}}}})
    with pytest.raises(InvalidRequest):
        story.breaks(story.begin(), InvalidRequest("roles must alternate"))


@pytest.mark.parametrize(("first", "second"), [(None, 8000), (4000, None), (None, None)])
def test_a_prompt_that_is_too_long_tries_any_backend_that_may_be_larger(first, second):
    sizes = {"tpu": first, "gpu": second}
    story = Story(
        "tpu gpu", {n: {"models": {"m": {"context_tokens": s}}} for n, s in sizes.items()}
    )
    assert story.breaks(story.begin(), ContextTooLong("too long")) == Retry()
    lease = story.again()
    assert lease.backend == "gpu"
    with pytest.raises(ContextTooLong):
        story.breaks(lease, ContextTooLong("too long"))
