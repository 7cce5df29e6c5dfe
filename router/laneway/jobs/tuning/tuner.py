"""Does each replica's part in fine-tuning: lends GPUs, lists tuned models, removes folders."""

import asyncio
import time
from collections.abc import Sequence
from pathlib import PurePath

from laneway.core.tuned import ENGINE_PREFIX
from laneway.jobs.context import WorkerContext
from laneway.jobs.job import Job
from laneway.jobs.store import tuning
from laneway.jobs.tuning.lender import Lender
from laneway.jobs.tuning.loader import Loader
from laneway.jobs.tuning.trainers import Trainers
from laneway.jobs.tuning.workspace import Workspace

READ_MODELS_EVERY_S = 1.0


class Tuner:
    def __init__(self, context: WorkerContext) -> None:
        self.trainers = Trainers(context.dispatcher)
        self.context = context
        self.loader = Loader(context.dispatcher.fleet)
        self._lender = Lender(context.dispatcher.fleet)
        self._models_read_at = 0.0

    async def sync(self, active: Sequence[Job]) -> None:
        fleet, before = self.context.dispatcher.fleet, self.trainers.unended
        unended = [job for job in active if not job.is_batch]
        if before or unended:
            busy = filter(None, (self.trainers.by_name.get(job.tuning.trainer) for job in unended))
            self._lender.lend({entry for trainer in busy for entry in trainer.shares_gpus_with})
        self.trainers.unended, ended = unended, len(unended) < len(before)
        if ended or time.monotonic() - self._models_read_at >= READ_MODELS_EVERY_S:
            fleet.set_tuned(await self.context.database.read(tuning.models))
            self._models_read_at = time.monotonic()

    async def remove_unused_folders(self) -> None:
        """Removes the folders of deleted and failed jobs.

        A folder stays on record until its adapter is unloaded, so that a restart does not forget.
        """
        for folder in await self.context.database.read(tuning.unused_folders):
            is_unloaded = self.loader.unload(ENGINE_PREFIX + PurePath(folder).name)
            if await asyncio.to_thread(Workspace(folder).remove) and is_unloaded:
                await self.context.database.write(tuning.forget_folder, folder)
