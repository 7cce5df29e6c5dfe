"""Joins the scheduler to the event loop: a request awaits its lease here, and gives it back."""

import asyncio
import math
import time
from typing import Self

from laneway.core.errors import GatewayError
from laneway.scheduling.scheduler import Scheduler
from laneway.scheduling.ticket import Lease, Preemption, Refusal, Ticket
from laneway.serving.scope import Scope

_EARLY_S = 0.001  # uvloop rounds a timer to a millisecond, so it can fire this much too soon.


class Interrupted(GatewayError):
    """The attempt was preempted or outrun. That is nobody's failure, and its caller never knows."""


class Claim(Scope):
    """A ticket's stay in the scheduler, as a `with`. If its lease is interrupted, the block is
    cancelled and the interruption is raised."""

    __slots__ = ("_admission", "_ticket", "_waiting", "decision")

    def __init__(self, admission: "Admission", ticket: Ticket) -> None:
        super().__init__()
        self.decision: Lease | Refusal | None = None
        self._admission = admission
        self._ticket = ticket
        self._waiting: asyncio.Future[None] | None = None

    async def lease(self, or_wait: bool) -> Lease:
        """Waits for a place on a backend. If one is free, this never yields to the loop."""
        self._admission.scheduler.submit(self._ticket, time.monotonic())
        self._admission.decide()
        if not (or_wait or isinstance(self.decision, Lease)):
            raise Interrupted("no backend is free")
        while not self.decision:
            self._waiting = asyncio.get_running_loop().create_future()
            await self._waiting
        if isinstance(self.decision, Refusal):
            raise self.decision.error
        if self.reason:
            raise self.reason
        return self.decision

    def decided(self, decision: Lease | Refusal) -> None:
        self.decision = decision
        if self._waiting and not self._waiting.done():
            self._waiting.set_result(None)

    def __enter__(self) -> Self:
        self._admission.claims[self._ticket] = self
        return super().__enter__()

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        del self._admission.claims[self._ticket]
        self._admission.scheduler.retire(self._ticket, time.monotonic())
        self._admission.decide()
        super().__exit__(kind, error, trace)


class Admission:
    def __init__(self, scheduler: Scheduler) -> None:
        self.scheduler = scheduler
        self.claims: dict[Ticket, Claim] = {}
        self._timer: asyncio.TimerHandle | None = None
        self._timer_at = math.inf

    def interrupt(self, lease: Lease, reason: GatewayError) -> None:
        """From now on no token of this lease reaches its caller."""
        lease.void = True
        self.claims[lease.ticket].cut_short(reason)

    def requeue(self) -> None:
        """Has each waiting request find its lane afresh. It keeps its place, which goes by time."""
        for ticket, claim in self.claims.items():
            if not claim.decision:
                self.scheduler.retire(ticket, time.monotonic())  # So that it starts nowhere now.
                claim.cut_short(Interrupted("the fleet has changed"))

    def decide(self) -> None:
        """Call after telling the scheduler anything that could let a waiting request start."""
        now = time.monotonic()
        for decision in self.scheduler.decide(now):
            if isinstance(decision, Preemption):
                self.interrupt(decision.lease, Interrupted("preempted"))
            else:
                self.claims[decision.ticket].decided(decision)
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
