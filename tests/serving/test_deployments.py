"""What belongs to one model on one backend, and what a call costs."""

import asyncio
import hashlib
import json

import pytest

from laneway.client import AsyncClient, GenerateRequest
from tests.support.backend import DROP, HANG, Answer, delta, ending, event, failure, words
from tests.support.jobs import numbered, results_of, submit
from tests.support.rig import HI, until

DOLLAR_A_TOKEN = {"input_per_mtok": 1e6, "output_per_mtok": 1e6}


@pytest.fixture(autouse=True)
def keys(monkeypatch):
    monkeypatch.setenv("GROQ_API_KEY", "provider-key")
    monkeypatch.setenv("A_KEY", "key-a")


def output_price(dollars):
    return {"input_per_mtok": 0, "output_per_mtok": dollars}


def groq(server, name="groq", **keys):
    return {"name": name, "adapter": "groq", "url": server.url, "models": ["m"]} | keys


def tenant(**limits):
    return [{"name": "a", "api_key_env": "A_KEY", "limits": limits}]


async def explained(rig, key="", **fields):
    async with AsyncClient(rig.address, api_key=key) as client:
        return await client.explain(GenerateRequest(**{"model": "m", "messages": HI} | fields))


async def cost_of(rig, key="", **fields):
    async with AsyncClient(rig.address, api_key=key) as client:
        request = GenerateRequest(**{"model": "m", "messages": HI} | fields)
        return (await client.generate_unary(request)).finish.cost_dollars


async def test_a_pause_and_a_reported_limit_are_one_models_own(serve, backend, protocol):
    rig = await serve(groq(backend, models=["spent", "small", "fresh"]))
    limits = {"x-ratelimit-limit-tokens": "6000", "x-ratelimit-remaining-tokens": "6000"}
    backend.answer(
        failure(429, headers={"retry-after": "1800"}), Answer(words("a"), headers=limits)
    )
    assert (await rig.ask(protocol, model="spent")).retry_after_s == pytest.approx(1800, abs=5)
    assert (await rig.ask(protocol, model="small")).text == "a"
    assert (await rig.ask(protocol, model="small", max_tokens=8000)).error == "invalid_request"
    assert (await rig.ask(protocol, model="fresh", max_tokens=8000)).error == ""


async def test_two_names_for_one_model_share_its_pause(serve, backend):
    rig = await serve(groq(backend, models={"a": "m", "b": "m"}))
    backend.answer(failure(429, headers={"retry-after": "1800"}))
    assert [(await rig.ask("http", model=name)).error for name in "ab"] == ["overloaded"] * 2
    assert len(backend.seen) == 1


async def test_a_models_settings_lie_over_its_backends(serve, backend):
    own = {"name": "theirs", "context_tokens": 9000, "price": {"output_per_mtok": 2e6}}
    rig = await serve(groq(backend, price=DOLLAR_A_TOKEN, models={"m": "m", "dear": own}))
    assert [await cost_of(rig, model=name) for name in ("m", "dear")] == [7 + 3, 7 + 6]
    assert backend.seen[-1].body["model"] == "theirs"
    assert (await rig.openai.models.retrieve("dear")).max_model_len == 9000


async def test_a_models_features_are_its_own(serve, backend, protocol):
    models = {"m": None, "plain": {"lacks": "seed"}, "rich": {"supports": "n"}}
    rig = await serve(groq(backend, models=models))
    assert (await rig.ask(protocol, model="plain", seed=1)).error == "unsupported"
    assert (await rig.ask(protocol, seed=1)).error == ""
    assert (await explained(rig, model="rich", n=2)).backend == "groq"
    assert (await rig.ask(protocol, n=2)).error == "unsupported"


