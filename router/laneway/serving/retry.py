"""Decides what a request does after a failure: start again, go on elsewhere, or end."""

import asyncio
import dataclasses
import math
import random
import time

from laneway.config.schema import Failover
from laneway.core.errors import (
    BackendError,
    BadReply,
    GatewayError,
    InvalidRequest,
    Overloaded,
    Unavailable,
    Unreachable,
)
from laneway.core.events import Finish, Route, Usage
from laneway.core.lane import Lane
from laneway.fleet.registry import Fleet
from laneway.scheduling.choice import Send
from laneway.scheduling.scheduler import Scheduler
from laneway.scheduling.ticket import Lease, Ticket
from laneway.serving.allowance import Allowance
from laneway.serving.intake import Accepted
from laneway.serving.transcript import Transcript

# A request that crashes engines must not be carried to all of them.
MAX_FAILURES = 4
BACKOFF_S = 1.0


@dataclasses.dataclass(slots=True)
class Failure:
    lease: Lease
    route: Route
    error: GatewayError


class Recovery:
    """`request` and `ticket` are always those for the next attempt."""

    def __init__(
        self,
        accepted: Accepted,
        transcript: Transcript | None,
        settings: Failover,
        fleet: Fleet,
        scheduler: Scheduler,
        retries: Allowance,
    ) -> None:
        self.request = accepted.call.request
        self.ticket = self._first = accepted.ticket
        #: Why it is not on the backend where it began, if it is not.
        self.reason = ""
        self.wasted_dollars = 0.0
        self._transcript = transcript
        self._settings = settings
        self._fleet = fleet
        self._scheduler = scheduler
        self._retries = retries
        self._accepted = accepted
        self._known_lane = accepted.ticket.lane
        # The fleet's version when the lane was found, and when the ticket was given its part.
        self._lane_version = self._ticket_version = accepted.fleet_version
        self._no_lane: GatewayError | None = None
        self._failed_on: set[str] = set()
        self._failures = 0.0

    @property
    def _lane(self) -> Lane:
        """A reload may have removed backends or changed their labels, and `require` still holds."""
        if self._lane_version != self._fleet.version:
            self._lane_version, self._no_lane = self._fleet.version, None
            try:
                self._known_lane = self._accepted.lane(self._fleet)
            except GatewayError as error:
                self._known_lane, self._no_lane = Lane(()), error
        return self._known_lane

    def follow_fleet(self) -> None:
        """Call before each attempt. Raises if the request now has nowhere to go."""
        if self._ticket_version != self._fleet.version:
            self._ticket_version = self._fleet.version
            self.widen()
        if not self.ticket.lane.backends:
            cause = "the backends that were open to it have been removed"
            raise self._no_lane or Unavailable(cause, retry_after_s=1)

    def report(self, failure: Failure) -> None:
        """Tells the scheduler or the breaker. One request counts against a backend only once."""
        name, error = failure.lease.backend, failure.error
        breaker = self._fleet.backends[name].breaker
        if isinstance(error, Overloaded) and error.retry_after_s:
            self._scheduler.throttle(name, error.retry_after_s, time.monotonic())
        elif isinstance(error, BackendError) and not isinstance(error, BadReply):
            breaker.failed(error.cause, counts=name not in self._failed_on)

    def widen(self) -> None:
        self.ticket.lane, self.ticket.narrowed = self._fleet.able(self._lane, self.request), False

    async def prepare(self, failure: Failure) -> Finish | None:
        """Makes ready for another attempt, or raises the error that the caller should see.

        Returns a finish if the caller already has all the tokens that it asked for.
        """
        lease, error, transcript = failure.lease, failure.error, self._transcript
        if isinstance(error, InvalidRequest) and not (transcript and transcript.tokens):
            self._try_larger_context(lease, error)
            return None
        if isinstance(error, Overloaded) and error.retry_after_s and not lease.arrivals:
            return None
        if isinstance(error, InvalidRequest):
            error = BackendError("it would not continue the reply", detail=error.detail)
        error.cause = f"backend {lease.backend} failed: {error.cause}"
        # A backend that cannot be reached is soon down, unless its canaries get through.
        self._failures += 0.1 if isinstance(error, Unreachable) else 1
        self._failed_on.add(lease.backend)
        if self._failures >= MAX_FAILURES:
            raise error
        tokens = self._tokens(lease)
        if transcript and lease.arrivals:
            if tokens >= (self.request.max_tokens or math.inf) and not self._obstacle():
                return Finish(["length"], Usage(round(lease.prompt_tokens), tokens))
            self._go_on(lease, transcript, error)
        else:
            await self._start_again(lease, error)
        price = self._fleet.backends[lease.backend].settings.price
        self.wasted_dollars += price.dollars(lease.prompt_tokens * lease.charged, tokens)
        return None

    def can_leave(self, lease: Lease) -> bool:
        """Whether the request would survive if this attempt were given up."""
        if self._failures + 1 >= MAX_FAILURES or (lease.arrivals and self._obstacle()):
            return False
        return self._any_up(self.elsewhere(lease).lane)

    def would_be_on_target_elsewhere(self, lease: Lease) -> bool:
        if not self.can_leave(lease):
            return False
        ticket = self.elsewhere(lease)
        outcome = self._scheduler.explain(ticket, time.monotonic())[1]
        return isinstance(outcome, Send) and not ticket.late

    def elsewhere(self, lease: Lease) -> Ticket:
        """A ticket for what is left of the request, with a fresh target, on any other backend."""
        first, lane, tokens = self._first, _without(self._lane, lease), 0
        if self._transcript and (lease.arrivals or self._transcript.tokens):
            tokens = self._transcript.tokens + self._tokens(lease)
            lane = self._fleet.able(lane, self._transcript.rest())
        ticket = dataclasses.replace(
            first,
            lane=self._untried(lane),
            narrowed=False,
            arrived_at=time.monotonic(),
            prompt_bytes=first.prompt_bytes + 4 * tokens,
            wanted_ttft_s=first.latency_class.ttft_s,
            late=False,
        )
        # A stream that was ahead of its deadlines can afford to let others go first.
        ticket.due_at = max(
            ticket.due_at, first.due_at + tokens * (first.latency_class.tpot_s or 0)
        )
        return ticket

    def _go_on(self, lease: Lease, transcript: Transcript, error: GatewayError) -> None:
        ticket, obstacle = self.elsewhere(lease), self._obstacle()
        if not obstacle and not self._any_up(ticket.lane):
            obstacle = "no other backend that is up can continue it"
        if obstacle:
            cause = f"{error.cause}, and the reply cannot go on elsewhere, because {obstacle}"
            raise BackendError(cause, detail=error.detail)
        transcript.cut(self._tokens(lease))
        self.ticket, self.request = ticket, transcript.rest()
        self.reason = f"continued after {lease.backend} failed"

    async def _start_again(self, lease: Lease, error: GatewayError) -> None:
        """Leaving a backend that has gone down adds no load, so it is free of the budget."""
        ticket, backend = self.ticket, self._fleet.backends[lease.backend]
        others = _without(self._fleet.able(self._lane, self.request), lease)
        patient = ticket.latency_class.ttft_s is None
        if not (self._any_up(others) or (patient and isinstance(error, BackendError))):
            raise error
        if patient or not self._retries.spend():
            await backend.breaker.verdict()
            if backend.up and not (patient and self._retries.spend()):
                if ticket.streaming and not patient:
                    raise error
                await asyncio.sleep(BACKOFF_S * self._failures * random.uniform(0.5, 1.5))
        self.widen()
        if self._any_up(others):
            ticket.lane, ticket.narrowed = self._untried(others), True
        self.reason = f"retried after {lease.backend} failed"

    def _try_larger_context(self, lease: Lease, error: InvalidRequest) -> None:
        """The prompt's length was only estimated, and may be what the backend rejected."""
        model, backends = self.request.model, self._fleet.backends
        size = backends[lease.backend].context_tokens(model)
        most_tokens = lease.ticket.prompt_bytes + (self.request.max_tokens or 0)
        if not size or lease.arrivals or most_tokens < size:
            raise error
        larger = self._lane.only(lambda name: (backends[name].context_tokens(model) or 0) > size)
        if not self._any_up(larger):
            raise error
        self.ticket.lane = self._known_lane = larger

    def _obstacle(self) -> str:
        if self._transcript is None:
            return ""
        if not self._settings.continue_replies:
            return "continuing is switched off"
        return self._transcript.obstacle()

    def _tokens(self, lease: Lease) -> int:
        """A backend that dies never gives its usage, so this is counted from its deltas."""
        per_delta = self._scheduler.ledgers[lease.backend].predictor.tokens_per_delta
        return round(len(lease.arrivals) * (per_delta if per_delta > 1.2 else 1))

    def _untried(self, lane: Lane) -> Lane:
        """Those that have not failed this request, if any of them is up."""
        untried = lane.only(lambda name: name not in self._failed_on)
        return untried if self._any_up(untried) else lane

    def _any_up(self, lane: Lane) -> bool:
        return any(self._fleet.backends[name].up for name in lane.backends)


def _without(lane: Lane, lease: Lease) -> Lane:
    return lane.only(lambda name: name != lease.backend)
