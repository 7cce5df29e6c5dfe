"""Fields that change no answer go to the backends that take them, and to no others."""

import json

import pytest
from msgspec.structs import replace

from laneway.adapter import BackendError, InvalidRequest
from laneway.core.request import build_request
from tests.backends.calls import Kept, chat, embedding
from tests.support.backend import failure, whole, words
from tests.support.rig import HI

IDS = {"user": "ann", "safety_identifier": "s", "prompt_cache_key": "k"}
HINTS = IDS | {"service_tier": "flex"}
MARK = {"cache_control": {"type": "ephemeral"}}
TOOL = {"type": "function", "function": {"name": "f"}}
CALL = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}


async def sent(adapter, backend, request):
    await adapter.generate(request, Kept())
    return backend.seen[-1].body


def refusing(field, message, status=400):
    return lambda body: failure(status, message) if field in body else words("a")


async def test_a_callers_hints_reach_an_openai_server(serve, backend):
    rig = await serve({"name": "a", "adapter": "openai", "url": backend.url})
    given = HINTS | {"store": True, "metadata": {"a": "b"}, "prompt_cache_retention": "24h"}
    assert (await rig.ask("http", **given)).text
    assert given.items() <= backend.seen[-1].body.items()


@pytest.mark.parametrize(
    ("keys", "tier", "expected"),
    [({}, "priority", None), ({}, "ultrafast", None), ({"service_tiers": "fast"}, "fast", "fast")],
)
async def test_a_dearer_tier_is_the_operators_choice(adapter, backend, keys, tier, expected):
    body = await sent(adapter("openai", **keys), backend, chat(hints={"service_tier": tier}))
    assert body.get("service_tier") == expected


async def test_store_false_is_sent_since_a_project_may_store_by_default(adapter, backend):
    request = chat(HI, {"store": False}, metadata={"a": "b"})
    body = await sent(adapter("openai"), backend, request)
    assert (body["store"], "metadata" in body) == (False, False)


async def test_other_routes_take_only_the_user(adapter, backend):
    server = adapter("openai")
    raw = replace(build_request("m", None, "a", 1, {}), hints=HINTS)
    assert HINTS.keys() & await sent(server, backend, raw) == {"user"}
    backend.answer(whole(data=[{"embedding": [1]}]))
    await server.embed(replace(embedding(["a"]), hints=HINTS), Kept())
    assert HINTS.keys() & backend.seen[-1].body == {"user"}


@pytest.mark.parametrize("name", ["groq", "sambanova", "sglang", "llamacpp"])
async def test_a_hint_keeps_no_request_from_a_backend(adapter, backend, name):
    given = {"store": True, "prompt_cache_retention": "24h", "prompt_cache_options": {"ttl": "30m"}}
    request = chat(HI, given | MARK, hints=HINTS)
    assert not request.features
    assert (given | MARK | HINTS).keys().isdisjoint(await sent(adapter(name), backend, request))


async def test_vllm_serves_a_chat_that_asks_to_be_stored(rig, backend):
    assert (await rig.ask("http", store=True, request_id="mine")).text
    assert {"store", "request_id"}.isdisjoint(backend.seen[-1].body)


@pytest.mark.parametrize(
    ("field", "message", "status"),
    [
        ("prompt_cache_key", "property 'prompt_cache_key' is unsupported", 400),
        ("user", "{'type': 'extra_forbidden', 'loc': ['body', 'user']}", 422),
        ("safety_identifier", "Unrecognized request argument supplied: safety_identifier", 400),
        ("service_tier", "Flex processing is not available for this model", 400),
        ("service_tier", "Your plan has no access to this service tier", 403),
        ("store", 'Invalid JSON payload received. Unknown name "store"', 400),
        ("presence_penalty", "This model does not support parameter presence_penalty", 400),
        ("prompt_cache_key", "Invalid request parameters", 400),
    ],
)
async def test_a_refused_hint_is_left_out_from_then_on(adapter, backend, field, message, status):
    backend.default, server = refusing(field, message, status), adapter("openai")
    request = chat(HI, {"store": False, "presence_penalty": 0}, hints=HINTS)
    await sent(server, backend, request)
    backend.seen.clear()
    assert field not in await sent(server, backend, request)
    assert len(backend.seen) == 1


async def test_a_refusal_holds_only_for_its_model_and_tier(adapter, backend):
    server = adapter("openai")
    backend.answer(failure(400, "Invalid service_tier argument"))
    await sent(server, backend, chat(hints=HINTS))
    assert "service_tier" in await sent(server, backend, chat(hints=HINTS, model="other"))
    assert "service_tier" in await sent(server, backend, chat(hints={"service_tier": "auto"}))


async def test_a_parameter_that_matters_is_never_left_out(adapter, backend):
    backend.default = refusing("presence_penalty", "Unsupported parameter: presence_penalty")
    with pytest.raises(InvalidRequest):
        await sent(adapter("openai"), backend, chat(HI, {"presence_penalty": 1}, hints=HINTS))
    assert len(backend.seen) == 1


