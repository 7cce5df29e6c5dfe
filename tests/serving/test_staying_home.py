"""A prompt leaves owned hardware only when policy says that it may."""

import asyncio

import pytest

from laneway.policy.overview import describe_routing
from tests.support.backend import DROP, delta, failure
from tests.support.rig import until

FALLBACK = {"m": {"fallback": ["m", "paid"]}}


@pytest.fixture
async def fleet(serve, fake, quick_probes):
    """Starts a gateway over an owned engine with a context of 512, and a provider."""

    async def start(paid_model, own_keys=None, **keys):
        own, paid = await fake(), await fake(paid_model)
        own.context_tokens = 512
        provider = {"adapter": "openai", "price": {"input_per_mtok": 1}, "models": [paid_model]}
        entries = (
            {"name": "own", "url": own.url, "models": ["m"]} | (own_keys or {}),
            {"name": "provider", "url": paid.url} | provider,
        )
        return await serve(*entries, **keys), own, paid

    return start


@pytest.mark.parametrize("hardware", ["cpu", "tpu", "gpu"])
async def test_flex_work_stays_on_owned_hardware_of_any_kind(fleet, hardware):
    rig, _, paid = await fleet("m", {"hardware": hardware})
    results = await asyncio.gather(*(rig.ask("http", service_tier="flex") for _ in range(20)))
    assert ({each.backend for each in results}, paid.seen) == ({"own"}, [])


async def test_bulk_work_waits_for_its_engine_and_does_not_fall_back_to_a_provider(fleet):
    rig, own, paid = await fleet("paid", models=FALLBACK)
    own.healthy = False
    await until(lambda: not rig.gateway.fleet.backends["own"].up)
    bulk = asyncio.create_task(rig.ask("http", latency_class="batch"))
    await rig.until_metric("queued_requests", 1)
    assert (await rig.ask("http")).backend == "provider"
    own.healthy = True
    assert ((await bulk).backend, len(paid.seen)) == ("own", 1)


@pytest.mark.parametrize("models", [{"chat": {"fallback": ["m", "paid"]}}, {"*": "paid"}])
async def test_bulk_work_stays_while_an_engine_has_yet_to_list_its_models(fleet, models):
    rig, _, paid = await fleet("paid", {"url": "127.0.0.1:1", "models": []}, models=models)
    result = await rig.ask("http", model="chat", latency_class="batch")
    assert (result.error, paid.seen) == ("unavailable", [])
    assert (await rig.ask("http", stream=False, model="chat")).backend == "provider"


async def test_bulk_work_falls_back_to_a_provider_that_its_class_names(fleet):
    classes = {"batch": {"spill": "provider"}}
    rig, *_ = await fleet("paid", {"enabled": False}, models=FALLBACK, classes=classes)
    assert (await rig.ask("http", latency_class="batch")).backend == "provider"


async def test_check_shows_every_way_out_of_the_network(fleet):
    models = FALLBACK | {"ab": {"split": {"m": 3, "paid": 1}}}
    rig, *_ = await fleet("paid", models=models)
    routing = dict(line.split(" -> ") for line in describe_routing(rig.gateway.config))
    assert routing["m: batch"] == "m on own (gpu)"
    assert "then paid on provider (other, leaves the network" in routing["m: standard"]
    assert routing["ab: batch"].startswith("75%: [m on own (gpu)] or 25%: [paid on provider")


@pytest.mark.parametrize(("paid_model", "keys"), [("paid", {"models": FALLBACK}), ("m", {})])
@pytest.mark.parametrize(
    ("prompt_bytes", "answer", "tried", "expected"),
    [
        (2120, None, 1, "own"),
        (2120, failure(400, code="context_length_exceeded"), 1, "provider"),
        (20_000, None, 0, "provider"),
    ],
)
async def test_near_the_limit_the_engine_decides_whether_a_prompt_fits(
    fleet, paid_model, keys, prompt_bytes, answer, tried, expected
):
    rig, own, _ = await fleet(paid_model, **keys)
    own.default = answer or own.default
    messages = [{"role": "user", "content": "x" * prompt_bytes}]
    result = await rig.ask("http", stream=False, messages=messages, max_tokens=20)
    assert (result.backend, len(own.seen)) == (expected, tried)


@pytest.mark.parametrize(
    ("other", "error"),
    [("meta-llama/Llama-3.3-70B-Instruct", ""), ("m", ""), ("llama-3.1-8b", "backend_failed")],
)
async def test_a_stream_does_not_go_on_with_other_weights(serve, fake, other, error):
    first, second = await fake("llama-3.3-70b-versatile"), await fake(other)
    first.default = [delta(content="a"), DROP]
    rig = await serve(
        {"name": "a", "url": first.url, "hardware": "tpu", "models": {"m": first.models[0]}},
        {"name": "b", "url": second.url, "models": {"m": other}},
    )
    assert ((await rig.ask("http")).error, bool(second.seen)) == (error, not error)
