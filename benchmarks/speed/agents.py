"""A coding agent's turn in each API's shape: 250 KB, in 100 messages, with 20 tools."""

import json

TOOLS, CALLS = 20, 49

_SYSTEM = "Work in small steps, and run the tests after each. Say what you changed.\n" * 150
_DESCRIPTION = "Reads or changes a file of the project, and returns what it found there. " * 14
_SCHEMA = {
    "type": "object",
    "properties": {name: {"type": "string", "description": f"The {name}."} for name in "abcd"},
    "required": ["a"],
}
_OUTPUT = '    if (found := table.get("name")) is not None:\n        return found.value\n' * 50


def agent_turn(api: str, conversation: int, last: str) -> tuple[list[dict], list[dict]]:
    """Returns the history, which ends with the user's `last` words, and the tools."""
    step, tool = _SHAPES[api]
    history = [{"role": "user", "content": f"{_SYSTEM}This is task {conversation}."}]
    for n in range(CALLS):
        history += step(f"call_{n}", f"tool_{n % TOOLS}", {"a": f"src/part_{n}.py"})
    history.append({"role": "user", "content": last})
    return history, [tool(f"tool_{n}") for n in range(TOOLS)]


def _function(name: str) -> dict:
    return {"name": name, "description": _DESCRIPTION, "parameters": _SCHEMA}


def _chat_step(id_: str, name: str, arguments: dict) -> list[dict]:
    function = {"name": name, "arguments": json.dumps(arguments)}
    call = {"id": id_, "type": "function", "function": function}
    return [
        {"role": "assistant", "content": "I will read it.", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": id_, "content": _OUTPUT},
    ]


def _responses_step(id_: str, name: str, arguments: dict) -> list[dict]:
    return [
        {"type": "function_call", "call_id": id_, "name": name, "arguments": json.dumps(arguments)},
        {"type": "function_call_output", "call_id": id_, "output": _OUTPUT},
    ]


def _messages_step(id_: str, name: str, arguments: dict) -> list[dict]:
    use = {"type": "tool_use", "id": id_, "name": name, "input": arguments}
    result = {"type": "tool_result", "tool_use_id": id_, "content": _OUTPUT}
    return [
        {"role": "assistant", "content": [{"type": "text", "text": "I will read it."}, use]},
        {"role": "user", "content": [result]},
    ]


_SHAPES = {
    "chat": (_chat_step, lambda name: {"type": "function", "function": _function(name)}),
    "responses": (_responses_step, lambda name: {"type": "function"} | _function(name)),
    "messages": (
        _messages_step,
        lambda name: {"name": name, "description": _DESCRIPTION, "input_schema": _SCHEMA},
    ),
}
