"""Runs one batch job on one worker: claims lines, sends them, and saves the results.

Each job keeps the same amount of work waiting in the scheduler's queue, which is first come, first
served. Jobs therefore share the fleet evenly, without knowing its size.
"""

import asyncio
import logging
import math
import random
import time
from collections import deque
from functools import partial

from asyncio_throttle.throttler import Throttler

from laneway.core.errors import (
    BackendError,
    GatewayError,
    GatewayFull,
    InvalidRequest,
    Overloaded,
    Unavailable,
)
from laneway.jobs.caller import LineCaller
from laneway.jobs.context import WorkerContext
from laneway.jobs.job import Job, Line, State
from laneway.jobs.store import lines, results
from laneway.jobs.store.results import Answer
from laneway.jobs.waiting import WaitingLines

WAITING_BYTES = 128 << 10
AT_RISK_WEIGHT = 8
# A job is at risk if, at its recent rate, it needs more than this share of the time that it has.
AT_RISK_SHARE = 0.8
RATE_WINDOW_S = 60.0
# Lines that are running, or whose results are not yet saved.
MAX_OPEN_LINES = 8192
MAX_UNSAVED_BYTES = 16 << 20
STARTS_PER_TURN = 8
SAVE_EVERY_S = 0.25
LAST_SAVE_S = 5.0
ANSWERS_PER_SAVE = 1000
IDLE_POLL_S = 0.5
BACKEND_FAILURES = 3
LONGEST_PAUSE_S = 30.0

_STOPS = {
    State.CANCELLING: ("batch_cancelled", "the job was cancelled before this line was answered"),
    State.EXPIRING: ("batch_expired", "the completion window ended before this line was answered"),
}

log = logging.getLogger(__name__)


