"""Runs one request's attempts on the event loop, as its retry policy directs."""

import asyncio
from functools import partial
from time import monotonic

from msgspec import Struct
from msgspec.structs import replace

from laneway.core.attempt import AttemptOutcome
from laneway.core.choices import cut_choices, finished_choices, last_deltas
from laneway.core.errors import BackendError, BadReply, GatewayError
from laneway.core.events import Embeddings, Finish, Output, Ranking, Reply, Route
from laneway.core.request import Call, Request
from laneway.fleet.registry import Fleet
from laneway.scheduling.state.queued import Lease, QueuedRequest
from laneway.serving.caller import Caller
from laneway.serving.queueing import Queueing, Submission
from laneway.serving.relay import Relay
from laneway.serving.reply_guard import CapReached
from laneway.serving.retry import CheckHealth, RetryPolicy
from laneway.serving.split import Splits
from laneway.serving.tenant_budgets import AttemptHold, TenantBudgets
from laneway.telemetry.observers import Observers
from laneway.telemetry.record import RequestRecord


class AttemptLoop(Struct):
    """Takes one request through the scheduler to a backend, and again after each failure."""

    fleet: Fleet
    queueing: Queueing
    splits: Splits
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
                relay = await self._attempt(queued)
                if self._hedge and not (relay and relay.output):
                    hedge = await self._hedge
                    self._hedge = None
                    relay = hedge if hedge and hedge.lease is self.record.lease else relay
                if relay and (output := relay.output or await self._recover(relay.lease)):
                    return self._reply(relay, output)
                self.record.requeued(monotonic())
                self.record.resubmitted(queued := self.policy.next_queued())
        finally:
            if self._hedge:
                self._hedge.cancel()
                self._cancel_others(None)

    async def _attempt(self, queued: QueuedRequest) -> Relay | None:
        """Makes one attempt, whose lease gets the result. Returns None if nothing was sent."""
        relay, timer, hold = None, None, self.budgets.hold(queued)
        submission = Submission(self.queueing, queued, self.policy, partial(self._granted, hold))
        try:
            with submission:
                lease = submission.submit() or await submission.wait()
                if not lease or lease.result or (hold and not await hold.confirm(lease)):
                    return None
                relay, request = self._relay(lease, hold), self._request(lease)
                if (delay_s := self.policy.hedge_delay_s(lease)) is not None:
                    timer = asyncio.get_running_loop().call_later(delay_s, self._start_hedge, lease)
                try:
                    if lease.prefill:
                        output = await self.splits.answer(self.fleet, self.queueing, request, relay)
                    else:
                        output = await self.fleet.backends[lease.backend].answer(request, relay)
                except CapReached:
                    relay.finish(Finish(["length"] * request.choice_count), request)
                except GatewayError as error:
                    relay.fail(error)
                else:
                    relay.finish(output, request)
        finally:
            if timer:
                timer.cancel()
            if relay:
                relay.stop()
            if hold:
                hold.settle()
            if submission.lease:
                self._report(submission.lease)
        return relay

    def _granted(self, hold: AttemptHold | None, lease: Lease) -> None:
        self.record.granted(lease)
        self.policy.started(lease)
        if hold:
            hold.narrow(lease)

    def _relay(self, lease: Lease, hold: AttemptHold | None) -> Relay:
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
            self.budgets.dollars_left(queued.account) if hold else None,
        )
        if not queued.hedge:
            self.record.started(route, lease)
            # Until its first token, another model may yet answer.
            self.caller.started(replace(route, model="") if queued.has_next_model else route)
        transcript = self.policy.transcript
        return Relay(lease, route, self.caller, transcript, self.queueing, hold, self._take_lead)

    def _request(self, lease: Lease) -> Request:
        """Returns the request to send to a lease's deployment, and marks the lease as sent."""
        request, tuned = self.policy.request, self.call.tuned
        (lease.prefill or lease).sent = True
        if hints := self.policy.hints:
            request = hints.fit(request, lease, self.budgets)
        return replace(
            request,
            stream_interval=lease.stream_interval,
            rank=lease.endpoint.rank,
            cache_tag=lease.queued.prefixes[-1][1] if lease.queued.prefixes else 0,
            model=tuned.engine_name if tuned else lease.deployment.own_name,
            traceparent=self.observers.attempt_started(self.record, lease, self.call, request),
        )

    def _report(self, lease: Lease) -> None:
        """Reports an attempt's result to the circuit breaker and the observers.

        One request counts against a backend only once, however often it fails there.
        """
        result, tenant = lease.result, lease.queued.tenant
        assert result
        if result.outcome is AttemptOutcome.FINISHED:
            self.fleet.breaker_of(lease).succeeded(tenant)
            if self.policy.hints:
                self.policy.hints.served(lease)
        elif isinstance(result.error, BackendError) and not isinstance(result.error, BadReply):
            # If a disaggregated request fails before its first token, both engines may still be
            # able to serve other requests.
            is_excused = (lease.prefill and not lease.arrivals) or self.policy.has_failed_on(lease)
            self.fleet.report_failure(lease.at_fault, counts=not is_excused)
        self.observers.attempt_ended(self.record, lease, result)

    async def _recover(self, lease: Lease) -> Finish | None:
        """Follows the retry policy after a failure. Returns a finish if the reply is complete."""
        if not (error := lease.result and lease.result.error):
            return None
        step = self.policy.after_failure(lease, error, monotonic())
        if isinstance(step, Finish):
            return step
        if isinstance(step, CheckHealth):
            await self.fleet.breaker_of(lease.at_fault).verdict()
            step = self.policy.after_health_check(lease.at_fault, error)
        self.observers.retrying(self.record, lease.at_fault, error)
        if step.after_s:
            await asyncio.sleep(step.after_s)
        return None

    def _reply(self, relay: Relay, output: Output) -> Reply:
        record, transcript = self.record, self.policy.transcript
        finish = output if isinstance(output, Finish) else _finish_of(output)
        choices, usage = [], finish.usage
        if transcript:
            if held := transcript.release(finish):
                self.caller.deltas(held)
            usage = transcript.whole_usage(usage)
        else:
            cut = cut_choices(finish, self.call.request.parameters.get("stop", ()))
            choices = finished_choices(relay.kept + last_deltas(finish), cut)
        record.finished(usage)
        if self.call.agent_mode:  # An agent goes by the usage to know when to compact.
            usage = record.used
        if (dollars := record.dollars) and usage:
            usage = replace(usage, dollars=round(dollars, 9))
        return Reply(
            relay.route,
            choices,
            finish if usage is finish.usage else replace(finish, usage=usage),
            record.ttft_s,
            record.queue_s,
            monotonic() - record.arrived_at,
            dollars,
            output.vectors if isinstance(output, Embeddings) else (),
            output.scores if isinstance(output, Ranking) else (),
            self.budgets.dollars_left(record.account) if self.budgets.budgets else None,
        )

    def _take_lead(self, winner: Relay) -> None:
        if self._hedge:
            self.record.took_lead(winner.route, winner.lease)
            self._cancel_others(winner.lease)
        self.observers.first_token(self.record)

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


def _finish_of(output: Embeddings | Ranking) -> Finish:
    return Finish(["stop"], output.usage, [output.extras])
