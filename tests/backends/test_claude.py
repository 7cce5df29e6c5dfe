"""The Messages dialect, beside what Anthropic's SDK sends and parses. Nothing leaves loopback."""

import json

import anthropic
import pytest
from msgspec.structs import replace

from laneway.adapter import (
    BackendError,
    ContextTooLong,
    InvalidRequest,
    Overloaded,
    RateLimit,
    Usage,
)
from laneway.core.request import build_request
from laneway.core.settings import BackendSettings, model_settings
from laneway.protocols.anthropic.requests import read_messages_call
from laneway_backends.anthropic import AnthropicSettings
from laneway_backends.claude.models import model_named
from laneway_backends.claude.reply import MessageReader
from laneway_backends.claude.request import write_body
from tests.backends.calls import Kept, chat
from tests.support.backend import DROP, Answer, failure, whole
from tests.support.claude import REDACTED, THOUGHT, UNSHOWN, message, named, text, use
from tests.support.rig import HI

OLD, NEW = "claude-haiku-4-5", "claude-opus-5"
MARK = {"cache_control": {"type": "ephemeral"}}
HOUR = {"cache_control": {"type": "ephemeral", "ttl": "1h"}}
SCHEMA = {"type": "object", "properties": {"at": {"type": "string"}}}
TOOL = {"type": "function", "function": {"name": "look", "parameters": SCHEMA}}
PNG = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
CACHED = {
    "input_tokens": 10,
    "output_tokens": 1,
    "cache_read_input_tokens": 600,
    "cache_creation_input_tokens": 300,
    "cache_creation": {"ephemeral_5m_input_tokens": 200, "ephemeral_1h_input_tokens": 100},
}


def call(call_id):
    return {"id": call_id, "type": "function", "function": {"name": "look", "arguments": "{}"}}


def loop(call_id="c1", **fields):
    asked = {"role": "assistant", "tool_calls": [call(call_id)]} | fields
    return [asked, {"role": "tool", "tool_call_id": call_id, "content": "ok"}]


def body_of(model=NEW, messages=HI, max_tokens=None, **parameters):
    return write_body(build_request(model, messages, None, max_tokens, parameters))


def native(model=NEW, **fields):
    fields = {"model": model, "max_tokens": 20_000, "messages": HI} | fields
    return read_messages_call(fields, {}).call.request


def read(pieces):
    reader = MessageReader(kept := Kept())
    reader.head(200, {})
    for piece in pieces:
        reader.body(piece)
    return kept.output, reader.finish()


@pytest.fixture
async def sdk(backend):
    """The SDK, held to the version of the API that the adapter speaks."""
    options = {"api_key": "sk-ant-secret", "default_headers": {"anthropic-version": "2023-06-01"}}
    async with anthropic.AsyncAnthropic(base_url=backend.url, **options) as client:
        yield client


async def test_a_chat_request_is_sent_as_the_sdk_sends_it(adapter, backend, sdk, monkeypatch):
    monkeypatch.setenv("KEY", "sk-ant-secret")
    backend.default = message(text("Hi."))
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    messages = [
        {"role": "developer", "content": "Be brief."} | HOUR,
        {"role": "user", "content": [image, text("Look.") | MARK, text(" ")]},
        *loop(content="", reasoning="Let me look.", thinking_blocks=[THOUGHT | {"index": 0}]),
        {"role": "system", "content": "It is Monday."},
    ]
    wanted = {"type": "json_schema", "json_schema": {"name": "n", "schema": SCHEMA}}
    parameters = {"tools": [TOOL | HOUR], "tool_choice": "required", "parallel_tool_calls": False}
    parameters |= {"stop": "END", "response_format": wanted, "reasoning_effort": "low", "top_p": 1}
    request = chat(messages, parameters, model=NEW, max_tokens=99, hints={"user": "ann"})
    await adapter("anthropic", api_key_env="KEY").generate(request, Kept())

    result = {"type": "tool_result", "tool_use_id": "c1", "content": [text("ok")]}
    stream = await sdk.messages.create(
        model=NEW,
        max_tokens=99,
        stream=True,
        system=[text("Be brief.") | HOUR],
        messages=[
            {"role": "user", "content": [PNG, text("Look.") | MARK]},
            {"role": "assistant", "content": [THOUGHT, use("c1")]},
            {"role": "user", "content": [result, text("It is Monday.")]},
        ],
        tools=[{"name": "look", "input_schema": SCHEMA} | HOUR],
        tool_choice={"type": "any", "disable_parallel_tool_use": True},
        stop_sequences=["END"],
        thinking={"type": "adaptive", "display": "summarized"},
        output_config={"effort": "low", "format": {"type": "json_schema", "schema": SCHEMA}},
        metadata={"user_id": "ann"},
    )
    await stream.close()
    ours, theirs = backend.seen
    assert (ours.path, ours.body) == (theirs.path, theirs.body)
    for name in ("anthropic-version", "content-type"):
        assert ours.headers[name] == theirs.headers[name]
    assert ours.headers["x-api-key"] == "sk-ant-secret"