class BatchRun:
    def __init__(self, context: WorkerContext, job: Job) -> None:
        self.job = job
        self.at_risk = False
        self._context = context
        self._throttle = _throttle(job.batch.requests_per_second)
        self._history: deque[tuple[float, int]] = deque()
        self._open: dict[asyncio.Task[None], Line] = {}
        self._waiting = WaitingLines()
        self._unsaved: list[Answer] = []
        self._unsaved_bytes = 0
        self._unsaved_dollars = 0.0
        self._saving = asyncio.Lock()
        self._room = asyncio.Event()
        self._answered = asyncio.Event()
        self._leaving = False

    def update(self, job: Job, now: float) -> None:
        """Takes in the job's stored state, which includes the progress of every replica."""
        if job.state is not self.job.state:
            for task in self._open:
                task.cancel()
        self.job, history = job, self._history
        history.append((now, job.answered))
        while now - history[0][0] > RATE_WINDOW_S:
            history.popleft()
        if (span_s := now - history[0][0]) > 0:
            rate = (job.answered - history[0][1]) / span_s
            # With slow lines the rate is 0 at first, which means nothing while much time is left.
            known = rate or span_s > min(RATE_WINDOW_S / 2, (job.deadline - now) / 10)
            reach = rate * AT_RISK_SHARE * (job.deadline - now)
            self.at_risk = bool(known) and reach < job.total - job.answered
        self._waiting.find_stalled(now)
        self._room.set()

    def leave(self) -> None:
        """Lets the lines that are on a backend finish, and leaves the rest to other workers."""
        self._leaving = True
        for task, line in self._open.items():
            if line in self._waiting:
                task.cancel()

    async def run(self) -> None:
        """Claims, answers and saves lines until it is cancelled, and then saves what is left."""
        try:
            async with asyncio.TaskGroup() as group:
                group.create_task(self._keep_saving())
                await self._feed()
        finally:
            await self._finish()

    async def _finish(self) -> None:
        """Ends the open lines, whose attempts are then billed, and saves for the last time."""
        for task in self._open:
            task.cancel()
        try:
            async with asyncio.timeout(LAST_SAVE_S):
                await asyncio.gather(*self._open, return_exceptions=True)
                await self._save()
        except (GatewayError, TimeoutError):
            pass  # Those lines will be run again.
        except Exception:  # Raising here would replace a cancellation.
            log.exception("the last results were not saved")

    async def _keep_saving(self) -> None:
        while await self._answered.wait():
            self._answered.clear()
            # A cancelled write may still commit, and its dollars would then be added twice.
            await self._context.backoff.retry(lambda: asyncio.shield(self._save()))
            await asyncio.sleep(SAVE_EVERY_S)

    async def _save(self) -> None:
        database, counter = self._context.database, self._context.metrics.job_lines
        async with self._saving:
            while self._unsaved or self._unsaved_dollars:
                answers, dollars = self._unsaved[:ANSWERS_PER_SAVE], self._unsaved_dollars
                await database.write(results.save, self.job.key, answers, dollars, time.time())
                del self._unsaved[: len(answers)]
                self._unsaved_dollars -= dollars
                succeeded = sum(answer.result.succeeded for answer in answers)
                counter.labels("succeeded").inc(succeeded)
                counter.labels("failed").inc(len(answers) - succeeded)
                self._unsaved_bytes -= sum(len(answer.result.json) for answer in answers)
                self._room.set()

    async def _feed(self) -> None:
        while not self._leaving:
            try:
                with self._context.dispatcher.permits.hold_for(self.job.tenant) as permit:
                    permit.hold("page", lines.PAGE_MEMORY_BYTES)
                    claimed = deque(await self._context.backoff.retry(self._claim))
                    permit.hold("page", sum(len(line.body) for line in claimed), must=True)
                    if claimed:
                        await self._begin_all(claimed)
                        continue
            except GatewayFull:
                pass
            await asyncio.sleep(IDLE_POLL_S)

    async def _begin_all(self, claimed: deque[Line]) -> None:
        """Starts the lines as room is made, but gives back those whose model has stalled."""
        context, passed_over = self._context, list[int]()
        while claimed and not self._leaving:
            while not self._has_room():
                self._room.clear()
                await self._room.wait()
            async with context.starts.take(self.job.tenant):
                for _ in range(STARTS_PER_TURN):
                    if claimed and claimed[0].model_key in self._waiting.stalled:
                        passed_over.append(claimed.popleft().number)
                    elif claimed and self._has_room() and not self._leaving:
                        self._begin(claimed.popleft())
                await asyncio.sleep(0)
        if passed_over:
            whose = self.job.key, context.worker_id
            await context.backoff.retry(
                lambda: context.database.write(lines.give_back, *whose, passed_over)
            )

    async def _claim(self) -> list[Line]:
        database, key, worker = self._context.database, self.job.key, self._context.worker_id
        stalled = list(self._waiting.stalled)
        if claimed := await database.write(lines.claim, key, worker, stalled):
            return claimed
        idle = not (self._open or self._unsaved)
        await database.write(
            lines.free, key, worker if idle else 0, time.time(), bool(self._throttle)
        )
        return await database.write(lines.claim, key, worker, stalled)

    def _has_room(self) -> bool:
        # Paced lines wait one at a time, or they could pile up and then start all at once.
        room = 1 if self._throttle else WAITING_BYTES * (AT_RISK_WEIGHT if self.at_risk else 1)
        return (
            self._waiting.size_bytes < room
            and len(self._open) + len(self._unsaved) < MAX_OPEN_LINES
            and self._unsaved_bytes < MAX_UNSAVED_BYTES
        )

    def _begin(self, line: Line) -> None:
        caller = LineCaller(self.job, line, partial(self._stop_waiting, line), self._billed)
        if line.problem:
            self._keep(caller.failed(InvalidRequest(line.problem)))
        elif stop := _STOPS.get(self.job.state):
            self._keep(caller.unasked(*stop))
        else:
            self._waiting.add(line)
            task = asyncio.create_task(self._answer(line, caller))
            self._open[task] = line
            task.add_done_callback(partial(self._ended, caller))

    async def _answer(self, line: Line, caller: LineCaller) -> None:
        """Sends a line. While the gateway has no capacity, it retries until the job ends."""
        failures = 0
        while not self._leaving:
            if self._throttle:
                await self._throttle.acquire()  # type: ignore[no-untyped-call]
            caller.arrived_at = time.monotonic()
            try:
                return self._keep(caller.succeeded(await caller.send(self._context.dispatcher)))
            except (Overloaded, GatewayFull, Unavailable) as error:
                pause_s = min(error.retry_after_s or 1, LONGEST_PAUSE_S)
            except GatewayError as error:
                pause_s = failures = failures + 1
                if not isinstance(error, BackendError) or failures == BACKEND_FAILURES:
                    return self._keep(caller.failed(error))
            self._waiting.add(line)
            await asyncio.sleep(0 if self._leaving else pause_s * random.uniform(0.5, 1))
        return None

    def _ended(self, caller: LineCaller, task: asyncio.Task[None]) -> None:
        self._stop_waiting(self._open.pop(task))
        self._room.set()
        if task.cancelled():
            if stop := _STOPS.get(self.job.state):
                self._keep(caller.unasked(*stop))
        elif error := task.exception():
            log.error("a line crashed", exc_info=error, extra={"request_id": caller.request_id})
            self._keep(caller.failed(GatewayError("internal error")))

    def _stop_waiting(self, line: Line) -> None:
        self._waiting.remove(line)
        self._room.set()

    def _billed(self, dollars: float) -> None:
        if dollars:
            self._unsaved_dollars += dollars
            self._answered.set()

    def _keep(self, answer: Answer) -> None:
        self._unsaved.append(answer)
        self._unsaved_bytes += len(answer.result.json)
        self._answered.set()


def _throttle(per_second: float | None) -> Throttler | None:
    """Builds a rate limiter for a whole number of starts, in about a second or more."""
    if per_second is None:
        return None
    starts = math.ceil(per_second)
    return Throttler(starts, starts / per_second)
