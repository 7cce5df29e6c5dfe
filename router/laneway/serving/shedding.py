"""Shares the gateway's own CPU among requests, and refuses those that it has no time for.

An overloaded event loop leaves its backlog in sockets and in grpcio, where nothing can measure or
reorder it. So only a few requests may start in each pass of the loop. Passes stay short, new calls
are taken in at once, and the backlog forms here. As in FQ-CoDel, each tenant's class has its own
queue, which is cut short once its delay has stayed high for an interval.
"""

import asyncio
import math
from collections import deque
from collections.abc import Callable, Mapping
from time import monotonic

from laneway.core.errors import GatewayFull, Saturated
from laneway.core.settings import LatencyClass
from laneway.policy.classify import Verdict
from laneway.serving.permits import Permits
from laneway.telemetry.observers import observe

# Work with no target is refused once this share of the slots or the memory is in use.
BULK_SHARE = 0.75

# The starts in one pass. Tokens make the passes longer, so every `STREAMS_PER_START` add one.
MIN_STARTS, MAX_STARTS, STREAMS_PER_START = 2, 32, 128
# Work with no target starts only after a pass that took less than this.
BULK_PASS_S = 0.05
# The most refusals in one pass. While there is room for more, calls are read to learn their class.
REFUSALS_PER_PASS = 16
# Past this many, refusals no longer wait for their pass, since each holds memory.
MAX_WAITING_REFUSALS = 4096

TICK_S = 0.05
# A queue is overloaded if, for the interval, its delay stays above the target and it does not drain
# to this share of its length.
TARGET_S, INTERVAL_S, DRAINED_SHARE = 0.1, 1.0, 0.9
# What an overloaded queue holds, each for no longer than the interval.
SHORT_QUEUE = 32

# Stands for the class of a tenant's queue of job lines. No class can have this name.
_JOBS = " jobs"

_Turn = asyncio.Future[bool]


class _Queue:
    """The requests of one tenant's class that wait to start."""

    def __init__(self, verdict: Verdict) -> None:
        self.verdict = verdict
        #: From the oldest, each with when it came.
        self.waiting: deque[tuple[float, _Turn]] = deque()
        self.overloaded_until = -math.inf
        self._longest = self._standing_ticks = 0

    def delay_s(self, now: float) -> float:
        return now - self.waiting[0][0] if self.waiting else 0.0

    def turn_order(self) -> tuple[int, float]:
        return -self.verdict.target.priority, self.waiting[0][0]

    def is_full(self, length: int, now: float) -> bool:
        """Whether it is overloaded and this long, in which case it stays overloaded."""
        if is_full := now < self.overloaded_until and len(self.waiting) >= length:
            self.overloaded_until = now + INTERVAL_S
        return is_full

    def tick(self, now: float) -> None:
        """Ticks are counted, and not time, since a process that was stopped is not overloaded."""
        length = len(self.waiting)
        if self.delay_s(now) <= TARGET_S or length < DRAINED_SHARE * self._longest:
            self._longest, self._standing_ticks = length, 0
            return
        self._longest, self._standing_ticks = max(self._longest, length), self._standing_ticks + 1
        if self._standing_ticks * TICK_S >= INTERVAL_S:
            self.overloaded_until = now + INTERVAL_S

    def answer(self, may_start: bool, count: int, came_before: float = math.inf) -> int:
        """Answers the oldest few whose callers have not left, and returns how many that was."""
        answered = 0
        while self.waiting and answered < count and self.waiting[0][0] < came_before:
            if not (turn := self.waiting.popleft()[1]).done():
                turn.set_result(may_start)
                answered += 1
        return answered


