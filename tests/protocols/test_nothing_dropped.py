"""What changes an answer reaches the model or is refused, and no input is multiplied."""

import base64
import json

import pytest

from laneway.core.errors import InvalidRequest
from laneway.protocols.call_ids import unpacked_id
from laneway.protocols.codecs import CODECS
from laneway.protocols.responses.replies import ResponseWriter
from laneway.protocols.responses.requests import ResponseRequest
from laneway.protocols.tools import MAX_NAME_CHARS, MAX_TOOLS
from tests.protocols.test_histories import read, said, text
from tests.support.agent_apis import tool_for
from tests.support.rig import HI

REFUSED_TOOLS = {
    "responses": "file_search mcp code_interpreter computer computer_use_preview local_shell shell "
    "apply_patch clock video_read",
    "messages": "bash_20250124 text_editor_20250728 computer_20251124 computer_toolset_20260801 "
    "browser_toolset_20260801 memory_20250818 code_execution_20260521 web_fetch_20260318 "
    "mcp_toolset wait_20261101",
}
LEFT_OUT_TOOLS = {
    "responses": "web_search web_search_2025_08_26 web_search_preview tool_search "
    "programmatic_tool_calling",
    "messages": "web_search_20260318 tool_search_tool_regex_20251119 tool_search_tool_bm25",
}
LONG = "n" * (MAX_NAME_CHARS + 1)
FUNCTION = tool_for("responses", "f")


def refused_field(api, **fields):
    with pytest.raises(InvalidRequest) as refusal:
        read(api, **fields)
    return refusal.value.field


def namespace(name, tools, **fields):
    return {"type": "namespace", "name": name, "tools": tools} | fields


def test_a_vendors_tool_is_refused_unless_agents_offer_it_unasked(api):
    own = tool_for(api, "f")
    for kind in [*REFUSED_TOOLS[api].split(), "not_invented_yet"]:
        assert refused_field(api, tools=[own, {"type": kind}]) == "tools[1].type", kind
    for kind in LEFT_OUT_TOOLS[api].split():
        assert read(api, tools=[{"type": kind}]).omitted_tools == [kind]
    kind = "image_generation" if api == "responses" else "advisor_20260301"
    assert read(api, tools=[{"type": kind}, own]).omitted_tools == [kind]
    assert refused_field(api, tools=[{"type": kind}]) == "tools[0].type"


DOCUMENT = {"type": "document", "source": {"type": "text", "data": "a"}}


@pytest.mark.parametrize(
    ("api", "fields", "field"),
    [
        ("responses", {"tools": [namespace("n", [{"type": "mcp"}])]}, "tools[0].tools[0].type"),
        (
            "responses",
            {"input": [*HI, {"type": "additional_tools", "tools": [{"type": "mcp"}]}]},
            "input[1].tools[0].type",
        ),
        ("responses", {"response_format": {"type": "json_object"}}, "response_format"),
        ("responses", {"max_tokens": 5}, "max_tokens"),
        (
            "responses",
            {"reasoning_effort": "low", "reasoning": {"summary": "auto"}},
            "reasoning_effort",
        ),
        ("messages", {"response_format": {"type": "json_object"}}, "response_format"),
        ("messages", {"thread": {"type": "continue", "previous_message_id": "msg_1"}}, "thread"),
        ("messages", {"compaction": {"type": "summarize"}}, "compaction"),
        ("messages", {"inference_geo": "us"}, "inference_geo"),
        (
            "messages",
            said(DOCUMENT | {"citations": {"enabled": True}}),
            "messages[0].content[0].citations",
        ),
        ("responses", {"tools": [namespace(LONG, [FUNCTION])]}, "tools[0].name"),
        ("responses", {"tools": [tool_for("responses", LONG)]}, "tools[0].name"),
        ("messages", {"tools": [tool_for("messages", LONG)]}, "tools[0].name"),
        ("responses", {"tools": [namespace("n", [FUNCTION] * MAX_TOOLS)]}, "tools[0].tools"),
        ("messages", {"tools": [tool_for("messages", "f")] * (MAX_TOOLS + 1)}, "tools"),
        ("responses", {"model": "m" * 513}, "model"),
        ("messages", {"model": "m" * 513}, "model"),
    ],
)
def test_what_cannot_be_served_is_refused_by_name(api, fields, field):
    assert refused_field(api, **fields) == field


def items(*entries):
    return {"input": [*HI, *entries]}


def ran(use, result):
    use |= {"id": "s1", "input": {}}
    blocks = [use, result | {"tool_use_id": "s1"}]
    return {"messages": [*HI, {"role": "assistant", "content": blocks}, *HI]}