async def test_a_backends_limit_is_shared_by_the_models_that_set_none(serve, backend):
    models = {"a": "m", "b": "m", "own": {"limits": {"requests_per_minute": 5}}}
    rig = await serve(groq(backend, models=models, limits={"requests_per_minute": 1}))
    errors = [(await rig.ask("http", model=name)).error for name in ("a", "b", "own", "own")]
    assert errors == ["", "overloaded", "", ""]


async def test_a_backends_cap_in_dollars_holds_over_a_models(serve, backend):
    models = {"m": {"limits": {"dollars_per_day": 1000}}}
    entry = groq(backend, models=models, price=DOLLAR_A_TOKEN, limits={"dollars_per_day": 25})
    rig = await serve(entry)
    errors = [(await rig.ask("http", max_tokens=3)).error for _ in range(3)]
    assert errors == ["", "", "overloaded"]


async def test_a_slow_model_teaches_nothing_about_another(serve, backend):
    rig = await serve(groq(backend, models=["slow", "m"]))
    before = (await explained(rig)).candidates[0].predicted_ttft
    backend.answer([0.6, *words("a")])
    await rig.ask("grpc", model="slow")
    assert (await explained(rig)).candidates[0].predicted_ttft == before
    assert (await explained(rig, model="slow")).candidates[0].predicted_ttft != before


async def test_cached_tokens_have_their_own_price(serve, backend):
    rig = await serve(groq(backend, price=DOLLAR_A_TOKEN | {"cached_input_per_mtok": 1e5}))
    usage = {"prompt_tokens": 30, "completion_tokens": 1}
    usage["prompt_tokens_details"] = {"cached_tokens": 20}
    backend.answer([delta("stop", content="a"), event(choices=[], usage=usage)])
    assert await cost_of(rig) == pytest.approx(10 + 2 + 1)


@pytest.mark.parametrize(("name", "header"), [("a/b:1", "a/b:1"), ("é\r\nx", "%C3%A9%0D%0Ax")])
async def test_a_reply_names_its_model(serve, backend, name, header):
    rig = await serve({"name": "a", "url": backend.url, "models": {name: "m"}})
    for stream in (True, False):
        async with rig.post(model=name, stream=stream) as reply:
            assert reply.headers["x-laneway-model"] == header
    reply = await rig.grpc.generate_unary(GenerateRequest(model=name, messages=HI))
    assert reply.route.model == name


async def test_a_tenant_uses_what_it_can_afford_and_explain_agrees(serve, fake, protocol):
    cheap = groq(await fake(), "cheap", price=output_price(0.1))
    dear = groq(await fake(), "dear", price=output_price(60))
    rig = await serve(dear, cheap, tenants=tenant(dollars_per_hour=0.2))
    assert (await rig.ask(protocol, key="key-a")).backend == "cheap"
    answer = await explained(rig, "key-a")
    assert answer.backend == "cheap"
    assert "budget" in answer.candidates[0].reason


async def test_a_call_on_a_cheap_backend_holds_only_that_backends_price(serve, fake):
    server = await fake()
    cheap = groq(server, "cheap", price=output_price(1000))
    dear = groq(await fake(), "dear", price=output_price(9900))
    rig = await serve(dear, cheap, tenants=tenant(dollars_per_hour=1))
    server.answer([delta(content="a"), HANG])
    held = asyncio.create_task(rig.ask("http", key="key-a", max_tokens=100))
    await until(lambda: server.seen)
    assert (await rig.ask("http", key="key-a", max_tokens=100)).backend == "cheap"
    held.cancel()


async def test_the_cheapest_is_the_cheapest_for_this_request(serve, fake, protocol):
    for_input = groq(await fake(), "input", price={"input_per_mtok": 0.1, "output_per_mtok": 5})
    for_output = groq(await fake(), "output", price={"input_per_mtok": 0.6, "output_per_mtok": 0.1})
    rig, long = await serve(for_output, for_input), [{"role": "user", "content": "x" * 4000}]
    assert (await rig.ask(protocol, messages=long, max_tokens=1)).backend == "input"
    assert (await rig.ask(protocol)).backend == "output"


