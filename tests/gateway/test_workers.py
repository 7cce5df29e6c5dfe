"""Several workers, as real processes, are one gateway."""

import asyncio
import contextlib
import json
import signal
import socket

import aiohttp
import grpc
import psutil
import pytest

from laneway.client import GenerateRequest
from laneway.config.servers import Listen
from laneway.core.errors import SetupError
from laneway.gateway.listening import reserve_ports
from tests.support.admin import ADMIN, Commands
from tests.support.backend import HANG, delta, ending
from tests.support.postgres import running_postgres
from tests.support.process import LAUNCHED, run, serving, write_config
from tests.support.rig import ANY_PORTS, HI, Rig, until

pytestmark = pytest.mark.timeout(120)


@pytest.fixture
async def start(backend, tmp_path, monkeypatch):
    """Starts two workers. Each HTTP call has a connection of its own, and so goes to either."""
    monkeypatch.setenv("admin", "admin")
    async with contextlib.AsyncExitStack() as stack:
        connector = aiohttp.TCPConnector(force_close=True)
        session = await stack.enter_async_context(aiohttp.ClientSession(connector=connector))

        async def start(more=(), **keys):
            entry = {"name": "a", "adapter": "vllm", "url": backend.url} | dict(more)
            running = serving(tmp_path, entry, workers=2, ready_s=90, **keys)
            process, listen = await asyncio.to_thread(stack.enter_context, running)
            rig = Rig.at(listen, session)
            stack.push_async_callback(rig.close)
            rig.process, rig.listen = psutil.Process(process.pid), listen
            rig.write = lambda **more: write_config(
                tmp_path, entry, workers=2, listen=listen, **keys | more
            )
            return rig

        yield start


def draining_workers(folder):
    return (folder / "log").read_text().count("draining")


def connections(process, port):
    own = process.net_connections()
    return sum(each.laddr.port == port and each.status == "ESTABLISHED" for each in own)


async def test_they_share_keys_caps_metrics_the_page_and_the_log(start, tmp_path):
    tenants = [{"name": "t", "limits": {"requests_per_minute": 20}}]
    rig = await start(admin=ADMIN, tenants=tenants, request_log="requests.jsonl")
    command = Commands(rig.address)
    key = (await command.json("keys", "create", "--tenant", "t"))["key"]
    errors = []
    for n in range(24):
        async with rig.post(headers={"x-api-key": key, "x-request-id": f"r{n}"}) as reply:
            errors.append(reply.status)
    assert errors[:20] == [200] * 20
    assert 429 in errors
    assert await rig.metric("requests_total") == 24
    assert (await command.json("usage"))[0]["requests"] == 24
    for n in range(6):
        assert "Finished." in await command("why", f"r{n}")
    async with rig.session.get(f"{rig.admin}/page/status.json") as reply:
        classes = (await reply.json())["recent"]["classes"].values()
    assert sum(sum(each["outcomes"].values()) for each in classes) == 24
    await until(lambda: (tmp_path / "requests.jsonl").read_text().count("\n") == errors.count(200))


async def test_grpc_connections_spread_and_a_dead_worker_costs_only_its_own(
    start, backend, tmp_path
):
    rig = await start()
    backend.default = [delta(content="a"), go_on := asyncio.Event(), *ending()]
    request = GenerateRequest(model="m", messages=HI).SerializeToString()
    options = [("grpc.use_local_subchannel_pool", 1)]
    channels = [grpc.aio.insecure_channel(rig.address, options) for _ in range(24)]
    calls = [
        each.unary_stream("/laneway.v1.InferenceService/Generate")(request) for each in channels
    ]
    await rig.until_metric("inflight_requests", 24)
    first, second = rig.process.children()
    own, others = (
        connections(each, int(rig.address.partition(":")[2])) for each in (first, second)
    )
    assert (own + others, min(own, others) > 0) == (24, True)
    counted = await rig.metric("time_to_first_token_seconds_count")
    (tmp_path / "laneway.yaml").write_text("no longer: [valid")
    first.kill()
    go_on.set()
    for call in calls:
        with contextlib.suppress(grpc.RpcError):
            _ = [each async for each in call]
    assert [await call.code() for call in calls].count(grpc.StatusCode.OK) == others
    await rig.until_metric("worker_restarts_total", 1)
    while await rig.metric("workers") < 2:
        assert not (await rig.ask("http")).error
    assert await rig.metric("time_to_first_token_seconds_count") > counted
    for channel in channels:
        await channel.close()


async def test_one_reload_and_one_shutdown(start, backend, tmp_path):
    rig = await start()
    rig.write(models={"new": "m"})
    rig.process.send_signal(signal.SIGHUP)
    await rig.until_metric("config_reloads_total", 1, outcome="applied")
    backend.default = [delta(content="a"), go_on := asyncio.Event(), delta(content="b"), *ending()]
    calls = asyncio.gather(*(rig.ask("http", model="new") for _ in range(8)))
    await until(lambda: len(backend.seen) == 8)
    workers = rig.process.children()
    for process in (rig.process, *workers):  # As systemd does.
        process.terminate()

    async def is_unready():
        async with rig.session.get(f"{rig.admin}/readyz") as reply:
            return reply.status == 503

    await until(is_unready)
    await until(lambda: draining_workers(tmp_path) == 2)
    # A worker answers this after the supervisor's own order to stop, which must cut nothing short.
    assert await rig.metric("inflight_requests") == 8
    go_on.set()
    assert {result.text for result in await calls} == {"ab"}
    assert not (await asyncio.to_thread(psutil.wait_procs, [rig.process, *workers], 20))[1]


