"""How each API tells a reply's end, and that no tool call which was cut short can be run."""

import json

import pytest

from laneway.client import GenerateRequest
from laneway.core.choices import json_object
from tests.support.agent_apis import ask
from tests.support.backend import DONE, delta, ending, event, tool_piece
from tests.support.rig import HI

both_ways = pytest.mark.parametrize("stream", [True, False], ids=["streamed", "whole"])
FIRST = [tool_piece(0, '{"cmd": "ls"', "sh"), tool_piece(0, "}")]
# The engine closes the JSON of a call that was cut before `/cache`.
CUT_CALLS = {
    "closed later": [tool_piece(1, '{"cmd": "rm -rf /srv/app', "rm"), tool_piece(1, '"}')],
    "in one piece": [tool_piece(1, '{"cmd": "rm -rf /srv/app"}', "rm")],
    "then a space": [tool_piece(1, '{"cmd": "rm -rf /srv/app"}', "rm"), tool_piece(1, "\n")],
    "left open": [tool_piece(1, '{"cmd": "rm -rf /srv/app', "rm")],
    "only named": [tool_piece(1, "", "rm")],
}
LIMIT, STOPS = 20, ["/cache", "</tool_call>"]


def stopped_at(stop):
    return [
        event(choices=[{"delta": {}, "finish_reason": "tool_calls", "stop_reason": stop}]),
        DONE,
    ]


ENDINGS = {
    "length": ending("length"),
    "content_filter": ending("content_filter"),
    "tool_calls at the limit": ending("tool_calls", completion=LIMIT),
    "a stop sequence": stopped_at("/cache"),
}


async def runnable_calls(rig, way, stream):
    """Returns the arguments that a client would decode, if it ignored the finish reason."""
    if way in ("responses", "messages"):
        turn = await ask(rig, way, stream=stream, limit=LIMIT, stop=STOPS)
        return [block[2] for block in turn.blocks]
    fields = {"model": "m", "messages": HI, "max_tokens": LIMIT, "agent_mode": "agent" in way}
    fields["stop"] = STOPS
    if "grpc" in way:
        request = GenerateRequest(**fields)
        if stream:
            outputs = [reply.delta async for reply in rig.grpc.generate(request)]
        else:
            outputs = (await rig.grpc.generate_unary(request)).choices
        pieces = [(c.index, c.arguments_json) for each in outputs for c in each.tool_calls]
    else:
        async with rig.post(stream=stream, **fields) as reply:
            lines = (await reply.text()).replace("data: ", "").split("\n\n")
        choices = [json.loads(line)["choices"][0] for line in lines if line.startswith("{")]
        pieces = [
            (call.get("index", place), call["function"]["arguments"])
            for choice in choices
            for place, call in enumerate(
                choice["delta" if stream else "message"].get("tool_calls", ())
            )
        ]
    joined = ("".join(text for n, text in pieces if n == index) for index in dict(pieces))
    return [found for found in map(json_object, joined) if found is not None]


@both_ways
@pytest.mark.parametrize("way", ["responses", "messages", "chat", "agent", "grpc", "grpc agent"])
async def test_a_call_that_may_have_been_cut_is_never_whole(rig, backend, way, stream):
    for shape, call in CUT_CALLS.items():
        for cause, end in ENDINGS.items():
            backend.answer([*FIRST, *call, *end])
            assert await runnable_calls(rig, way, stream) == [{"cmd": "ls"}], (shape, cause)
    for end in (ending("tool_calls"), stopped_at("</tool_call>")):
        backend.answer([*FIRST, *CUT_CALLS["then a space"], *end])
        assert await runnable_calls(rig, way, stream) == [{"cmd": "ls"}, {"cmd": "rm -rf /srv/app"}]


@both_ways
async def test_each_ending_has_its_meaning_in_each_api(serve, backend, stream):
    backend.context_tokens = 1000
    rig, said = await serve({"name": "only", "url": backend.url}), delta(content="Hi")
    for steps, chat, responses, messages in [
        (ending("stop"), "stop", None, "end_turn"),
        ([*FIRST, *ending("tool_calls")], "tool_calls", None, "tool_use"),
        (ending("content_filter"), "content_filter", "content_filter", "refusal"),
        (ending("length", completion=100), "length", "max_output_tokens", "max_tokens"),
        (ending("length", prompt=900, completion=100), "length", "max_output_tokens", "max_tokens"),
        (
            ending("length", prompt=990, completion=10),
            "length",
            "max_output_tokens",
            "model_context_window_exceeded",
        ),
        (
            [*FIRST, *ending("tool_calls", prompt=990, completion=10)],
            "length",
            "max_output_tokens",
            "model_context_window_exceeded",
        ),
    ]:
        backend.default = [said, *steps]
        response = (await ask(rig, "responses", stream=stream)).body
        assert response["status"] == ("incomplete" if responses else "completed")
        assert response["incomplete_details"] == (responses and {"reason": responses})
        assert (await ask(rig, "messages", stream=stream)).body["stop_reason"] == messages
        async with rig.post(stream=stream) as reply:
            assert f'"finish_reason":"{chat}"' in await reply.text()
        unary = await rig.grpc.generate_unary(GenerateRequest(model="m", messages=HI))
        assert unary.finish.reason == chat


@both_ways
async def test_a_refusal_is_each_apis_own(rig, backend, api, stream):
    backend.answer(
        [delta(content="Well. "), delta(refusal="I can"), delta(refusal="not."), *ending()]
    )
    turn = await ask(rig, api, stream=stream)
    if api == "messages":
        assert turn.blocks == [("text", "Well. "), ("text", "I cannot.")]
        assert turn.body["stop_reason"] == "refusal"
    else:
        assert turn.blocks == [("text", "Well. "), ("refusal", "I cannot.")]


async def test_a_messages_stream_opens_with_an_estimate_and_ends_with_the_count(rig, backend):
    counts = {"prompt_tokens": 801, "completion_tokens": 1}
    backend.answer([delta(content="Hi"), delta("stop"), event(choices=[], usage=counts), DONE])
    turn = await ask(rig, "messages", [{"role": "user", "content": "word " * 800}])
    assert 900 < turn.first_usage["input_tokens"] < 1300
    assert turn.body["usage"]["input_tokens"] == 801