@pytest.mark.parametrize("max_tokens", [None, 4000])
async def test_a_backends_tokens_a_minute_are_settled_by_real_use(serve, backend, max_tokens):
    backend.default = [delta(content="a"), *ending(prompt=100, completion=4000)]
    rig = await serve(groq(backend, limits={"tokens_per_minute": 10_000}))
    results = [await rig.ask("http", max_tokens=max_tokens) for _ in range(7)]
    assert sum(not result.error for result in results) <= 3
    assert await rig.metric("backend_budget_left_ratio") < 0.25


@pytest.mark.parametrize("end", [DROP, HANG])
async def test_a_reply_goes_on_elsewhere_if_the_rest_of_it_fits_the_cap(
    serve, fake, monkeypatch, end
):
    for name, value in {"TICK_S": 0.05, "MIN_SILENCE_S": 0.2, "UNPROVEN_SILENCE_S": 0.2}.items():
        monkeypatch.setattr(f"laneway.serving.watchdog.{name}", value)
    first, second, price = await fake(), await fake(), {"price": output_price(1e6)}
    rig = await serve(
        {"name": "first", "url": first.url, "hardware": "tpu"} | price,
        {"name": "second", "url": second.url} | price,
        tenants=tenant(dollars_per_day=120),
    )
    first.default, first.canary = [*[delta(content=".")] * 30, end], [HANG]
    assert (await rig.ask("http", key="key-a", max_tokens=100)).text.endswith(".one two three")


@pytest.mark.parametrize("small", [{"context_tokens": 50}, {"limits": {"tokens_per_minute": 50}}])
async def test_a_spent_budget_says_so_if_what_is_left_cannot_take_the_call(serve, fake, small):
    dear = groq(await fake(), "dear", price=output_price(1e6))
    cheap = groq(await fake(), "cheap", models={"m": small}, price={"input_per_mtok": 0})
    rig = await serve(dear, cheap, tenants=tenant(dollars_per_day=101))
    errors = [(await rig.ask("http", key="key-a", max_tokens=100)).error for _ in range(2)]
    assert errors == ["", "rate_limit_exceeded"]


async def test_calls_that_are_cancelled_together_cost_only_what_was_sent(serve, backend, tmp_path):
    rig = await serve({"name": "a", "url": backend.url, "price": DOLLAR_A_TOKEN})
    rig.gateway.scheduler.set_health("a", "", slots=1)
    backend.default = [HANG]
    job = await submit(rig.grpc, tmp_path, numbered(20))
    await rig.until_metric("queued_requests", 19)
    await rig.grpc.cancel_job(job.id)
    await rig.until_idle()
    assert await rig.metric("spend_dollars_total") < 15 * len(backend.seen)


async def test_replies_that_were_cut_short_do_not_sway_the_price_of_a_long_one(serve, fake):
    server = await fake()
    server.default = words("a")
    for_input = groq(server, "input", price={"input_per_mtok": 0.1, "output_per_mtok": 5})
    for_output = groq(server, "output", price={"input_per_mtok": 0.6, "output_per_mtok": 0.1})
    rig = await serve(for_output, for_input)
    before = (await explained(rig)).candidates[0].cost_dollars
    for _ in range(20):
        await rig.ask("http", max_tokens=1, messages=[{"role": "user", "content": "x" * 400}])
    assert (await explained(rig)).candidates[0].cost_dollars == pytest.approx(before, rel=0.2)


async def spent_everywhere(rig, cap):
    left = await rig.metric("tenant_budget_left_ratio")
    by_metric = [await rig.metric(f"{of}spend_dollars_total") for of in ("", "tenant_")]
    return [*by_metric, cap * (1 - left)]


