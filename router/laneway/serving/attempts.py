"""Runs one request's attempts on the event loop, as its retry policy directs."""

import asyncio
from dataclasses import dataclass
from time import monotonic

from msgspec.structs import replace

from laneway.core.attempt import AttemptOutcome
from laneway.core.choices import cut_choices, finished_choices, last_deltas, with_true_reasons
from laneway.core.errors import BackendError, BadReply, GatewayError
from laneway.core.events import Delta, Embeddings, Finish, Output, Ranking, Reply, Route
from laneway.core.request import Call, Request
from laneway.fleet.registry import Fleet
from laneway.scheduling.state.queued import Lease, QueuedRequest
from laneway.serving.caller import Caller
from laneway.serving.queueing import Claim, Queueing
from laneway.serving.relay import Relay
from laneway.serving.reply_guard import CapReached, usage_to_charge
from laneway.serving.retry import CheckHealth, RetryPolicy
from laneway.serving.tenant_budgets import AttemptHold, TenantBudgets
from laneway.telemetry.observers import Observers
from laneway.telemetry.record import RequestRecord


@dataclass(slots=True)
class AttemptLoop:
    fleet: Fleet
    queueing: Queueing
    budgets: TenantBudgets
    observers: Observers
    caller: Caller
    call: Call
    record: RequestRecord
    policy: RetryPolicy
    _hedge: asyncio.Task[Relay | None] | None = None

    async def run(self) -> Reply:
        """Makes attempts until one finishes, or raises the error that the caller should see."""
        queued = self.policy.queued
        try:
            while True:
                relay = await self._race(queued)
                if relay and (output := relay.output or await self._recover(relay.lease)):
                    return self._reply(relay, output)
                self.record.requeued(monotonic())
                queued = self.policy.next_queued()
        finally:
            if self._hedge:
                self._hedge.cancel()
                self._cancel_others(None)

    async def _race(self, queued: QueuedRequest) -> Relay | None:
        """Makes an attempt, and returns it, or the hedge beside it if that took the lead."""
        self.record.submitted(queued)
        relay = await self._attempt(queued)
        if self._hedge and not (relay and relay.output):
            hedge = await self._hedge
            self._hedge = None
            if hedge and hedge.lease is self.record.lease:
                return hedge
        return relay

    async def _attempt(self, queued: QueuedRequest) -> Relay | None:
        """Makes one attempt, whose lease then has its result. None if nothing was sent."""

        def granted(lease: Lease) -> None:
            self.record.granted(lease)
            self.policy.started(lease)
            hold.narrow(lease)

        relay, claim = None, Claim(self.queueing, queued, self.policy, granted)
        try:
            with self.budgets.hold(queued) as hold, claim:
                lease = await claim.wait()
                if lease and not lease.result and await hold.confirm(lease):
                    await self._send(relay := self._relay(lease, hold))
        finally:
            if claim.lease:
                self._report(claim.lease)
        return relay

    def _relay(self, lease: Lease, hold: AttemptHold) -> Relay:
        queued, tuned = lease.queued, self.call.tuned
        reason = "hedged" if queued.hedge else self.policy.reason or lease.reason
        route = Route(
            lease.backend,
            lease.deployment.hardware,
            queued.class_name,
            f"{self.record.class_reason}; {reason}",
            tuned.name if tuned else queued.model,
            lease.prompt_tokens,
            lease.deployment.context_tokens,
        )
        if not queued.hedge:
            self.record.started(route, lease)
            # Until its first token, another model may yet answer.
            self.caller.started(replace(route, model="") if queued.has_next_model else route)
        transcript = self.policy.transcript
        return Relay(lease, route, self.caller, transcript, self.queueing, hold, self._take_lead)

    async def _send(self, relay: Relay) -> None:
        lease, tuned, scheduler = relay.lease, self.call.tuned, self.queueing.scheduler
        request = self.policy.request
        if hints := self.policy.hints:
            request = hints.fit(request, lease, self.budgets.spare_tokens(lease))
        request = replace(
            request,
            stream_interval=lease.stream_interval,
            model=tuned.engine_name if tuned else lease.deployment.own_name,
            traceparent=self.observers.attempt_started(self.record, lease),
        )
        timer, lease.sent = None, True
        if (delay_s := self.policy.hedge_delay_s(lease)) is not None:
            timer = asyncio.get_running_loop().call_later(delay_s, self._start_hedge, lease)
        try:
            output = await self._answer(request, relay)
        except GatewayError as error:
            scheduler.release(lease, AttemptOutcome.FAILED, monotonic(), error=error)
        else:
            if lease.arrivals or not lease.result:  # Or it lost a race at its very end.
                relay.finished(output)
                if hints:
                    hints.served(lease)
                scheduler.release(lease, AttemptOutcome.FINISHED, monotonic(), output.usage)
        finally:
            if timer:
                timer.cancel()
            relay.stop()

    async def _answer(self, request: Request, relay: Relay) -> Output:
        try:
            output = await self.fleet.backends[relay.lease.backend].answer(request, relay)
        except CapReached:
            return Finish(["length"] * request.choice_count)
        if isinstance(output, Finish):
            output = with_true_reasons(output, request.max_tokens, relay.route.context_tokens)
        else:
            relay.deltas([Delta()])  # To the scheduler, it is a prefill and one token.
        # With a `max_tokens` of 0, any text is the echo of the prompt.
        has_reply = isinstance(output, Finish) and request.max_tokens != 0
        return replace(output, usage=usage_to_charge(output.usage, relay.lease, has_reply))

    def _report(self, lease: Lease) -> None:
        """Tells the breaker and the observers. A request counts against a backend only once."""
        assert lease.result
        error = lease.result.error
        is_at_fault = isinstance(error, BackendError) and not isinstance(error, BadReply)
        if is_at_fault or lease.result.outcome is AttemptOutcome.FINISHED:
            self.fleet.report(lease, error, counts=not self.policy.has_failed_on(lease.deployment))
        self.observers.attempt_ended(self.record, lease, lease.result)

    async def _recover(self, lease: Lease) -> Finish | None:
        """Does what the policy says after a failure. Returns a finish if the reply is whole."""
        if not (error := lease.result and lease.result.error):
            return None
        step = self.policy.after_failure(lease, error, monotonic())
        if isinstance(step, Finish):
            return step
        if isinstance(step, CheckHealth):
            await self.fleet.backends[lease.backend].breaker.verdict()
            step = self.policy.after_health_check(lease, error)
        self.observers.retrying(self.record, lease, error)
        if step.after_s:
            await asyncio.sleep(step.after_s)
        return None

    def _reply(self, relay: Relay, output: Output) -> Reply:
        record, transcript = self.record, self.policy.transcript
        finish = (
            output
            if isinstance(output, Finish)
            else Finish(["stop"], output.usage, [output.extras])
        )
        choices = []
        if not transcript:
            cut = cut_choices(finish, self.call.request.parameters.get("stop", ()))
            choices = finished_choices(relay.kept + last_deltas(finish), cut)
        elif held := transcript.release(finish):
            self.caller.deltas(held)
        record.finished(
            usage := transcript.whole_usage(finish.usage) if transcript else finish.usage
        )
        if self.call.agent_mode:  # An agent goes by the usage to know when to compact.
            usage = record.used
        return Reply(
            route=relay.route,
            choices=choices,
            finish=Finish(list(finish.reasons), usage, finish.extras),
            ttft_s=record.ttft_s,
            queue_s=record.queue_s,
            total_s=monotonic() - record.arrived_at,
            cost_dollars=record.dollars,
            vectors=output.vectors if isinstance(output, Embeddings) else (),
            scores=output.scores if isinstance(output, Ranking) else (),
        )

    def _take_lead(self, winner: Relay) -> None:
        self.record.took_lead(winner.route, winner.lease)
        self.observers.first_token(self.record)
        if self._hedge:
            self._cancel_others(winner.lease)

    def _cancel_others(self, kept: Lease | None) -> None:
        for lease in self.record.leases:
            if lease is not kept:
                self.queueing.interrupt(lease, AttemptOutcome.CANCELLED)

    def _start_hedge(self, slow: Lease) -> None:
        if not slow.arrivals:
            self._hedge = asyncio.create_task(self._run_hedge(slow))

    async def _run_hedge(self, slow: Lease) -> Relay | None:
        queued = self.policy.hedge(slow, monotonic())
        return await self._attempt(queued) if queued else None