@pytest.mark.parametrize(("name", "is_sent"), [("vllm", True), ("openai", True), ("groq", False)])
async def test_a_penalty_of_zero_overrules_a_servers_default(adapter, name, is_sent):
    zeros = {"presence_penalty": 0, "frequency_penalty": 0}
    assert (zeros.items() <= adapter(name).body(chat(HI, zeros)).items()) is is_sent


def marked():
    part = {"type": "text", "text": "a", "prompt_cache_breakpoint": {"mode": "explicit"}} | MARK
    messages = [
        {"role": "user", "content": [part]} | MARK,
        {"role": "assistant", "tool_calls": [CALL | MARK]},
    ]
    return chat(messages, {"tools": [TOOL | MARK, TOOL | {"function": {"name": "g"} | MARK}]})


@pytest.mark.parametrize("name", ["groq", "cerebras", "sambanova", "vllm", "sglang", "llamacpp"])
async def test_cache_marks_are_left_out(adapter, name):
    request = marked()
    assert "cache" not in json.dumps(adapter(name).body(request))
    assert request == marked()


async def test_a_refusal_of_cache_marks_withholds_them_from_that_request_alone(adapter, backend):
    server = adapter("openai")
    assert (await sent(server, backend, marked()))["messages"] == marked().messages
    backend.answer(failure(400, "A maximum of 4 blocks with cache_control may be provided"))
    assert "cache" not in json.dumps(await sent(server, backend, marked()))
    assert (await sent(server, backend, marked()))["messages"] == marked().messages


async def test_a_provider_is_not_sent_what_another_added_to_a_call(adapter):
    call = CALL | {"index": 0, "extra_content": {"google": {}}}
    body = adapter("groq").body(chat([*HI, {"role": "assistant", "tool_calls": [call]}]))
    assert body["messages"][1]["tool_calls"] == [CALL]


@pytest.mark.parametrize("name", ["groq", "cerebras"])
async def test_a_speakers_name_is_sent_until_it_is_refused(adapter, backend, name):
    server, request = adapter(name), chat([HI[0] | {"name": "ann"}])
    assert (await sent(server, backend, request))["messages"] == request.messages
    backend.answer(failure(400, "property 'name' is unsupported"))
    assert (await sent(server, backend, request))["messages"] == HI


@pytest.mark.parametrize(
    ("is_enough", "expected"),
    [(lambda text: text is not None, [None, "hm", ""]), (bool, [" ", "hm", " "])],
    ids=["DeepSeek", "Kimi"],
)
async def test_missing_reasoning_is_supplied(adapter, backend, is_enough, expected):
    def reasoning(body):
        return [m.get("reasoning_content") for m in body["messages"] if m["role"] == "assistant"]

    refusal = failure(400, "The `reasoning_content` in the thinking mode must be passed back")
    backend.default = lambda b: words("a") if all(map(is_enough, reasoning(b)[1:])) else refusal
    call, result = {"role": "assistant", "tool_calls": [CALL]}, {"role": "tool", "content": "1"}
    earlier = [*HI, {"role": "assistant", "content": "a"}]
    request = chat([*earlier, *HI, call | {"reasoning": "hm"}, result, call, result])
    server = adapter("openai")
    await sent(server, backend, request)
    backend.seen.clear()
    assert reasoning(await sent(server, backend, request)) == expected
    assert len(backend.seen) == 1


async def test_refusals_that_contradict_each_other_come_to_an_end(adapter, backend):
    backend.default = failure(400, "unsupported or missing reasoning_content")
    with pytest.raises(InvalidRequest):
        await sent(adapter("openai"), backend, chat([*HI, {"role": "assistant", "content": "a"}]))
    assert len(backend.seen) <= 4


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("You are not allowed to request logprobs", r"\(status 403\): You are not allowed"),
        ("Invalid API key: abc", r"^it refused the gateway's API key \(status 403\)$"),
    ],
)
async def test_a_403_gives_its_own_cause(adapter, backend, message, expected):
    backend.answer(failure(403, message))
    with pytest.raises(BackendError, match=expected):
        await sent(adapter("openai"), backend, chat())


async def test_a_403_about_one_feature_leaves_the_backend_up(serve, backend):
    backend.pages["/v1/models"] = failure(403, "Missing scopes: api.model.read")
    backend.default = refusing("logprobs", "You are not allowed to request logprobs", 403)
    rig = await serve({"name": "a", "adapter": "openai", "url": backend.url, "models": ["m"]})
    message = (await rig.ask("http", logprobs=True)).message
    assert "not allowed to request logprobs" in message
    assert "key" not in message
    assert (await rig.ask("http")).text == "a"


@pytest.mark.parametrize(("stated", "limit"), [({"context_tokens": 1000}, 991), ({}, None)])
async def test_a_raw_prompt_with_no_limit_is_not_cut_at_16(adapter, backend, stated, limit):
    server = adapter("openai", models={"public": {"name": "m"} | stated})
    body = await sent(server, backend, build_request("m", None, "a", None, {}))
    assert body["max_tokens"] == limit