async def test_a_hedged_call_costs_the_same_in_its_reply_its_cap_and_the_metrics(
    serve, fake, hedging
):
    slow, quick = await fake(), await fake()
    slow.default = [HANG]
    rig = await serve(
        {"name": "slow", "url": slow.url, "hardware": "tpu", "price": DOLLAR_A_TOKEN},
        {"name": "quick", "url": quick.url, "price": DOLLAR_A_TOKEN},
        tenants=tenant(dollars_per_day=1000),
    )
    cost = await cost_of(rig, "key-a", latency_class="interactive", max_tokens=5)
    assert cost > 7 + 3
    await rig.until_metric("hedges_total", 1)
    assert await spent_everywhere(rig, 1000) == pytest.approx([cost] * 3)


async def test_a_job_costs_what_its_preempted_and_failed_lines_did(serve, backend, tmp_path):
    rig = await serve({"name": "a", "url": backend.url, "price": DOLLAR_A_TOKEN})
    rig.gateway.scheduler.set_health("a", "", slots=1)
    refusal = event(error={"message": "no", "code": 400})
    backend.answer([delta(content="lost"), HANG], words("chat"), [delta(content="a"), refusal])
    job = await submit(rig.grpc, tmp_path, numbered(1))
    await until(lambda: backend.open_replies)
    chat = await cost_of(rig, latency_class="interactive")
    assert not (await results_of(rig.grpc, job))[0].succeeded
    assert await rig.metric("preemptions_total") == 1
    cost = (await rig.grpc.get_job(job.id)).batch.cost_dollars
    assert cost + chat == pytest.approx(await rig.metric("spend_dollars_total"))


@pytest.mark.parametrize("name", ["embeddings", "token_inputs", "continue"])
async def test_a_parameter_cannot_choose_the_operation(rig, backend, name):
    backend.default = [event(choices=[{"text": "a", "finish_reason": "stop"}])]
    async with rig.post("/v1/completions", messages=None, prompt="hello", **{name: True}) as reply:
        assert reply.status == 200
    assert backend.seen[0].path == "/v1/completions"


async def test_a_prompt_too_long_for_a_provider_of_unknown_context_goes_to_a_gpu(
    serve, fake, protocol
):
    provider, gpu = await fake(), await fake()
    provider.context_tokens, gpu.context_tokens = None, 131_072
    provider.default = failure(400, "Please reduce the length", code="context_length_exceeded")
    classes = {"interactive": {"ttft": "60s"}}
    rig = await serve(groq(provider), {"name": "gpu", "url": gpu.url}, classes=classes)
    result = await rig.ask(protocol, messages=[{"role": "user", "content": "x" * 280_000}])
    assert (result.backend, len(provider.seen)) == ("gpu", 1)


@pytest.mark.parametrize("fields", [{"response_format": {"type": "json_object"}}, {}])
async def test_a_reply_that_comes_whole_is_not_learned_as_a_first_token(serve, backend, fields):
    whole = {"choices": [{"message": {"content": "{}"}, "finish_reason": "stop"}]}
    as_json = {"content-type": "application/json"}
    backend.default = Answer([0.3, json.dumps(whole).encode()], headers=as_json)
    rig = await serve(groq(backend))
    before = (await explained(rig)).candidates[0].predicted_ttft
    assert [(await rig.ask("http", **fields)).text for _ in range(3)] == ["{}"] * 3
    assert (await explained(rig)).candidates[0].predicted_ttft == before


async def test_a_cache_salt_rests_on_the_tenants_key(serve, backend, monkeypatch):
    for key in ("key-a", "key-a", "key-b"):
        monkeypatch.setenv("A_KEY", key)
        rig = await serve({"name": "a", "url": backend.url}, tenants=tenant())
        await rig.ask("http", key=key)
    first, on_a_replica, with_another_key = (seen.body["cache_salt"] for seen in backend.seen)
    assert first == on_a_replica != with_another_key
    assert first not in hashlib.sha256(b"a").hexdigest() + hashlib.sha256(b"key-a").hexdigest()
