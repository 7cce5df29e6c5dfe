"""Which trainers a fine-tuning job may use, and whose turn it is on each."""

from collections.abc import Sequence

from laneway.config.trainers import Trainer
from laneway.jobs.job import Job, Stage, State, TuningSpec
from laneway.serving.dispatcher import Dispatcher


class Trainers:
    def __init__(self, dispatcher: Dispatcher) -> None:
        self.by_name: dict[str, Trainer] = {}
        #: The fine-tuning jobs of every replica that have not ended.
        self.unended: list[Job] = []
        self._dispatcher = dispatcher

    def configure(self, trainers: Sequence[Trainer]) -> None:
        self.by_name = {trainer.name: trainer for trainer in trainers}

    def open_to(self, tenant: str, model: str) -> dict[str, Trainer]:
        required = self._dispatcher.requirement(tenant, model)
        return {n: t for n, t in self.by_name.items() if model in t.models and t.tags >= required}

    def free_for(self, job: Job, model: str) -> dict[str, Trainer]:
        """Returns the trainers open to a job, less any that an older job is waiting for."""
        trainers, known = self.open_to(job.tenant, model), self._dispatcher.tenants.knows
        for older in self.unended:
            waits = (older.state, older.tuning.stage) == (State.RUNNING, Stage.WAITING)
            if waits and older.key < job.key and known(older.tenant):
                assert isinstance(older.spec, TuningSpec)
                for name in self.open_to(older.tenant, older.spec.model):
                    trainers.pop(name, None)
        return trainers
