"""What a backend is sent for a history of the Messages or the Responses API."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from laneway.core.errors import InvalidRequest
from laneway.core.request import prompt_bytes
from laneway.protocols.anthropic.requests import read_messages_call
from laneway.protocols.responses.requests import ResponseRequest
from tests.support.agent_apis import tool_for
from tests.support.rig import HI

MARK = {"cache_control": {"type": "ephemeral"}}
PNG = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
PNG_PART = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
LOOP = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Look.\nIt is Monday."},
    {
        "role": "assistant",
        "content": "Looking.",
        "reasoning": "Hm.",
        "tool_calls": [
            {"id": name, "type": "function", "function": {"name": "f", "arguments": '{"a":"é"}'}}
            for name in ("c1", "c2")
        ],
    },
    {"role": "tool", "content": "one", "tool_call_id": "c1"},
    {"role": "tool", "content": "two", "tool_call_id": "c2"},
    {"role": "user", "content": [PNG_PART, {"type": "text", "text": "Go on."}]},
]


def text(words, kind="text"):
    return {"type": kind, "text": words}


def read(api, **fields):
    if api == "messages":
        return read_messages_call({"model": "m", "max_tokens": 9, "messages": HI} | fields, {})
    return ResponseRequest({"model": "m", "input": HI} | fields).read({}, [], {})


def test_a_tool_loop_of_messages_becomes_a_history_that_strict_templates_take():
    uses = [{"type": "tool_use", "id": n, "name": "f", "input": {"a": "é"}} for n in ("c1", "c2")]
    thinking = {"type": "thinking", "thinking": "Hm.", "signature": ""}
    results = [
        {"type": "tool_result", "tool_use_id": "c1", "content": [text("one"), PNG]},
        text("Go on."),
        {"type": "tool_result", "tool_use_id": "c2", "content": "two"} | MARK,
    ]
    messages = [
        {"role": "user", "content": [text("Look.") | MARK]},
        {"role": "system", "content": "It is Monday."},
        {"role": "assistant", "content": [thinking, text("Looking."), *uses]},
        {"role": "user", "content": results},
    ]
    system = [text("x-anthropic-billing-header: cc_version=2; cch=1"), text("Be brief.") | MARK]
    assert read("messages", system=system, messages=messages).call.request.messages == LOOP


def test_the_same_loop_as_items_becomes_the_same_history():
    image = {"type": "input_image", "image_url": "data:image/png;base64,AAAA", "detail": "auto"}
    call = {"type": "function_call", "name": "f", "arguments": '{"a": "\\u00e9"}'}
    items = [
        {"type": "message", "role": "developer", "content": [text("Be brief.", "input_text")]},
        {"role": "user", "content": "Look."},
        {"role": "developer", "content": "It is Monday."},
        {"type": "reasoning", "summary": [text("Hm.", "summary_text")], "encrypted_content": None},
        {"role": "assistant", "content": [text("Looking.", "output_text")], "phase": "commentary"},
        call | {"call_id": "c1"},
        call | {"call_id": "c2"},
        {"type": "function_call_output", "call_id": "c1", "output": [text("one"), image]},
        {"type": "function_call_output", "call_id": "c2", "output": "two"},
        {"role": "user", "content": "Go on."},
    ]
    assert read("responses", input=items).call.request.messages == LOOP


@settings(max_examples=50)
@given(
    st.lists(
        st.tuples(st.sampled_from(["user", "assistant", "system"]), st.text("ab\n", max_size=3))
    ),
    st.randoms(use_true_random=False),
)
def test_a_prompt_begins_with_the_last_however_either_was_wrapped(entries, dice):
    def prompt(count):
        wrapped = [
            {"role": role, "content": dice.choice([words, [text(words)], [text(words) | MARK]])}
            for role, words in [("user", "hi"), *entries[:count]]
        ]
        system = f"x-anthropic-billing-header: {dice.random()}\nBe brief."
        call = read("messages", system=dice.choice([system, [text(system)]]), messages=wrapped).call
        return prompt_bytes(call.request)[0]

    assert prompt(len(entries)).startswith(prompt(dice.randint(0, len(entries))))


def test_a_final_assistants_text_is_continued():
    request = read("messages", messages=[*HI, {"role": "assistant", "content": "{ "}]).call.request
    assert (request.messages, request.reply_so_far, request.features) == (HI, "{", {"continue"})


def test_arguments_that_are_not_an_object_do_not_spoil_every_later_turn():
    call = {"type": "function_call", "call_id": "c", "name": "f", "arguments": '{"a": '}
    (*_, turn) = read("responses", input=[*HI, call]).call.request.messages
    assert turn["tool_calls"][0]["function"]["arguments"] == '{"INVALID_JSON":"{\\"a\\": "}'


def test_namespaces_and_custom_tools_become_functions_with_short_names():
    members = [tool_for("responses", "read"), tool_for("responses", "x" * 70)]
    grammar = {"type": "grammar", "syntax": "lark", "definition": "start: PATCH"}
    tools = [
        {"type": "namespace", "name": "mcp__fs", "tools": members},
        {"type": "custom", "name": "patch", "format": grammar},
        {"type": "web_search"},
    ]
    call, omitted = read("responses", tools=tools, tool_choice={"type": "function", "name": "read"})
    first, long, custom = (tool["function"] for tool in call.request.parameters["tools"])
    assert (first["name"], len(long["name"]), omitted) == ("mcp__fs__read", 64, ["web_search"])
    assert "start: PATCH" in custom["parameters"]["properties"]["input"]["description"]
    assert call.request.parameters["tool_choice"]["function"] == {"name": "mcp__fs__read"}


def test_a_schema_and_an_effort_reach_the_backend_but_only_the_schema_binds(api):
    wanted = {"type": "json_schema", "schema": {"type": "object"}}
    fields = {"text": {"format": wanted}, "reasoning": {"effort": "xhigh"}}
    request = read(api, output_config={"format": wanted, "effort": "max"}, **fields).call.request
    assert request.parameters["response_format"]["json_schema"]["schema"] == {"type": "object"}
    assert request.parameters["reasoning_effort"] == "high"
    assert request.features == {"response_format", "json_schema"}


def test_a_tool_that_failed_is_told_from_one_that_said_nothing():
    result = {"type": "tool_result", "tool_use_id": "t", "is_error": True}
    (turn,) = read("messages", **said(result)).call.request.messages
    assert turn["content"] == "Error:"


def test_other_kinds_of_text_are_read_as_text():
    found = {"type": "search_result", "title": "T", "source": "S", "content": [text("a")]}
    document = {"type": "document", "source": {"type": "content", "content": [text("b")]}}
    titled = document | {"title": "U", "context": "C"}
    (turn,) = read("messages", **said(found, document, titled)).call.request.messages
    assert turn["content"] == "T\nS\na\nb\nU\nC\nb"
    parts = [text("Do:", "input_text"), {"type": "encrypted_content", "encrypted_content": "it"}]
    (turn,) = read(
        "responses", input=[{"type": "agent_message", "content": parts}]
    ).call.request.messages
    assert turn == {"role": "user", "content": "Do:\nit"}


def nested(depth):
    return {"a": nested(depth - 1)} if depth else {}


def said(*blocks, role="user"):
    return {"messages": [{"role": role, "content": list(blocks)}]}


SEARCH = {"type": "web_search_20250305", "name": "web_search"}
WEB = {"type": "web_search"}
USE = {"type": "tool_use", "id": "c", "name": "f", "input": {}}


@pytest.mark.parametrize(
    ("api", "fields", "field"),
    [
        ("messages", {"max_tokens": None}, "max_tokens"),
        ("messages", {"max_tokens": 0}, "max_tokens"),
        ("messages", {"messages": []}, "messages"),
        ("messages", {"messages": HI * 10_001}, "messages"),
        ("messages", {"messages": [{"role": "tool", "content": ""}]}, "messages[0].role"),
        ("messages", said({"type": "text", "text": 1}), "messages[0].content[0].text"),
        ("messages", said({"type": "video"}), "messages[0].content[0].type"),
        ("messages", said("bare"), "messages[0].content[0]"),
        ("messages", said(USE), "messages[0].content[0]"),
        (
            "messages",
            said(USE | {"input": nested(70)}, role="assistant"),
            "messages[0].content[0].input",
        ),
        ("messages", {"system": [7]}, "system[0]"),
        ("messages", {"tools": [{"name": "f"}]}, "tools[0].input_schema"),
        ("messages", {"tools": [SEARCH], "tool_choice": {"type": "any"}}, "tool_choice"),
        ("messages", {"tools": [SEARCH], "tool_choice": SEARCH | {"type": "tool"}}, "tool_choice"),
        ("messages", {"stop_sequences": [""]}, "stop_sequences[0]"),
        ("messages", {"temperature": "hot"}, "temperature"),
        ("messages", {"mcp_servers": [{}]}, "mcp_servers"),
        ("responses", {"model": ""}, "model"),
        ("responses", {"input": None}, "input"),
        ("responses", {"input": HI * 10_001}, "input"),
        ("responses", {"input": [7]}, "input[0]"),
        ("responses", {"input": [HI[0] | {"x": nested(70)}]}, "input"),
        ("responses", {"input": [{"type": "compaction"}]}, "input[0].type"),
        ("responses", {"input": [{"type": "function_call", "name": "f"}]}, "input[0]"),
        (
            "responses",
            {"input": [{"role": "user", "content": [{"type": "input_image"}]}]},
            "input[0].content[0]",
        ),
        ("responses", {"max_output_tokens": 0}, "max_output_tokens"),
        ("responses", {"tools": [{"type": "function"}]}, "tools[0]"),
        ("responses", {"tools": [WEB], "tool_choice": "required"}, "tool_choice"),
        ("responses", {"tools": [WEB], "tool_choice": WEB}, "tool_choice"),
        ("responses", {"text": {"format": {"type": "json_schema"}}}, "text.format"),
        (
            "responses",
            {"tool_choice": {"type": "allowed_tools", "tools": [tool_for("", "x")]}},
            "tool_choice.tools",
        ),
        ("responses", {"background": True}, "background"),
        ("responses", {"moderation": {"model": "m"}}, "moderation"),
        ("responses", {"prompt_cache_options": {"prewarm": True}}, "prompt_cache_options.prewarm"),
        (
            "messages",
            said({"type": "document", "source": {"type": "url", "url": "https://a.example"}}),
            "messages[0].content[0].source.type",
        ),
        ("responses", {"conversation": "conv_1"}, "conversation"),
    ],
)
def test_bad_input_is_refused_by_the_name_of_its_field(api, fields, field):
    with pytest.raises(InvalidRequest) as refusal:
        read(api, **fields)
    assert refusal.value.field == field