class LoadShedder:
    def __init__(
        self,
        classes: Mapping[str, LatencyClass],
        permits: Permits,
        count_streams: Callable[[], int],
    ) -> None:
        self.configure(classes)
        self._permits, self._count_streams = permits, count_streams
        #: By tenant and class.
        self._queues: dict[str, dict[str, _Queue]] = {}
        #: The tenants that have requests waiting, in the order of their turns.
        self._turns: dict[str, None] = {}
        #: Each with its tenant.
        self._overloaded: dict[_Queue, str] = {}
        self._refusals: deque[_Turn] = deque()
        self._starts_left = MIN_STARTS
        self._refusals_left = self._reads_left = REFUSALS_PER_PASS
        self._is_counting_passes = False

    def configure(self, classes: Mapping[str, LatencyClass]) -> None:
        self._top_priority = max(each.priority for each in classes.values())

    @property
    def is_overloaded(self) -> bool:
        return bool(self._overloaded)

    def refuses_unread(self, tenant: str, declared_class: str, is_read: bool) -> Verdict | None:
        """Returns the class under which to refuse a call before any work is done on it, if any."""
        if not (own := [queue for queue, name in self._overloaded.items() if name == tenant]):
            return None
        if declared_class:
            queue = self._queues[tenant].get(declared_class)
            return queue.verdict if queue and queue.is_full(SHORT_QUEUE, monotonic()) else None
        if is_read:
            return None
        queue = max(own, key=lambda each: each.verdict.target.priority)
        is_top = queue.verdict.target.priority >= self._top_priority
        if is_top and queue.is_full(SHORT_QUEUE, monotonic()):
            return queue.verdict  # No class would fare better.
        self._count_passes()
        self._reads_left -= 1
        return queue.verdict if self._reads_left < 0 else None

    async def admit(self, verdict: Verdict, tenant: str, is_job: bool = False) -> None:
        """Waits until a request may start, or raises `GatewayFull`.

        A job limits its own open lines, so they wait for as long as it takes.
        """
        for shares in () if verdict.target.ttft_s else (self._permits.slots, self._permits.memory):
            if shares.used > BULK_SHARE * shares.size and _is_heavy(shares.by_tenant, tenant):
                raise GatewayFull("the gateway has too many open requests")
        if verdict.target.ttft_s and self._starts_left and not self._turns:
            self._starts_left -= 1
            if not self._starts_left:
                self._count_passes()
            return
        queues = self._queues.setdefault(tenant, {})
        if not (queue := queues.get(name := _JOBS if is_job else verdict.latency_class)):
            queue = queues[name] = _Queue(verdict)
        # Calls that were let past `refuses_unread` together may all have their places.
        if queue.is_full(2 * SHORT_QUEUE, now := monotonic()):
            raise Saturated
        queue.waiting.append((now, turn := asyncio.get_running_loop().create_future()))
        queue.verdict, self._turns[tenant] = verdict, None
        self._count_passes()
        if not await turn:
            raise Saturated

    async def before_refusal(self) -> None:
        """Waits for a pass with room, so that callers who retry at once cannot make passes long."""
        self._count_passes()
        self._refusals_left -= 1
        if self._refusals_left < 0 and len(self._refusals) < MAX_WAITING_REFUSALS:
            self._refusals.append(turn := asyncio.get_running_loop().create_future())
            await turn

    async def run(self, on_lag: Callable[[float], None]) -> None:
        """Finds overloaded queues, and reports how long work waits for the loop."""
        while True:
            due_at = monotonic() + TICK_S
            await asyncio.sleep(TICK_S)
            delay_s = self.tick(now := monotonic())
            observe(on_lag, max(now - due_at, delay_s))

    def tick(self, now: float) -> float:
        """Returns the longest that any request has been waiting, apart from the lines of jobs."""
        self._overloaded, longest_s = {}, 0.0
        for tenant, queues in list(self._queues.items()):
            for name, queue in list(queues.items()):
                if name != _JOBS:
                    queue.tick(now)
                    longest_s = max(longest_s, queue.delay_s(now))
                if now < queue.overloaded_until:
                    self._overloaded[queue] = tenant
                elif not queue.waiting:
                    del queues[name]
            if not (queues or tenant in self._turns):
                del self._queues[tenant]
        return longest_s

    def _count_passes(self) -> None:
        if not self._is_counting_passes:
            self._is_counting_passes = True
            asyncio.get_running_loop().call_soon(self._next_pass, monotonic())

    def _next_pass(self, began_at: float) -> None:
        self._is_counting_passes, now = False, monotonic()
        starts = min(MAX_STARTS, MIN_STARTS + self._count_streams() // STREAMS_PER_START)
        self._refusals_left = REFUSALS_PER_PASS + starts
        while self._refusals and self._refusals_left:
            if not (turn := self._refusals.popleft()).done():
                turn.set_result(True)
            self._refusals_left -= 1
        self._reads_left = starts + self._refusals_left
        for queue in self._overloaded:
            queue.answer(False, REFUSALS_PER_PASS // 2, came_before=now - INTERVAL_S)
        self._starts_left = self._start(starts, takes_bulk=now - began_at < BULK_PASS_S)
        if self._turns or self._refusals or not self._starts_left:
            self._count_passes()

    def _start(self, count: int, takes_bulk: bool) -> int:
        """Starts up to `count` requests, and returns how many more could have started.

        Tenants take turns, each with its most urgent class. Bulk work gets one start in a turn.
        """
        passed_over = 0
        while count and passed_over < len(self._turns):
            del self._turns[tenant := next(iter(self._turns))]
            if waiting := [each for each in self._queues[tenant].values() if each.waiting]:
                self._turns[tenant], queue = None, min(waiting, key=_Queue.turn_order)
                started = queue.answer(True, count if queue.verdict.target.ttft_s else takes_bulk)
                count, passed_over = count - started, passed_over + (not started)
        return count


def _is_heavy(by_tenant: Mapping[str, float], tenant: str) -> bool:
    """Whether a tenant has an equal share of something, or more."""
    return by_tenant.get(tenant, 0) * len(by_tenant) >= sum(by_tenant.values())
