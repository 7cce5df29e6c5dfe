"""Two replicas behind Envoy, on one Redis and one PostgreSQL, are replaced one at a time."""

import asyncio
import contextlib
import itertools
from collections import Counter

import aiohttp
import psycopg
import pytest

from laneway.client import LanewayError
from laneway.jobs.ingest import SMALL_FILE_BYTES
from tests.support.agent_apis import ask
from tests.support.backend import delta, ending
from tests.support.jobs import answer_of, echo, numbered, prompt_of, results_of, state_of, submit
from tests.support.process import serving
from tests.support.rig import Rig, until
from tests.upgrade.envoy import Envoy

pytestmark = [pytest.mark.upgrade, pytest.mark.timeout(240)]

SLOTS = range(2)
LINE_SECONDS = 0.3
#: The longest outlasts the delay and the wait for gRPC callers, so streams are open at each stop.
REPLY_SECONDS = 0.0, 0.1, 0.5, 2.0, 6.0
ROLL_BACK = "UPDATE alembic_version SET version_num = '001'"


class Replicas:
    """The processes behind Envoy. `rig` calls them through it, and `direct` calls each alone."""

    def __init__(self, envoy, session, stack, folder, backend, **keys):
        self.rig = Rig.at(envoy.listen, session)
        self.direct = [Rig.at(listen, session) for listen in envoy.upstreams]
        self._envoy, self._stack, self._keys = envoy, stack, keys
        self._entry = {"name": "a", "adapter": "vllm", "url": backend.url}
        self._folders = (folder / str(number) for number in itertools.count())
        self._processes = {}

    async def start(self, slot, version):
        (folder := next(self._folders)).mkdir()
        listen = self._envoy.upstreams[slot]
        running = serving(folder, self._entry, program=version.laneway, listen=listen, **self._keys)
        self._processes[slot], _ = await asyncio.to_thread(self._stack.enter_context, running)
        await until(lambda: self._envoy.is_healthy(listen))

    async def start_all(self, version):
        await asyncio.gather(*(self.start(slot, version) for slot in SLOTS))

    async def replace(self, slot, version):
        self._processes[slot].terminate()
        assert await asyncio.to_thread(self._processes[slot].wait) == 0
        await self.start(slot, version)

    async def until_each_serves(self):
        """Waits until each replica has answered more calls, and hears the other."""

        async def wait(rig):
            goal = await rig.metric("requests_total") + 20
            while await rig.metric("requests_total") < goal:
                await asyncio.sleep(0.2)
            await rig.until_metric("replicas", len(SLOTS))

        async with asyncio.timeout(30):
            await asyncio.gather(*map(wait, self.direct))

    def sql(self, statement):
        with psycopg.connect(self._keys["state"]) as connection:
            cursor = connection.execute(statement)
            return cursor.fetchone()[0] if cursor.description else None


@pytest.fixture
async def replicas(backend, store, postgres, tmp_path):
    keys = {"coordination": store.url, "state": postgres.new_database(), "shutdown_delay": "2s"}
    # Targets that the slow replies keep. If they were late, the jobs would be held back.
    keys["classes"] = {"interactive": {"priority": 100, "ttft": "20s", "tpot": "5s"}}
    async with contextlib.AsyncExitStack() as stack:
        envoy = stack.enter_context(Envoy().running(tmp_path))
        # Off the event loop, since a replica drains only if the scripted backend can answer it.
        processes = contextlib.ExitStack()
        stack.push_async_callback(asyncio.to_thread, processes.close)
        session = await stack.enter_async_context(aiohttp.ClientSession())
        replicas = Replicas(envoy, session, processes, tmp_path, backend, **keys)
        for rig in (replicas.rig, *replicas.direct):
            stack.push_async_callback(rig.close)
        yield replicas


@contextlib.asynccontextmanager
async def repeating(*calls):
    """Repeats each call, with a rising number, until the block ends. Any failure is raised."""
    going = True

    async def repeat(call):
        for number in itertools.count():
            await call(number)
            if not going:
                return

    async with asyncio.TaskGroup() as group:
        for call in calls:
            group.create_task(repeat(call))
        yield
        going = False


def slowly(text, seconds):
    steps = (step for letter in text for step in (delta(content=letter), seconds / len(text)))
    return [*steps, *ending()]


