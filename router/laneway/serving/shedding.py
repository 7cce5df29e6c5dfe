"""Shares the gateway's own CPU among requests, and refuses those that it has no time for.

An overloaded event loop leaves its backlog in sockets, where nothing can measure or
reorder it. So each pass of the loop starts only as many requests as fit in a slice of time. Passes
stay short, new calls are taken in at once, and the backlog forms here. As in FQ-CoDel, each
tenant's class has its own queue, which is cut short once its delay has stayed high for an interval.
"""

import asyncio
import math
from collections import deque
from collections.abc import Callable, Mapping
from time import monotonic

from laneway.core.errors import GatewayFull, Saturated
from laneway.policy.classify import Verdict
from laneway.serving.permits import Permits
from laneway.telemetry.observers import observe

# Work with no target is refused once this share of the slots or the memory is in use.
BULK_SHARE = 0.75

# The time in one pass for starts and deferred work: this much, or this share of a longer pass.
SLICE_S, SLICE_SHARE = 0.002, 0.25
# The bounds on the starts in one pass. Below one, only the deferred work shrinks.
LEAST_BATCH, FIRST_BATCH, MOST_BATCH = 0.125, 2.0, 32.0
# Work with no target starts only after a pass that took less than this.
BULK_PASS_S = 0.05
# Deferred work in one pass, for each start: at first, and once the oldest has waited for a while.
DEFERRED_PER_START, OVERDUE_PER_START, MAX_DEFERRAL_S = 6, 24, 1.0
# Past this much, work is no longer deferred, since each piece holds memory.
MAX_DEFERRED = 50_000
# While calls are refused only after they were read, this many may be read in one pass.
READS_PER_PASS = 16

TICK_S = 0.05
# A queue is overloaded if, for the interval, its delay stays above the target and it does not drain
# to this share of its length.
TARGET_S, INTERVAL_S, DRAINED_SHARE = 0.1, 1.0, 0.9
# What an overloaded queue holds, each for no longer than the interval.
SHORT_QUEUE = 32

# Stands for the class of a tenant's queue of job lines. No class can have this name.
_JOBS = " jobs"

_Turn = asyncio.Future[None]


class _Queue:
    """The requests of one tenant's class that wait to start."""

    def __init__(self, verdict: Verdict) -> None:
        self.verdict = verdict
        #: From the oldest, each with when it came.
        self.waiting: deque[tuple[float, _Turn]] = deque()
        self.overloaded_until = -math.inf
        #: When this queue last refused a request after parsing it, having misjudged its class.
        self.misjudged_at = -math.inf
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
        """Detects overload. It counts ticks and not time, to ignore a process that was stopped."""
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
                turn.set_result(None) if may_start else turn.set_exception(Saturated())
                answered += 1
        return answered


