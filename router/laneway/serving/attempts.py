"""One accepted request's attempts: the first, a hedge beside it, and those after a failure."""

import asyncio
import time
from dataclasses import dataclass

from msgspec.structs import replace

from laneway.config.schema import Failover
from laneway.core.choices import whole_choices
from laneway.core.errors import BackendError, GatewayError, InvalidRequest, Overloaded
from laneway.core.events import Delta, Embeddings, Finish, Reply, Route
from laneway.fleet.registry import Fleet
from laneway.scheduling.ticket import Lease, Sidelined, Ticket
from laneway.serving.admission import Admission, Claim, Interrupted
from laneway.serving.allowance import Allowance
from laneway.serving.caller import Caller
from laneway.serving.intake import Accepted
from laneway.serving.relay import Relay
from laneway.serving.retry import Failure, Recovery
from laneway.serving.transcript import Transcript
from laneway.serving.watchdog import Watchdog
from laneway.telemetry.record import Record


@dataclass(slots=True)
class Commons:
    """What all journeys share."""

    settings: Failover
    fleet: Fleet
    admission: Admission
    watchdog: Watchdog
    retries: Allowance
    hedges: Allowance


class Journey:
    def __init__(
        self, commons: Commons, accepted: Accepted, caller: Caller, record: Record
    ) -> None:
        self._commons = commons
        self._accepted = accepted
        self._caller = caller
        self._record = record
        self._transcript = Transcript(accepted.call.request) if accepted.call.streaming else None
        self._recovery = Recovery(
            accepted,
            self._transcript,
            commons.settings,
            commons.fleet,
            commons.admission.scheduler,
            commons.retries,
        )
        self._racing: list[Relay] = []
        self._led = False
        self.hedge: asyncio.Task[Reply | Failure | None] | None = None

    async def run(self) -> Reply:
        self._commons.retries.earn()
        try:
            while True:
                self._recovery.follow_fleet()
                outcome = await self._attempt(self._recovery.ticket, hedge=False)
                if self.hedge and not isinstance(outcome, Reply):
                    hedged = await self.hedge
                    self.hedge = None
                    if isinstance(hedged, Reply) or (hedged and hedged.lease.arrivals):
                        outcome = hedged
                if isinstance(outcome, Reply):
                    return outcome
                if outcome and (finish := await self._recovery.prepare(outcome)):
                    return self._reply(outcome.route, outcome.lease, finish, [])
                self._record.gave_up(outcome.error if outcome else None)
        finally:
            if self.hedge:
                self.hedge.cancel()

    async def _attempt(self, ticket: Ticket, hedge: bool) -> Reply | Failure | None:
        """None if it was preempted or outrun, or was a hedge that could not start at once."""
        relay = failure = None
        try:
            with Claim(self._commons.admission, ticket) as claim:
                relay = self._relay(await claim.lease(or_wait=not hedge), hedge)
                return await self._ask(relay, hedge)
        except Interrupted:
            return None
        except Sidelined:
            self._recovery.widen()
            return None
        except (BackendError, Overloaded, InvalidRequest) as error:
            if relay is None:
                raise
            self._recovery.report(failure := Failure(relay.lease, relay.route, error))
            return failure
        finally:
            if relay:
                price = self._commons.fleet.backends[relay.lease.backend].settings.price
                self._record.attempted(relay.route, relay.lease, price, hedge, bool(failure))

    def _relay(self, lease: Lease, hedge: bool) -> Relay:
        verdict, backend = self._accepted.verdict, self._commons.fleet.backends[lease.backend]
        reason = f"{verdict.reason}; {'hedged' if hedge else self._recovery.reason or lease.reason}"
        route = Route(backend.name, backend.settings.hardware, verdict.latency_class, reason)
        if hedge:
            self._commons.hedges.spend()
        else:
            self._record.started(route, lease)
            self._caller.started(route)
        admission = self._commons.admission
        return Relay(lease, route, self._caller, self._transcript, admission, self._take_lead)

    async def _ask(self, relay: Relay, hedge: bool) -> Reply:
        lease, commons = relay.lease, self._commons
        backend, request = commons.fleet.backends[lease.backend], self._recovery.request
        tuned = self._accepted.call.tuned
        upstream = replace(
            request,
            model=tuned.engine_name if tuned else backend.own_name(request.model),
            cache_salt=self._accepted.cache_salt,
            priority=lease.ticket.latency_class.priority,
            traceparent=self._record.sending(lease),
        )
        timer = None if hedge else self._plan_hedge(lease)
        self._racing.append(relay)
        watched = commons.watchdog.running[lease.backend]
        watched[lease] = self._recovery
        try:
            result = await backend.answer(upstream, relay)
        except GatewayError:
            lease.charged = bool(lease.arrivals)
            raise
        finally:
            del watched[lease]
            self._racing.remove(relay)
            if timer:
                timer.cancel()
        backend.breaker.succeeded()
        backend.alive_at = time.monotonic()
        if lease.void and not lease.arrivals:
            raise Interrupted("interrupted")
        if isinstance(result, Embeddings):
            relay.deltas([Delta()])  # To the scheduler, it is a prefill and one token.
        elif not lease.arrivals:
            self._take_lead(relay)
        lease.usage = result.usage
        return self._reply(relay.route, lease, result, relay.kept)

    def _reply(
        self, route: Route, lease: Lease, result: Finish | Embeddings, kept: list[Delta]
    ) -> Reply:
        record, transcript = self._record, self._transcript
        record.usage = usage = transcript.whole_usage(result.usage) if transcript else result.usage
        price = self._commons.fleet.backends[lease.backend].settings.price
        if isinstance(result, Embeddings):
            reasons, vectors = ["stop"], result.vectors
        else:
            reasons, vectors = list(result.reasons), ()
        return Reply(
            route=route,
            choices=() if transcript else whole_choices(kept, lease.ticket.choice_count),
            finish=Finish(reasons, usage),
            ttft_s=record.ttft_s,
            queue_s=record.queue_s,
            total_s=time.monotonic() - record.arrived_at,
            cost_dollars=self._recovery.wasted_dollars + price.of(result.usage),
            vectors=vectors,
        )

    def _take_lead(self, winner: Relay) -> None:
        self._record.first_token(winner.route, winner.lease)
        self._led = True
        for relay in self._racing:
            if relay is not winner:
                self._commons.admission.interrupt(relay.lease, Interrupted("outrun"))

    def _plan_hedge(self, lease: Lease) -> asyncio.TimerHandle | None:
        self._led = False
        if not lease.ticket.latency_class.hedge or len(lease.ticket.lane.backends) < 2:
            return None
        self._commons.hedges.earn()
        overdue_s = self._commons.admission.scheduler.overdue_after_s(lease)
        return asyncio.get_running_loop().call_later(overdue_s, self._start_hedge, lease)

    def _start_hedge(self, slow: Lease) -> None:
        if not (slow.arrivals or slow.void):
            self.hedge = asyncio.create_task(self._run_hedge(slow))

    async def _run_hedge(self, slow: Lease) -> Reply | Failure | None:
        if self._led or not self._commons.hedges.available():
            return None
        ticket = self._recovery.elsewhere(slow)
        return await self._attempt(ticket, hedge=True) if ticket.lane.backends else None
