"""What is known of one request. Serving tells it each step, and observers only read it."""

from collections.abc import Sequence

from laneway.core.attempt import AttemptOutcome
from laneway.core.errors import Forbidden, GatewayError, InvalidRequest, OverBudget, Overloaded
from laneway.core.events import Route, Usage
from laneway.core.request import Request
from laneway.core.target import is_on_target
from laneway.policy.classify import Verdict
from laneway.scheduling.state.queued import Lease, QueuedRequest

MISS_CAUSES = ("queue", "first_token", "pace", "failover", "refused", "failed", "abandoned")
#: The caller's mistake, its tenant's budget or a policy ended it, which is no miss of a target.
EXCUSED = InvalidRequest, OverBudget, Forbidden

_NO_USAGE = Usage(0, 0)


class RequestRecord:
    #: How many requests it stands for. Those that are shed together share one record.
    count = 1
    model = class_reason = ""
    #: The name of the budget that it draws on, which is its tenant's unless its key has limits.
    account = ""
    #: The end user that it or its token names. It is for the usage ledger, and for no log.
    user = ""
    #: The virtual model that was asked for, and each model that it fell back from.
    requested_model = ""
    fallbacks: Sequence[tuple[str, GatewayError]] = ()
    verdict: Verdict | None = None
    features: frozenset[str] = frozenset()
    route = Route("", "", "", "")
    #: As it was first queued, by which its deadlines go, and most lately but for a hedge.
    queued: QueuedRequest | None = None
    latest_queued: QueuedRequest | None = None
    #: Those of all its attempts, and of the one that leads. None leads while it is queued.
    leases: Sequence[Lease] = ()
    lease: Lease | None = None
    queue_s = 0.0
    #: That of the whole reply, if the backend reported it.
    usage: Usage | None = None
    error: GatewayError | None = None
    #: It is this unless it finishes or fails.
    outcome = "cancelled"
    #: Why the gateway missed its target, if it did: one of `MISS_CAUSES`.
    miss = ""
    #: When each delta came that the caller had from attempts that then failed.
    earlier_arrivals: Sequence[float] = ()
    _is_finished = False

    def __init__(
        self,
        request_id: str,
        arrived_at: float,
        tenant: str = "",
        key_id: str = "",
        traceparent: str = "",
        logs_success: bool = True,
    ) -> None:
        """`traceparent` is the caller's W3C trace context, if it gave a well-formed one."""
        self.request_id, self.tenant, self.key_id = request_id, tenant, key_id
        self.arrived_at = self.ended_at = self._queued_at = arrived_at
        self.traceparent, self.logs_success = traceparent, logs_success

    @property
    def arrivals(self) -> Sequence[float]:
        own = self.lease.arrivals if self.lease else ()
        return [*self.earlier_arrivals, *own] if self.earlier_arrivals else own

    @property
    def ttft_s(self) -> float | None:
        arrivals = self.earlier_arrivals or (self.lease.arrivals if self.lease else ())
        return arrivals[0] - self.arrived_at if arrivals else None

    @property
    def dollars(self) -> float:
        """What all of its attempts cost."""
        dollars = 0.0
        for lease in self.leases:
            dollars += lease.result.dollars if lease.result else 0.0
        return dollars

    @property
    def speech_dollars(self) -> float | None:
        """What speech that has begun will cost in all, or None if it is priced by the token."""
        if not (self.lease and (size := self.lease.queued.audio)):
            return None
        price = self.lease.deployment.price
        own = price.audio_dollars(size, 0) if price.metered else 0.0
        return None if own is None else self.dollars + own

    @property
    def used(self) -> Usage:
        """Its tokens, each counted once however many attempts it took."""
        if self.usage:
            return self.usage
        results = (lease.result for lease in self.leases if lease.result)
        usages = (each.usage for each in results if each.outcome is not AttemptOutcome.PREEMPTED)
        return max(usages, key=lambda u: u.prompt_tokens + u.completion_tokens, default=_NO_USAGE)

    @property
    def tokens(self) -> int:
        return self.used.prompt_tokens + self.used.completion_tokens

    @property
    def has_streamed(self) -> bool:
        return bool(self.queued and self.queued.streaming and self.arrivals)

    def classified(self, verdict: Verdict) -> None:
        self.verdict, self.class_reason = verdict, verdict.reason
        self.route = Route("", "", verdict.latency_class, "")

    def requested(self, virtual_model: str) -> None:
        self.requested_model = virtual_model

    def resolved(self, request: Request) -> None:
        self.model, self.features = request.model, request.features

    def accepted(self, queued: QueuedRequest) -> None:
        self.queued = self.latest_queued = queued

    def resubmitted(self, queued: QueuedRequest) -> None:
        self.latest_queued = queued

    def fell_back(self, error: GatewayError, now: float) -> None:
        self.fallbacks = *self.fallbacks, (self.model, error.with_traceback(None))
        self.requeued(now)

    def granted(self, lease: Lease) -> None:
        self.leases = *self.leases, lease

    def started(self, route: Route, lease: Lease) -> None:
        self.route, self.lease = route, lease
        self.queue_s += lease.started_at - self._queued_at

    def took_lead(self, route: Route, lease: Lease) -> None:
        self.route = route
        self.lease = lease

    def requeued(self, now: float) -> None:
        if lease := self.lease:  # With none it was waiting already, and that wait goes on.
            if lease.queued.streaming:
                self.earlier_arrivals = [*self.earlier_arrivals, *lease.arrivals]
            self._queued_at, self.lease = now, None

    def finished(self, usage: Usage | None) -> None:
        self.usage, self._is_finished = usage, True

    def failed(self, error: GatewayError) -> None:
        self.error, self.outcome = error, error.outcome
        has_target = self.verdict and self.verdict.target.ttft_s
        if has_target and error.outcome in MISS_CAUSES and not isinstance(error, EXCUSED):
            self.miss = error.outcome

    def ended(self, now: float) -> None:
        """Judges it by its class's target. A caller's own tighter one is a wish, not a target."""
        self.ended_at, queued = now, self.queued
        if not self.lease:
            self.queue_s += self.queued_for_s(now)
        if queued and self._is_finished and not self.error:
            arrivals, pace_s = self.arrivals or [now], queued.latency_class.tpot_s
            kept = arrivals[-1] <= queued.due_at or is_on_target(
                arrivals, self.reply_tokens, queued.due_at, pace_s, queued.streaming
            )
            self.outcome, self.miss = (
                ("on_target", "") if kept else ("late", self._why_late(queued))
            )
        elif queued and not self.error and now > queued.due_at and not self.arrivals:
            self.miss = "abandoned" if not self.lease or self.lease.streamed else ""

    def queued_for_s(self, now: float) -> float:
        """Returns the length of its present wait in the queue, if it is there."""
        return now - self._queued_at if self.queued and not self.lease else 0.0

    def failover_kind(self, lease: Lease, error: GatewayError) -> str:
        if lease.queued.streaming and lease.arrivals:
            return "continuation"
        if isinstance(error, Overloaded):
            return "throttled"
        # A prompt that only needs a larger context is no fault of the backend's.
        return "" if isinstance(error, InvalidRequest) and not self.earlier_arrivals else "retry"

    def _why_late(self, queued: QueuedRequest) -> str:
        for lease in self.leases:
            error = lease.result and lease.result.error
            was_retried = lease is not self.lease and (lease.arrivals or not lease.queued.hedge)
            if error and was_retried and self.failover_kind(lease, error):
                return "failover"
        ttft_s = self.ttft_s or self.ended_at - self.arrived_at
        if self.arrived_at + ttft_s <= queued.due_at:
            return "pace"
        return "queue" if 2 * self.queue_s > ttft_s else "first_token"

    @property
    def reply_tokens(self) -> float:
        """The mean length of its choices."""
        tokens = self.usage.completion_tokens if self.usage else len(self.arrivals)
        return tokens / self.queued.choice_count if self.queued else tokens
