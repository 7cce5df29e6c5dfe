"""Signatures, cache marks and cache prices, through a gateway and each API's official client."""

import json

import anthropic
import pytest

from laneway.client import GenerateRequest
from laneway.core.prices import TokenPrice
from tests.support.backend import HANG, delta, ending, failure
from tests.support.claude import REDACTED, THOUGHT, UNSHOWN, message, text, use
from tests.support.rig import HI, until

SCHEMA = {"type": "object", "properties": {}}
MARK = {"cache_control": {"type": "ephemeral"}}
PRICE = {"input_per_mtok": 4, "cached_input_per_mtok": 0.4, "output_per_mtok": 20}
CACHED = {
    "input_tokens": 10,
    "output_tokens": 1,
    "cache_read_input_tokens": 600,
    "cache_creation_input_tokens": 300,
    "cache_creation": {"ephemeral_5m_input_tokens": 200, "ephemeral_1h_input_tokens": 100},
}
PROMPT_DOLLARS = (10 * 4 + 600 * 0.4 + 200 * 5 + 100 * 8) / 1e6
SIGNED = {"extra_content": {"google": {"thought_signature": "Z2VtaW5p"}}}
CALL = {"index": 0, "id": "c1", "type": "function", "function": {"name": "look", "arguments": "{}"}}


async def by_chat(rig, stream, history):
    history = history or list(HI)
    tools = [{"type": "function", "function": {"name": "look", "parameters": SCHEMA}}]
    fields = {"model": "m", "messages": history, "tools": tools}
    if stream:
        async with rig.openai.chat.completions.stream(**fields) as events:
            reply = await events.get_final_completion()
    else:
        reply = await rig.openai.chat.completions.create(**fields)
    said = reply.choices[0].message
    results = [{"role": "tool", "tool_call_id": c.id, "content": "ok"} for c in said.tool_calls]
    return [*history, said.model_dump(exclude_none=True), *results]


async def by_responses(rig, stream, history):
    history = history or list(HI)
    tools = [{"type": "function", "name": "look", "parameters": SCHEMA}]
    fields = {"model": "m", "input": history, "tools": tools, "store": False}
    if stream:
        async with rig.openai.responses.stream(**fields) as events:
            reply = await events.get_final_response()
    else:
        reply = await rig.openai.responses.create(**fields)
    calls = [item.call_id for item in reply.output if item.type == "function_call"]
    results = [{"type": "function_call_output", "call_id": c, "output": "ok"} for c in calls]
    return [*history, *(item.model_dump(exclude_none=True) for item in reply.output), *results]


async def by_messages(rig, stream, history):
    history = history or list(HI)
    tools = [{"name": "look", "input_schema": SCHEMA}]
    fields = {"model": "m", "messages": history, "tools": tools, "max_tokens": 99}
    async with anthropic.AsyncAnthropic(base_url=rig.url, api_key="-", max_retries=0) as client:
        if stream:
            async with client.messages.stream(**fields) as events:
                reply = await events.get_final_message()
        else:
            reply = await client.messages.create(**fields)
    calls = [block.id for block in reply.content if block.type == "tool_use"]
    results = [{"type": "tool_result", "tool_use_id": c, "content": "ok"} for c in calls]
    said = [block.model_dump(exclude_none=True) for block in reply.content]
    return [*history, {"role": "assistant", "content": said}, {"role": "user", "content": results}]


async def by_grpc(rig, stream, history):
    request = history or GenerateRequest(model="m", messages=HI, tools=[{"name": "look"}])
    request.agent_mode = stream  # Then each call comes whole.
    if stream:
        parts = [each.delta async for each in rig.grpc.generate(request)]
    else:
        parts = (await rig.grpc.generate_unary(request)).choices
    extras = [json.loads(part.extras_json or "{}").get("message", {}) for part in parts]
    blocks = [block for each in extras for block in each.get("thinking_blocks", ())]
    said = request.messages.add(role="assistant", content="".join(part.text for part in parts))
    said.extras_json = json.dumps({"thinking_blocks": blocks})
    said.tool_calls.extend(call for part in parts for call in part.tool_calls)
    for call in said.tool_calls:
        request.messages.add(role="tool", tool_call_id=call.id, content="ok")
    return request


every_api = pytest.mark.parametrize("turn", [by_chat, by_responses, by_messages, by_grpc])
both_ways = pytest.mark.parametrize("stream", [True, False])


