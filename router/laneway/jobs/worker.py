"""Polls the store for unfinished jobs, and runs this gateway's part of each."""

import asyncio
import contextlib
import logging
import math
import secrets
import time
from collections import Counter
from collections.abc import Coroutine
from functools import partial
from typing import Any

from laneway.core.errors import GatewayError
from laneway.core.turns import Turns
from laneway.jobs.backlog import Backlogs
from laneway.jobs.batch import LAST_SAVE_S, BatchRun
from laneway.jobs.context import WorkerContext
from laneway.jobs.ingest import ingest
from laneway.jobs.job import Job, State
from laneway.jobs.store import jobs, lines, retention
from laneway.jobs.tuning.run import TuningRun
from laneway.jobs.tuning.tuner import Tuner
from laneway.serving.dispatcher import Dispatcher
from laneway.state.database import Database
from laneway.telemetry.metrics import Metrics
from laneway.telemetry.snapshot import JobsView

POLL_S = 1.0
BUSY_POLL_S = 0.25
PURGE_EVERY_S = 30.0
# The number of files that may be read at once, in total and per tenant.
READERS, READERS_PER_TENANT = 3, 2

# A file is read even after a short window ends, so that each line gets an expiry error.
_OVERTIME_S = {State.RUNNING: 0.0, State.VALIDATING: 3600.0}
_ACTIVE = (State.VALIDATING, State.RUNNING, State.CANCELLING, State.EXPIRING)

log = logging.getLogger(__name__)


class Worker:
    def __init__(self, database: Database, dispatcher: Dispatcher, metrics: Metrics) -> None:
        #: The jobs that have not ended, as of the last poll.
        self.active: list[Job] = []
        self.context = WorkerContext(1 + secrets.randbits(62), database, dispatcher, metrics)
        self.tuner = Tuner(self.context)
        self.backlogs = Backlogs(self.context)
        self._runs: dict[int, BatchRun] = {}
        self._tasks: dict[int, asyncio.Task[None]] = {}
        self._readers = Turns(READERS, READERS_PER_TENANT)
        self._purge_due = asyncio.Event()
        self._woken = asyncio.Event()
        self._renewed_at = 0.0
        self._leaving = False

    def wake(self) -> None:
        """Polls the store at once, because a job has changed."""
        self._woken.set()

    def purge_soon(self) -> None:
        self._purge_due.set()

    def view(self) -> JobsView:
        counts = Counter(job.state for job in self.active)
        return JobsView(
            by_state={state.value: counts[state] for state in _ACTIVE},
            lines_left=sum(job.total - job.answered for job in self.active if job.is_batch),
            at_risk=sum(run.at_risk for run in self._runs.values()),
            storage_up=not self.context.backoff.error_message,
        )

    def leave(self) -> None:
        self._leaving = True
        for run in self._runs.values():
            run.leave()

    async def run(self) -> None:
        """Works on jobs until it is cancelled or fails, then saves results and releases leases.

        Calling it again carries on with every job.
        """
        try:
            async with asyncio.TaskGroup() as group:
                group.create_task(self._keep_purging())
                group.create_task(self.backlogs.run())
                while True:
                    self._woken.clear()
                    if self.context.database.exists:
                        await self.context.backoff.retry(self._poll)
                    else:
                        self.context.dispatcher.fleet.set_tuned(())
                    with contextlib.suppress(TimeoutError):
                        async with asyncio.timeout(BUSY_POLL_S if self.active else POLL_S):
                            await self._woken.wait()
        finally:
            await self._stop_jobs()

    async def _poll(self) -> None:
        database, now = self.context.database, time.time()
        self.active = await database.read(jobs.active)
        self.backlogs.update(self.active)
        if self.active and now - self._renewed_at > lines.LEASE_S / 4:
            await database.write(lines.renew, self.context.worker_id, now)
            self._renewed_at = now
        await self.tuner.sync(self.active)
        for key in self._tasks.keys() - {job.key for job in self.active}:
            self._cancel(key)
        for job in self.active:
            if now > job.deadline + _OVERTIME_S.get(job.state, math.inf):
                await database.write(jobs.expire, job.key, now)
            run = self._runs.get(job.key)
            if run and job.batch.requests_per_second and job.owner != self.context.worker_id:
                self._cancel(job.key)
            elif run:
                run.update(job, now)
            elif job.key not in self._tasks and not self._leaving:
                await self._claim_job(job, now)

    async def _claim_job(self, job: Job, now: float) -> None:
        """Starts work on a job, unless another worker must have it or its tenant is unknown.

        A job whose tenant is not configured here waits, and in the end expires.
        """
        context = self.context
        if (
            job.is_batch
            and job.state is State.RUNNING
            and not context.dispatcher.tenants.knows(job.tenant)
        ):
            return
        alone = job.state is State.VALIDATING or not job.is_batch or job.batch.requests_per_second
        if alone and not await context.database.write(
            lines.claim_job, job.key, context.worker_id, now
        ):
            return
        if job.state is State.VALIDATING:
            self._start(job, self._read(job))
        elif not job.is_batch:
            self._start(job, TuningRun(context, self.tuner.trainers, job).run())
        else:
            self._runs[job.key] = run = BatchRun(context, job)
            self._start(job, run.run())

    async def _read(self, job: Job) -> None:
        async def attempt() -> None:
            # The slot is released between tries, or a failing file would hold it forever.
            async with self._readers.take(job.tenant):
                await ingest(self.context.database, job, self.context.worker_id)

        await self.context.backoff.retry(attempt)

    def _start(self, job: Job, work: Coroutine[Any, Any, None]) -> None:
        self._tasks[job.key] = task = asyncio.create_task(work)
        task.add_done_callback(partial(self._ended, job))

    def _cancel(self, key: int) -> None:
        """Cancels the work on a job only once, so that its last save is not cut short."""
        if not self._tasks[key].cancelling():
            self._tasks[key].cancel()

    def _ended(self, job: Job, task: asyncio.Task[None]) -> None:
        del self._tasks[job.key]
        self._runs.pop(job.key, None)
        if not task.cancelled():
            if error := task.exception():
                log.error("a job crashed, and will go on", exc_info=error, extra={"job": job.id})
            else:
                self.wake()

    async def _keep_purging(self) -> None:
        database = self.context.database
        while True:
            with contextlib.suppress(GatewayError):  # `_poll` reports it.
                while database.exists and await database.write(retention.purge_some, time.time()):
                    await asyncio.sleep(0.05)
                if database.exists:
                    await self.tuner.remove_unused_folders()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(PURGE_EVERY_S):
                    await self._purge_due.wait()
            self._purge_due.clear()

    async def _stop_jobs(self) -> None:
        give_up_at = asyncio.get_running_loop().time() + LAST_SAVE_S
        for key in self._tasks:
            self._cancel(key)
        await asyncio.gather(*self._tasks.values(), return_exceptions=True)
        if not self._renewed_at:
            return
        self._renewed_at = 0.0
        try:
            async with asyncio.timeout_at(give_up_at):
                await self.context.database.write(lines.release_leases, self.context.worker_id)
        except (GatewayError, TimeoutError):
            pass  # They will lapse.
        except Exception:  # Raising here would replace a cancellation.
            log.exception("the leases on jobs were not released")
