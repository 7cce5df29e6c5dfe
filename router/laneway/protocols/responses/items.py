"""Reads the input items of the Responses API into a conversation."""

from collections.abc import Iterator
from typing import Any, Literal

from msgspec import Struct

from laneway.core.errors import Unsupported
from laneway.core.parameters import Name, checked
from laneway.protocols.agent_request import unserved_kind
from laneway.protocols.conversation import (
    Conversation,
    Part,
    arguments_object,
    file_part,
    image_part,
)
from laneway.protocols.responses.tools import Toolbox, function_name

# The traces of tools that a provider ran, in a conversation that began there.
_SKIPPED = frozenset(
    {"web_search_call", "file_search_call", "code_interpreter_call", "image_generation_call"}
    | {"mcp_call", "mcp_list_tools", "tool_search_call", "tool_search_output"}
)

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


class _Call(Struct):
    call_id: Name
    name: Name
    namespace: str | None = None
    arguments: str = ""
    input: str = ""


class _Output(Struct):
    call_id: Name
    output: _Content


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
            conversation.say(message.role, _parts(message.content, f"{field}.content"))
        case "agent_message":  # From another of Codex's agents.
            conversation.say(
                "user", _parts(checked(item, _Note, field).content, f"{field}.content")
            )
        case "reasoning":
            thought: _Reasoning = checked(item, _Reasoning, field)
            conversation.reason("\n".join(p.text for p in thought.content or thought.summary or ()))
        case "function_call" | "custom_tool_call":
            call: _Call = checked(item, _Call, field)
            is_custom = kind == "custom_tool_call"
            arguments = (
                {"input": call.input} if is_custom else arguments_object(call.arguments or "{}")
            )
            conversation.call(call.call_id, function_name(call.name, call.namespace), arguments)
        case "function_call_output" | "custom_tool_call_output":
            result: _Output = checked(item, _Output, field)
            conversation.result(result.call_id, _parts(result.output, f"{field}.output"))
        case "additional_tools":
            toolbox.declare(checked(item, _Tools, field).tools, f"{field}.tools")
        case _ if kind not in _SKIPPED:
            raise unserved_kind(field, kind)


def _parts(content: _Content, field: str) -> Iterator[Part]:
    if isinstance(content, str):
        yield content
        return
    for place, given in enumerate(content):
        at = f"{field}[{place}]"
        part: _Part = checked(given, _Part, at)
        match part.type:
            case "input_text" | "output_text" | "text":
                yield checked(given, _Text, at).text
            case "encrypted_content":  # It is what a backend wrote, and none here encrypts.
                yield part.encrypted_content
            case "refusal":
                yield part.refusal
            case "input_image" if part.image_url:
                yield image_part(part.image_url, part.detail)
            case "input_file" if part.file_data:
                yield file_part(part.file_data, part.filename)
            case "input_image" | "input_file":
                needed = "image_url" if part.type == "input_image" else "file_data"
                raise Unsupported(f"{at} needs {needed}; nothing else is served", field=at)
            case _:
                raise unserved_kind(at, part.type)
