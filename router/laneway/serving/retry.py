"""The policy for retries, hedges and continuation. It does no I/O, and is told the time."""

import math
import random
import re
from collections.abc import Callable
from dataclasses import dataclass

from msgspec.structs import replace

from laneway.config.sections import Failover
from laneway.core.errors import (
    BackendError,
    ContextTooLong,
    GatewayError,
    InvalidRequest,
    Overloaded,
    RunawayReply,
    Unavailable,
    Unreachable,
)
from laneway.core.events import Finish, Usage
from laneway.core.request import BYTES_A_TOKEN, Request
from laneway.core.weights import may_be_same_weights
from laneway.scheduling.state.backend import Deployment, Leg, Role
from laneway.scheduling.state.eligible import Eligible
from laneway.scheduling.state.queued import Lease, QueuedRequest
from laneway.serving.agent_transcript import AgentTranscript
from laneway.serving.hints import Hints
from laneway.serving.transcript import Transcript

# A request that crashes engines must not be carried to all of them.
MAX_FAILURES = 4
# A backend that cannot be reached is soon down, unless its canaries get through.
UNREACHABLE_WEIGHT = 0.1
BACKOFF_S = 1.0
RETRIES_IN_RESERVE, HEDGES_IN_RESERVE = 20, 10
# A first token is hedged once it is this much, and two margins, later than predicted.
HEDGE_GRACE_S = 0.1


class RetryBudget:
    """Limits extra attempts to a `share` of requests. At most `burst` can be saved up."""

    def __init__(self, burst: float) -> None:
        self._share = 0.0
        self._burst = self._saved = burst

    def configure(self, share: float) -> None:
        self._share = share

    def earn(self) -> None:
        self._saved = min(self._burst, self._saved + self._share)

    def available(self) -> bool:
        return self._saved >= 1 and self._share > 0

    def spend(self) -> bool:
        if spent := self.available():
            self._saved -= 1
        return spent


class RetryLimits:
    """The `failover` settings, and the budgets that each tenant's requests draw on."""

    def __init__(self, settings: Failover, jitter: random.Random | None = None) -> None:
        self._budgets: dict[str, tuple[RetryBudget, RetryBudget]] = {}
        self.jitter = jitter or random.Random()
        self.configure(settings)

    def configure(self, settings: Failover) -> None:
        self.settings = settings
        for retries, hedges in self._budgets.values():
            retries.configure(settings.retry_share)
            hedges.configure(settings.hedge_share)

    def of(self, tenant: str) -> tuple[RetryBudget, RetryBudget]:
        """Returns a tenant's budgets for retries and for hedges."""
        if tenant not in self._budgets:
            self._budgets[tenant] = RetryBudget(RETRIES_IN_RESERVE), RetryBudget(HEDGES_IN_RESERVE)
            self.configure(self.settings)
        return self._budgets[tenant]


@dataclass(frozen=True, slots=True)
class Retry:
    """Submit `next_queued` after this long."""

    after_s: float = 0.0


class CheckHealth:
    """Wait until the backend's health has been checked, then call `after_health_check`."""


