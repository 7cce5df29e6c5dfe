"""Whole gateways around a real Redis or Valkey."""

import asyncio
import inspect
import signal
import time

import msgspec
import pytest
import redis

from laneway.cluster.update import BucketUpdate, BudgetUpdate, CapUpdate, ReplicaUpdate
from laneway.core.errors import SetupError
from tests.support.admin import ADMIN, Commands
from tests.support.backend import HANG, delta, ending
from tests.support.redis import Store
from tests.support.rig import until

pytestmark = pytest.mark.services
DAILY = "laneway:1:tenant:t:tokens:86400"


@pytest.fixture
def replica(serve, backend, store, monkeypatch):
    monkeypatch.setenv("T_KEY", "t")

    async def start(replicas=1, **limits):
        tenants = [{"name": "t", "api_key_env": "T_KEY", "limits": limits}]
        coordination = {"url": store.url, "assumed_replicas": replicas}
        entry = {"name": "a", "url": backend.url}
        return await serve(entry, coordination=coordination, tenants=tenants)

    return start


async def until_left(rig, share):
    async def reached():
        return await rig.metric("tenant_budget_left_ratio") == pytest.approx(share)

    await until(reached)


async def test_each_replica_knows_the_others_streams(replica, backend):
    a, b = await replica(), await replica()
    await a.until_metric("replicas", 2)
    backend.answer([delta(content="one"), HANG])
    call, endpoint = (
        asyncio.create_task(a.ask("grpc", key="t")),
        b.gateway.scheduler.backends["a"].endpoints[0],
    )
    await until(lambda: endpoint.peers.decoding == 1)
    call.cancel()
    await until(lambda: endpoint.sequences == 0)


async def test_two_replicas_keep_a_tenant_to_one_quota(replica):
    rigs, started_at = [await replica(requests_per_minute=300) for _ in "ab"], time.monotonic()

    async def greedy(rig):
        served = 0
        while not (await rig.ask("http", key="t")).error:
            served += 1
        return served

    served = await asyncio.gather(*map(greedy, rigs))
    assert min(served) > 0
    assert 0.95 * 300 <= sum(served) <= 1.05 * (300 + 5 * (time.monotonic() - started_at))


async def test_two_replicas_keep_a_key_to_one_monthly_cap(
    serve, backend, store, tmp_path, monkeypatch
):
    monkeypatch.setenv("admin", "admin")
    backend.default = [delta(content="a"), *ending(completion=1)]
    price = {"input_per_mtok": 0, "output_per_mtok": 1e6}
    keys = {"admin": ADMIN, "tenants": [{"name": "t"}], "state": str(tmp_path / "shared")}
    entry = {"name": "a", "url": backend.url, "price": price}
    rigs = [await serve(entry, coordination={"url": store.url}, **keys) for _ in "ab"]
    for rig in rigs:
        await rig.until_metric("replicas", 2)
    words = "keys", "create", "--tenant", "t", "--limit", "dollars_per_month=5"
    key = (await Commands(rigs[0].address).json(*words))["key"]
    await asyncio.gather(*(rig.ask("http", key=key, max_tokens=1) for rig in rigs * 10))
    assert 0 < len(backend.seen) <= 5

    async def is_used_up():
        results = [await rig.ask("http", key=key, max_tokens=1) for rig in rigs]
        return all("the key's dollars_per_month of 5 is used up" in r.message for r in results)

    await until(is_used_up)
    assert len(backend.seen) == 5


async def test_spending_outlives_the_replica_that_did_it(replica, backend):
    backend.default = [delta(content="one"), *ending(prompt=500, completion=100)]
    first = await replica(tokens_per_day=1000)
    await first.ask("http", key="t", max_tokens=100)
    await first.gateway.drain()
    leaving = next(
        t
        for t in asyncio.all_tasks()
        if "coordination" in inspect.getcoroutinelocals(t.get_coro()).values()
    )
    leaving.cancel()
    await asyncio.wait([leaving])
    second = await replica(tokens_per_day=1000)
    assert await second.metric("replicas") == 1
    assert (await second.ask("http", key="t", max_tokens=500)).error == "rate_limit_exceeded"


async def test_without_the_store_each_goes_on_with_its_share(replica, backend, store):
    backend.default = [delta(content="one"), *ending(prompt=90, completion=10)]
    a, b = [await replica(tokens_per_day=1000) for _ in "ab"]
    await a.ask("http", key="t", max_tokens=10)
    await until_left(b, 0.9)
    store.kill()
    for rig in (a, b):
        await rig.until_metric("coordination_up", 0)
    assert not (await a.ask("http", key="t", max_tokens=10)).error
    await until_left(a, 0.7)
    await asyncio.to_thread(store.start)  # With none of its data.
    for rig in (a, b, await replica(tokens_per_day=1000)):
        await until_left(rig, 0.8)


async def test_a_replica_stops_though_its_store_fails_at_that_moment(replica, monkeypatch):
    async def fails_when_cancelled(*_):
        try:
            await asyncio.Event().wait()
        finally:
            raise ConnectionResetError

    monkeypatch.setattr("laneway.cluster.link.Link._listen", fails_when_cancelled)
    rig = await replica()
    stopping = asyncio.create_task(rig.stop())
    await until(stopping.done)


async def test_a_store_that_hangs_delays_no_request(replica, store):
    rig = await replica()
    store.process.send_signal(signal.SIGSTOP)
    assert (await rig.ask("grpc", key="t")).text == "one two three"
    await rig.until_metric("coordination_up", 0)
    store.process.send_signal(signal.SIGCONT)
    await rig.until_metric("coordination_up", 1)