def entry(backend, adapter="anthropic", model="claude-opus-5", **keys):
    backend.models = [model]
    place = {"name": adapter, "adapter": adapter, "url": backend.url, "api_key_env": None}
    return place | {"models": {"m": model}} | keys


@every_api
@both_ways
@pytest.mark.parametrize(
    "blocks",
    [
        [THOUGHT, REDACTED, text("So."), use(at="é")],
        [UNSHOWN, text("So."), THOUGHT, use(), REDACTED, UNSHOWN, use("toolu_2")],
    ],
)
async def test_claudes_turn_goes_back_as_it_came(serve, backend, turn, stream, blocks):
    backend.default = message(*blocks)
    rig = await serve(entry(backend))
    await turn(rig, stream, await turn(rig, stream, None))
    _, said, results = backend.seen[1].body["messages"]
    assert said == {"role": "assistant", "content": blocks}
    ids = [block["id"] for block in blocks if "id" in block]
    assert [result["tool_use_id"] for result in results["content"]] == ids


async def test_a_stored_response_keeps_its_signatures(serve, backend):
    backend.default = message(THOUGHT, REDACTED, text("So."))
    rig = await serve(entry(backend))
    first = await rig.openai.responses.create(model="m", input="hi")
    await rig.openai.responses.create(model="m", input="And?", previous_response_id=first.id)
    assert backend.seen[1].body["messages"][1]["content"] == [THOUGHT, REDACTED, text("So.")]


@every_api
@both_ways
async def test_geminis_signature_goes_back_to_it(serve, backend, turn, stream):
    backend.default = [delta(role="assistant", tool_calls=[CALL | SIGNED]), *ending()]
    rig = await serve(entry(backend, "gemini", "gemini-3-pro"))
    await turn(rig, stream, await turn(rig, stream, None))
    assert backend.seen[1].body["messages"][1]["tool_calls"][0].items() >= SIGNED.items()


@every_api
@pytest.mark.parametrize("adapter", ["vllm", "openai", "groq", "gemini", "anthropic"])
async def test_no_other_model_is_sent_a_signature(serve, fake, turn, adapter):
    claude, gemini, other = await fake(), await fake(), await fake()
    claude.default = message(THOUGHT, REDACTED, text("So."), UNSHOWN, use())
    gemini.default = [delta(role="assistant", tool_calls=[CALL | SIGNED]), *ending()]
    other.default = [delta(role="assistant", reasoning="Hm.", tool_calls=[CALL]), *ending()]
    rig = await serve(entry(other, "vllm", "qwen"))
    history = await turn(rig, True, None)
    await rig.reload(entry(claude))
    history = await turn(rig, True, history)
    await rig.reload(entry(gemini, "gemini", "gemini-3-pro"))
    history = await turn(rig, True, history)
    last, model = {"anthropic": (claude, "claude-opus-5"), "gemini": (gemini, "gemini-3-pro")}.get(
        adapter, (other, "qwen")
    )
    await rig.reload(entry(last, adapter, model))
    await turn(rig, True, history)

    sent = json.dumps(last.seen[-1].body)
    assert (THOUGHT["signature"] in sent) is (REDACTED["data"] in sent) is (last is claude)
    assert ("Z2VtaW5p" in sent) is (last is gemini)
    assert sent.count("skip_thought_signature_validator") == 2 * (last is gemini)
    assert not any(word in sent for word in ("thinking_b", "unsigned"))


async def test_gemini_under_another_name_gets_its_signature_once_it_asks(serve, backend):
    rig = await serve(entry(backend, "openai", "alias"))
    backend.answer(failure(400, "Function call is missing a thought_signature"))
    history = [*HI, {"role": "assistant", "tool_calls": [CALL | SIGNED]}]
    assert (await rig.ask("http", messages=history)).text
    assert ["Z2VtaW5p" in json.dumps(seen.body) for seen in backend.seen] == [False, True]


async def test_a_signature_that_gemini_refuses_is_replaced(serve, backend):
    rig = await serve(entry(backend, "gemini", "gemini-3-pro"))
    backend.answer(failure(400, "Corrupted thought signature."))
    history = [*HI, {"role": "assistant", "tool_calls": [CALL | SIGNED]}]
    assert (await rig.ask("http", messages=history)).text
    assert "skip_thought_signature_validator" in json.dumps(backend.seen[1].body)