class RetryPolicy:
    """Decides each further attempt of one request.

    `find_eligible` returns where the request may go at that moment, and `affordable` those of the
    deployments that its tenant can pay for. Each raises if there are none.
    """

    #: Why the request left its first backend. Empty until then.
    reason = ""
    #: Where the request has failed, from the earliest.
    _failed_on: tuple[Leg, ...] = ()
    #: The deployments that may be too small, each with whether it called the prompt too long.
    _too_small: tuple[tuple[Deployment, bool], ...] = ()
    _refused_by: tuple[str, ...] = ()
    #: Where the text that the caller has so far was written.
    _written_by: Deployment | None = None
    _failures = 0.0
    #: Set once a disaggregated attempt has failed. Retries then use a single engine if they can.
    _avoids_splits = False

    def __init__(
        self,
        limits: RetryLimits,
        request: Request,
        queued: QueuedRequest,
        find_eligible: Callable[[], Eligible],
        affordable: Callable[[QueuedRequest, Lease | None], Eligible] = lambda queued, _: (
            queued.eligible
        ),
        agent_mode: bool = False,
    ) -> None:
        #: What to send on the next attempt, and the scheduler's entry for the latest attempt.
        self.request = request
        self.queued = self._first = queued
        kind = AgentTranscript if agent_mode else Transcript
        #: What a streaming caller has been sent.
        self.transcript = kind(request) if queued.streaming else None
        may_need_limit = request.max_tokens is None and queued.eligible.has_prices
        self.hints = Hints() if agent_mode or request.tool_media or may_need_limit else None
        self._limits = limits
        self._find_eligible, self._affordable = find_eligible, affordable
        self._retries, self._hedges = limits.of(queued.tenant)
        self._retries.earn()

    def next_queued(self) -> QueuedRequest:
        """Returns the request for another attempt, or raises why there is nowhere to go."""
        eligible, retry = self._fitting(self._find_eligible(), self.request), bool(self._failed_on)
        queued = replace(self.queued, eligible=eligible, retry=retry)
        whole = self._affordable(queued, None)
        if not (eligible := self._avoiding_failures(whole)):
            raise Unavailable(
                "every backend that could serve the request was removed", retry_after_s=1
            )
        fallback = None if eligible is whole else whole
        self.queued = replace(queued, eligible=eligible, fallback=fallback)
        return self.queued

    def hedge_delay_s(self, lease: Lease) -> float | None:
        """Returns how long to wait for an attempt's first token before `hedge`, if at all."""
        queued = lease.queued
        if queued.hedge or not queued.latency_class.hedge or not queued.eligible.has_several_legs:
            return None
        self._hedges.earn()
        # Elsewhere its cached prefix is computed again, which is worth only as long a wait.
        speed, prediction = lease.speed, lease.candidate.prediction
        saving_s = max(0.0, speed.prefill_s(lease.prompt_tokens, 0) - prediction.prefill_s)
        return prediction.ttft_s + 2 * prediction.margin_s + HEDGE_GRACE_S + saving_s

    def hedge(self, slow: Lease, now: float) -> QueuedRequest | None:
        """Returns a request for an attempt beside one whose first token is overdue, if allowed."""
        if slow.arrivals or slow.result or not (slow.streamed and self._hedges.available()):
            return None
        queued = self.elsewhere(slow, now, hedge=True)
        queued.eligible = queued.eligible.only(lambda each: _may_be_fast_enough(each, slow))
        return queued if queued.eligible else None

    def started(self, lease: Lease) -> None:
        if lease.queued.hedge:
            self._hedges.spend()

    def has_failed_on(self, lease: Lease) -> bool:
        return lease.leg in self._failed_on

    def after_failure(
        self, lease: Lease, error: GatewayError, now: float
    ) -> Retry | CheckHealth | Finish:
        """Returns what follows a failed attempt, or raises the error that the caller should see.

        A `Finish` means that the caller already has all the tokens that it asked for.
        """
        transcript = self.transcript
        if not isinstance(error, BackendError | Overloaded | InvalidRequest):
            raise error
        if isinstance(error, RunawayReply):
            raise RunawayReply(f"backend {lease.backend} failed: {error.cause}")
        if self.hints and not lease.arrivals and self.hints.withdraw(lease, error):
            return Retry()
        is_first_failed_split = bool(lease.prefill and not (lease.arrivals or self._avoids_splits))
        self._avoids_splits |= is_first_failed_split
        if isinstance(error, InvalidRequest):
            # What a prefill engine refuses is not quite the request that the caller sent.
            may_be_valid = is_first_failed_split and lease.at_fault is not lease
            if may_be_valid and self._can_be_served_whole():
                return Retry()
            if not (transcript and transcript.tokens):
                return self._try_another(lease.at_fault, error)
            error = BackendError("it would not continue the reply", detail=error.detail)
        elif isinstance(error, Overloaded) and error.retry_after_s and not lease.arrivals:
            return Retry()  # The scheduler honours the pause.
        error.cause = f"backend {lease.at_fault.backend} failed: {error.cause}"
        leg = lease.leg.in_role(Role.WHOLE) if lease.arrivals else lease.at_fault.leg
        self._failed_on += (leg,)
        self._failures += UNREACHABLE_WEIGHT if isinstance(error, Unreachable) else 1
        if self._failures >= MAX_FAILURES:
            raise error
        if transcript and lease.arrivals:
            return self._continue(lease, transcript, error, now)
        return self._start_again(lease, error, now)

    def after_health_check(self, lease: Lease, error: GatewayError) -> Retry:
        """Decides a retry that the retry budget did not cover."""
        if self._is_out_of_service(lease):
            return Retry()
        if self.queued.latency_class.ttft_s is None:
            if self._retries.spend():
                return Retry()
        elif self.queued.streaming:
            raise error
        return Retry(BACKOFF_S * self._failures * self._limits.jitter.uniform(0.5, 1.5))

    def can_leave(self, lease: Lease, now: float) -> bool:
        """Whether the request would survive if this attempt were given up."""
        if self._failures + 1 >= MAX_FAILURES or (lease.arrivals and self._obstacle()):
            return False
        return self.elsewhere(lease, now).eligible.any_up()

    def elsewhere(self, lease: Lease, now: float, hedge: bool = False) -> QueuedRequest:
        """Returns a request for the rest of the reply, with a fresh target, on another endpoint."""
        first, request, tokens = self._first, self.request, 0
        if self.transcript and (lease.arrivals or self.transcript.tokens):
            request, tokens = self.transcript.rest(), self.transcript.carried(_tokens_sent(lease))
        target, prompt_bytes = first.latency_class, first.prompt_bytes + BYTES_A_TOKEN * tokens
        queued = replace(
            first,
            hedge=hedge,
            retry=True,
            waits_for_memory=False,
            fallback=None,
            max_tokens=first.max_tokens and max(1, first.max_tokens - tokens),
            arrived_at=now,
            prompt_bytes=prompt_bytes,
            wanted_ttft_s=target.ttft_s,
            # A stream that was ahead of its deadlines can afford to let others go first.
            due_at=max(
                now + target.ttft_for(prompt_bytes / BYTES_A_TOKEN),
                first.due_at + tokens * (target.tpot_s or 0),
            ),
            late=False,
        )
        try:
            others = self._find_eligible().without([_leg_to_leave(lease, hedge)])
            if self.transcript and lease.arrivals:
                others = _with_weights_of(lease.deployment, others)
            queued.eligible = self._fitting(others, request)
            eligible = self._affordable(queued, None if hedge or lease.result else lease)
        except GatewayError:
            eligible = Eligible()
        queued.eligible = self._avoiding_failures(eligible)
        return queued

    def _continue(
        self, lease: Lease, transcript: Transcript, error: GatewayError, now: float
    ) -> Retry | Finish:
        tokens, obstacle = _tokens_sent(lease), self._obstacle()
        if tokens >= (self.request.max_tokens or math.inf) and not obstacle:
            return Finish(["length"], Usage(lease.prompt_tokens, tokens))
        queued = self.elsewhere(lease, now)
        if obstacle or not queued.eligible.any_up():
            obstacle = obstacle or "no other backend that is up can continue it"
            cause = f"{error.cause}, and the reply cannot go on elsewhere, because {obstacle}"
            raise BackendError(cause, detail=error.detail)
        transcript.cut(tokens)
        self._written_by = self._written_by or lease.deployment
        self.queued, self.request = queued, transcript.rest()
        self.reason = f"the reply was continued here after {lease.backend} failed"
        return Retry()

    def _start_again(self, lease: Lease, error: GatewayError, now: float) -> Retry | CheckHealth:
        can_wait = self.queued.latency_class.ttft_s is None
        will_return = can_wait and isinstance(error, BackendError)
        self.reason = f"the request was retried after {lease.at_fault.backend} failed"
        if lease.prefill and not lease.arrivals:
            # The budget does not pay for this, or two engines that cannot pair would use it up.
            if self._can_be_served_whole():
                return Retry()
            will_return |= not isinstance(error, Unreachable)  # The next transfer may work.
        if not (will_return or self.elsewhere(lease.at_fault, now).eligible.any_up()):
            raise error
        if not can_wait and (self._is_out_of_service(lease.at_fault) or self._retries.spend()):
            return Retry()
        return CheckHealth()

    def _is_out_of_service(self, lease: Lease) -> bool:
        """Whether an attempt's endpoint is down or removed. Leaving one does not use the budget."""
        return (
            bool(lease.endpoint.down_reason)
            or lease.endpoint not in lease.deployment.backend.endpoints
            or lease.backend not in self._find_eligible().backend_names
        )

    def _can_be_served_whole(self) -> bool:
        return self._fitting(self._find_eligible(), self.request).unsplit().any_up()

    def _try_another(self, lease: Lease, error: InvalidRequest) -> Retry:
        """Moves on from a deployment that rejected a request, if another may well take it."""
        if isinstance(error, ContextTooLong):
            error.context_tokens = lease.deployment.context_tokens or lease.prompt_tokens - 1
            error.prompt_tokens = max(lease.prompt_tokens, error.context_tokens + 1)
        most_tokens = lease.queued.prompt_bytes + (lease.queued.max_tokens or 0)
        context_tokens = None if lease.queued.audio else lease.deployment.context_tokens
        may_not_fit = most_tokens >= (context_tokens or math.inf)
        # Providers differ in the values that they take for one parameter.
        words = {error.field, *re.findall(r"\w+", error.detail)}
        is_fussy = "hosted" in lease.deployment.tags and words & self.request.features
        if lease.arrivals or not (may_not_fit or is_fussy or isinstance(error, ContextTooLong)):
            raise error
        if is_fussy and not isinstance(error, ContextTooLong):
            self._refused_by += (lease.backend,)
        else:
            self._too_small += ((lease.deployment, isinstance(error, ContextTooLong)),)
        if not self._fitting(self._find_eligible(), self.request).any_up():
            raise error
        return Retry()

    def _fitting(self, eligible: Eligible, request: Request) -> Eligible:
        """Keeps the deployments that can continue the reply if need be, and may hold the prompt."""
        eligible = _with_weights_of(self._written_by, eligible)
        if request.reply_so_far:
            eligible = eligible.supporting(request.features)
        if refused_by := self._refused_by:
            eligible = eligible.only(lambda each: each.backend.name not in refused_by)
        if too_small := self._too_small:
            eligible = eligible.only(
                lambda each: all(_may_be_larger(each, *other) for other in too_small)
            )
        if request.audio:
            return eligible
        return eligible.with_context_for(self._first.sure_tokens, self._first.max_tokens or 0)

    def _avoiding_failures(self, eligible: Eligible) -> Eligible:
        """Leaves out the backends that have failed this request, if another is up.

        Failing that, it leaves out the ranks that failed, or at least the last of them. A backend
        that failed a prefill or a decode is left out only for that role.
        """
        if self._avoids_splits and (unsplit := eligible.unsplit()).any_up():
            eligible = unsplit
        if failed := self._failed_on:
            their_ranks = [each.in_role(leg.role) for leg in failed for each in leg.deployment.legs]
            for others in map(eligible.without, (their_ranks, failed, failed[-1:])):
                if others.any_up():
                    return others
        return eligible

    def _obstacle(self) -> str:
        if self.transcript is None:
            return ""
        if not self._limits.settings.continue_replies:
            return "`failover.continue_replies` is off"
        return self.transcript.obstacle()