@pytest.mark.parametrize("direction", ["upgrade", "rollback"])
async def test_a_roll_loses_no_stream_and_no_line(direction, replicas, old, new, backend, tmp_path):
    before, after = (old, new) if direction == "upgrade" else (new, old)
    done = Counter()

    def answer(body):
        if (prompt := prompt_of(body)).startswith("job"):
            return [LINE_SECONDS, *echo(body)]
        return slowly(prompt, float(prompt.split()[1]))

    def caller(protocol, seconds):
        async def call(number):
            prompt = f"{protocol} {seconds} {number}"
            result = await replicas.rig.ask(
                protocol, messages=[{"role": "user", "content": prompt}]
            )
            assert (result.message, result.text) == ("", prompt)
            done[protocol] += 1
            await asyncio.sleep(0.02)

        return call

    def submitter(name, lines, **spec):
        async def run_job(number):
            client, prefix = replicas.rig.grpc, f"job {name} {number} "
            job = await submit(client, tmp_path, numbered(lines, prefix), f"{name}.jsonl", **spec)
            while state_of(await client.get_job(job.id)) != "completed":
                await asyncio.sleep(0.2)
            answers = [answer_of(result.output_json) for result in await results_of(client, job)]
            assert answers == [f"re: {prefix}{line}" for line in range(lines)]
            done["lines"] += lines

        return run_job

    backend.default = answer
    await replicas.start_all(before)
    callers = [
        caller(protocol, seconds) for protocol in ("grpc", "http") for seconds in REPLY_SECONDS
    ]
    # The long job outlasts the replica that has it. Short ones are submitted all through the roll.
    submitters = submitter("long", 600, requests_per_second=20), submitter("short", 50)
    async with repeating(*callers, *submitters):
        await replicas.until_each_serves()
        if after is old:
            replicas.sql(ROLL_BACK)
            # A large file is read by a new process, which must not migrate the state again.
            large = numbered(1, "job large ") + "\n" * SMALL_FILE_BYTES
            await results_of(replicas.rig.grpc, await submit(replicas.rig.grpc, tmp_path, large))
        for slot in SLOTS:
            await replicas.replace(slot, after)
            await replicas.until_each_serves()
            schema = replicas.sql("SELECT version_num FROM alembic_version")
            assert (schema <= "003") == (after is old)
    asked = Counter(prompt_of(seen.body) for seen in backend.seen)
    print(done)
    assert [prompt for prompt, times in asked.items() if times > 1] == []


async def test_an_old_replica_that_restarts_has_no_jobs_until_the_state_is_rolled_back(
    replicas, old, new, backend, tmp_path
):
    backend.default = echo
    newer, older = replicas.direct
    await replicas.start(0, new)
    job = await submit(newer.grpc, tmp_path, numbered(3))
    results = await results_of(newer.grpc, job)
    response = await newer.openai.responses.create(model="m", input="kept")

    await replicas.start(1, old)
    assert (await older.ask("grpc")).text == "re: hi"
    with pytest.raises(LanewayError, match="storage failed"):
        await older.grpc.get_job(job.id)

    replicas.sql(ROLL_BACK)
    assert await results_of(older.grpc, job) == results

    await replicas.replace(1, new)
    assert (await older.openai.responses.retrieve(response.id)).output_text == "re: kept"


async def test_agents_conversations_go_on_across_a_roll(replicas, new, backend):
    turns = Counter()

    def agent(api, seconds):
        """Each turn checks that the backend was sent the whole conversation, and only that."""
        history, previous = [], None

        async def take_turn(number):
            nonlocal previous
            prompt = f"{api} {seconds} {number}"
            history.append({"role": "user", "content": prompt})
            if api == "responses":
                turn = await ask(replicas.rig, api, history[-1:], previous_response_id=previous)
            else:
                turn = await ask(replicas.rig, api, history)
            assert (turn.error, turn.blocks) == (None, [("text", prompt)])
            sent = [
                seen.body["messages"] for seen in backend.seen if prompt_of(seen.body) == prompt
            ]
            assert sent == [history]
            history.append({"role": "assistant", "content": prompt})
            previous = turn.body["id"]
            turns[api] += 1

        return take_turn

    backend.default = lambda body: slowly(prompt_of(body), float(prompt_of(body).split()[1]))
    await replicas.start_all(new)
    apis = "responses", "messages"
    async with repeating(*(agent(api, seconds) for api in apis for seconds in REPLY_SECONDS[1:])):
        await replicas.until_each_serves()
        for slot in SLOTS:
            await replicas.replace(slot, new)
            await replicas.until_each_serves()
    print(turns)
