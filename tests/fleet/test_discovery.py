import asyncio
import socket
import sys

import pytest

import laneway.fleet.dns
from laneway.config.schema import Config
from laneway.fleet.dns import ABSENCES, resolve
from tests.support.backend import HANG, delta, ending
from tests.support.jobs import batch_line, submit
from tests.support.rig import until
from tests.support.spying import until_called

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs 127.0.0.2")
ONE, TWO = "127.0.0.1", "127.0.0.2"


@pytest.fixture
async def pool(fake, monkeypatch):
    """An entry for two servers, and what its name resolves to: a set, or an error to raise."""
    first = await fake()
    servers, dns = {ONE: first, TWO: await fake(port=first.port, host=TWO)}, {"answer": set()}

    async def look_up(_):
        if isinstance(dns["answer"], Exception):
            raise dns["answer"]
        return dns["answer"]

    monkeypatch.setattr("laneway.fleet.dns.resolve", look_up)
    monkeypatch.setattr("laneway.fleet.dns.LOOK_EVERY_S", 0.02)
    # Nothing listens at the name itself.
    entry = {"name": "p", "url": f"127.0.0.3:{first.port}", "models": "m", "pool": True}
    return entry, servers, dns


def members(rig):
    return [backend.name for backend in rig.gateway.fleet if backend.up]


async def test_a_real_name_is_resolved():
    assert await resolve("localhost") == {ONE}


async def test_members_come_and_go_and_count_as_their_pool(serve, pool, monkeypatch):
    monkeypatch.setattr("laneway.fleet.adapters.FORGET_AFTER_S", 0.1)
    entry, servers, dns = pool
    dns["answer"], go = {ONE}, asyncio.Event()
    rig = await serve(entry, classes={"interactive": {"require": "p"}})
    servers[ONE].answer([delta(content="one"), go, delta(content=" two"), *ending()])
    stream = asyncio.create_task(rig.ask("http"))
    await until(lambda: servers[ONE].seen)
    dns["answer"] = {TWO}
    await until(lambda: members(rig) == [f"p@{TWO}"])
    assert (await rig.ask("http")).backend == f"p@{TWO}"
    assert servers[TWO].seen[0].headers["host"] == entry["url"]
    go.set()
    assert (await stream).text == "one two"
    await until(lambda: f"p@{ONE}" not in rig.gateway.scheduler.backends)
    assert await rig.metric("requests_total", backend="p") == 2
    assert ONE not in await rig.scrape()
    dns["answer"] = {ONE, TWO}
    await until(lambda: len(members(rig)) == 2)


async def test_a_request_may_wait_for_longer_than_a_member_is_remembered(
    serve, pool, monkeypatch, caplog
):
    monkeypatch.setattr("laneway.fleet.adapters.FORGET_AFTER_S", 0.01)
    entry, servers, dns = pool
    dns["answer"], servers[ONE].healthy = {ONE}, False
    rig = await serve(entry)
    bulk = asyncio.create_task(rig.ask("http", latency_class="batch"))
    await rig.until_metric("queued_requests", 1)
    dns["answer"] = set()
    await until(lambda: f"p@{ONE}" not in rig.gateway.fleet.backends)
    dns["answer"] = {TWO}
    assert ((await bulk).text, await rig.metric("backends_wanted")) == ("one two three", 1)
    assert "crashed" not in caplog.text


async def test_a_name_servers_failure_removes_nobody(serve, pool, caplog):
    entry, _, dns = pool
    dns["answer"] = {ONE, TWO}
    rig = await serve(entry)
    dns["answer"] = socket.gaierror(socket.EAI_AGAIN, "try again")
    await until(lambda: "cannot be found" in caplog.text)
    await until_called(laneway.fleet.dns, "resolve", ABSENCES + 1)
    await rig.reload(entry | {"labels": "eu"})
    assert len(members(rig)) == 2


async def test_bulk_work_waits_for_an_empty_pool_and_asks_for_a_backend(serve, fake, pool):
    (entry, _, dns), paid = pool, await fake()
    provider = {"name": "paid", "url": paid.url, "hardware": "lpu", "labels": "hosted"}
    rig = await serve(entry, provider | {"models": "m"})
    assert await rig.metric("backends_wanted", pool="p") == 0
    bulk = asyncio.create_task(rig.ask("http", latency_class="batch"))
    await rig.until_metric("backends_wanted", 1, pool="p")
    dns["answer"] = {TWO}
    assert (await bulk).backend == f"p@{TWO}"