async def test_it_is_ready_while_one_worker_is(start, backend, tmp_path):
    rig = await start()
    backend.default = [delta(content="a"), go_on := asyncio.Event(), *ending()]
    calls = asyncio.gather(*(rig.ask("http") for _ in range(12)))
    await until(lambda: len(backend.seen) == 12)
    rig.process.children()[0].terminate()
    await until(lambda: draining_workers(tmp_path))
    async with rig.session.get(f"{rig.admin}/readyz") as reply:
        assert reply.status == 200
    go_on.set()
    assert {result.text for result in await calls} == {"a"}


async def test_it_ends_if_no_worker_can_be_replaced(start, tmp_path):
    (key := tmp_path / "key").write_text("secret")
    rig = await start(more={"api_key_file": str(key)})
    key.unlink()
    for worker in rig.process.children():
        worker.kill()
    await until(lambda: rig.process.status() == "zombie", 60)


async def test_ports_are_taken_before_any_worker_listens():
    async with contextlib.AsyncExitStack() as stack:
        listen = reserve_ports(stack, Listen.model_validate(ANY_PORTS))
        with pytest.raises(SetupError, match="already in use"):
            reserve_ports(stack, listen)


async def test_no_worker_outlives_its_supervisor(start):
    rig = await start()
    workers = rig.process.children()
    rig.process.kill()
    await until(lambda: all(not w.is_running() or w.status() == "zombie" for w in workers), 30)


def test_what_stops_a_start_is_said_once(tmp_path):
    entry = {"name": "a", "adapter": "vllm", "url": "127.0.0.1:1"}
    path, listen = write_config(tmp_path, entry | {"api_key_env": "NOT_SET"}, workers=2)
    assert run("serve", "--config", path, cwd=tmp_path).stderr.count("NOT_SET is not set") == 1
    with socket.create_server(("127.0.0.1", int(listen["http"][10:])), reuse_port=True):
        assert "already in use" in run("serve", "--config", path, cwd=tmp_path).stderr
    path.write_text(json.dumps({"workers": 2, "backends": [LAUNCHED]}))
    assert "its own engine" in run("check", path).stderr


async def test_a_burst_over_both_workers_gets_just_a_backends_limit(start, backend):
    rig = await start(more={"limits": {"requests_per_minute": 6}})
    calls = [asyncio.create_task(rig.ask("http")) for _ in range(12)]
    await until(lambda: len(backend.seen) >= 6)

    async def all_are_decided():
        return sum(each.done() for each in calls) + await rig.metric("queued_requests") == 12

    await until(all_are_decided)
    assert len(backend.seen) == 6
    for call in calls:
        call.cancel()


@pytest.mark.services
async def test_a_worker_that_is_replaced_while_the_state_is_away_learns_from_its_sibling(
    start, backend
):
    backend.default = [delta(content="a"), *ending(prompt=999)]
    tenants = [{"name": "t", "limits": {"tokens_per_day": 1000}}, {"name": "free"}]
    with running_postgres() as postgres:
        rig = await start(admin=ADMIN, tenants=tenants, state=postgres.new_database())
        command = Commands(rig.address)
        capped, free, revoked = [
            await command.json("keys", "create", "--tenant", name) for name in ("t", "free", "free")
        ]
        await command("keys", "revoke", revoked["id"])
        assert not (await rig.ask("http", key=capped["key"], max_tokens=9)).error
        await command("backends", "drain", "a")
        postgres.crash()
        for restarts, worker in enumerate(rig.process.children(), 1):
            worker.kill()
            await rig.until_metric("worker_restarts_total", restarts)

            async def is_replaced():
                return await rig.metric("workers") == 2

            await until(is_replaced, 60)
        for _ in range(8):
            assert "used up" in (await rig.ask("http", key=capped["key"], max_tokens=9)).message
            assert "drained" in (await rig.ask("http", key=free["key"])).message
            assert (await rig.ask("http", key=revoked["key"])).error == "invalid_api_key"
        postgres.start()


async def test_without_the_store_siblings_hear_each_other_and_no_drain_is_empty(start, backend):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        store = f"redis://127.0.0.1:{closed.getsockname()[1]}"
        rig = await start(admin=ADMIN, tenants=[{"name": "t"}], coordination=store)
        command = Commands(rig.address)
        key = (await command.json("keys", "create", "--tenant", "t"))["key"]
        backend.default = [delta(content="a"), HANG]
        calls = [asyncio.create_task(rig.ask("http", key=key)) for _ in range(8)]
        await until(lambda: len(backend.seen) == 8)

        async def has_open(count):
            (listed,) = await command.json("backends", "list")
            return listed["open_sequences"] == count

        await until(lambda: has_open(8))
        for call in calls:
            call.cancel()
        await until(lambda: has_open(0))
        assert "cannot be heard" in await command("backends", "drain", "a")
