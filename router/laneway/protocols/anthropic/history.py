"""Reads the `system` and `messages` of the Messages API as a conversation."""

from typing import Any, Literal

from msgspec import Struct

from laneway.core.errors import InvalidRequest
from laneway.core.parameters import Name, check_nesting, checked
from laneway.protocols.agent_request import unserved_kind
from laneway.protocols.conversation import Conversation, Part, file_part, image_part

# Claude Code opens its system prompt with this line, which differs between conversations.
_BILLING_LINE = "x-anthropic-billing-header"
# What only Anthropic's own servers can read.
_SKIPPED = ("redacted_thinking", "server_tool_use", "mcp_tool_use")
_OWNERS = {"thinking": "assistant", "tool_use": "assistant", "tool_result": "user"}

_Content = str | list[Any]


class _Message(Struct):
    role: Literal["user", "assistant", "system"]
    content: _Content


class _Block(Struct):
    type: str


class _Text(Struct):
    text: str


class _Thinking(Struct):
    thinking: str


class _ToolUse(Struct):
    id: Name
    name: Name
    input: dict[str, Any]


class _ToolResult(Struct):
    tool_use_id: Name
    content: _Content | None = None
    is_error: bool | None = None


class _ToolReference(Struct):
    tool_name: str


class _Base64(Struct, tag="base64"):
    media_type: Name
    data: Name

    @property
    def url(self) -> str:
        return f"data:{self.media_type};base64,{self.data}"


class _Url(Struct, tag="url"):
    url: Name


class _PlainText(Struct, tag="text"):
    data: str


class _Image(Struct):
    source: _Base64 | _Url


class _Texts(Struct, tag="content"):
    content: str | list[_Text]

    @property
    def data(self) -> str:
        given = self.content
        return given if isinstance(given, str) else "\n".join(each.text for each in given)


class _SearchResult(Struct):
    title: str
    source: str
    content: list[_Text]


class _Document(Struct):
    source: _Base64 | _Url | _PlainText | _Texts
    title: str | None = None
    context: str | None = None


def read_history(system: _Content | None, messages: list[Any]) -> Conversation:
    conversation = Conversation()
    conversation.say("system", map(_without_billing_line, _parts(system or "", "system")))
    for number, given in enumerate(messages):
        message: _Message = checked(given, _Message, f"messages[{number}]")
        if isinstance(message.content, str):
            conversation.say(message.role, [message.content])
            continue
        for place, block in enumerate(message.content):
            _add(conversation, message.role, block, f"messages[{number}].content[{place}]")
    return conversation


def _add(conversation: Conversation, role: str, block: Any, field: str) -> None:
    kind = checked(block, _Block, field).type
    if (owner := _OWNERS.get(kind, role)) != role:
        raise InvalidRequest(f"{field}: a {kind} block must be the {owner}'s", field=field)
    if kind == "text":
        conversation.say(role, [checked(block, _Text, field).text])
    elif kind == "thinking":
        conversation.reason(checked(block, _Thinking, field).thinking)
    elif kind == "tool_use":
        use: _ToolUse = checked(block, _ToolUse, field)
        check_nesting(use.input, f"{field}.input")
        conversation.call(use.id, use.name, use.input)
    elif kind == "tool_result":
        result: _ToolResult = checked(block, _ToolResult, field)
        parts = _parts(result.content or "", f"{field}.content")
        conversation.result(result.tool_use_id, ["Error:", *parts] if result.is_error else parts)
    elif kind not in _SKIPPED and not kind.endswith("_tool_result"):
        conversation.say(role, [_part(block, field)])


def _parts(content: _Content, field: str) -> list[Part]:
    if isinstance(content, str):
        return [content]
    return [_part(block, f"{field}[{place}]") for place, block in enumerate(content)]


def _part(block: Any, field: str) -> Part:
    match checked(block, _Block, field).type:
        case "text":
            return str(checked(block, _Text, field).text)
        case "image":
            return image_part(checked(block, _Image, field).source.url)
        case "document":
            document: _Document = checked(block, _Document, field)
            if isinstance(document.source, _PlainText | _Texts):
                texts = document.title, document.context, document.source.data
                return "\n".join(filter(None, texts))
            if isinstance(document.source, _Url):
                raise unserved_kind(f"{field}.source", "url")
            return file_part(document.source.url, document.title)
        case "search_result":
            found: _SearchResult = checked(block, _SearchResult, field)
            return "\n".join([found.title, found.source, *(each.text for each in found.content)])
        case "tool_reference":  # A deferred tool is sent from the start, to keep the prefix whole.
            return f"The tool {checked(block, _ToolReference, field).tool_name} is available."
        case other:
            raise unserved_kind(field, other)


def _without_billing_line(part: Part) -> Part:
    if isinstance(part, str) and part.startswith(_BILLING_LINE):
        return part.partition("\n")[2]
    return part
