"""One model's trouble holds up no other, and every attempt reaches its job's cost."""

import pytest

from tests.jobs.test_restarts import run_worker, running  # noqa: F401
from tests.support.backend import HANG, FakeBackend, delta
from tests.support.jobs import batch_line, echo, ended, numbered, submit
from tests.support.rig import free_port, until


@pytest.mark.parametrize(("up", "down"), ["ab", "ba"])  # Either may sort first.
async def test_a_model_that_is_down_holds_up_no_other(
    serve, backend, state, tmp_path, quick_probes, monkeypatch, up, down
):
    monkeypatch.setattr("laneway.jobs.batch.WAITING_BYTES", 8 << 10)
    monkeypatch.setattr("laneway.jobs.waiting.STALLED_AFTER_S", 0)
    monkeypatch.setattr("laneway.jobs.store.lines.PAGE_ROWS", 8)
    backend.default, port = echo, free_port()
    rig = await serve(
        {"name": "up", "url": backend.url, "models": {up: "m"}},
        {"name": "down", "url": f"http://127.0.0.1:{port}", "models": {down: "m"}},
        state=state,
    )
    lines = [batch_line(f"{model}{n}", model=model) for model in "ab" for n in range(20)]
    job = await submit(rig.grpc, tmp_path, "".join(lines))
    await rig.until_metric("job_lines_total", 20)
    late = FakeBackend()
    await late.start(port)
    try:
        progress = (await ended(rig.grpc, job)).batch
    finally:
        late.stop()
    assert (progress.succeeded, len(backend.seen), len(late.seen)) == (40, 20, 20)


async def test_an_attempt_is_paid_for_when_its_worker_leaves(run_worker, rig, backend, tmp_path):  # noqa: F811
    backend.default, worker = [delta(content="Half"), HANG], rig.gateway.jobs.worker
    job = await submit(rig.grpc, tmp_path, numbered(1))
    async with running(run_worker(worker)):
        await until(lambda: backend.open_replies == 1)
        await until(lambda: any(not run._waiting.size_bytes for run in worker._runs.values()))
    lost = (await rig.grpc.get_job(job.id)).batch.cost_dollars
    backend.default = echo
    async with running(run_worker(worker)):
        total = (await ended(rig.grpc, job)).batch.cost_dollars
    assert (lost > 0, total) == (True, pytest.approx(lost + 0.007))
