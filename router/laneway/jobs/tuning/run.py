"""Runs one fine-tuning job. Each step reads the stored state, so any worker can take over."""

import asyncio
import logging
import time
from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from laneway.config.trainers import Trainer
from laneway.jobs.context import WorkerContext
from laneway.jobs.job import Job, Report, Stage, State, TuningSpec
from laneway.jobs.store import jobs, tuning
from laneway.jobs.tuning.ray import Ray, Submission, TrainerUnavailable
from laneway.jobs.tuning.trainers import Trainers
from laneway.jobs.tuning.workspace import Workspace

STEP_EVERY_S = 1.0
# The time that all replicas need to lend a backend, and the longest wait for its requests.
MIN_DRAIN_S, MAX_DRAIN_S = 2.0, 600.0
MAX_ATTEMPTS = 3
#: A job that is to stop ends after this, even if its trainer has never answered.
MAX_STOPPING_S = 600.0

_ENDS = {State.CANCELLING: State.CANCELLED, State.EXPIRING: State.EXPIRED}
_NO_ADAPTER = "looking for the adapter in the shared folder"
_HOW_TO_SHARE = (
    "; if Ray runs as another user, give the trainer's folder a group that has both users, "
    "and mode 2770"
)

log = logging.getLogger(__name__)


class _JobEnded(Exception):
    """The job has ended, or another worker has taken it."""


async def _answering(trainers: dict[str, Trainer], submission: str) -> dict[str, Trainer]:
    """Returns the trainers that answer, or raises. No backend is drained for one that is down."""
    answering, away = {}, TrainerUnavailable()
    for name, trainer in trainers.items():
        try:
            await Ray(trainer).find(submission)
            answering[name] = trainer
        except TrainerUnavailable as error:
            away = error
    if not answering:
        raise away
    return answering