def _may_be_fast_enough(deployment: Deployment, slow: Lease) -> bool:
    """Whether a hedge is worth paying for: not at a provider that is always slower than the target.

    A provider that has yet to answer is taken to be as slow as one that is being waited for.
    """
    if "hosted" not in deployment.tags or slow.queued.audio:
        return True
    speed, tokens = deployment.legs[0].endpoint.speeds[deployment.model], slow.prompt_tokens
    if not speed.samples and "hosted" in slow.deployment.tags:
        speed = slow.speed
    terms = speed.first_token_terms(tokens, speed.prefill_s(tokens, 0), 0)
    target_s = slow.queued.latency_class.ttft_for(tokens)
    return not speed.samples or speed.first_token_s(terms) <= target_s


def _leg_to_leave(lease: Lease, hedge: bool) -> Leg:
    """Returns a lease's endpoint, in every role unless it is a prefill's. A hedge leaves whichever
    engine of a split is being waited for."""
    if hedge and lease.prefill and not lease.prefill.result:
        return lease.prefill.leg
    return lease.leg if lease.leg.role is Role.PREFILL else lease.leg.in_role(Role.WHOLE)


def _with_weights_of(writer: Deployment | None, eligible: Eligible) -> Eligible:
    """Keeps the deployments that have the same weights as the one that began the reply."""
    if not writer:
        return eligible
    return eligible.only(
        lambda each: may_be_same_weights(writer.model, writer.own_name, each.own_name)
    )


def _tokens_sent(lease: Lease) -> int:
    return lease.deployment.tokens.in_deltas(len(lease.arrivals))


def _may_be_larger(other: Deployment, small: Deployment, said_so: bool) -> bool:
    if other.context_tokens and small.context_tokens:
        return other.context_tokens > small.context_tokens
    # The members of a pool are alike.
    return said_so and other.backend.settings.entry != small.backend.settings.entry
