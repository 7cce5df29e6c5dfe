"""Aliases, splits and fallback."""

import asyncio
from collections import Counter

import pytest
from pydantic import ValidationError

from laneway.client import GenerateRequest
from laneway.config.schema import Config
from laneway.policy.virtual_models import VirtualModels
from laneway.policy.warnings import find_warnings
from tests.support.backend import DROP, delta, failure
from tests.support.rig import HI, until

CHAT = {"chat": {"fallback": ["big", "small"]}}


def config(models, *served):
    lists = served or [["big", "small"]]
    backends = [
        {"name": f"b{n}", "adapter": "vllm", "url": "x:1", "models": own}
        for n, own in enumerate(lists)
    ]
    return Config(backends=backends, models=models)


@pytest.fixture
async def pair(serve, fake, quick_probes):
    """Starts a gateway over two backends, each named for its one model."""

    async def start(big=None, small=None, models=CHAT, **keys):
        fakes = [await fake(name) for name in ("big", "small")]
        entries = [
            {"name": each.models[0], "url": each.url, "models": each.models} | (own or {})
            for each, own in zip(fakes, (big, small), strict=True)
        ]
        return await serve(*entries, models=models, **keys), *fakes

    return start


async def test_an_exact_name_wins_over_a_pattern_and_both_names_are_known(pair):
    rig, _, small = await pair(models={"*": "big", "claude-*": "tiny", "tiny": "small"})
    for asked, answered in [("claude-[3]", "small"), ("gpt", "big"), ("small", "small")]:
        async with rig.post(model=asked) as reply:
            assert (reply.headers["x-laneway-model"], (await reply.json())["model"]) == (
                answered,
                asked,
            )
    assert small.seen[0].body["model"] == "small"
    assert await rig.metric("model_requests_total", requested_model="claude-*", model="small") == 1
    assert [each.name for each in await rig.grpc.list_models()] == ["big", "small", "tiny"]


def test_a_split_keeps_its_weights_and_a_new_weight_moves_the_fewest():
    def sides(weight):
        virtual = VirtualModels(
            config({"c": {"split": {"big": 100 - weight, "small": f"{weight}%"}}}).models
        )
        return [virtual.resolve("c", f"user {n}", bool)[0][-1] for n in range(4000)]

    before, after = sides(5), sides(20)
    assert [each.count("small") / 4000 for each in (before, after)] == pytest.approx(
        [0.05, 0.2], abs=0.02
    )
    assert Counter(zip(before, after, strict=True))["small", "big"] == 0
    assert "small" not in sides(0)


@pytest.mark.parametrize("field", ["user", "session_id"])
async def test_a_split_stays_the_same_for_a_user_or_a_session(pair, protocol, field):
    rig, *_ = await pair(models={"c": {"split": {"big": 1, "small": 1}}})
    sides = [
        {(await rig.ask(protocol, model="c", **{field: str(n)})).backend for _ in range(4)}
        for n in range(8)
    ]
    assert {len(each) for each in sides} == {1}
    assert set.union(*sides) == {"big", "small"}


@pytest.mark.parametrize("latency_class", ["interactive", "batch"])
@pytest.mark.parametrize(
    ("settings", "answer"),
    [
        ({"enabled": False}, None),
        ({"models": {"big": {"name": "big", "context_tokens": 50}}}, None),
        ({"limits": {"tokens_per_minute": 10}}, None),
        ({}, failure(429, headers={"retry-after": "600"})),
        ({}, failure(400, code="context_length_exceeded")),
        ({}, failure(500)),
    ],
    ids=["down", "small", "limited", "throttled", "too long", "failing"],
)
async def test_a_request_falls_back(pair, monkeypatch, latency_class, settings, answer):
    monkeypatch.setattr("laneway.serving.retry.BACKOFF_S", 0.01)
    monkeypatch.setattr("laneway.fleet.breaker.MIN_CANARY_GAP_S", 0.01)
    rig, big, _ = await pair(settings)
    big.default = answer
    result = await rig.ask("http", model="chat", max_tokens=99, latency_class=latency_class)
    assert (result.backend, result.text) == ("small", "one two three")
    assert (
        await rig.metric("model_fallbacks_total", model="big")
        == await rig.metric("requests_total")
        == 1
    )


async def test_a_reply_says_that_it_fell_back(pair):
    rig, big, _ = await pair()
    big.default = failure(500)
    async with rig.post(model="chat", stream=True) as reply:
        assert "fell back" in reply.headers["x-laneway-reason"]


async def test_a_callers_own_mistake_does_not_fall_back(pair):
    rig, big, small = await pair()
    big.default = failure(400)
    assert ((await rig.ask("http", model="chat")).error, small.seen) == ("invalid_request", [])


