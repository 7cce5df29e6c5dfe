"""The Responses and Messages APIs, through a real gateway."""

import json

import anthropic
import pytest

from laneway.client import GenerateRequest, Image, LanewayError, Message, Part
from tests.support.agent_apis import PATHS, ask, tool_for
from tests.support.backend import DONE, Answer, delta, ending, event, failure, tool_piece
from tests.support.rig import HI

CALL = [
    delta(reasoning="Hm."),
    delta(content="Looking."),
    tool_piece(0, '{"path"', "read"),
    tool_piece(0, ': "a"}'),
]
BLOCKS = [("reasoning", "Hm."), ("text", "Looking."), ("call", "read", {"path": "a"})]
TOO_LONG = failure(400, "This model's maximum context length is 900 tokens.")
both_ways = pytest.mark.parametrize("stream", [True, False], ids=["streamed", "whole"])


@both_ways
async def test_a_turn_has_its_blocks_usage_and_route(rig, backend, api, stream):
    counts = {"prompt_tokens": 50, "completion_tokens": 4}
    counts["prompt_tokens_details"] = {"cached_tokens": 30}
    backend.answer([*CALL, delta("stop"), event(choices=[], usage=counts), DONE])
    turn = await ask(rig, api, stream=stream, tools=[tool_for(api, "read")])
    assert turn.blocks == BLOCKS
    usage = turn.body["usage"]
    if api == "messages":
        assert (usage["input_tokens"], usage["cache_read_input_tokens"]) == (20, 30)
        assert turn.body["stop_reason"] == "tool_use"
    else:
        assert (usage["input_tokens"], usage["input_tokens_details"]["cached_tokens"]) == (50, 30)
    assert (turn.headers["x-laneway-backend"], turn.headers["x-laneway-model"]) == ("only", "m")
    assert turn.headers["x-laneway-class"] == ("interactive" if stream else "standard")
    assert await rig.metric("requests_total", outcome="on_target") == 1


@both_ways
async def test_a_call_that_the_limit_cut_short_is_not_sent(rig, backend, api, stream):
    backend.answer([*CALL[:-1], *ending("length")])
    turn = await ask(rig, api, stream=stream)
    assert turn.blocks == BLOCKS[:2]
    assert turn.body.get("stop_reason", "max_tokens") == "max_tokens"
    assert turn.body.get("status", "incomplete") == "incomplete"


@both_ways
async def test_a_bare_call_gets_an_id_and_arguments_and_usage_is_estimated(
    rig, backend, api, stream
):
    backend.answer([delta(tool_calls=[{"function": {"name": "now"}}]), delta("tool_calls"), DONE])
    turn = await ask(rig, api, stream=stream)
    (call,) = turn.body.get("content") or turn.body["output"]
    assert turn.blocks == [("call", "now", {})]
    assert call.get("call_id", call["id"]).startswith("call_")
    assert turn.body["usage"]["input_tokens"] > 0


async def test_a_call_comes_back_in_its_namespace_or_as_free_text(rig, backend):
    tools = [
        {"type": "namespace", "name": "mcp__fs", "tools": [tool_for("responses", "read")]},
        {"type": "custom", "name": "patch"},
    ]
    calls = [tool_piece(0, "{}", "mcp__fs__read"), tool_piece(1, '{"input": "+a\\n"}', "patch")]
    backend.answer([*calls, *ending("tool_calls")])
    turn = await ask(rig, "responses", tools=tools)
    assert turn.blocks == [("call", "read", {}), ("call", "patch", "+a\n")]
    assert turn.body["output"][0]["namespace"] == "mcp__fs"
    await ask(rig, "responses", [*HI, *turn.body["output"]], tools=tools)
    assert [call["function"] for call in backend.seen[-1].body["messages"][1]["tool_calls"]] == [
        {"name": "mcp__fs__read", "arguments": "{}"},
        {"name": "patch", "arguments": '{"input":"+a\\n"}'},
    ]


async def test_a_hosted_tool_is_left_out_and_named(rig, backend, api):
    hosted = {"type": "web_search\r\nx: y", "name": "web_search\r\nx: y"}
    turn = await ask(rig, api, tools=[hosted], parallel_tool_calls=False)
    assert turn.headers["x-laneway-omitted-tools"] == "web_search%0D%0Ax: y"
    assert not {"tools", "parallel_tool_calls"} & backend.seen[0].body.keys()


@both_ways
async def test_thinking_can_be_turned_off_and_a_stop_sequence_is_named(rig, backend, stream):
    stopped = event(choices=[{"delta": {}, "finish_reason": "stop", "stop_reason": "END"}])
    backend.answer([CALL[0], 0.02, CALL[0], 0.02, CALL[0], 0.02, CALL[1], stopped, DONE])
    fields = {"thinking": {"type": "disabled"}, "stop_sequences": ["END"]}
    turn = await ask(rig, "messages", stream=stream, **fields)
    assert (turn.blocks, backend.seen[0].body["reasoning_effort"]) == (BLOCKS[1:2], "none")
    assert (turn.body["stop_reason"], turn.body["stop_sequence"]) == ("stop_sequence", "END")


async def test_a_full_context_is_told_in_the_words_that_each_agent_acts_on(serve, backend, api):
    backend.context_tokens, backend.default = 900, TOO_LONG
    rig = await serve({"name": "only", "url": backend.url})
    turn = await ask(rig, api, [{"role": "user", "content": "word " * 1000}], limit=32_000)
    assert turn.status == 400
    if api == "messages":
        *words, tokens, _, _, most, _ = turn.error["message"].split()
        assert (" ".join(words), int(tokens) > 900, most) == ("prompt is too long:", True, "900")
    else:
        assert turn.error["code"] == "context_length_exceeded"