async def test_a_reply_is_read_as_the_sdk_reads_it_however_it_is_cut(backend, sdk):
    blocks = THOUGHT, REDACTED, UNSHOWN, text("Voilà\u2028."), use(at="é"), use("toolu_2")
    backend.default = events = message(*blocks, usage=CACHED)
    async with sdk.messages.stream(model=NEW, max_tokens=9, messages=HI) as stream:
        final = await stream.get_final_message()
    *signed, said, first, second = final.content
    data = b"".join(events)
    for pieces in ([data], events, [bytes([byte]) for byte in data]):
        output, finish = read(pieces)
        assert (output.text, output.reasoning) == (said.text, signed[0].thinking)
        numbered = [block.to_dict() | {"index": n} for n, block in enumerate(signed)]
        assert output.extras.message == {"thinking_blocks": numbered}
        calls = [(c.id, c.name, json.loads(c.arguments)) for c in output.tool_calls]
        assert calls == [(each.id, each.name, each.input) for each in (first, second)]
        assert finish.reasons == ["tool_calls"]
        assert finish.usage == Usage(910, final.usage.output_tokens, 600, 0, 300, 100)


def test_a_request_of_the_messages_api_keeps_its_blocks_marks_and_options():
    result = {"type": "tool_result", "tool_use_id": "toolu_1", "content": [text("ok")]}
    fields = {
        "system": [text("Rules.") | HOUR, text("Today is Monday.")],
        "messages": [
            {"role": "user", "content": [text("a"), PNG | MARK, text("b")]},
            {"role": "assistant", "content": [THOUGHT, REDACTED, text("So."), use() | MARK]},
            {"role": "user", "content": [result | MARK]},
        ],
        "tools": [{"name": "look", "input_schema": SCHEMA} | HOUR],
        "thinking": {"type": "adaptive", "display": "omitted"},
        "output_config": {"effort": "max"},
    }
    request = native(**fields)
    assert write_body(request) == fields | {"model": NEW, "max_tokens": 20_000, "stream": True}
    assert request.cache_ttl == "1h"
    assert "cache_control" not in json.dumps([request.messages, request.parameters])


def test_a_mark_on_the_whole_request_goes_on_its_last_block():
    expected = [{"role": "user", "content": [text("hi") | MARK]}]
    assert body_of(**MARK)["messages"] == write_body(native(**MARK))["messages"] == expected


@pytest.mark.parametrize(
    ("model", "missing", "max_tokens"),
    [
        ("claude-3-haiku-20240307", "reasoning_effort json_schema", 4096),
        ("us.anthropic.claude-3-5-haiku-20241022-v1:0", "reasoning_effort json_schema", 8192),
        ("claude-sonnet-4@20250514", "json_schema", 32_000),
        ("claude-sonnet-4-20250514", "json_schema", 32_000),
        (OLD, "", 32_000),
        ("anthropic.claude-opus-4-6-v1", "continue", 32_000),
        (NEW, "continue temperature", 32_000),
        ("my-deployment", "continue", 32_000),
    ],
)
def test_what_a_model_cannot_honour_is_declared(model, missing, max_tokens):
    asked = frozenset({"temperature", "continue", "reasoning_effort", "json_schema", "seed", "n"})
    capabilities = model_named(model).capabilities
    assert capabilities.missing(asked) == {"seed", "n", *missing.split()}
    json_mode = chat(parameters={"response_format": {"type": "json_object"}})
    assert capabilities.missing(json_mode.features) == {"response_format"}
    assert body_of(model)["max_tokens"] == max_tokens


def test_thinking_takes_the_form_that_the_model_takes():
    budget = {"type": "enabled", "budget_tokens": 5000}
    assert body_of(OLD, reasoning_effort="low")["thinking"] == budget | {"budget_tokens": 2048}
    assert body_of(OLD, thinking=budget)["thinking"] == budget
    assert body_of(reasoning_effort="none")["thinking"] == {"type": "disabled"}
    assert "thinking" not in body_of(OLD, reasoning_effort="none") | body_of()
    assert write_body(native(OLD, thinking=budget))["thinking"] == budget
    lowered = replace(native(OLD, thinking=budget), max_tokens=4096)
    assert write_body(lowered)["thinking"]["budget_tokens"] == 2048
    newer = write_body(native(thinking=budget))
    assert (newer["thinking"]["type"], newer["output_config"]) == ("adaptive", {"effort": "medium"})
    older = write_body(native(OLD, thinking={"type": "adaptive"}, output_config={"effort": "high"}))
    assert (older["thinking"]["budget_tokens"], "output_config" in older) == (10_000, False)
    assert "thinking" not in write_body(native(output_config={"effort": "high"}))


def test_a_tool_loop_that_another_model_began_goes_on_without_a_thinking_budget():
    unsigned, signed = loop(reasoning="Hm."), loop(thinking_blocks=[THOUGHT])
    ended = [*unsigned, {"role": "assistant", "content": "Done."}, *HI]
    for history, thinks in [(unsigned, False), (signed + unsigned, True), (ended, True)]:
        body = body_of(OLD, HI + history, reasoning_effort="low", tools=[TOOL])
        assert ("thinking" in body) is thinks
        assert "Hm." not in json.dumps(body)