async def test_no_reply_is_made_of_two_models(pair, protocol):
    rig, big, small = await pair()
    big.default = [delta(content="a"), DROP]
    streamed = await rig.ask(protocol, model="chat")
    assert (streamed.text, streamed.error, small.seen) == ("a", "backend_failed", [])
    assert (await rig.ask(protocol, stream=False, model="chat")).text == "one two three"


async def test_bulk_work_waits_for_its_first_model_when_all_are_down(pair):
    rig, big, small = await pair()
    big.healthy = small.healthy = False
    await until(lambda: not any(each.up for each in rig.gateway.fleet))
    assert (await rig.ask("http", model="chat")).error == "unavailable"
    call = asyncio.create_task(rig.ask("http", model="chat", latency_class="batch"))
    await rig.until_metric("queued_requests", 1)
    big.healthy = True
    assert (await call).backend == "big"


@pytest.mark.parametrize(
    ("tenant", "rules", "expected"),
    [
        ({"models": ["small"]}, [], "small"),
        ({"models": ["chat", "small"]}, [], "small"),
        ({"models": ["chat"]}, [], "big"),
        ({"require": ["eu"]}, [], "small"),
        ({}, [{"when": {"model": "chat"}, "require": ["eu"]}], "small"),
        ({}, [{"when": {"model": "big"}, "require": ["eu"]}], "small"),
        ({}, [{"when": {"model": "outer-1"}, "require": ["eu"]}], "small"),
        ({"models": ["outer-1"]}, [], "big"),
        ({"models": ["big"], "require": ["eu"]}, [], "forbidden_by_policy"),
        ({"limits": {"dollars_per_day": 0.01, "requests_per_minute": 1}}, [], "small"),
    ],
)
async def test_policy_holds_for_the_model_that_answers(pair, monkeypatch, tenant, rules, expected):
    monkeypatch.setenv("KEY", "k")
    rig, *_ = await pair(
        {"price": {"input_per_mtok": 1e6}},
        {"labels": ["eu"]},
        CHAT | {"outer-*": "chat"},
        tenants=[{"name": "t", "api_key_env": "KEY"} | tenant],
        rules=rules,
    )
    result = await rig.ask("http", key="k", model="outer-1")
    assert (result.backend or result.error) == expected


async def test_a_ping_names_no_model_that_may_not_answer(pair, monkeypatch):
    monkeypatch.setattr("laneway.serving.caller.PING_EVERY_S", 0.01)
    monkeypatch.setattr("laneway.serving.caller.FIRST_PING_AFTER_S", 0)
    rig, big, _ = await pair()
    big.default = [pinged := asyncio.Event(), DROP]
    async with rig.post(model="chat", stream=True) as reply:
        assert "x-laneway-model" not in reply.headers
        pinged.set()
        assert ": x-laneway-model: small" in await reply.text()


async def test_a_count_falls_back_past_a_model_that_is_not_known_yet(serve, backend):
    entries = {"name": "away", "url": "127.0.0.1:1"}, {"name": "a", "url": backend.url}
    rig = await serve(*entries, models={"chat": {"fallback": ["big", "m"]}})
    async with rig.post("/v1/messages/count_tokens", model="chat") as reply:
        assert reply.status == 200


async def test_explain_names_both_models(pair):
    rig, *_ = await pair({"enabled": False})
    found = await rig.grpc.explain(GenerateRequest(model="chat", messages=HI))
    assert (found.requested_model, found.model, found.backend) == ("chat", "small", "small")
    assert found.fallbacks[0].startswith("big: no backend that may serve")


async def test_a_served_model_may_be_given_a_fallback_under_its_own_name(pair):
    rig, big, _ = await pair(models={"big": {"fallback": ["big", "small"]}})
    big.answer(failure(500))
    assert [(await rig.ask("http", model="big")).backend for _ in range(2)] == ["small", "big"]


@pytest.mark.parametrize(
    ("models", "cause"),
    [
        ({"a": "b", "b": {"split": {"big": 1, "a": 1}}}, "cycle: a -> b -> a"),
        ({"a": "a"}, "cycle: a -> a"),
        ({"a": "bigg"}, "did you mean 'big'"),
        ({"a": "b*", "b*": "big"}, "is a pattern"),
        ({"a": {"split": {"big": 0}}}, "weight above 0"),
        ({"a": {"fallback": ["big"], "split": {"big": 1}}}, "one of"),
        ({f"n{n}": f"n{n + 1}" for n in range(20)} | {"n20": "big"}, "nest at most"),
    ],
)
def test_unsound_names_are_refused(models, cause):
    with pytest.raises(ValidationError, match=cause):
        config(models)


@pytest.mark.parametrize(
    ("other", "warns"),
    [("meta-llama/Llama-3.3-70B-Instruct", False), ("llama-3.1-8b-instant", True)],
)
def test_one_name_for_two_models_is_warned_of(other, warns):
    warnings = find_warnings(config({}, {"m": "llama-3.3-70b-versatile"}, {"m": other}))
    assert any("fallback" in each for each in warnings) == warns
