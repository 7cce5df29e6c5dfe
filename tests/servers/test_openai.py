"""The HTTP server, through the official SDK wherever that can make the call."""

import json

import openai
import pydantic
import pytest

from tests.support.backend import DONE, DROP, delta, ending, event, failure, tool_piece, words
from tests.support.rig import HI

TOOLS = [{"type": "function", "function": {"name": name}} for name in ("add", "say")]
INTERLEAVED = [
    tool_piece(0, '{"a"', "add"),
    tool_piece(1, '{"b"', "say"),
    tool_piece(0, ":1}"),
    tool_piece(1, ":2}"),
    *ending("tool_calls"),
]


async def test_a_whole_reply_has_its_text_usage_and_route(rig):
    raw = await rig.openai.chat.completions.with_raw_response.create(
        model="m", messages=HI, extra_headers={"x-laneway-class": "batch", "x-request-id": "mine-1"}
    )
    reply = openai.types.chat.ChatCompletion.model_validate_json(raw.text)
    assert reply.choices[0].message.content == "one two three"
    assert (reply.choices[0].finish_reason, reply.usage.total_tokens) == ("stop", 10)
    names = ("x-laneway-backend", "x-laneway-class", "x-request-id")
    assert [raw.headers[name] for name in names] == ["only", "batch", "mine-1"]


async def test_a_request_id_that_is_not_a_plain_word_is_replaced(rig):
    async with rig.post(headers={"x-request-id": 'a "b"'}) as reply:
        assert reply.headers["x-request-id"].isalnum()


@pytest.mark.parametrize("include_usage", [True, False])
async def test_a_stream_has_one_role_one_finish_and_usage_only_if_asked(rig, include_usage):
    stream = await rig.openai.chat.completions.create(
        model="m", messages=HI, stream=True, stream_options={"include_usage": include_usage}
    )
    chunks = [chunk async for chunk in stream]
    choices = [choice for chunk in chunks for choice in chunk.choices]
    assert [c.delta.content for c in choices] == ["one", " two", " three", None]
    assert [c.delta.role for c in choices] == ["assistant", None, None, None]
    assert [c.finish_reason for c in choices] == [None, None, None, "stop"]
    assert [c.usage.completion_tokens for c in chunks if c.usage] == [3] * include_usage


@pytest.mark.parametrize("stream", [True, False])
async def test_interleaved_tool_calls_arrive_whole(rig, backend, stream):
    backend.default = INTERLEAVED
    completions, fields = (
        rig.openai.chat.completions,
        {"model": "m", "messages": HI, "tools": TOOLS},
    )
    if stream:
        async with completions.stream(**fields) as events:
            reply = await events.get_final_completion()
    else:
        reply = await completions.create(**fields)
    calls = [
        (c.id, c.function.name, c.function.arguments) for c in reply.choices[0].message.tool_calls
    ]
    assert calls == [("call_add", "add", '{"a":1}'), ("call_say", "say", '{"b":2}')]
    assert backend.seen[0].body["tools"] == TOOLS


async def test_the_sdk_parses_a_reply_against_its_schema(rig, backend):
    class City(pydantic.BaseModel):
        name: str

    backend.default = words('{"name":', '"Oslo"}')
    reply = await rig.openai.chat.completions.parse(model="m", messages=HI, response_format=City)
    assert reply.choices[0].message.parsed == City(name="Oslo")
    assert backend.seen[0].body["response_format"]["json_schema"]["name"] == "City"


async def test_several_choices_keep_their_own_text_reasoning_and_reason(rig, backend):
    backend.default = [
        delta(index=1, reasoning_content="hm"),
        delta(content="a"),
        delta("length", index=1, content="b"),
        *ending(),
    ]
    reply = await rig.openai.chat.completions.create(model="m", messages=HI, n=2)
    assert [(c.message.content, c.finish_reason) for c in reply.choices] == [
        ("a", "stop"),
        ("b", "length"),
    ]
    assert reply.choices[1].message.reasoning == "hm"