async def test_a_replica_that_starts_without_the_store_assumes_its_peers(replica, store):
    store.kill()
    rig = await replica(replicas=3, requests_per_minute=6)
    assert [(await rig.ask("http", key="t")).error for _ in range(3)] == [
        "",
        "",
        "rate_limit_exceeded",
    ]


@pytest.mark.parametrize(("given", "up"), [("right", 1), ("mistaken", 0)])
async def test_a_password_is_used_and_never_logged(serve, backend, monkeypatch, caplog, given, up):
    monkeypatch.setenv("STORE_PASSWORD", given)
    with Store("--requirepass", "right") as store:
        coordination = {"url": store.url, "password_env": "STORE_PASSWORD"}
        rig = await serve({"name": "a", "url": backend.url}, coordination=coordination)
        assert await rig.metric("coordination_up") == up
    assert given not in str([vars(record) for record in caplog.records])


@pytest.mark.parametrize("entry", [b"no slice", b"\xff:1", b"a:" + b"9" * 400])
async def test_a_strangers_entry_among_the_stored_spending_is_removed(replica, store, entry):
    with redis.Redis(port=store.port, host="127.0.0.1") as client:
        client.zadd(DAILY, {entry: 5})
        rig = await replica(tokens_per_day=1000)
        assert await rig.metric("coordination_up") == 1
        assert not client.exists(DAILY)


@pytest.mark.parametrize(
    "news",
    [
        BudgetUpdate([BucketUpdate("tokens", 0.0, 0.0, 0.0, 0.0, 0.0, 0)], [], 0.0),
        BudgetUpdate([BucketUpdate("tokens", 60.0, 0.0, 0.0, 0.0, 0.0, 0)], [], 0.0),
        BudgetUpdate([], [CapUpdate("tokens", 86_400.0, 0.0, {"no slice": 1.0})], 0.0),
    ],
)
async def test_odd_updates_are_passed_over(replica, store, news):
    rig = await replica(tokens_per_day=1000)
    with redis.Redis(port=store.port, host="127.0.0.1") as client:
        odd = msgspec.msgpack.encode(
            ReplicaUpdate("odd", 1, budgets={"tenant:t": news}, leaving=True)
        )
        for message in (b"hello", odd.replace(b"odd", b"\xff\xff\xff"), odd):
            client.publish("laneway:1:0", message)
        client.publish("laneway:1:0", msgspec.msgpack.encode(ReplicaUpdate("sound", 1)))
    await until(lambda: "sound" in rig.gateway._link.member.peers)
    assert not (await rig.ask("http", key="t", max_tokens=10)).error


@pytest.mark.parametrize(
    ("harm", "cure"),
    [
        (f"SET {DAILY} text", f"DEL {DAILY}"),
        ("CONFIG SET maxmemory 1", "CONFIG SET maxmemory 0"),
        ("CONFIG SET min-replicas-to-write 1", "CONFIG SET min-replicas-to-write 0"),
    ],
)
async def test_a_store_that_takes_no_writes_counts_as_lost(replica, backend, store, harm, cure):
    backend.default = [delta(content="one"), *ending(prompt=90, completion=10)]
    rig = await replica(tokens_per_day=1000)
    with redis.Redis(port=store.port, host="127.0.0.1") as client:
        client.execute_command(*harm.split())
        assert not (await rig.ask("http", key="t", max_tokens=10)).error
        await rig.until_metric("coordination_up", 0)
        client.execute_command(*cure.split())
        await rig.until_metric("coordination_up", 1)
        assert sum(amount for _, amount in client.zrange(DAILY, 0, -1, withscores=True)) == 100


@pytest.mark.parametrize("query", ["ssl_ca_certs=ca.pem", "db=first", "decode_responses=yes"])
async def test_an_option_that_cannot_work_is_refused_at_the_start(serve, backend, store, query):
    with pytest.raises(SetupError, match="coordination"):
        await serve({"name": "a", "url": backend.url}, coordination=f"{store.url}?{query}")


async def test_a_connection_that_will_not_close_stops_nothing(replica, store, monkeypatch):
    """As when a store hangs, and so never answers TLS's farewell."""

    async def time_out(*_):
        raise redis.TimeoutError

    rig = await replica()
    monkeypatch.setattr("redis.asyncio.ConnectionPool.disconnect", time_out)
    store.kill()
    await rig.until_metric("coordination_up", 0)
    await asyncio.to_thread(store.start)
    await rig.until_metric("coordination_up", 1)


async def test_a_newcomer_reads_what_each_of_many_tenants_has_spent(
    serve, backend, store, monkeypatch
):
    tenants = []
    with redis.Redis(port=store.port, host="127.0.0.1") as client:
        for n in range(120):
            monkeypatch.setenv(f"KEY_{n}", f"key{n}")
            limits = {"tokens_per_day": 1000}
            tenants.append({"name": f"t{n}", "api_key_env": f"KEY_{n}", "limits": limits})
            client.zadd(DAILY.replace(":t:", f":t{n}:"), {f"old:{time.time() // 720:.0f}": n})
    rig = await serve({"name": "a", "url": backend.url}, coordination=store.url, tenants=tenants)
    left = (await rig.gateway.snapshot()).tenant_budgets
    assert left == pytest.approx({f"t{n}": 1 - n / 1000 for n in range(120)})
