import asyncio

import pytest

from laneway.core.errors import SetupError
from tests.support.backend import DROP, HANG, delta, ending
from tests.support.rig import Result, until
from tests.support.spying import until_called


async def open_stream(rig, protocol, backend, *then, **fields):
    """A stream that has given one token, and an event that lets it go on."""
    go, result = asyncio.Event(), Result()
    backend.answer([delta(content="one"), go, *(then or (delta(content=" two"), *ending()))])
    task = asyncio.create_task(rig.ask(protocol, result=result, **fields))
    await until(lambda: result.pieces)
    return task, go


async def test_a_removed_backend_drains_and_is_then_left_alone(serve, fake, protocol, quick_probes):
    old, new = await fake(), await fake()
    rig = await serve({"name": "old", "url": old.url})
    stream, go = await open_stream(rig, protocol, old)
    await rig.reload({"name": "new", "url": new.url})
    assert (await rig.ask(protocol)).backend == "new"
    assert await rig.metric("inflight_requests", backend="old") == 1
    go.set()
    assert (await stream).text == "one two"
    await until(lambda: not old._writers)
    connections = old.connections
    await until_called(new, "_page", 10)  # These are probes.
    assert old.connections == connections
    assert 'laneway_backend_up{backend="old"}' not in await rig.scrape()


@pytest.mark.parametrize("fault", ["drops", "hangs"])
async def test_a_stream_leaves_a_removed_backend_that_fails_even_with_no_retry_budget(
    serve, fake, fault, quick_watchdog
):
    old, new, go = await fake(), await fake(), asyncio.Event()
    keys = {"failover": {"retry_share": 0}}
    rig = await serve({"name": "old", "url": old.url}, **keys)
    old.default = [go, DROP]
    stream = asyncio.create_task(rig.ask("http"))
    await until(lambda: old.seen)
    await rig.reload({"name": "new", "url": new.url}, **keys)
    await rig.until_metric("backend_up", 1, backend="new")
    if fault == "drops":
        go.set()
    else:
        old.canary = [HANG]
    assert ((await stream).text, len(new.seen)) == ("one two three", 1)


async def test_a_backend_removed_and_added_again_in_mid_request_leaks_no_count(
    serve, fake, protocol
):
    a, b = await fake(), await fake()
    first, second = {"name": "a", "url": a.url}, {"name": "b", "url": b.url}
    rig = await serve(first)
    stream, go = await open_stream(rig, protocol, a)
    await rig.reload(second)
    await rig.reload(first)
    assert await rig.metric("inflight_requests", backend="a") == 1
    assert (await rig.ask(protocol)).backend == "a"
    go.set()
    assert (await stream).text == "one two"
    await rig.until_idle()


async def test_learned_speeds_and_connections_outlive_a_change_of_policy(serve, backend):
    entry = {"name": "a", "url": backend.url}
    rig = await serve(entry)
    await rig.ask("http")
    speed = rig.gateway.scheduler.backends["a"].endpoints[0].speeds["m"]
    adapter = rig.gateway.fleet.backends["a"].adapter
    await rig.reload(entry | {"price": {"per_hour": 3}}, rules=[{"class": "batch"}])
    assert (await rig.ask("http")).latency_class == "batch"
    assert rig.gateway.scheduler.backends["a"].endpoints[0].speeds["m"] is speed
    assert rig.gateway.fleet.backends["a"].adapter is adapter


async def test_a_new_address_takes_new_calls_while_the_old_finishes(serve, fake):
    old, new = await fake(), await fake()
    rig = await serve({"name": "a", "url": old.url})
    stream, go = await open_stream(rig, "http", old)
    await rig.reload({"name": "a", "url": new.url})
    await rig.ask("http")
    go.set()
    assert ((await stream).text, len(old.seen), len(new.seen)) == ("one two", 1, 1)


async def test_waiting_work_finds_a_backend_that_is_added(serve, fake):
    dead, new = await fake(), await fake()
    dead.healthy = False
    entry = {"name": "dead", "url": dead.url, "models": ["m"]}
    rig = await serve(entry)
    waiting = asyncio.create_task(rig.ask("http", stream=False, latency_class="batch"))
    await rig.until_metric("queued_requests", 1)
    await rig.reload(entry, {"name": "new", "url": new.url})
    assert (await waiting).backend == "new"


async def test_a_failover_never_goes_where_a_label_has_since_been_taken_away(serve, fake):
    a, b = await fake(), await fake()
    first = {"name": "a", "url": a.url, "hardware": "tpu", "labels": "eu"}
    second, rules = {"name": "b", "url": b.url}, [{"require": "eu"}]
    rig = await serve(first, second | {"labels": "eu"}, rules=rules)
    stream, go = await open_stream(rig, "http", a, DROP)
    await rig.reload(first, second, rules=rules)
    go.set()
    assert ((await stream).error, b.seen) == ("backend_failed", [])


async def test_a_stream_outlives_the_removal_of_its_class_and_model(serve, fake, protocol):
    a, b = await fake(), await fake("other")
    rig = await serve({"name": "a", "url": a.url}, classes={"voice": {"ttft": "9s"}})
    stream, go = await open_stream(rig, protocol, a, latency_class="voice")
    await rig.reload({"name": "b", "url": b.url})
    go.set()
    assert ((await stream).text, (await rig.ask(protocol)).error) == ("one two", "model_not_found")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"tenants": [{"name": "t", "api_key_env": "NOT_SET_ANYWHERE"}]}, "is not set"),
        ({"state": "elsewhere"}, "`state` needs a restart"),
    ],
)
async def test_a_change_that_cannot_be_made_whole_is_not_made(serve, fake, change, cause):
    old, new = await fake(), await fake()
    rig = await serve({"name": "old", "url": old.url})
    with pytest.raises(SetupError, match=cause):
        await rig.reload({"name": "new", "url": new.url}, rules=[{"class": "batch"}], **change)
    result = await rig.ask("http")
    assert (result.backend, result.latency_class) == ("old", "interactive")


async def test_a_disabled_backend_drains_and_its_bulk_work_waits_for_it(serve, fake):
    gpu, paid = await fake(), await fake()
    own = {"name": "gpu", "url": gpu.url}
    provider = {
        "name": "paid",
        "url": paid.url,
        "hardware": "lpu",
        "labels": "hosted",
        "models": "m",
    }
    rig = await serve(own, provider)
    stream, go = await open_stream(rig, "http", gpu, latency_class="batch")
    await rig.reload(own | {"enabled": False}, provider)
    bulk = asyncio.create_task(rig.ask("http", latency_class="batch"))
    await rig.until_metric("queued_requests", 1)
    go.set()
    assert (await stream).text == "one two"
    await rig.reload(own, provider)
    assert ((await bulk).backend, paid.seen) == ("gpu", [])