class TuningRun:
    def __init__(self, context: WorkerContext, trainers: Trainers, job: Job) -> None:
        assert isinstance(job.spec, TuningSpec)
        self._context, self._trainers = context, trainers
        self._job, self._model = job, job.spec.model
        self._draining_since: float | None = None

    async def run(self) -> None:
        try:
            while True:
                await self._context.backoff.retry(self._step)
                await asyncio.sleep(STEP_EVERY_S)
        except _JobEnded:
            pass

    async def _step(self) -> None:
        job = self._own(await self._context.database.read(jobs.by_key, self._job.key))
        trainer = self._trainers.by_name.get(job.tuning.trainer)
        try:
            if job.state in _ENDS:
                await self._stop(trainer)
            elif job.tuning.stage is Stage.WAITING:
                await self._assign_trainer()
            elif not trainer or self._model not in trainer.models:
                cause = f"trainer {job.tuning.trainer} is no longer configured for {self._model}"
                await self._note(note=cause)
            elif job.tuning.stage is Stage.DRAINING:
                await self._drain(trainer)
            else:
                await self._follow(trainer)
        except TrainerUnavailable as error:
            await self._note(note=str(error))

    async def _assign_trainer(self) -> None:
        job = self._job
        if not self._context.dispatcher.tenants.knows(job.tenant):
            await self._note(note="its tenant is no longer configured")
        elif not self._trainers.open_to(job.tenant, self._model):
            await self._note(note="policy no longer allows it on any trainer")
        elif free := self._trainers.free_for(job, self._model):
            answering = await _answering(free, self._submission)
            self._own(await self._write(tuning.assign_trainer, answering))

    async def _drain(self, trainer: Trainer) -> None:
        self._draining_since = self._draining_since or time.monotonic()
        waited_s, dispatcher = time.monotonic() - self._draining_since, self._context.dispatcher
        sharing = [
            b for b in dispatcher.fleet if b.settings.entry.lower() in trainer.shares_gpus_with
        ]
        busy = [b.name for b in sharing if b.lent and dispatcher.sequences_on(b.name)]
        if busy and waited_s < MAX_DRAIN_S:
            await self._note(note=f"waiting for requests to end on {', '.join(busy)}")
        elif not sharing or waited_s >= MIN_DRAIN_S:
            await self._note(stage=Stage.STARTING, note="")

    async def _follow(self, trainer: Trainer) -> None:
        ray, job, workspace = Ray(trainer), self._job, Workspace(self._job.folder or "")
        found = await ray.find(self._submission)
        report = await self._report(workspace)
        if found is None and not job.tuning.is_submitted:
            await self._prepare(workspace, trainer.models[self._model])
            await ray.submit(self._submission, workspace.script)
        elif found is None:
            found = Submission(True, report.loss_after is not None, True, "Ray has forgotten it")
        stage = Stage.TRAINING if report.steps else Stage.STARTING
        note = _NO_ADAPTER if found and found.succeeded else ""
        await self._note(stage=stage, is_submitted=True, report=report, note=note)
        if found and found.is_over:
            await self._conclude(found, workspace)

    async def _prepare(self, workspace: Workspace, weights: str) -> None:
        try:
            await asyncio.to_thread(workspace.prepare, self._context.database, self._job, weights)
        except OSError as error:
            await self._end(State.FAILED, f"cannot write in {self._job.folder}: {error.strerror}")

    async def _conclude(self, found: Submission, workspace: Workspace) -> None:
        progress = self._job.tuning
        if found.succeeded:  # A network file system may show its files only after a while.
            if progress.report.loss_after is not None and await asyncio.to_thread(
                workspace.has_adapter
            ):
                await self._end(State.COMPLETED, "")
        elif found.was_cut_off and not progress.report.error and progress.attempt < MAX_ATTEMPTS:
            log.warning("fine-tuning will resume", extra={"job": self._job.id})
            await self._note(attempt=progress.attempt + 1, is_submitted=False)
        else:
            cause = progress.report.error or found.cause
            await self._end(State.FAILED, cause + _HOW_TO_SHARE * ("Permission denied" in cause))

    async def _stop(self, trainer: Trainer | None) -> None:
        """Stops the job on Ray, and ends it. Ray is asked even after `MAX_STOPPING_S`."""
        job = self._job
        is_late = time.time() > (job.stopping_at or 0) + MAX_STOPPING_S
        try:
            is_unsent = job.tuning.stage in (Stage.WAITING, Stage.DRAINING)
            if is_unsent or (trainer and await self._stopped_on(Ray(trainer))):
                await self._end(_ENDS[job.state], "")
        except TrainerUnavailable:
            if not is_late:
                raise
        if is_late or not trainer:
            problem = f"{self._submission} may still be running on {job.tuning.trainer}"
            await self._end(_ENDS[job.state], problem)

    async def _stopped_on(self, ray: Ray) -> bool:
        found = await ray.find(self._submission)
        if found and not found.is_over:
            return await ray.stop(self._submission) and found.is_pending
        if found and found.succeeded and self._job.state is State.EXPIRING:  # Its work is kept.
            workspace = Workspace(self._job.folder or "")
            await self._note(report=await self._report(workspace))
            await self._conclude(found, workspace)
        return True

    async def _report(self, workspace: Workspace) -> Report:
        return await asyncio.to_thread(workspace.report) or self._job.tuning.report

    @property
    def _submission(self) -> str:
        return f"laneway-{self._job.id}-{self._job.tuning.attempt}"

    async def _note(self, **changes: Any) -> None:
        job = self._job
        if (progress := replace(job.tuning, **changes)) != job.tuning:
            if progress.note not in ("", job.tuning.note):
                log.info("fine-tuning is waiting", extra={"job": job.id, "cause": progress.note})
            self._own(await self._write(tuning.note, progress))

    async def _end(self, state: State, problem: str) -> None:
        await self._write(tuning.end, state, problem.replace("\0", " "), time.time())
        log.info("fine-tuning has ended", extra={"job": self._job.id, "state": state})
        raise _JobEnded

    async def _write(self, change: Callable[..., Job | None], *args: Any) -> Job | None:
        context = self._context
        return await context.database.write(change, self._job.key, context.worker_id, *args)

    def _own(self, job: Job | None) -> Job:
        if not job or job.ended_at or job.owner != self._context.worker_id:
            raise _JobEnded
        self._job = job
        return job