async def test_chat_that_a_pool_could_not_take_still_counts_for_it(serve, fake, pool):
    (entry, _, _), other = pool, await fake()
    other.default = [delta(content="a"), *ending(prompt=150_000)]  # Ten seconds of a TPU.
    rig = await serve(entry | {"hardware": "tpu"}, {"name": "other", "url": other.url})
    wanted = []
    for _ in range(2):
        assert (await rig.ask("http")).backend == "other"
        wanted.append(await rig.metric("backends_wanted"))
    assert 1 < wanted[0] < wanted[1]


async def test_prompts_count_for_a_prefill_pool_and_replies_for_a_decode_pool(serve, pool):
    entry, _, _ = pool
    roles = [entry | {"name": role, "role": role} for role in ("prefill", "decode")]
    rig = await serve(*roles, classes={"interactive": {"max_wait": 0, "ttft": "1ms", "tpot": "1s"}})

    async def wanted_after(words, times):
        for _ in range(times):
            await rig.ask("http", messages=[{"role": "user", "content": "abc " * words}])
        return [await rig.metric("backends_wanted", pool=each["name"]) for each in roles]

    assert await wanted_after(1, 1) == [1, 1]
    prefill, decode = await wanted_after(150_000, 4)
    assert prefill > decode >= 1


@pytest.mark.parametrize("model", ["m", "alias", "claude-x", "with-fallback"])
async def test_a_job_asks_for_more_backends_the_less_time_it_has(serve, pool, tmp_path, model):
    models = {"alias": "m", "claude-*": "alias", "with-fallback": {"fallback": ["alias", "m"]}}
    entry, servers, dns = pool
    dns["answer"], servers[ONE].default = {ONE}, [HANG]
    rig = await serve(entry, models=models)
    await submit(rig.grpc, tmp_path, "".join(batch_line(str(n), model=model) for n in range(3000)))
    await until(lambda: servers[ONE].seen and list(rig.gateway.jobs.worker.backlogs), 30)
    relaxed = await rig.metric("backends_wanted")
    await rig.reload(entry | {"pool": {"finish_jobs_in": "4m"}}, models=models)
    assert 1 == relaxed < await rig.metric("backends_wanted") < 10


@pytest.mark.parametrize("model", ["m", "v"])
async def test_a_job_counts_only_for_the_pools_that_its_tenant_may_use(
    serve, pool, fake, tmp_path, monkeypatch, model
):
    monkeypatch.setenv("LANEWAY_API_KEY", "k")
    entry, servers, dns = pool
    dns["answer"], servers[ONE].default = {ONE}, [HANG]
    entry |= {"pool": {"finish_jobs_in": "4m"}}
    rig = await serve(
        entry | {"labels": "eu"},
        entry | {"name": "us"},
        {"name": "other", "url": (await fake("gpt")).url},
        models={"v": {"fallback": ["gpt", "m"]}},
        tenants=[{"name": "t", "api_key_env": "LANEWAY_API_KEY", "require": "eu"}],
    )
    await submit(rig.grpc, tmp_path, "".join(batch_line(str(n), model=model) for n in range(3000)))
    await until(lambda: servers[ONE].seen and list(rig.gateway.jobs.worker.backlogs), 30)
    assert await rig.metric("backends_wanted", pool="p") > 1
    assert await rig.metric("backends_wanted", pool="us") == 0


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"adapter": "local"}, "needs the `url`"),
        ({"adapter": "vllm", "url": "p:1", "limits": {"tokens_per_day": 1}}, "no limits"),
        ({"adapter": "vllm", "url": "p:1", "dcgm": "node:9400"}, "use the host of `url`"),
    ],
)
def test_what_a_pool_cannot_mean_is_refused(keys, cause):
    with pytest.raises(ValueError, match=cause):
        Config.model_validate({"backends": [{"name": "p", "pool": True} | keys]})


@pytest.mark.parametrize("host", ["engines..localhost", "e" * 64 + ".localhost"])
def test_a_name_that_could_never_be_looked_up_is_refused(host):
    entry = {"name": "p", "adapter": "vllm", "url": f"http://{host}:1", "pool": True}
    with pytest.raises(ValueError, match="expected a URL with a host"):
        Config.model_validate({"backends": [entry]})
