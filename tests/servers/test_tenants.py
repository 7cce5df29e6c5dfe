import asyncio

import grpc
import pytest

from laneway.client import AsyncClient, GenerateRequest, LanewayError
from laneway.v1 import inference_pb2, jobs_pb2
from tests.support.backend import HANG, delta, ending, words
from tests.support.rig import HI, until

METERED = {
    "hardware": "lpu",
    "labels": "hosted",
    "models": "m",
    "price": {"input_per_mtok": 1e4, "output_per_mtok": 0},
}
ROUTES = [
    *(f"POST /v1/{path}" for path in ("chat/completions", "completions", "embeddings")),
    *(f"POST /v1/{path}" for path in ("files", "batches", "batches/b/cancel")),
    *(f"GET /v1/{path}" for path in ("models", "models/m", "batches", "batches/b")),
    *(f"GET /v1/{path}" for path in ("files", "files/f", "files/f/content")),
    "DELETE /v1/files/f",
]


@pytest.fixture
def tenants(monkeypatch):
    monkeypatch.setenv("A_KEY", "key-a")
    monkeypatch.setenv("B_KEY", "key-b")
    other = {"name": "b", "api_key_env": "B_KEY"}
    return lambda **keys: [{"name": "a", "api_key_env": "A_KEY"} | keys, other]


async def test_every_route_and_every_rpc_needs_a_key(serve, backend, tenants):
    rig = await serve({"name": "x", "url": backend.url}, tenants=tenants())
    for route in ROUTES:
        method, path = route.split()
        async with rig.session.request(method, rig.url + path, json={}) as reply:
            assert reply.status == 401, route
    services = [
        s for m in (inference_pb2, jobs_pb2) for s in m.DESCRIPTOR.services_by_name.values()
    ]
    async with grpc.aio.insecure_channel(rig.address) as channel:
        for method in (method for service in services for method in service.methods):
            path = f"/{method.containing_service.full_name}/{method.name}"
            code = await channel.unary_stream(path)(b"").code()
            assert code == grpc.StatusCode.UNAUTHENTICATED, path


async def test_a_model_that_a_tenant_may_not_use_does_not_exist_for_it(
    serve, fake, tenants, protocol
):
    backend = await fake("m", "secret")
    rig = await serve({"name": "x", "url": backend.url}, tenants=tenants(models="m"))
    refused, absent = [
        await rig.ask(protocol, key="key-a", model=name) for name in ("secret", "none")
    ]
    assert refused.message.replace("secret", "none") == absent.message
    assert not (await rig.ask(protocol, key="key-b", model="secret")).error
    listed = await rig.openai.with_options(api_key="key-a").models.list()
    assert [model.id for model in listed.data] == ["m"]
    async with AsyncClient(rig.address, api_key="key-a") as client:
        with pytest.raises(LanewayError, match="unknown model"):
            await client.explain(GenerateRequest(model="secret", messages=HI))


async def test_a_request_limit_refuses_one_tenant_with_a_hint(serve, backend, tenants, protocol):
    entry, limited = {"name": "x", "url": backend.url}, tenants(limits={"requests_per_minute": 2})
    rig = await serve(entry, tenants=limited)
    results = [await rig.ask(protocol, key="key-a") for _ in range(3)]
    assert [result.error for result in results] == ["", "", "rate_limit_exceeded"]
    assert 20 < results[-1].retry_after_s <= 30
    assert not (await rig.ask(protocol, key="key-b")).error
    await rig.reload(entry, tenants=limited, shutdown_grace="1s")
    assert (await rig.ask(protocol, key="key-a")).error == "rate_limit_exceeded"


