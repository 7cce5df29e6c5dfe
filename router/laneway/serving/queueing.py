"""Connects the scheduler to the event loop. An attempt waits here for its lease."""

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


class Submission(CancelScope):
    """A context manager that holds an attempt's place in the queue, and then its lease.

    If the scheduler takes the lease away, the block is cancelled.
    """

    lease: Lease | None = None
    _error: GatewayError | None = None
    _waiting: asyncio.Future[None] | None = None

    def __init__(
        self,
        queueing: "Queueing",
        queued: QueuedRequest,
        policy: RetryPolicy,
        on_lease: Callable[[Lease], None],
    ) -> None:
        self.policy = policy
        self._queueing, self._queued, self._on_lease = queueing, queued, on_lease

    def __enter__(self) -> Self:
        self._queueing.submissions[self._queued] = self
        return super().__enter__()

    def submit(self) -> Lease | None:
        """Gives the request to the scheduler, and returns its lease if it can start at once."""
        self._queueing.scheduler.submit(self._queued, monotonic())
        self._queueing.decide()
        return self.lease

    async def wait(self) -> Lease | None:
        """Waits for a lease, or raises the refusal.

        Returns None if the fleet changed meanwhile, or for a hedge, which never waits.
        """
        if self._queued.hedge:
            return None
        if not self._error:
            self._waiting = asyncio.get_running_loop().create_future()
            await self._waiting
        if self._error:
            raise self._error
        return self.lease

    def wake(self, decision: Lease | Refusal | None) -> None:
        if isinstance(decision, Lease):
            self.lease = decision
            self._on_lease(decision)
        elif decision:
            self._error = decision.error
        if self._waiting and not self._waiting.done():
            self._waiting.set_result(None)

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> bool:
        queueing = self._queueing
        del queueing.submissions[self._queued]
        if not self.lease:
            queueing.scheduler.withdraw(self._queued)
        elif not self.lease.result:
            queueing.scheduler.release(self.lease, AttemptOutcome.CANCELLED, monotonic())
        queueing.decide_soon()
        return super().__exit__(kind, error, trace)


class Queueing:
    """Runs the scheduler's decisions, and wakes or cancels the attempts that they concern."""

    def __init__(self, scheduler: Scheduler) -> None:
        self.scheduler = scheduler
        self.submissions: dict[QueuedRequest, Submission] = {}
        self._timer: asyncio.TimerHandle | None = None
        self._timer_at, self._is_due = math.inf, False

    def interrupt(
        self, lease: Lease, outcome: AttemptOutcome, error: GatewayError | None = None
    ) -> None:
        """Ends a lease now, and cancels the attempt that holds it."""
        if not lease.result:
            self.scheduler.release(lease, outcome, monotonic(), error=error)
            self.submissions[lease.queued].cancel()
            self.decide()

    def requeue(self) -> None:
        """Has each waiting request find its eligible deployments again. It keeps its place."""
        for queued, submission in self.submissions.items():
            if queued in self.scheduler.queue:
                self.scheduler.withdraw(queued)
                submission.wake(None)

    def decide_soon(self) -> None:
        """Schedules one `decide` for this pass of the event loop, since each scans every queue."""
        if not self.scheduler.queue:
            self.decide()
        elif not self._is_due:
            self._is_due = True
            asyncio.get_running_loop().call_soon(self.decide)

    def decide(self) -> None:
        """Acts on the scheduler's decisions. Call it after anything that could free capacity."""
        scheduler, now, self._is_due = self.scheduler, monotonic(), False
        for decision in scheduler.decide(now):
            if isinstance(decision, Preemption):
                self.submissions[decision.lease.queued].cancel()
            else:
                self.submissions[decision.queued].wake(decision)
        if scheduler.wake_at < self._timer_at:
            if self._timer:
                self._timer.cancel()
            self._timer_at = scheduler.wake_at
            self._timer = asyncio.get_running_loop().call_later(
                self._timer_at - now + _EARLY_S, self._tick
            )

    def _tick(self) -> None:
        self._timer, self._timer_at = None, math.inf
        self.decide()