class LoadShedder:
    """Decides when each request may start, by tenant and class, so that the event loop keeps up."""

    def __init__(self, permits: Permits) -> None:
        self._permits = permits
        #: By tenant and class.
        self._queues: dict[str, dict[str, _Queue]] = {}
        #: The tenants that have requests waiting, in the order of their turns.
        self._turns: dict[str, None] = {}
        #: Each with its tenant.
        self._overloaded: dict[_Queue, str] = {}
        self.is_overloaded = False
        #: From the oldest, each with when it was deferred.
        self._deferred: deque[tuple[float, Callable[[], object]]] = deque()
        #: How many requests may start in one pass, and what is left of this pass's allowances.
        self._batch, self._starts_left = FIRST_BATCH, round(FIRST_BATCH)
        self._deferred_left, self._reads_left = (
            DEFERRED_PER_START * self._starts_left,
            READS_PER_PASS,
        )
        #: When the tasks that the last pass woke began to run.
        self._work_began_at = 0.0
        self._is_counting_passes = False

    def refuses_unread(self, tenant: str, likely_class: str) -> Verdict | None:
        """Returns the class under which to refuse a call before any work is done on it, if any."""
        if not (queues := self._queues.get(tenant)):
            return None
        now = monotonic()
        if (queue := queues.get(likely_class)) and queue.is_full(SHORT_QUEUE, now):
            return queue.verdict
        for queue in queues.values():
            if now < queue.misjudged_at + INTERVAL_S:
                self._count_passes()
                self._reads_left -= 1
                return queue.verdict if self._reads_left < 0 else None
        return None

    def admit(self, verdict: Verdict, tenant: str, is_job: bool = False) -> _Turn | None:
        """Returns None if a request may start now, and otherwise a future to await.

        Both this method and the future may raise `GatewayFull`. A batch job limits its own
        concurrency, so its requests wait and are not shed.
        """
        if not verdict.target.ttft_s:
            for shares in (self._permits.slots, self._permits.memory):
                if shares.used > BULK_SHARE * shares.size and _is_heavy(shares.by_tenant, tenant):
                    raise GatewayFull("the gateway has too many open requests")
        elif self._starts_left and tenant not in self._turns:
            self._starts_left -= 1
            if not self._starts_left:
                self._count_passes()
            return None
        queues = self._queues.setdefault(tenant, {})
        if not (queue := queues.get(name := _JOBS if is_job else verdict.latency_class)):
            queue = queues[name] = _Queue(verdict)
        # Calls that were let past `refuses_unread` together may all have their places.
        if queue.is_full(4 * SHORT_QUEUE, now := monotonic()):
            queue.misjudged_at = now
            raise Saturated
        queue.waiting.append((now, turn := asyncio.get_running_loop().create_future()))
        queue.verdict, self._turns[tenant] = verdict, None
        self._count_passes()
        return turn

    def defer(self, work: Callable[[], object]) -> None:
        """Runs work that can wait, such as a refusal, or the end of a call whose caller has left.

        Only a little runs in each pass, so that thousands at once hold up no stream.
        """
        self._count_passes()
        if (self._deferred_left and not self._deferred) or len(self._deferred) >= MAX_DEFERRED:
            self._deferred_left = max(0, self._deferred_left - 1)
            work()
        else:
            self._deferred.append((monotonic(), work))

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
        self.is_overloaded = bool(self._overloaded)
        return longest_s

    def _count_passes(self, deferred_s: float | None = None) -> None:
        if not self._is_counting_passes:
            self._is_counting_passes = True
            asyncio.get_running_loop().call_soon(self._next_pass, monotonic(), deferred_s)

    def _next_pass(self, began_at: float, deferred_s: float | None) -> None:
        """Lets the next batch go. `deferred_s` is None unless the last batch left work waiting."""
        now = monotonic()
        if deferred_s is not None:
            self._resize_batch(deferred_s + now - self._work_began_at, now - began_at)
        # The tasks that are woken below run between this callback and the next pass's.
        asyncio.get_running_loop().call_soon(self._note_work_begins)
        is_overdue = self._deferred and now - self._deferred[0][0] > MAX_DEFERRAL_S
        per_start = OVERDUE_PER_START if is_overdue else DEFERRED_PER_START
        self._deferred_left, self._reads_left = math.ceil(self._batch * per_start), READS_PER_PASS
        while self._deferred and self._deferred_left:
            self._deferred_left -= 1
            observe(self._deferred.popleft()[1])
        starts = math.ceil(self._batch)
        for queue in self._overloaded:
            queue.answer(False, starts * DEFERRED_PER_START, came_before=now - INTERVAL_S)
        unused = self._start(starts, takes_bulk=now - began_at < BULK_PASS_S)
        # A tenant that has nothing waiting goes first, as a new flow does in FQ-CoDel.
        self._starts_left, self._is_counting_passes = max(1, unused), False
        if self._turns or self._deferred or not unused:
            self._count_passes(monotonic() - now if self._deferred or not unused else None)

    def _note_work_begins(self) -> None:
        self._work_began_at = monotonic()

    def _resize_batch(self, work_s: float, pass_s: float) -> None:
        """Shrinks a batch that overran its slice at once, and grows one that did not slowly."""
        factor = min(1.1, max(SLICE_S, SLICE_SHARE * pass_s) / max(work_s, 1e-6))
        self._batch = min(MOST_BATCH, max(LEAST_BATCH, self._batch * max(factor, 0.5)))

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