async def test_keys_budgets_and_errors_are_those_of_chat(serve, backend, api, monkeypatch):
    monkeypatch.setenv("KEY", "secret")
    tenant = {"name": "t", "api_key_env": "KEY", "limits": {"requests_per_minute": 1}}
    rig = await serve({"name": "only", "url": backend.url}, tenants=[tenant])
    key = {"x-api-key": "secret"}
    wrong, unknown = await ask(rig, api), await ask(rig, api, headers=key, model="x")
    served, refused = await ask(rig, api, headers=key), await ask(rig, api, headers=key)
    assert [turn.status for turn in (wrong, unknown, served, refused)] == [401, 404, 200, 429]
    assert (wrong.error["type"], refused.error["type"]) == (
        "authentication_error",
        "rate_limit_error",
    )
    assert int(refused.headers["retry-after"]) > 0


async def test_a_429_that_no_wait_cures_has_a_retry_after_too(rig, backend, api):
    backend.default = failure(413, code="rate_limit_exceeded")
    turn = await ask(rig, api)
    assert (turn.status, turn.headers["retry-after"]) == (429, "1")


async def test_what_the_server_refuses_has_the_apis_own_shape(rig, api):
    url, too_large = rig.url + PATHS[api], {"content-length": str(33 << 20)}
    for verb, options, status in (
        ("POST", {"data": b"{"}, 400),
        ("GET", {}, 405),
        ("POST", {"data": b"{}", "headers": too_large}, 413),
    ):
        async with rig.session.request(verb, url, **options) as reply:
            assert reply.status == status
            assert ((await reply.json()).get("type") == "error") == (api == "messages")


async def test_anthropics_sdk_streams_counts_and_lists(rig, backend):
    backend.answer([*CALL, *ending("tool_calls")])
    backend.pages["/tokenize"] = Answer([b'{"count": 321}'])
    asked = {"model": "m", "messages": HI, "tools": [tool_for("messages", "read")]}
    async with anthropic.AsyncAnthropic(base_url=rig.url, api_key="-") as sdk:
        async with sdk.messages.stream(max_tokens=9, **asked) as stream:
            assert (await stream.get_final_message()).content[-1].input == {"path": "a"}
        assert (await sdk.messages.count_tokens(**asked)).input_tokens == 321
        assert [model.display_name async for model in sdk.models.list()] == ["m"]
    assert backend.seen[1].body == {k: backend.seen[0].body[k] for k in asked}


@pytest.mark.parametrize("adapter", ["vllm", "llamacpp", "groq"])
async def test_a_count_is_estimated_where_no_engine_gives_one(serve, backend, adapter):
    backend.default = failure(404, "Not Found")
    entry = {"adapter": adapter, "url": backend.url, "models": "m", "api_key_env": None}
    rig = await serve({"name": "only"} | entry)
    request = GenerateRequest(model="m", messages=[Message(role="user", content="word " * 800)])
    assert 900 < await rig.grpc.count_tokens(request) < 1300
    assert bool(backend.seen) == (adapter != "groq")


@pytest.mark.parametrize(
    ("adapter", "model", "key"),
    [
        ("vllm", "m", "reasoning"),
        ("llamacpp", "m", "reasoning_content"),
        ("sglang", "m", "reasoning_content"),
        ("groq", "gpt-oss", "reasoning"),
        ("groq", "allam-2", None),
    ],
)
async def test_reasoning_goes_back_under_the_name_that_a_backend_reads(
    serve, backend, adapter, model, key
):
    entry = {"adapter": adapter, "url": backend.url, "models": {"m": model}, "api_key_env": None}
    rig = await serve({"name": "only"} | entry)
    earlier = {"role": "assistant", "content": "Yes."}
    await rig.ask("grpc", messages=[*HI, earlier | {"reasoning": "Hm."}, *HI])
    assert backend.seen[0].body["messages"][1] == earlier | ({key: "Hm."} if key else {})


async def test_parts_keep_their_order_over_grpc(rig, backend):
    parts = [Part(text="Is"), Part(image=Image(url="data:a")), Part(text="red?")]
    await rig.grpc.generate_unary(
        GenerateRequest(model="m", messages=[Message(role="user", parts=parts)])
    )
    sent = backend.seen[0].body["messages"][0]["content"]
    assert [part.get("text") or part["image_url"]["url"] for part in sent] == [
        "Is",
        "data:a",
        "red?",
    ]
    both = Message(role="user", content="Is", parts=parts)
    with pytest.raises(LanewayError) as refusal:
        await rig.grpc.generate_unary(GenerateRequest(model="m", messages=[both]))
    assert refusal.value.field == "messages[0].parts"


async def test_only_a_listed_origin_may_call_from_a_browser(serve, backend):
    rig = await serve(entry := {"name": "only", "url": backend.url})
    page = {"origin": "https://chat.example.com", "access-control-request-headers": "x-api-key"}

    async def allowed(verb, headers):
        url = rig.url + PATHS["messages"]
        async with rig.session.request(verb, url, headers=headers, data=json.dumps({})) as reply:
            names = ("access-control-allow-origin", "access-control-allow-headers")
            return reply.status, *map(reply.headers.get, names)

    assert await allowed("OPTIONS", page) == (403, None, None)
    await rig.reload(entry, cors={"origins": "HTTPS://Chat.example.com:443/"})
    assert await allowed("OPTIONS", page) == (204, page["origin"], "x-api-key")
    assert await allowed("POST", page) == (400, page["origin"], None)
    assert await allowed("OPTIONS", page | {"origin": "https://other.example"}) == (403, None, None)
    streamed = await ask(rig, "responses", headers=page)
    assert "x-laneway-backend" in streamed.headers["access-control-expose-headers"]