async def test_text_completions_carry_their_own_kind_of_logprobs(rig, backend):
    def piece(text, reason=None):
        logprobs = {"tokens": [text], "token_logprobs": [-1.5], "top_logprobs": [{text: -1.5}]}
        return event(choices=[{"text": text, "logprobs": logprobs, "finish_reason": reason}])

    backend.default = [piece(" Par"), piece("is", "length"), DONE]
    reply = await rig.openai.completions.create(model="m", prompt="In", logprobs=0, max_tokens=2)
    choice, seen = reply.choices[0], backend.seen[0]
    assert (choice.text, choice.finish_reason) == (" Paris", "length")
    assert (choice.logprobs.tokens, choice.logprobs.text_offset) == ([" Par", "is"], [0, 4])
    assert (seen.path, seen.body["prompt"], seen.body["logprobs"]) == ("/v1/completions", "In", 0)
    stream = await rig.openai.completions.create(model="m", prompt="In", stream=True)
    assert [chunk.choices[0].text async for chunk in stream] == [" Par", "is", ""]


async def test_unknown_parameters_reach_the_backend_and_the_gateways_own_do_not(rig, backend):
    extra = {"min_tokens": 4, "chat_template_kwargs": {"think": False}, "priority": -9}
    await rig.openai.chat.completions.create(
        model="m", messages=HI, user="u", service_tier="flex", extra_body=extra
    )
    body = backend.seen[0].body
    assert (body["min_tokens"], body["chat_template_kwargs"]) == (4, {"think": False})
    assert not {"priority", "user", "service_tier"} & body.keys()


async def test_models_are_listed_and_retrieved(serve, fake):
    rig = await serve({"name": "a", "url": (await fake("org/b", "a")).url})
    assert [model.id async for model in rig.openai.models.list()] == ["a", "org/b"]
    assert (await rig.openai.models.retrieve("org/b")).id == "org/b"
    with pytest.raises(openai.NotFoundError):
        await rig.openai.models.retrieve("c")


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        (failure(400), openai.BadRequestError),
        (failure(429, headers={"retry-after": "107"}), openai.RateLimitError),
        (failure(401), openai.InternalServerError),
        ([delta(content="a"), DROP], openai.APIError),
    ],
)
async def test_the_sdk_raises_the_matching_error(rig, backend, answer, expected):
    backend.default = answer
    with pytest.raises(openai.APIError) as caught:
        [
            _
            async for _ in await rig.openai.chat.completions.create(
                model="m", messages=HI, stream=True
            )
        ]
    assert type(caught.value) is expected


async def test_unicode_line_separators_cannot_break_a_clients_line_splitting(rig, backend):
    backend.default = words("a\u2028b\u0085é")
    async with rig.post(stream=True) as reply:
        first = (await reply.text()).splitlines()[0]
    assert json.loads(first[6:])["choices"][0]["delta"]["content"] == "a\u2028b\u0085é"


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b"", "not valid JSON"),
        (b'{"model": "m",}', "not valid JSON"),
        (b'{"model": "\xff"}', "UTF-8"),
        (b"[" + b"[]," * 1_500_000, "commas and brackets"),
        (b"[]", "JSON object"),
        (b"[" * 100_000, "nested"),
        (b'{"model": "m"}', "messages is required"),
        (b'{"messages": [{"role": "user", "content": ""}]}', "model is required"),
        (b'{"model": "m", "stream": "yes"}', "stream: Expected `bool"),
    ],
    ids=lambda value: repr(value[:20]),
)
async def test_a_malformed_body_gets_its_cause(rig, body, cause):
    async with rig.session.post(f"{rig.url}/v1/chat/completions", data=body) as reply:
        assert reply.status == 400
        assert cause in (await reply.json())["error"]["message"]
    assert await rig.metric("requests_total", outcome="invalid") == 1


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
async def test_a_body_saved_on_windows_is_read(rig, encoding):
    body = json.dumps({"model": "m", "messages": HI}).encode(encoding)
    async with rig.session.post(f"{rig.url}/v1/chat/completions", data=body) as reply:
        assert reply.status == 200


@pytest.mark.parametrize(("path", "status"), [("/v1/chat", 404), ("/v1/completions", 405)])
async def test_a_wrong_route_lists_the_right_ones(rig, path, status):
    async with rig.session.get(rig.url + path) as reply:
        assert reply.status == status
        assert "POST /v1/chat/completions" in await reply.text()


async def test_routing_hints_in_the_body_stay_at_the_gateway(rig, backend):
    assert not (await rig.ask("http", session_id="s", ttft_target="200ms")).error
    assert {"session_id", "ttft_target"}.isdisjoint(backend.seen[0].body)


async def test_a_tool_that_is_chosen_must_be_offered(rig):
    offered, chosen = ({"type": "function", "function": {"name": name}} for name in "ab")
    assert "no tool 'b'" in (await rig.ask("http", tools=[offered], tool_choice=chosen)).message
