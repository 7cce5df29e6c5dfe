"""The worker and the loader, run again after a crash."""

import asyncio
import contextlib
from unittest import mock

import pytest
from sqlalchemy import select

from laneway.jobs.tuning.loader import Loader
from laneway.jobs.worker import Worker
from laneway.state.tables import workers
from tests.support.backend import HANG
from tests.support.jobs import answer_of, echo, numbered, prompt_of, results_of, submit
from tests.support.rig import until


@pytest.fixture
def run_worker(monkeypatch):
    """`Worker.run`, which the gateway then leaves to the test."""
    run = Worker.run
    monkeypatch.setattr(Worker, "run", lambda _: asyncio.Event().wait())
    return run


@contextlib.asynccontextmanager
async def running(work):
    task = asyncio.create_task(work)
    try:
        yield task
    finally:
        task.cancel()
        await asyncio.wait([task])


@pytest.fixture
def half_done(run_worker, rig, backend, tmp_path, monkeypatch):
    """Runs a job of three lines until one is saved, one is not yet, and one hangs."""
    monkeypatch.setattr("laneway.jobs.batch.SAVE_EVERY_S", 60)
    delays = {"p0": [], "p1": [0.2], "p2": [HANG]}
    backend.default = lambda body: [*delays[prompt_of(body)], *echo(body)]
    worker = rig.gateway.jobs.worker

    @contextlib.asynccontextmanager
    async def start():
        job = await submit(rig.grpc, tmp_path, numbered(3))
        async with running(run_worker(worker)) as task:
            await rig.until_metric("job_lines_total", 1)
            await until(lambda: any(run._unsaved for run in worker._runs.values()))
            yield job, task

    return start


async def test_a_worker_that_crashed_finishes_its_jobs(run_worker, half_done, rig, backend):
    worker = rig.gateway.jobs.worker
    async with half_done() as (job, task):
        with (
            mock.patch.object(worker.tuner, "sync", side_effect=KeyError),
            pytest.raises(ExceptionGroup),
        ):
            await task
    backend.default = echo
    async with running(run_worker(worker)):
        results = await results_of(rig.grpc, job)
    assert [answer_of(result.output_json) for result in results] == ["re: p0", "re: p1", "re: p2"]
    assert sorted(prompt_of(seen.body) for seen in backend.seen) == ["p0", "p1", "p2", "p2"]


async def test_a_cancelled_worker_saves_results_and_releases_leases(half_done, rig):
    async with half_done() as (job, task):
        pass
    assert task.cancelled()
    assert (await rig.grpc.get_job(job.id)).batch.succeeded == 2
    assert not await rig.gateway.jobs.database.read(lambda db: db.execute(select(workers)).all())


async def test_a_loader_that_crashed_leaves_no_backend_busy():
    backends = [mock.Mock(adapter=mock.AsyncMock(), lists=lambda _: False) for _ in "ab"]
    backends[0].name, backends[1].name = "ab"
    model = mock.Mock(engine_name="pirate", path="/pirate")
    fleet = mock.Mock(tuned={"key": model}, able_to_serve=lambda _: backends)
    fleet.backends = {"a": backends[0]}  # It crashes on b, before a's load has begun.
    loader = Loader(fleet)
    with pytest.raises(ExceptionGroup):
        await loader.run()
    fleet.backends["b"] = backends[1]
    async with running(loader.run()):
        await until(lambda: all(backend.adapter.load_lora.await_count for backend in backends))
