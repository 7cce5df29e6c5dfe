"""Reads the input items of the Responses API into a conversation."""

from typing import Any, Literal

from msgspec import Struct

from laneway.core.errors import Unsupported, quote
from laneway.core.parameters import Name, checked
from laneway.core.tool_media import unreadable_note
from laneway.protocols.agent_request import unserved_kind
from laneway.protocols.conversation import (
    Conversation,
    Part,
    arguments_object,
    file_part,
    image_part,
    read_parts,
)
from laneway.protocols.responses.tools import TOOL_SEARCH, Toolbox
from laneway.protocols.thinking import unpacked
from laneway.protocols.writer import Json, encode

# The traces of tools that a provider ran, in a conversation that began there. Those that show the
# model's input and the tool's output are read as calls, from these keys. The others are skipped.
_TRACES = {
    "mcp_call": ("arguments", "output"),
    "file_search_call": ("queries", "results"),
    "code_interpreter_call": ("code", "outputs"),
}
_SKIPPED = ("web_search_call", "image_generation_call", "mcp_list_tools", "tool_search_call")

_Content = str | list[Any]


class _Item(Struct):
    type: str | None = None
    id: str | None = None
    role: Any = None


class _Message(Struct):
    role: Literal["user", "assistant", "system", "developer"]
    content: _Content


class _Note(Struct):
    content: _Content


class _Text(Struct):
    text: str


class _Reasoning(Struct):
    summary: list[_Text] | None = None
    content: list[_Text] | None = None
    encrypted_content: str | None = None


class _Call(Struct):
    call_id: Name
    name: Name
    namespace: str | None = None
    arguments: str = ""
    input: str = ""


class _Output(Struct):
    output: _Content
    call_id: str | None = None


class _Search(Struct):
    call_id: Name
    arguments: dict[str, Any] = {}


class _Trace(Struct):
    id: Name
    name: str | None = None


class _Tools(Struct):
    tools: list[Any]


class _Part(Struct):
    type: str
    refusal: str = ""
    encrypted_content: str = ""
    image_url: str | None = None
    detail: str | None = None
    file_data: str | None = None
    filename: str | None = None


def referenced_id(item: Any, field: str) -> str | None:
    """Returns the id that an `item_reference` names, or None for any other item."""
    if isinstance(item, dict) and item.get("type") not in (None, "", "item_reference"):
        return None
    read: _Item = checked(item, _Item, field)
    if read.type == "item_reference" or (read.id and not (read.type or read.role)):
        return str(checked(read.id, Name, f"{field}.id"))
    return None


def add_item(conversation: Conversation, toolbox: Toolbox, item: Any, field: str) -> None:
    match kind := checked(item, _Item, field).type or "message":
        case "message":
            message: _Message = checked(item, _Message, field)
            conversation.say(message.role, read_parts(message.content, f"{field}.content", _part))
        case "agent_message":  # From another of Codex's agents.
            conversation.say(
                "user", read_parts(checked(item, _Note, field).content, f"{field}.content", _part)
            )
        case "reasoning":
            thought: _Reasoning = checked(item, _Reasoning, field)
            text = "\n".join(p.text for p in thought.content or thought.summary or ())
            conversation.reason(text, unpacked(thought.encrypted_content or ""))
        case "function_call" | "custom_tool_call":
            call: _Call = checked(item, _Call, field)
            is_custom = kind == "custom_tool_call"
            arguments = (
                {"input": call.input} if is_custom else arguments_object(call.arguments or "{}")
            )
            conversation.call(call.call_id, call.name, arguments, call.namespace)
        case "function_call_output" | "custom_tool_call_output":
            result: _Output = checked(item, _Output, field)
            parts = read_parts(result.output, f"{field}.output", _result_part)
            if result.call_id:
                conversation.result(result.call_id, parts)
            else:
                conversation.say("user", parts)
        case "tool_search_call" if item.get("execution") == "client":
            search: _Search = checked(item, _Search, field)
            conversation.call(search.call_id, TOOL_SEARCH, search.arguments)
        case "additional_tools" | "tool_search_output":
            tools = checked(item, _Tools, field).tools
            toolbox.declare(tools, f"{field}.tools")
            if item.get("execution") == "client":
                names = ", ".join(str(tool.get("name", tool["type"])) for tool in tools)
                found = f"Added to your tools: {names or 'nothing'}."
                conversation.result(checked(item, _Search, field).call_id, [found])
        case _ if kind in _TRACES:
            _add_trace(conversation, kind, item, field)
        case _ if kind not in _SKIPPED:
            raise unserved_kind(field, kind)


def _add_trace(conversation: Conversation, kind: str, item: Json, field: str) -> None:
    asked, answered = _TRACES[kind]
    if not (output := item.get(answered)):
        return
    trace: _Trace = checked(item, _Trace, field)
    given = item.get(asked)
    arguments = arguments_object(str(given or "{}")) if asked == "arguments" else {asked: given}
    conversation.call(trace.id, trace.name or kind.removesuffix("_call"), arguments)
    conversation.result(trace.id, [output if isinstance(output, str) else encode(output).decode()])


def _result_part(given: Any, field: str) -> Part:
    """Reads part of a tool's result. A refusal here would fail every later turn too."""
    try:
        return _part(given, field)
    except Unsupported:
        return unreadable_note(f"a part of type {quote(given['type'])}")


def _part(given: Any, field: str) -> Part:
    part: _Part = checked(given, _Part, field)
    match part.type:
        case "input_text" | "output_text" | "text":
            return str(checked(given, _Text, field).text)
        case "encrypted_content":  # It is what a backend wrote, and none here encrypts.
            return part.encrypted_content
        case "refusal":
            return part.refusal
        case "input_image" if part.image_url:
            return image_part(part.image_url, part.detail)
        case "input_file" if part.file_data:
            return file_part(part.file_data, part.filename)
        case "input_image" | "input_file":
            needed = "image_url" if part.type == "input_image" else "file_data"
            raise Unsupported(f"{field} needs {needed}; nothing else is served", field=field)
    raise unserved_kind(field, part.type)