@pytest.mark.parametrize(
    ("api", "fields"),
    [
        (
            "responses",
            {"tools": [namespace("n", [FUNCTION, tool_for("", "g")], description="KEPT")]},
        ),
        ("responses", {"stop": ["KEPT"]}),
        ("responses", {"structured_outputs": {"regex": "KEPT"}}),
        ("responses", items({"type": "tool_search_output", "tools": [tool_for("", "KEPT")]})),
        ("responses", items({"type": "mcp_call", "id": "a", "name": "f", "output": "KEPT"})),
        ("responses", items({"type": "file_search_call", "id": "a", "results": [text("KEPT")]})),
        (
            "responses",
            items({"type": "code_interpreter_call", "id": "a", "outputs": [{"logs": "KEPT"}]}),
        ),
        (
            "messages",
            {"tools": [tool_for("messages", "f") | {"input_examples": [{"path": "KEPT"}]}]},
        ),
        (
            "messages",
            ran(
                {"type": "mcp_tool_use", "name": "f"},
                {"type": "mcp_tool_result", "content": "KEPT"},
            ),
        ),
        (
            "messages",
            ran(
                {"type": "server_tool_use", "name": "bash_code_execution"},
                {"type": "bash_code_execution_tool_result", "content": {"stdout": "KEPT"}},
            ),
        ),
        (
            "messages",
            ran(
                {"type": "server_tool_use", "name": "web_fetch"},
                {
                    "type": "web_fetch_tool_result",
                    "content": {
                        "type": "web_fetch_result",
                        "content": DOCUMENT | {"title": "KEPT"},
                    },
                },
            ),
        ),
    ],
)
def test_what_changes_the_answer_reaches_the_model_once(api, fields):
    request = read(api, **fields).call.request
    assert json.dumps([request.messages, request.parameters]).count("KEPT") == 1
    calls = [call["id"] for each in request.messages for call in each.get("tool_calls", ())]
    assert calls == [each["tool_call_id"] for each in request.messages if each["role"] == "tool"]


@pytest.mark.parametrize("call_id", [{}, {"call_id": None}, {"call_id": ""}])
def test_an_output_that_answers_no_call_is_the_users_text(call_id):
    output = {"type": "function_call_output", "output": "Done."} | call_id
    messages = read("responses", **items(output)).call.request.messages
    assert messages == [{"role": "user", "content": "hi\nDone."}]


@pytest.mark.parametrize(("status", "content"), [("failed", "Error:\nno"), ("completed", "no")])
def test_a_results_status_tells_the_model_of_a_failure(status, content):
    result = {"type": "tool_result", "tool_use_id": "t", "content": "no", "status": status}
    assert read("messages", **said(result)).call.request.messages[0]["content"] == content


def test_an_instruction_for_one_turn_ends_with_that_turn():
    history = [*HI, {"role": "system", "content": "Shout.", "clear_at": "next_user_message"}]
    assert read("messages", messages=history).call.request.messages[0]["content"] == "hi\nShout."
    history += [{"role": "assistant", "content": "HI"}, *HI]
    assert read("messages", messages=history).call.request.messages[0]["content"] == "hi"


def test_a_callers_salt_and_hints_are_kept(api):
    request = read(api, cache_salt="s", prompt_cache_key="k").call.request
    assert (request.cache_salt, request.hints) == ("s", {"prompt_cache_key": "k"})


def test_anthropics_tiers_are_not_passed_to_backends():
    call = read("messages", service_tier="standard_only", speed="fast").call
    assert (call.service_tier, call.request.hints) == ("ultrafast", {})


@pytest.mark.parametrize(
    ("path", "field", "rest"),
    [
        ("/v1/chat/completions", "model", {"messages": HI}),
        ("/v1/completions", "model", {"prompt": "a"}),
        ("/inference/v1/generate", "request_id", {"token_ids": [1]}),
    ],
)
def test_a_name_that_every_chunk_repeats_has_a_limit(path, field, rest):
    with pytest.raises(InvalidRequest, match=f"{field}: .* <= 512"):
        CODECS[path](json.dumps(rest | {field: "n" * 513}).encode(), {}, "id")


def test_an_id_cannot_hide_values_from_the_limit_on_a_body():
    packed = base64.urlsafe_b64encode(json.dumps({"a": [[]] * 1000}).encode()).decode()
    assert unpacked_id(f"c__with__{packed}") == (f"c__with__{packed}", {})


def test_pings_do_not_repeat_the_request():
    request = ResponseRequest({"model": "m", "instructions": "word " * 10_000})
    request.read({}, [], {})
    writer = ResponseWriter(request.echo(), request.toolbox, False)
    pings = b"".join(writer.ping() for _ in range(24))
    assert (pings.count(b"event: response.in_progress"), b"word" in pings) == (2, False)
