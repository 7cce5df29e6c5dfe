"""Fine-tuning jobs: their turns on the trainers, their progress, and the models that they leave."""

from collections.abc import Mapping
from pathlib import PurePath

import msgspec
from msgspec.structs import replace
from sqlalchemy import Connection, select, update

from laneway.config.trainers import Trainer
from laneway.core.tuned import TunedModel
from laneway.jobs.job import ADAPTER_FOLDER, TUNING_PREFIX, Job, Stage, State, Tuning, TuningSpec
from laneway.jobs.store import jobs
from laneway.jobs.store.lines import PAGE_ROWS, rows_in_a_page
from laneway.state.tables import jobs as table
from laneway.state.tables import lines


def assign_trainer(
    db: Connection, key: int, worker: int, trainers: Mapping[str, Trainer]
) -> Job | None:
    """Gives the job the first of these trainers that has room, if any does."""
    unended = select(table).where(table.c.ended_at.is_(None), table.c.id.startswith(TUNING_PREFIX))
    rivals = [jobs.from_row(r) for r in db.execute(unended.order_by(table.c.key).with_for_update())]
    job = next((each for each in rivals if (each.key, each.owner) == (key, worker)), None)
    if job and job.state is State.RUNNING and job.tuning.stage is Stage.WAITING:
        for name, trainer in trainers.items():
            if sum(each.tuning.trainer == name for each in rivals) < trainer.max_jobs:
                begun = Tuning(stage=Stage.DRAINING, trainer=name)
                return jobs.change(db, job, tuning=begun, folder=str(trainer.folder / job.id))
    return job


def note(db: Connection, key: int, worker: int, tuning: Tuning) -> Job | None:
    """Stores a job's progress. Returns None if it has ended, or is another worker's."""
    job = jobs.by_key(db, key, lock=True)
    if job and job.owner == worker and not job.ended_at:
        return jobs.change(db, job, tuning=tuning)
    return None


def end(db: Connection, key: int, worker: int, state: State, problem: str, now: float) -> None:
    if (job := jobs.by_key(db, key, lock=True)) and job.owner == worker and not job.ended_at:
        job = jobs.change(db, job, problem=problem, tuning=replace(job.tuning, note=""))
        jobs.end(db, job, state, now)


def examples(db: Connection, key: int, skip: int) -> list[bytes]:
    """Returns a page of a job's examples, in the order of the file."""
    of_job = lines.c.job_key == key
    near = select(lines.c.bytes).where(of_job, lines.c.number.between(skip + 1, skip + PAGE_ROWS))
    count = rows_in_a_page(db.scalars(near.order_by(lines.c.number)))
    wanted = select(lines.c.body).where(of_job, lines.c.number.between(skip + 1, skip + count))
    return list(db.scalars(wanted.order_by(lines.c.number)))


def models(db: Connection) -> list[TunedModel]:
    found = []
    columns = table.c.tenant, table.c.tuned_model, table.c.spec, table.c.id, table.c.folder
    kept = table.c.folder > "", table.c.tuned_model.is_not(None), table.c.ended_at.is_not(None)
    for tenant, name, spec, job_id, folder in db.execute(select(*columns).where(*kept)):
        base = msgspec.json.decode(spec, type=TuningSpec).model
        found.append(TunedModel(tenant, name, base, job_id, str(PurePath(folder, ADAPTER_FOLDER))))
    return found


def unused_folders(db: Connection) -> list[str]:
    unwanted = table.c.folder > "", table.c.tuned_model.is_(None)
    return list(db.scalars(select(table.c.folder).where(*unwanted)))


def forget_folder(db: Connection, folder: str) -> None:
    db.execute(update(table).where(table.c.folder == folder).values(folder=None))
