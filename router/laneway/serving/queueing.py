"""Joins the scheduler to the event loop: an attempt awaits its lease here, and gives it back."""

import asyncio
import math
from collections.abc import Callable
from time import monotonic
from typing import Self

from laneway.core.attempt import AttemptOutcome
from laneway.core.errors import GatewayError
from laneway.scheduling.scheduler import Scheduler
from laneway.scheduling.state.queued import Lease, Preemption, QueuedRequest, Refusal
from laneway.serving.retry import RetryPolicy
from laneway.serving.scope import CancelScope

_EARLY_S = 0.001  # uvloop rounds a timer to a millisecond, so it can fire this much too soon.


class Claim(CancelScope):
    """A request's stay in the scheduler. If its lease is taken away, the block ends."""

    __slots__ = ("_error", "_on_lease", "_queued", "_queueing", "_waiting", "lease", "policy")

    def __init__(
        self,
        queueing: "Queueing",
        queued: QueuedRequest,
        policy: RetryPolicy,
        on_lease: Callable[[Lease], None],
    ) -> None:
        super().__init__()
        self.lease: Lease | None = None
        self.policy = policy
        self._queueing = queueing
        self._queued = queued
        self._on_lease = on_lease
        self._error: GatewayError | None = None
        self._waiting: asyncio.Future[None] | None = None

    async def wait(self) -> Lease | None:
        """Waits for a lease, or raises the refusal. If one is free, it never yields to the loop.

        Returns None if the fleet changed meanwhile, or if a hedge cannot start at once.
        """
        self._queueing.scheduler.submit(self._queued, monotonic())
        self._queueing.decide()
        if self._queued.hedge:
            return self.lease
        if not (self.lease or self._error):
            self._waiting = asyncio.get_running_loop().create_future()
            await self._waiting
        if self._error:
            raise self._error
        return self.lease

    def wake(self, decision: Lease | Refusal | None) -> None:
        if isinstance(decision, Refusal):
            self._error = decision.error
        elif decision:
            self.lease = decision
            self._on_lease(decision)
        if self._waiting and not self._waiting.done():
            self._waiting.set_result(None)

    def __enter__(self) -> Self:
        self._queueing.claims[self._queued] = self
        return super().__enter__()

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> bool:
        queueing = self._queueing
        del queueing.claims[self._queued]
        if self.lease:
            queueing.scheduler.release(self.lease, AttemptOutcome.CANCELLED, monotonic())
        else:
            queueing.scheduler.withdraw(self._queued)
        queueing.decide()
        return super().__exit__(kind, error, trace)


class Queueing:
    def __init__(self, scheduler: Scheduler) -> None:
        self.scheduler = scheduler
        self.claims: dict[QueuedRequest, Claim] = {}
        self._timer: asyncio.TimerHandle | None = None
        self._timer_at = math.inf

    def count_leases(self) -> int:
        return len(self.claims) - self.scheduler.queue.count.total()

    def interrupt(
        self, lease: Lease, outcome: AttemptOutcome, error: GatewayError | None = None
    ) -> None:
        """Ends a lease now, and cancels the attempt that holds it."""
        if not lease.result:
            self.scheduler.release(lease, outcome, monotonic(), error=error)
            self.claims[lease.queued].cancel()
            self.decide()

    def requeue(self) -> None:
        """Has each waiting request find its lane afresh. It keeps its place, which goes by time."""
        for queued, claim in self.claims.items():
            if queued in self.scheduler.queue:
                self.scheduler.withdraw(queued)
                claim.wake(None)

    def decide(self) -> None:
        """Acts on the scheduler's decisions. Call it after anything that could free capacity."""
        now = monotonic()
        for decision in self.scheduler.decide(now):
            if isinstance(decision, Preemption):
                self.claims[decision.lease.queued].cancel()
            else:
                self.claims[decision.queued].wake(decision)
        if self.scheduler.wake_at < self._timer_at:
            if self._timer:
                self._timer.cancel()
            self._timer_at = self.scheduler.wake_at
            self._timer = asyncio.get_running_loop().call_later(
                self._timer_at - now + _EARLY_S, self._tick
            )

    def _tick(self) -> None:
        self._timer, self._timer_at = None, math.inf
        self.decide()
