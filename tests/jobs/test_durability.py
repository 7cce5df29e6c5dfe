"""A real gateway process that is killed, stopped, or robbed of its storage in mid-job."""

import asyncio
import contextlib
import json
import random
import signal

import psutil
import pytest

from laneway.client import AsyncClient
from laneway.core.errors import Unavailable
from laneway.jobs.store import lines
from laneway.state import database
from tests.support.jobs import answer_of, echo, numbered, results_of, submit
from tests.support.process import get, serving
from tests.support.rig import total, until

pytestmark = pytest.mark.timeout(120)
LINES = 1500


@pytest.fixture
def gateway(backend, tmp_path):
    backend.default = lambda body: [0.02, *echo(body)]

    @contextlib.asynccontextmanager
    async def start(state):
        with contextlib.ExitStack() as stack:
            entry = {"name": "a", "adapter": "vllm", "url": backend.url}
            running = serving(tmp_path, entry, state=state)
            process, listen = await asyncio.to_thread(stack.enter_context, running)
            async with AsyncClient(listen["grpc"]) as client:
                yield process, client

    return start


async def assert_whole(client, job):
    results = await results_of(client, job)
    assert [answer_of(result.output_json) for result in results] == [
        f"re: p{n}" for n in range(LINES)
    ]
    assert (await client.get_job(job.id)).batch.succeeded == LINES


async def test_a_job_outlives_being_killed_at_any_moment(gateway, backend, state, tmp_path):
    dice = random.Random(0)
    async with gateway(state) as (process, client):
        job = await submit(client, tmp_path, numbered(LINES))
        process.kill()
    for _ in range(2):
        async with gateway(state) as (process, client):
            goal = len(backend.seen) + dice.randint(1, LINES // 4)
            await until(lambda goal=goal: len(backend.seen) >= goal, 40)
            process.kill()
    async with gateway(state) as (_, client):
        await assert_whole(client, job)


async def test_a_clean_restart_repeats_no_work(gateway, backend, state, tmp_path):
    async with gateway(state) as (process, client):
        job = await submit(client, tmp_path, numbered(LINES))
        await until(lambda: len(backend.seen) > 100, 30)
        process.send_signal(signal.SIGTERM)
        assert await asyncio.to_thread(process.wait) == 0
    assert len(backend.seen) < LINES
    async with gateway(state) as (_, client):
        await assert_whole(client, job)
    assert len(backend.seen) == LINES


@pytest.mark.skipif(not hasattr(psutil, "RLIMIT_FSIZE"), reason="needs Linux")
async def test_a_job_waits_out_a_disk_that_takes_no_more(gateway, backend, tmp_path):
    async with gateway(str(tmp_path / "state")) as (process, client):
        job = await submit(client, tmp_path, numbered(LINES))
        await until(lambda: len(backend.seen) > 100, 30)
        limit = psutil.Process(process.pid).rlimit
        limit(psutil.RLIMIT_FSIZE, (1, psutil.RLIM_INFINITY))
        admin = json.loads((tmp_path / "laneway.yaml").read_text())["listen"]["admin"]

        async def is_waiting():
            metrics = await asyncio.to_thread(get, f"http://{admin}/metrics")
            return not total(metrics, "job_storage_up") + total(metrics, "inflight_requests")

        await until(is_waiting, 30)
        assert (await client.get_job(job.id)).batch.succeeded < len(backend.seen) < LINES
        limit(psutil.RLIMIT_FSIZE, (psutil.RLIM_INFINITY,) * 2)
        await assert_whole(client, job)
    assert len(backend.seen) == LINES


@pytest.mark.services
async def test_a_job_waits_out_a_crash_of_postgresql(gateway, backend, postgres, tmp_path):
    async with gateway(postgres.new_database()) as (_, client):
        job = await submit(client, tmp_path, numbered(LINES))
        await until(lambda: len(backend.seen) > 100, 30)
        await asyncio.to_thread(postgres.crash)
        await until(lambda: "jobs are waiting" in (tmp_path / "log").read_text(), 30)
        await asyncio.to_thread(postgres.start)
        await assert_whole(client, job)


@pytest.mark.services
async def test_a_writer_that_freezes_lets_go_of_its_locks(postgres):
    setting = "idle_in_transaction_session_timeout"
    store = database.Database(postgres.new_database())
    await store.write(lines.renew, 1, 0.0)
    with store.transaction(writes=True) as writer:
        assert writer.exec_driver_sql(f"SHOW {setting}").scalar() == f"{database.LOCK_TIMEOUT_S}s"

    with contextlib.ExitStack() as stack:
        frozen = stack.enter_context(store.transaction(writes=True))
        lines.renew(frozen, 1, 1.0)
        # Only this transaction gets a short limit, which a slow host would exceed in any other.
        frozen.exec_driver_sql(f"SET LOCAL {setting} = '200ms'")
        await store.write(lines.renew, 1, 2.0)
        with pytest.raises(Unavailable):
            stack.close()
    await store.close()
