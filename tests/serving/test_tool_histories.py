"""What one side of a tool loop allows and the other does not: ids, names, media and efforts."""

import json
import re

import pytest

from tests.support.agent_apis import ask, tool_for
from tests.support.backend import delta, ending, failure, words
from tests.support.rig import HI

PNG, PDF = "data:image/png;base64,AAAA", "data:application/pdf;base64,AAAA"
MEDIA = {
    "responses": {
        "image": {"type": "input_image", "image_url": PNG},
        "pdf": {"type": "input_file", "file_data": PDF},
        "id": {"type": "input_image", "file_id": "file-1"},
    },
    "messages": {
        "image": {
            "type": "image",
            "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"},
        },
        "pdf": {
            "type": "document",
            "source": {"type": "base64", "media_type": "application/pdf", "data": "AAAA"},
        },
        "id": {"type": "image", "source": {"type": "file", "file_id": "file-1"}},
    },
    "chat": {
        "image": {"type": "image_url", "image_url": {"url": PNG}},
        "pdf": {"type": "file", "file": {"file_data": PDF}},
    },
}
TEXT_ONLY = {"adapter": "groq", "api_key_env": None, "models": {"m": "llama-3"}}


def exchange(api, call_id, output, name="look"):
    """A call and its result."""
    if api == "responses":
        call = {"type": "function_call", "call_id": call_id, "name": name, "arguments": "{}"}
        return [call, {"type": "function_call_output", "call_id": call_id, "output": output}]
    if api == "chat":
        call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": "{}"}}
        result = {"role": "tool", "tool_call_id": call_id, "content": output}
        return [{"role": "assistant", "tool_calls": [call]}, result]
    use = {"type": "tool_use", "id": call_id, "name": name, "input": {}}
    result = {"type": "tool_result", "tool_use_id": call_id, "content": output}
    return [{"role": "assistant", "content": [use]}, {"role": "user", "content": [result]}]


def calling(call_id, name="look", **extras):
    call = {"index": 0, "id": call_id, "function": {"name": name, "arguments": "{}"}} | extras
    return [delta(tool_calls=[call]), *ending("tool_calls")]


def after_tools(api, *kinds):
    loops = (exchange(api, f"c{n}", [MEDIA[api][kind]]) for n, kind in enumerate(kinds))
    return HI + [entry for loop in loops for entry in loop]


async def status_of(rig, api, history):
    if api != "chat":
        return (await ask(rig, api, history)).status
    async with rig.post(messages=history) as reply:
        return reply.status


def shown(backend):
    """Returns how many images the last request had, and which of its results had a note."""
    messages = backend.seen[-1].body["messages"]
    results = [str(each["content"]) for each in messages if each["role"] == "tool"]
    return json.dumps(messages).count(PNG), ["cannot read" in each for each in results]


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize(
    ("own_id", "extras"),
    [("look:0", {}), ("call_0", {}), ("a__with__b", {}), ("functions.look:0", {"signature": "s"})],
)
async def test_an_id_that_a_backend_repeats_is_unique_and_goes_back_as_it_came(
    rig, backend, api, stream, own_id, extras
):
    backend.default, history, ids = calling(own_id, **extras), list(HI), set()
    for _ in range(3):
        body = (await ask(rig, api, history, stream)).body
        (call,) = body.get("content") or body["output"]
        ids.add(call_id := call.get("call_id", call["id"]))
        assert re.fullmatch(r"[a-zA-Z0-9_-]+", call_id)
        history += exchange(api, call_id, "seen")
    _, first, one, second, two = backend.seen[-1].body["messages"]
    assert len(ids) == 3
    assert one["tool_call_id"] == two["tool_call_id"] == own_id
    for message in (first, second):
        assert message["tool_calls"][0].items() >= (extras | {"id": own_id}).items()