@pytest.mark.parametrize("limit", ["tokens_per_minute", "tokens_per_day"])
async def test_tokens_are_set_aside_and_then_charged_as_used(serve, backend, tenants, limit):
    rig = await serve({"name": "x", "url": backend.url}, tenants=tenants(limits={limit: 1000}))

    def ask(max_tokens):
        return rig.ask("http", key="key-a", max_tokens=max_tokens)

    assert (await ask(2000)).error == "invalid_request"
    backend.answer([delta(content="a"), HANG])
    held = asyncio.create_task(ask(900))
    await until(lambda: backend.seen)
    assert (await ask(900)).error == "rate_limit_exceeded"
    held.cancel()
    await rig.until_idle()
    backend.answer([delta(content="a"), *ending(prompt=700)])
    assert [(await ask(900)).error for _ in range(2)] == ["", "rate_limit_exceeded"]
    assert not (await ask(100)).error


async def test_a_tenant_out_of_dollars_keeps_to_hardware_that_is_paid_for(serve, fake, tenants):
    paid, owned = await fake(), await fake()
    paid.default = [delta(content="a"), *ending(prompt=60)]
    provider = {"name": "paid", "url": paid.url, **METERED}
    limited = tenants(limits={"dollars_per_day": 1})
    rig = await serve(provider, {"name": "owned", "url": owned.url}, tenants=limited)
    went = [(await rig.ask("http", key=f"key-{name}")).backend for name in "aaab"]
    assert went == ["paid", "paid", "owned", "paid"]
    await rig.reload(provider, tenants=limited)
    assert (await rig.ask("http", key="key-a")).error == "rate_limit_exceeded"


async def test_a_hedge_that_loses_is_charged_to_the_budget(serve, fake, tenants, hedging):
    (slow, other), go = (await fake(), await fake()), asyncio.Event()
    slow.default, other.default = [go, b"".join(words("a"))], [HANG]
    price = {"price": {"input_per_mtok": 1000, "output_per_mtok": 0}}
    rig = await serve(
        {"name": "slow", "url": slow.url, "hardware": "tpu"} | price,
        {"name": "other", "url": other.url} | price,
        tenants=tenants(limits={"dollars_per_day": 1}),
    )
    call = asyncio.create_task(rig.ask("http", key="key-a"))
    await until(lambda: other.open_replies)
    go.set()
    await call
    await rig.until_metric("hedges_total", 1)
    spent = await rig.metric("tenant_spend_dollars_total")
    assert spent > 0.007
    assert await rig.metric("tenant_budget_left_ratio") == pytest.approx(1 - spent)


@pytest.mark.parametrize("guard", ["require", "budget"])
async def test_a_waiting_request_is_held_to_what_a_reload_brings(
    serve, fake, tenants, guard, quick_probes
):
    (down, new), limits = (await fake(), await fake()), {"dollars_per_day": 0.0001}
    down.healthy, first = False, {"name": "a", "url": down.url, "models": "m", "labels": "eu"}
    rig = await serve(first, tenants=tenants(limits=limits))
    call = asyncio.create_task(rig.ask("http", key="key-a", latency_class="batch"))
    await rig.until_metric("queued_requests", 1)
    price = {"input_per_mtok": 1000 if guard == "budget" else 0, "output_per_mtok": 0}
    after = tenants(limits=limits, require="eu" if guard == "require" else [])
    await rig.reload(first, {"name": "b", "url": new.url, "price": price}, tenants=after)
    down.healthy = True
    assert ((await call).backend, new.seen) == ("a", [])


async def test_what_a_budget_closes_is_explained(serve, fake, tenants):
    entries = [{"name": "paid", "url": (await fake()).url, **METERED}]
    entries.append({"name": "owned", "url": (await fake()).url})
    rig = await serve(*entries, tenants=tenants(limits={"dollars_per_day": 0.001}))
    async with AsyncClient(rig.address, api_key="key-a") as client:
        assert "is left of the tenant" in str(
            await client.explain(GenerateRequest(model="m", messages=HI))
        )
    await rig.reload(*entries, tenants=tenants(limits={"tokens_per_day": 4000}))
    assert "set a smaller max_tokens" in (await rig.ask("http", key="key-a")).message
