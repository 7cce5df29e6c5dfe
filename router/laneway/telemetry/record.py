"""What is known of one request. Serving tells it each step, and observers only read it."""

from collections.abc import Sequence

from laneway.core.attempt import AttemptOutcome
from laneway.core.errors import GatewayError
from laneway.core.events import Route, Usage
from laneway.core.target import is_on_target
from laneway.scheduling.ticket import Lease, Ticket

_NO_ROUTE = Route("", "", "", "")
_NO_USAGE = Usage(0, 0)


class RequestRecord:
    def __init__(
        self, request_id: str, arrived_at: float, traceparent: str = "", logs_success: bool = True
    ) -> None:
        self.request_id = request_id
        self.arrived_at = self.ended_at = arrived_at
        #: The caller's W3C trace context, if it gave a well-formed one.
        self.traceparent = traceparent
        self.logs_success = logs_success
        self.tenant = self.model = self.class_reason = ""
        self.route = _NO_ROUTE
        #: Its first ticket, by which its deadlines go.
        self.ticket: Ticket | None = None
        #: Those of all its attempts, and of the one that leads. None leads while it is queued.
        self.leases: list[Lease] = []
        self.lease: Lease | None = None
        self.queue_s = 0.0
        #: That of the whole reply, if the backend reported it.
        self.usage: Usage | None = None
        self.error: GatewayError | None = None
        #: It is this unless it finishes or fails.
        self.outcome = "cancelled"
        #: When each delta came that the caller had from attempts that then failed.
        self.earlier_arrivals: list[float] = []
        self._queued_at = arrived_at
        self._is_finished = False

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
        return sum(lease.result.dollars for lease in self.leases if lease.result)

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

    def identified(self, tenant: str) -> None:
        self.tenant = tenant

    def classified(self, class_name: str, reason: str) -> None:
        self.route, self.class_reason = Route("", "", class_name, ""), reason

    def resolved(self, model: str) -> None:
        self.model = model

    def accepted(self, ticket: Ticket) -> None:
        self.ticket = ticket

    def granted(self, lease: Lease) -> None:
        self.leases.append(lease)

    def started(self, route: Route, lease: Lease) -> None:
        self.took_lead(route, lease)
        self.queue_s += lease.started_at - self._queued_at

    def took_lead(self, route: Route, lease: Lease) -> None:
        self.route = route
        self.lease = lease

    def requeued(self, now: float) -> None:
        if lease := self.lease:  # With none it was waiting already, and that wait goes on.
            if lease.ticket.streaming:
                self.earlier_arrivals += lease.arrivals
            self._queued_at, self.lease = now, None

    def finished(self, usage: Usage | None) -> None:
        self.usage, self._is_finished = usage, True

    def failed(self, error: GatewayError) -> None:
        self.error, self.outcome = error, error.outcome

    def ended(self, now: float) -> None:
        """Judges it by its class's target. A caller's own tighter one is a wish, not a target."""
        self.ended_at, ticket = now, self.ticket
        if ticket and not self.lease:
            self.queue_s += now - self._queued_at
        if ticket and self._is_finished and not self.error:
            arrivals, pace_s = self.arrivals or [now], ticket.latency_class.tpot_s
            kept = is_on_target(
                arrivals, self.reply_tokens, ticket.due_at, pace_s, ticket.streaming
            )
            self.outcome = "on_target" if kept else "late"

    @property
    def reply_tokens(self) -> float:
        """The mean length of its choices."""
        tokens = self.usage.completion_tokens if self.usage else len(self.arrivals)
        return tokens / self.ticket.choice_count if self.ticket else tokens