def test_call_ids_of_other_models_are_made_plain_and_unique():
    turns = body_of(messages=HI + loop("functions.look:0") * 2)["messages"]
    ids = [block.get("id") or block["tool_use_id"] for t in turns[1:] for block in t["content"]]
    assert ids == ["functions_look_0"] * 2 + ["functions_look_0--2"] * 2


def test_a_reply_is_continued_as_a_final_assistants_turn():
    body = write_body(chat(model=OLD, reply_so_far="One two"))
    assert body["messages"][-1] == {"role": "assistant", "content": [text("One two")]}


@pytest.mark.parametrize(
    "fields",
    [
        {"messages": [{"role": "user", "content": [{"type": "file", "file": {"file_id": "f"}}]}]},
        {"messages": [{"role": "assistant", "tool_calls": [{}]}]},
        {"tools": [{"type": "custom", "custom": {"name": "f"}}]},
        {"tools": [TOOL], "tool_choice": {"type": "allowed_tools"}},
    ],
)
def test_what_cannot_be_translated_is_refused_by_name(fields):
    with pytest.raises(InvalidRequest) as refusal:
        body_of(**fields)
    assert refusal.value.field == list(fields)[-1]


async def test_thinking_that_claude_refuses_is_left_out_of_a_second_try(adapter, backend):
    refusal = failure(400, "messages.1.content.0: Invalid `signature` in `thinking` block")
    backend.answer(refusal, message(text("Hi.")), refusal)
    server = adapter("anthropic")
    await server.generate(chat(HI + loop(thinking_blocks=[THOUGHT])), Kept())
    assert [THOUGHT["signature"] in json.dumps(s.body) for s in backend.seen] == [True, False]
    with pytest.raises(InvalidRequest):
        await server.generate(chat(), Kept())
    assert len(backend.seen) == 3


@pytest.mark.parametrize(
    ("answer", "kind", "words"),
    [
        (failure(529, "Overloaded"), Overloaded, "overloaded"),
        (failure(400, "prompt is too long: 9 tokens > 8 maximum"), ContextTooLong, "too long"),
        (failure(400, "Your credit balance is too low"), BackendError, "needs payment"),
        ([named("error", error={"type": "overloaded_error"})], Overloaded, "overloaded"),
        ([named("error", error={"type": "api_error", "message": "x"})], BackendError, "an error"),
        (message(text("Hi."))[:-2], BackendError, "no finish reason"),
        ([b"data: [1]\n\n"], BackendError, "malformed"),
    ],
)
async def test_a_failure_is_of_the_right_kind(adapter, backend, answer, kind, words):
    backend.answer(answer)
    with pytest.raises(kind, match=words):
        await adapter("anthropic").generate(chat(), Kept())


async def test_a_reply_is_whole_without_its_last_event_or_as_one_document(adapter, backend):
    document = whole(type="message", content=[text("Hi.")], stop_reason="refusal", usage=CACHED)
    backend.answer([*message(text("Hi."))[:-1], DROP], document)
    for reason in ("stop", "content_filter"):
        finish = await adapter("anthropic").generate(chat(), kept := Kept())
        assert (kept.output.text, finish.reasons) == ("Hi.", [reason])


async def test_its_models_and_its_limit_on_requests_are_read(adapter, backend):
    listed = [{"id": f"{OLD}-20251001", "max_input_tokens": 200_000}]
    backend.pages["/v1/models?limit=1000"] = whole(data=listed, has_more=False)
    server = adapter("anthropic", models=[OLD])
    assert (await server.probe()).models[OLD] == 200_000
    limits = {f"anthropic-ratelimit-requests-{k}": v for k, v in [("limit", 50), ("remaining", 9)]}
    backend.answer(Answer(message(text("Hi.")), headers=limits))
    await server.generate(chat(), kept := Kept())
    assert kept.limits == [RateLimit("requests", 60, 50, 9)]


@pytest.mark.parametrize(
    ("name", "price", "dollars"),
    [
        (OLD, {}, 0.4),
        (OLD, {"input_per_mtok": 2}, 0.2),
        (OLD, {"cached_input_per_mtok": 0.1}, 0.1),
        ("my-deployment", {}, 0.4),
    ],
)
def test_claudes_cache_reads_cost_a_tenth_unless_priced(name, price, dollars):
    models, usual = {"m": {"name": name, "price": price}}, {"input_per_mtok": 4}
    entry = AnthropicSettings(name="a", adapter="anthropic", models=models, price=usual)
    assert model_settings(entry, "m").price.dollars(1e6, 0, 1e6) == pytest.approx(dollars)


@pytest.mark.parametrize(("name", "dollars"), [(OLD, 0.4), ("other", 4)])
def test_behind_another_adapter_claude_is_known_by_its_name(name, dollars):
    entry = BackendSettings(name="a", adapter="openai", models=name, price={"input_per_mtok": 4})
    assert model_settings(entry, name).price.dollars(1e6, 0, 1e6) == pytest.approx(dollars)