@pytest.mark.parametrize("stream", [True, False])
async def test_a_search_that_the_client_runs_adds_the_tools_that_it_finds(rig, backend, stream):
    tools = [{"type": "tool_search", "execution": "client", "parameters": {"type": "object"}}]
    backend.answer(calling("s", "tool_search"))
    (call,) = (await ask(rig, "responses", stream=stream, tools=tools)).body["output"]
    assert (call["type"], call["call_id"], call["arguments"]) == ("tool_search_call", "s", {})
    found = {"type": "tool_search_output", "execution": "client", "call_id": "s"}
    found["tools"] = [tool_for("responses", "read")]
    await ask(rig, "responses", [*HI, call, found], tools=tools)
    sent = backend.seen[-1].body
    assert [tool["function"]["name"] for tool in sent["tools"]] == ["tool_search", "read"]
    assert sent["messages"][1]["tool_calls"][0]["id"] == sent["messages"][2]["tool_call_id"]
    assert "read" in sent["messages"][2]["content"]


async def test_a_name_too_long_for_providers_is_shortened_and_comes_back_whole(rig, backend, api):
    name = "mcp__" + "x" * 120
    backend.default = lambda body: calling("c", body["tools"][0]["function"]["name"])
    history = HI + exchange(api, "a", "seen", name)
    turn = await ask(rig, api, history, tools=[tool_for(api, name)])
    sent = backend.seen[0].body
    short = sent["tools"][0]["function"]["name"]
    assert (turn.blocks, len(short)) == ([("call", name, {})], 64)
    assert sent["messages"][1]["tool_calls"][0]["function"]["name"] == short


@pytest.mark.parametrize("api", MEDIA)
@pytest.mark.parametrize(
    ("entry", "refusal", "expected"),
    [
        (TEXT_ONLY, None, (0, [True, True, True])),
        ({}, None, (2, [False, True, False])),
        ({}, "m is not a multimodal model", (0, [True, True, True])),
        ({}, "At most 1 image(s) may be provided in one prompt.", (1, [True, True, False])),
    ],
    ids=["known to read none", "reads images", "refuses images", "reads one image"],
)
async def test_a_tools_media_is_sent_or_else_noted(serve, backend, api, entry, refusal, expected):
    def answer(body):
        is_refused = refusal and json.dumps(body).count(PNG) > expected[0]
        return failure(400, refusal) if is_refused else words("ok")

    backend.default = answer
    rig = await serve({"name": "only", "url": backend.url} | entry)
    assert await status_of(rig, api, after_tools(api, "image", "pdf", "image")) == 200
    assert shown(backend) == expected


async def test_a_tools_image_goes_to_the_backend_that_reads_it(serve, fake, api):
    blind, seeing = await fake(), await fake()
    rig = await serve({"name": "a", "url": blind.url} | TEXT_ONLY, {"name": "b", "url": seeing.url})
    await ask(rig, api, after_tools(api, "image", "id"))
    assert (blind.seen, shown(seeing)) == ([], (1, [False, True]))


@pytest.mark.parametrize("api", MEDIA)
async def test_the_users_own_image_is_never_left_out(serve, backend, api):
    rig = await serve({"name": "only", "url": backend.url} | TEXT_ONLY)
    history = [*after_tools(api, "image"), {"role": "user", "content": [MEDIA[api]["image"]]}]
    assert (await status_of(rig, api, history), backend.seen) == (400, [])


@pytest.mark.parametrize(
    ("model", "refusal", "efforts"),
    [
        ("openai/gpt-oss-20b", "", ["low", "low"]),
        ("m", "Harmony does not support reasoning_effort='none'", ["none", "low", "low"]),
        ("m", "Unsupported parameter: reasoning_effort", ["none", None, "none", None]),
    ],
)
async def test_a_model_that_must_reason_is_asked_for_the_least(
    serve, backend, model, refusal, efforts
):
    backend.default = lambda body: (
        failure(400, refusal) if body.get("reasoning_effort") == "none" else words("ok")
    )
    rig = await serve({"name": "only", "url": backend.url, "models": {"m": model}})
    for _ in range(2):
        assert (await ask(rig, "messages", thinking={"type": "disabled"})).status == 200
    assert [seen.body.get("reasoning_effort") for seen in backend.seen] == efforts
