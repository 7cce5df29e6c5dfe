"""Laneway on the virtual clock: the real scheduler and retry policy, without their I/O."""

import math
import random
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache, partial

from laneway.config.schema import Config
from laneway.core.attempt import AttemptOutcome
from laneway.core.errors import BackendError, GatewayError, Overloaded
from laneway.core.events import Finish, RateLimit, Usage
from laneway.core.request import BYTES_A_TOKEN, Request
from laneway.policy.tiers import find_tiers
from laneway.scheduling.scheduler import Scheduler
from laneway.scheduling.state.backend import Deployment, Listing
from laneway.scheduling.state.eligible import Eligible
from laneway.scheduling.state.queued import Lease, Preemption, QueuedRequest, Refusal
from laneway.serving.retry import CheckHealth, RetryLimits, RetryPolicy
from laneway.serving.watchdog import MIN_SILENCE_S
from laneway.tools.simulation.clock import Clock
from laneway.tools.simulation.device import Device
from laneway.tools.simulation.rank import Sequence
from laneway.tools.simulation.routers import Router, SimRequest
from laneway.tools.simulation.traffic import Arrival

SCRAPE_EVERY_S = 1.0
# The watchdog waits out a silence, and then as long again for its canary.
HANG_FOUND_AFTER_S = 2 * MIN_SILENCE_S


class Laneway(Router):
    def __init__(self, config: Config, devices: Mapping[str, Device], clock: Clock) -> None:
        super().__init__(config, devices, clock)
        self.scheduler = Scheduler()
        self.retry_limits = RetryLimits(config.failover, random.Random(0))
        #: The attempts that are waiting or running.
        self.attempts: dict[QueuedRequest, _Attempt] = {}
        self._decides_at = math.inf
        self._faulty: set[str] = set()
        self._models: dict[str, list[Deployment]] = {}
        self._eligible = cache(self._find_eligible)
        for backend in config.backends:
            self.scheduler.configure(backend)
            self.scheduler.set_health(backend.name, "")
            self.scheduler.slow_start(backend.name, clock.now)
        self._scrape()

    def submit(self, request: SimRequest) -> None:
        arrival, verdict = request.arrival, request.verdict
        eligible = self._eligible(arrival.model, verdict.latency_class, verdict.require)
        if not eligible:
            request.end("refused")
            return
        owner = arrival.tenant, arrival.model
        queued = QueuedRequest(
            class_name=verdict.latency_class,
            latency_class=verdict.target,
            eligible=eligible.with_context_for(arrival.prompt_tokens, arrival.max_tokens or 0),
            arrived_at=request.arrived_at,
            prompt_bytes=arrival.prompt_tokens * BYTES_A_TOKEN,
            tenant=arrival.tenant,
            model=arrival.model,
            max_tokens=arrival.max_tokens,
            streaming=arrival.streaming,
            prefixes=[(end, hash((owner, key))) for end, key in arrival.prefixes],
            session=hash((owner, arrival.session)) if arrival.named else 0,
        )
        asked = Request(model=arrival.model, max_tokens=arrival.max_tokens)
        policy = RetryPolicy(self.retry_limits, asked, queued, lambda: eligible)
        _Attempt(self, request, policy, queued)

    def mark_down(self, name: str) -> None:
        self._faulty.add(name)
        self.scheduler.set_health(name, "its canary failed")

    def decide_soon(self, delay_s: float = 0.0) -> None:
        moment = self.clock.now + max(0.0, delay_s) + 1e-9
        if moment < self._decides_at:
            self._decides_at = moment
            self.clock.at(moment, self._decide_if_due)

    def decide(self) -> None:
        for decision in self.scheduler.decide(self.clock.now):
            match decision:
                case Refusal(queued):
                    self.attempts[queued].refused()
                case Preemption(lease):
                    self.attempts[lease.queued].preempted()
                case lease:
                    self.attempts[lease.queued].start(lease)
        self.decide_soon(self.scheduler.wake_at - self.clock.now)

    def _decide_if_due(self) -> None:
        if self.clock.now >= self._decides_at:
            self._decides_at = math.inf
            self.decide()

    def _find_eligible(self, model: str, class_name: str, require: frozenset[str]) -> Eligible:
        if model not in self._models:
            self._models[model] = [self._deploy(each.name, model) for each in self.serving(model)]
        return Eligible(*find_tiers(self.config.classes[class_name], require, self._models[model]))

    def _deploy(self, name: str, model: str) -> Deployment:
        models = [*self.scheduler.backends[name].deployments, model]
        ranks = self.devices[name].model.ranks
        return self.scheduler.deploy(name, dict.fromkeys(models, Listing()), ranks)[model]

    def _scrape(self) -> None:
        now = self.clock.now
        for name, device in self.devices.items():
            backend = self.scheduler.backends[name]
            if fault := device.model.fault_at(now):
                if now - fault.at_s >= HANG_FOUND_AFTER_S:
                    self.mark_down(name)
                    self.decide()  # A lease that has just been granted must start before it ends.
                    for lease in list(self.scheduler.leases.on[name]):
                        self.attempts[lease.queued].leave_if_possible(lease)
            elif name in self._faulty:
                self._faulty.remove(name)
                self.scheduler.slow_start(name, now)
                self.scheduler.set_health(name, "")
                self.decide_soon()
            elif "owned" in backend.settings.tags:
                for rank, load in enumerate(device.loads()):
                    self.scheduler.scraped(name, load, now, rank)
        self.clock.after(SCRAPE_EVERY_S, self._scrape)


