"""Images count for their size wherever a prompt's size matters."""

import asyncio

import pytest

from laneway.client import GenerateRequest
from tests.support.backend import delta, ending, failure
from tests.support.media import claiming, data_url, encoded, image, image_part, user
from tests.support.rig import until

PHOTO = claiming(3840, 2160)
TURN = [user("What is it?", image_part(PHOTO))]
FOLLOW_UP = [{"role": "assistant", "content": "A cat."}, {"role": "user", "content": "Whose?"}]
SOURCE = {"type": "base64", "media_type": "image/png", "data": encoded(PHOTO)}
BLOCK = {"type": "image", "source": SOURCE}
TOOL_TURN = [
    {"role": "user", "content": "Look."},
    {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "f", "input": {}}]},
    user({"type": "tool_result", "tool_use_id": "a", "content": [BLOCK]}),
]


def costing(tokens):
    return [delta(content="A cat."), *ending(prompt=tokens)]


async def counted(rig, messages):
    async with rig.post("/v1/messages/count_tokens", messages=messages) as reply:
        return (await reply.json())["input_tokens"]


def over_grpc(message):
    if isinstance(message["content"], str):
        return message
    text, picture = message["content"]
    return {"role": "user", "parts": [{"text": text["text"]}, {"image": picture["image_url"]}]}


async def cached_tokens(rig, messages):
    found = await rig.grpc.explain(GenerateRequest(model="m", messages=map(over_grpc, messages)))
    return {each.backend: each.cached_tokens for each in found.candidates}


async def teach(rig, messages=TURN):
    for _ in range(2):
        assert not (await rig.ask("http", messages=messages)).error
    await rig.until_idle()
    rig.gateway.fleet.scheduler.leases.fit()


async def test_a_rule_sees_an_images_size_in_every_api(serve, backend):
    rules = [{"when": {"prompt_tokens": {"min": 8100, "max": 8200}}, "class": "batch"}]
    rig = await serve({"name": "a", "url": backend.url}, rules=rules)
    items = [user({"type": "input_image", "image_url": data_url(PHOTO)})]
    for path, fields in (
        ("/v1/chat/completions", {"messages": TURN}),
        ("/v1/responses", {"input": items, "store": False}),
        ("/v1/messages", {"messages": [user(BLOCK)], "max_tokens": 9}),
        ("/v1/messages", {"messages": TOOL_TURN, "max_tokens": 9}),
    ):
        async with rig.post(path, **fields) as reply:
            assert reply.headers["x-laneway-class"] == "batch"
    message = {"role": "user", "images": [{"data": PHOTO, "media_type": "image/png"}]}
    assert (await rig.ask("grpc", messages=[message])).latency_class == "batch"


async def test_a_count_of_tokens_is_corrected_by_usage(serve, backend):
    backend.default, backend.pages["/tokenize"] = costing(600), failure(404)
    rig = await serve({"name": "a", "url": backend.url})
    assert await counted(rig, [user(BLOCK)]) == pytest.approx(8100, abs=30)
    await teach(rig)
    assert await counted(rig, [user(BLOCK)]) == pytest.approx(600, abs=30)


async def test_a_conversation_returns_to_the_engine_that_has_its_image(serve, fake):
    engines = {name: await fake() for name in "abc"}
    for each in engines.values():
        each.default = costing(8120)
    rig = await serve(*({"name": name, "url": each.url} for name, each in engines.items()))
    turns = [[user("What is it?", image_part(PHOTO + bytes(n)))] for n in range(6)]
    homes = [
        each.backend for each in await asyncio.gather(*(rig.ask("http", messages=t) for t in turns))
    ]
    assert len(set(homes)) > 1
    for turn, home in zip(turns, homes, strict=True):
        cached = await cached_tokens(rig, turn + FOLLOW_UP)
        assert (cached.pop(home) > 8000, any(cached.values())) == (True, False)
        assert (await rig.ask("http", messages=turn + FOLLOW_UP)).backend == home
    another = [user("What is it?", image_part(image(2048, 1024)))]
    assert not any((await cached_tokens(rig, another + FOLLOW_UP)).values())


async def test_a_cached_image_is_worth_what_its_model_charges(serve, backend):
    backend.default = costing(600)
    await teach(rig := await serve({"name": "a", "url": backend.url}))
    longer = [*TURN, {"role": "assistant", "content": "A cat. " * 2000}]
    assert (await cached_tokens(rig, longer))["a"] == pytest.approx(600, abs=30)


@pytest.mark.parametrize(
    ("paid_model", "models"), [("m", {}), ("p", {"m": {"fallback": ["m", "p"]}})]
)
async def test_the_engine_decides_whether_a_photo_fits(serve, fake, paid_model, models):
    own, paid = await fake(), await fake(paid_model)
    own.context_tokens = 2048
    provider = {"name": "paid", "url": paid.url, "adapter": "openai", "models": [paid_model]}
    rig = await serve({"name": "own", "url": own.url, "models": ["m"]}, provider, models=models)
    assert (await rig.ask("http", stream=False, messages=TURN)).backend == "own"
    own.default = failure(400, code="context_length_exceeded")
    assert (await rig.ask("http", stream=False, messages=TURN)).backend == "paid"


@pytest.mark.parametrize("owner", ["tenant", "backend"])
async def test_a_rate_limit_below_an_images_estimate_lets_it_in(serve, backend, owner, monkeypatch):
    monkeypatch.setenv("KEY", "k")
    limits, backend.default = {owner: {"limits": {"tokens_per_minute": 3000}}}, costing(600)
    tenant = {"name": "t", "api_key_env": "KEY"} | limits.get("tenant", {})
    rig = await serve(
        {"name": "a", "url": backend.url} | limits.get("backend", {}), tenants=[tenant]
    )
    for _ in range(3):
        assert not (await rig.ask("http", key="k", messages=TURN, max_tokens=9)).error
        await rig.until_idle()


@pytest.mark.parametrize("limit", ["tokens_per_minute", "tokens_per_day"])
async def test_an_image_reserves_its_whole_estimate(serve, backend, limit, monkeypatch):
    monkeypatch.setenv("KEY", "k")
    backend.answer([held := asyncio.Event(), *costing(600)])
    tenant = {"name": "t", "api_key_env": "KEY", "limits": {limit: 10_000}}
    rig = await serve({"name": "a", "url": backend.url}, tenants=[tenant])
    first = asyncio.create_task(rig.ask("http", key="k", messages=TURN, max_tokens=9))
    await until(lambda: backend.seen)
    assert (
        await rig.ask("http", key="k", messages=TURN, max_tokens=9)
    ).error == "rate_limit_exceeded"
    held.set()
    await first
    await rig.until_idle()
    assert not (await rig.ask("http", key="k", messages=TURN, max_tokens=9)).error