async def test_each_api_reports_cache_reads_and_writes_and_they_are_billed(serve, backend):
    backend.default = message(text("Hi."), usage=CACHED)
    rig = await serve(entry(backend, price=PRICE))
    usage = (await rig.openai.chat.completions.create(model="m", messages=HI)).usage
    details = {"cached_tokens": 600, "cache_write_tokens": 300}
    assert (usage.prompt_tokens, usage.prompt_tokens_details.to_dict()) == (910, details)
    usage = (await rig.openai.responses.create(model="m", input="hi")).usage
    assert (usage.input_tokens, usage.input_tokens_details.to_dict()) == (910, details)
    async with rig.post("/v1/messages", max_tokens=9) as reply:
        assert (await reply.json())["usage"] == CACHED | {"output_tokens": 3, "cost": 0.00214}
    finish = (await rig.grpc.generate_unary(GenerateRequest(model="m", messages=HI))).finish
    assert (finish.usage.cache_write_tokens, finish.usage.cache_write_1h_tokens) == (300, 100)
    assert finish.cost_dollars == pytest.approx(PROMPT_DOLLARS + 3 * 20 / 1e6)


def test_a_stated_price_for_cache_writes_replaces_the_usual_one():
    price = TokenPrice(input_per_mtok=4, cache_write_per_mtok=4, cache_write_1h_per_mtok=6)
    assert price.dollars(1e6, 0, 0, 500_000, 250_000) == 4.5


async def test_a_reply_that_its_caller_leaves_is_billed_by_the_prompts_own_counts(serve, backend):
    backend.answer([*message(text("Hi."), usage=CACHED)[:4], HANG])
    rig = await serve(entry(backend, price=PRICE | {"output_per_mtok": 0}))
    async with rig.post(stream=True) as reply:
        await reply.content.readany()
    await until(lambda: not backend.open_replies)
    await rig.until_idle()
    assert await rig.metric("spend_dollars_total") == pytest.approx(PROMPT_DOLLARS)


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/messages"])
async def test_a_cap_must_have_room_for_the_cache_write_that_is_asked_for(serve, backend, path):
    backend.default = message(text("Hi."))
    price = {"input_per_mtok": 1000, "output_per_mtok": 0}
    rig = await serve(entry(backend, price=price, limits={"dollars_per_day": 1.7}))
    hour = {"cache_control": {"type": "ephemeral", "ttl": "1h"}}
    for mark, status in [(hour, 400), (MARK, 200)]:
        messages = [{"role": "user", "content": [text("four" * 1000) | mark]}]
        async with rig.post(path, messages=messages, max_tokens=9) as reply:
            assert reply.status == status
    assert backend.seen[0].body["messages"] == messages


def capped(backend, dollars):
    """Returns a Claude backend whose cap buys 10,000 tokens of reply per dollar."""
    backend.default = message(text("Hi."))
    price = {"input_per_mtok": 0, "output_per_mtok": 100}
    return entry(backend, price=price, limits={"dollars_per_day": dollars})


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/responses"])
@pytest.mark.parametrize(("dollars", "limit"), [(0.5, 5000), (1, 10_000), (100, 32_000)])
async def test_hidden_thinking_is_limited_to_the_room_in_a_cap(
    serve, backend, path, dollars, limit
):
    rig = await serve(capped(backend, dollars))
    async with rig.post(path, **({"input": HI} if "responses" in path else {})) as reply:
        assert reply.status == 200
    assert limit - 1 <= backend.seen[0].body["max_tokens"] <= limit


@pytest.mark.parametrize(
    ("refusal", "status", "limits"),
    [
        ("max_tokens: 100000 > 64000, which is the maximum", 200, [100, 32]),
        ("The maximum tokens you requested exceeds the model limit", 200, [100, 32]),
        ("`max_tokens` must be greater than `thinking.budget_tokens`", 400, [100]),
    ],
)
async def test_a_caps_limit_is_dropped_only_if_it_is_too_high_for_the_model(
    serve, backend, refusal, status, limits
):
    rig = await serve(capped(backend, 10))
    backend.answer(failure(400, refusal))
    async with rig.post("/v1/chat/completions") as reply:
        assert reply.status == status
    assert [round(seen.body["max_tokens"] / 1000) for seen in backend.seen] == limits


async def test_the_stop_sequence_that_claude_met_is_told(serve, backend):
    backend.default = message(text("Hi."), reason="stop_sequence", stop="END")
    rig = await serve(entry(backend))
    async with rig.post("/v1/messages", max_tokens=9, stop_sequences=["END"]) as reply:
        assert (await reply.json())["stop_sequence"] == "END"