class _Attempt:
    """One attempt, from its request to the next. It does what `serving.attempts` does."""

    def __init__(
        self, gateway: Laneway, request: SimRequest, policy: RetryPolicy, queued: QueuedRequest
    ) -> None:
        self._gateway, self._scheduler, self._clock = gateway, gateway.scheduler, gateway.clock
        self._request, self._policy, self._queued = request, policy, queued
        self._sequence: Sequence | None = None
        self._prefill: _Prefill | None = None
        self._lease: Lease | None = None
        #: The hedge beside it, or the attempt that it is the hedge of.
        self._rival: _Attempt | None = None
        gateway.attempts[queued] = self
        self._scheduler.submit(queued, self._clock.now)
        gateway.decide_soon()

    def start(self, lease: Lease) -> None:
        self._lease, request, device = lease, self._request, self._gateway.devices[lease.backend]
        self._policy.started(lease)
        lease.sent = True
        request.hedges += lease.queued.hedge
        arrival, sent = request.arrival, len(request.earlier_arrivals)
        if sent:
            rest = arrival.reply_tokens - sent
            arrival = replace(
                arrival, prompt_tokens=arrival.prompt_tokens + sent, reply_tokens=rest
            )
        limit, wait_s = device.admit(arrival)
        if limit:
            self._clock.after(device.model.latency_s, partial(self._headers, lease, limit, wait_s))
        if not wait_s:
            if not lease.queued.hedge:
                self._lead(lease)
            self._sequence = Sequence(arrival, self, lease.arrivals, bool(lease.prefill))
            start = partial(device.start, self._sequence, lease.endpoint.rank)
            if lease.prefill:
                self._prefill = _Prefill(self._gateway, self, lease.prefill, arrival, start)
            else:
                start()
        if (delay_s := self._policy.hedge_delay_s(lease)) is not None:
            self._clock.after(delay_s, partial(self._hedge, lease))

    def first_token(self) -> None:
        assert self._lease
        self._scheduler.first_token(self._lease, self._clock.now)
        self._lead(self._lease)
        if self._rival:
            self._rival._end(AttemptOutcome.CANCELLED)
        self._gateway.decide_soon()

    def finished(self) -> None:
        assert self._sequence
        arrival = self._sequence.arrival
        prefilled = self._prefill.sequence if self._prefill else self._sequence
        self._request.cached_tokens = cached = prefilled.cached_tokens
        self._request.reloaded_tokens = prefilled.reloaded_tokens
        usage = Usage(arrival.prompt_tokens, arrival.reply_tokens, cached_tokens=cached)
        self._end(AttemptOutcome.FINISHED, usage)
        self._request.end("finished")

    def failed(self, lease: Lease | None = None) -> None:
        """Fails by the fault of its own lease's device, or of its prefill's, if that is given."""
        lease = lease or self._lease
        assert lease
        self._gateway.mark_down(lease.backend)
        self._fail(lease, AttemptOutcome.FAILED, BackendError("the connection broke"))

    def leave_if_possible(self, lease: Lease) -> None:
        if self._policy.can_leave(lease, self._clock.now):
            self._fail(lease, AttemptOutcome.TIMED_OUT, BackendError("it hangs"))

    def preempted(self) -> None:
        self._request.preemptions += 1
        if not self._end(AttemptOutcome.PREEMPTED):
            self._requeue()

    def refused(self) -> None:
        if not self._end(AttemptOutcome.FAILED):
            self._request.end("refused")

    def cancel(self) -> None:
        if rival := self._end(AttemptOutcome.CANCELLED):
            rival._end(AttemptOutcome.CANCELLED)
        self._request.end("cancelled")

    def _lead(self, lease: Lease) -> None:
        self._request.lead(lease.backend, lease.arrivals, lease.started_at, lease.predicted_ttft_s)

    def _headers(self, lease: Lease, limit: RateLimit, wait_s: float) -> None:
        self._scheduler.rate_limits(lease, [limit], self._clock.now)
        if wait_s and not lease.result:
            self._gateway.throttled += 1
            self._fail(lease, AttemptOutcome.FAILED, Overloaded("no room", retry_after_s=wait_s))

    def _hedge(self, slow: Lease) -> None:
        if queued := self._policy.hedge(slow, self._clock.now):
            hedge = _Attempt(self._gateway, self._request, self._policy, queued)
            self._rival, hedge._rival = hedge, self
            self._gateway.decide()

    def _fail(self, lease: Lease, outcome: AttemptOutcome, error: GatewayError) -> None:
        self._scheduler.release(lease, outcome, self._clock.now, error=error)
        if self._end(outcome):
            return
        try:
            step = self._policy.after_failure(self._lease or lease, error, self._clock.now)
            if isinstance(step, CheckHealth):
                step = self._policy.after_health_check(lease, error)
        except GatewayError:
            self._request.end("failed")
            return
        if isinstance(step, Finish):
            self._request.end("finished")
            return
        self._request.failovers += isinstance(error, BackendError)
        if step.after_s:
            self._clock.after(step.after_s, self._requeue)
        else:
            self._requeue()

    def _requeue(self) -> None:
        self._request.requeued()
        _Attempt(self._gateway, self._request, self._policy, self._policy.next_queued())

    def _end(self, outcome: AttemptOutcome, usage: Usage | None = None) -> "_Attempt | None":
        """Ends the attempt, and returns its rival if the request goes on in that."""
        del self._gateway.attempts[self._queued]
        if self._sequence:
            self._sequence.stopped = True
        if self._prefill:
            self._prefill.sequence.stopped = True
        if lease := self._lease:
            self._scheduler.release(lease, outcome, self._clock.now, usage)
            self._gateway.bill(lease.result.dollars if lease.result else 0.0)
        else:
            self._scheduler.withdraw(self._queued)
        self._gateway.decide_soon()
        if rival := self._rival:
            self._rival = rival._rival = None
        return rival


class _Prefill:
    """The first leg of a split. The decode device is called once it has finished, as on vLLM."""

    def __init__(
        self,
        gateway: Laneway,
        attempt: _Attempt,
        lease: Lease,
        arrival: Arrival,
        decode: Callable[[], None],
    ) -> None:
        self._gateway, self._attempt, self._lease, self._decode = gateway, attempt, lease, decode
        self.sequence = Sequence(replace(arrival, reply_tokens=1), self, [])
        gateway.devices[lease.backend].start(self.sequence, lease.endpoint.rank)

    def first_token(self) -> None:
        pass

    def finished(self) -> None:
        self._gateway.scheduler.prefilled(self._lease, self._gateway.clock.now)
        self._gateway.decide_soon()
        self._decode()

    def failed(self) -> None:
        self._attempt.failed(self._lease)
