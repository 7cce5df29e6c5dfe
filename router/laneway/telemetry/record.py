"""What is known of one request. However it ends, this yields one count and one log line."""

import asyncio
import logging
import time
from collections.abc import Callable, Sequence
from types import TracebackType
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from laneway.core.errors import Forbidden, GatewayError, InvalidRequest, OverBudget, Overloaded
from laneway.core.events import Route, Usage
from laneway.core.settings import Price, entry_of
from laneway.core.target import is_on_target
from laneway.scheduling.ticket import Lease, Ticket
from laneway.telemetry.logs import describe_crash
from laneway.telemetry.metrics import Metrics
from laneway.telemetry.request_log import RequestLog

if TYPE_CHECKING:
    from opentelemetry.trace import Span

    from laneway.telemetry.tracing import Tracer

log = logging.getLogger(__name__)


class Recorder(NamedTuple):
    """Where records go."""

    metrics: Metrics
    request_log: RequestLog | None
    tracer: "Tracer | None"
    #: Each is called with every record that has ended, and its outcome. Keep them quick.
    listeners: list[Callable[["Record", str], None]]


class Record:
    def __init__(self, recorder: Recorder, request_id: str, arrived_at: float) -> None:
        self.request_id = request_id
        self.arrived_at = arrived_at
        self.tenant = ""
        self.model = ""
        self.ticket: Ticket | None = None
        self.usage: Usage | None = None
        self.queue_s = 0.0
        self.logs_success = True
        #: The caller's W3C trace context, if it gave a well-formed one.
        self.traceparent = ""
        #: What its attempts cost, and the tokens of the last.
        self.dollars = self.tokens = 0.0
        self._metrics, self._request_log, self._tracer, self._listeners = recorder
        self._spans: dict[Lease | None, Span] = {}
        self._failed_over = False
        self._used_tokens = 0.0, 0.0
        self.route = Route("", "", "", "")
        self._lease: Lease | None = None
        self._earlier: Sequence[float] = ()
        self._waiting_since = arrived_at

    @property
    def ttft_s(self) -> float | None:
        arrivals = self._earlier or (self._lease.arrivals if self._lease else ())
        return arrivals[0] - self.arrived_at if arrivals else None

    def classified(self, class_name: str) -> None:
        self.route = Route("", "", class_name, "")

    def started(self, route: Route, lease: Lease) -> None:
        self.route, self._lease = route, lease
        self.queue_s += lease.started_at - self._waiting_since

    def sending(self, lease: Lease) -> str:
        """Returns the trace context for the backend."""
        if not self._tracer:
            return self.traceparent
        self._spans[lease], traceparent = self._tracer.attempt(self._spans[None])
        return traceparent

    def attempted(
        self, route: Route, lease: Lease, price: Price, hedge: bool, failed: bool
    ) -> None:
        """However the attempt ended, once its lease is closed."""
        metrics, series = self._metrics, self._metrics.of(route, self.model)
        prompt_tokens, completion_tokens = lease.used_tokens
        series.prompt_tokens.inc(round(prompt_tokens))
        series.completion_tokens.inc(round(completion_tokens))
        if lease.usage and lease.usage.cached_tokens > 0:
            series.cached_tokens.inc(lease.usage.cached_tokens)
        if dollars := price.dollars(prompt_tokens, completion_tokens):
            self.dollars += dollars
            series.spend.inc(dollars)
            if self.tenant:  # Here, since a hedge that loses can outlive its request.
                metrics.of_tenant(self.tenant).spend.inc(dollars)
        if lease is self._lease and not lease.preempted:
            self.tokens, self._used_tokens = prompt_tokens + completion_tokens, lease.used_tokens
        if lease.spilled:
            metrics.spills.labels(route.latency_class, entry_of(route.backend)).inc()
        if lease.preempted:
            metrics.preemptions.labels(route.latency_class, entry_of(route.backend)).inc()
        if hedge:
            metrics.hedges.labels(
                route.latency_class, "won" if lease is self._lease else "lost"
            ).inc()
        if self._tracer and (span := self._spans.pop(lease, None)):
            fields = {"backend": route.backend, "reason": route.reason, "hedge": hedge}
            self._tracer.end(span, fields | {"preempted": lease.preempted}, failed)

    def first_token(self, route: Route, lease: Lease) -> None:
        """Of an attempt, which may be a hedge or a continuation."""
        self.route, self._lease = route, lease
        # A call that is not streamed may yet start again, so its sample waits for its end.
        if lease.ticket.streaming and not self._earlier:
            self._observe_ttft()

    def gave_up(self, error: GatewayError | None) -> None:
        """The attempt is over, and the request is back in the queue."""
        if lease := self._lease:  # With none it was waiting already, and that wait goes on.
            if error and (kind := self._failover_kind(lease, error)):
                self._failed_over = True
                self._metrics.failovers.labels(entry_of(lease.backend), kind).inc()
            if lease.ticket.streaming:
                self._earlier = [*self._earlier, *lease.arrivals]
            self._waiting_since, self._lease = time.monotonic(), None
        if error:
            fields = {"request_id": self.request_id, "backend": self.route.backend}
            log.warning("retrying", extra=fields | {"cause": error.cause})

    def __enter__(self) -> Self:
        if self._tracer:
            self._spans[None] = self._tracer.request(self.traceparent)
        return self

    def __exit__(self, _: object, error: BaseException | None, __: TracebackType | None) -> None:
        """Turns an unexpected exception into a `GatewayError` that gives the request's id."""
        if self.ticket and not self.ticket.streaming:
            self._observe_ttft()
        if error is None and self._lease:
            self._report(self._judge(self._lease), {})
        elif isinstance(error, GatewayError):
            # A caller's mistake is described in its own words, which stay out of logs.
            cause = {} if error.outcome == "invalid" else {"cause": error.cause}
            is_excused = isinstance(error, InvalidRequest | OverBudget | Forbidden)
            self._report(error.outcome, {"error": error.code, **cause}, is_excused)
        elif isinstance(error, asyncio.CancelledError | GeneratorExit):
            self._report("cancelled", {})
        elif isinstance(error, Exception):
            self._report("failed", {"error": GatewayError.code, **describe_crash(error)})
            raise GatewayError(
                f"internal error; see request {self.request_id} in the log"
            ) from error

    def _failover_kind(self, lease: Lease, error: GatewayError) -> str:
        if lease.ticket.streaming and lease.arrivals:
            return "continuation"
        if isinstance(error, Overloaded):
            return "throttled"
        # A prompt that only needs a larger context is no fault of the backend's.
        return "" if isinstance(error, InvalidRequest) and not self._earlier else "retry"

    def _observe_ttft(self) -> None:
        if (ttft_s := self.ttft_s) is not None:
            self._metrics.of(self.route, self.model).ttft.observe(ttft_s)

    def _judge(self, lease: Lease) -> str:
        """Against the class's target. A caller's own tighter one is a wish, not a promise."""
        ticket, usage = self.ticket or lease.ticket, self.usage
        arrivals = [*self._earlier, *lease.arrivals] if self._earlier else lease.arrivals
        arrivals = arrivals or [time.monotonic()]
        tokens = (usage.completion_tokens if usage else len(arrivals)) / ticket.choice_count
        if tokens > 1 and len(arrivals) > 1:
            tpot_s = (arrivals[-1] - arrivals[0]) / (tokens - 1)
            self._metrics.of(self.route, self.model).tpot.observe(tpot_s)
        if self._request_log:
            self._request_log.write(lease)
        pace_s = ticket.latency_class.tpot_s
        if is_on_target(arrivals, tokens, ticket.due_at, pace_s, ticket.streaming):
            return "on_target"
        self._missed(self._why_late(ticket, arrivals[0]))
        return "late"

    def _why_late(self, ticket: Ticket, first_at: float) -> str:
        if self._failed_over:
            return "failover"
        if first_at <= ticket.due_at:
            return "pace"
        return "queue" if 2 * self.queue_s > first_at - self.arrived_at else "first_token"

    def _missed(self, cause: str) -> None:
        self._metrics.misses.labels(self.route.latency_class, self.model, cause).inc()

    def _count(self, outcome: str, is_excused: bool) -> None:
        """`is_excused` if the caller's mistake, its tenant's budget or a policy ended it."""
        metrics, series = self._metrics, self._metrics.of(self.route, self.model)
        series.ended[outcome].inc()
        is_miss = outcome in ("refused", "failed") and not is_excused
        if is_miss and metrics.has_target(self.route.latency_class):
            self._missed(outcome)
        ended_waiting = self.ticket and not (self._lease or is_excused)
        if ended_waiting:
            self.queue_s += time.monotonic() - self._waiting_since
        if ended_waiting or self.route.backend:
            series.queue_wait.observe(self.queue_s)
        if self.tenant:
            tenant, usage = metrics.of_tenant(self.tenant), self.usage
            used = (usage.prompt_tokens, usage.completion_tokens) if usage else self._used_tokens
            tenant.ended[outcome].inc()
            tenant.prompt_tokens.inc(round(used[0]))
            tenant.completion_tokens.inc(round(used[1]))

    def _report(self, outcome: str, fields: dict[str, Any], is_excused: bool = False) -> None:
        self._count(outcome, is_excused)
        for listener in self._listeners:
            listener(self, outcome)
        level = logging.WARNING if outcome == "failed" else logging.INFO
        logged = log.isEnabledFor(level) and (self.logs_success or outcome != "on_target")
        if logged or self._tracer:
            fields = self._fields(outcome) | fields
            if logged:
                log.log(level, "request", extra=fields)
            if self._tracer:
                self._tracer.end(self._spans[None], fields, failed=outcome == "failed")

    def _fields(self, outcome: str) -> dict[str, Any]:
        ttft_s, lease, usage = self.ttft_s, self._lease, self.usage
        fields = {
            "request_id": self.request_id,
            "outcome": outcome,
            "tenant": self.tenant or None,
            "model": self.model or None,
            "class": self.route.latency_class or None,
            "backend": self.route.backend or None,
            "reason": self.route.reason or None,
            "queue_ms": round(self.queue_s * 1e3, 1),
            "ttft_ms": ttft_s and round(ttft_s * 1e3, 1),
            "predicted_ttft_ms": lease and round((self.queue_s + lease.predicted_ttft_s) * 1e3, 1),
            "preemptions": (self.ticket and self.ticket.preemptions) or None,
            "total_ms": round((time.monotonic() - self.arrived_at) * 1e3, 1),
            "prompt_tokens": usage and usage.prompt_tokens,
            "completion_tokens": usage and usage.completion_tokens,
        }
        return {name: value for name, value in fields.items() if value is not None}
