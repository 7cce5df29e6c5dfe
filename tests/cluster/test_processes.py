"""Gateway processes that are killed and replaced under load."""

import asyncio
import contextlib
import itertools
from collections import Counter

import aiohttp
import pytest

from laneway.client import AsyncClient
from tests.support.backend import delta, ending
from tests.support.balancer import Balancer
from tests.support.jobs import answer_of, echo, numbered, prompt_of, results_of, submit
from tests.support.process import serving
from tests.support.rig import Rig, until

pytestmark = [pytest.mark.services, pytest.mark.timeout(180)]


@pytest.fixture
def launch(backend, store, tmp_path):
    numbers = itertools.count()
    with contextlib.ExitStack() as stack:

        async def start(**keys):
            (folder := tmp_path / str(next(numbers))).mkdir()
            entry = {"name": "a", "adapter": "vllm", "url": backend.url}
            running = serving(folder, entry, coordination=store.url, **keys)
            return await asyncio.to_thread(stack.enter_context, running)

        yield start


async def test_a_job_is_shared_and_outlives_the_replica_that_took_it(
    launch, backend, postgres, tmp_path
):
    def answer(body):
        """Keeps one line in fifty open until a replica has died, so the job cannot end first."""
        first, *rest = echo(body)
        hold = [killed] if prompt_of(body).endswith(("00", "50")) else []
        return [0.2, first, *hold, *rest]

    backend.default, state, killed = answer, postgres.new_database(), asyncio.Event()
    (doomed, first), (_, second) = await launch(state=state), await launch(state=state)
    async with AsyncClient(first["grpc"]) as client, aiohttp.ClientSession() as session:
        job = await submit(client, tmp_path, numbered(4000))
        for listen in (first, second):

            async def has_worked(rig=Rig.at(listen, session)):  # noqa: B008
                return await rig.metric("job_lines_total") > 0

            await until(has_worked, 40)
    doomed.kill()
    await asyncio.to_thread(doomed.wait)
    killed.set()
    async with AsyncClient(second["grpc"]) as client:
        answers = [answer_of(result.output_json) for result in await results_of(client, job)]
    assert answers == [f"re: p{n}" for n in range(4000)]
    assert len(backend.seen) > 4000


async def test_a_rolling_restart_loses_no_call(launch, backend):
    backend.default = [delta(content="one"), 0.3, delta(content=" two"), *ending()]
    keys, outcomes, going = {"shutdown_delay": "1s", "connection_age": "4s"}, Counter(), True
    replicas = [await launch(**keys) for _ in range(2)]
    balancer = Balancer([listen for _, listen in replicas])
    async with balancer, aiohttp.ClientSession() as session:
        rig = Rig.at(balancer.listen, session)

        async def keep_asking(protocol):
            while going:
                result = await rig.ask(protocol)
                outcomes[result.message or result.text] += 1

        callers = [asyncio.create_task(keep_asking(protocol)) for protocol in ("grpc", "http") * 20]
        for old, _ in replicas:
            balancer.replicas.append((await launch(**keys))[1])
            await until(lambda: balancer.replicas[-1] in balancer.ready)
            old.terminate()
            assert await asyncio.to_thread(old.wait) == 0
        going = False
        await asyncio.gather(*callers)
        await rig.close()
    print(outcomes)
    assert list(outcomes) == ["one two"]
