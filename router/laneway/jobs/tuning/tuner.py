"""Does each replica's part in fine-tuning: lends GPUs, lists tuned models, removes folders."""

import asyncio
import time
from collections.abc import Sequence
from pathlib import PurePath

from laneway.config.trainers import Trainer
from laneway.core.tuned import ENGINE_PREFIX
from laneway.jobs.context import WorkerContext
from laneway.jobs.job import Job, Stage, State, TuningSpec
from laneway.jobs.store import tuning
from laneway.jobs.tuning.lender import Lender
from laneway.jobs.tuning.loader import Loader
from laneway.jobs.tuning.run import TuningRun
from laneway.jobs.tuning.workspace import Workspace

READ_MODELS_EVERY_S = 1.0


class Tuner:
    def __init__(self, context: WorkerContext) -> None:
        self.trainers: dict[str, Trainer] = {}
        self.context = context
        self.loader = Loader(context.dispatcher.fleet)
        self._lender = Lender(context.dispatcher.fleet)
        self._unended: list[Job] = []
        self._models_read_at = 0.0

    def configure(self, trainers: Sequence[Trainer]) -> None:
        self.trainers = {trainer.name: trainer for trainer in trainers}

    def open_to(self, tenant: str, model: str) -> dict[str, Trainer]:
        required = self.context.dispatcher.requirement(tenant, model)
        return {n: t for n, t in self.trainers.items() if model in t.models and t.tags >= required}

    def free_for(self, job: Job, model: str) -> dict[str, Trainer]:
        """Returns the trainers open to a job, less any that an older job is waiting for."""
        trainers, known = self.open_to(job.tenant, model), self.context.dispatcher.tenants.knows
        for older in self._unended:
            waits = (older.state, older.tuning.stage) == (State.RUNNING, Stage.WAITING)
            if waits and older.key < job.key and known(older.tenant):
                assert isinstance(older.spec, TuningSpec)
                for name in self.open_to(older.tenant, older.spec.model):
                    trainers.pop(name, None)
        return trainers

    async def sync(self, active: Sequence[Job]) -> None:
        fleet, before = self.context.dispatcher.fleet, self._unended
        unended = [job for job in active if not job.is_batch]
        if before or unended:
            busy = filter(None, (self.trainers.get(job.tuning.trainer) for job in unended))
            self._lender.lend({entry for trainer in busy for entry in trainer.shares_gpus_with})
        self._unended, ended = unended, len(unended) < len(before)
        if ended or time.monotonic() - self._models_read_at >= READ_MODELS_EVERY_S:
            fleet.set_tuned(await self.context.database.read(tuning.models))
            self._models_read_at = time.monotonic()

    async def run_job(self, job: Job) -> None:
        await TuningRun(self, job).run()

    async def remove_unused_folders(self) -> None:
        """Removes the folders of deleted and failed jobs.

        A folder stays on record until its adapter is unloaded, so that a restart does not forget.
        """
        for folder in await self.context.database.read(tuning.unused_folders):
            is_unloaded = self.loader.unload(ENGINE_PREFIX + PurePath(folder).name)
            if await asyncio.to_thread(Workspace(folder).remove) and is_unloaded:
                await self.context.database.write(tuning.forget_folder, folder)
