"""Reads the `system` and `messages` of the Messages API as a conversation."""

from typing import Any, Literal

from msgspec import Struct

from laneway.core.errors import InvalidRequest, Unsupported, quote
from laneway.core.parameters import Name, check_nesting, checked
from laneway.core.tool_media import unreadable_note
from laneway.protocols.agent_request import unserved_kind
from laneway.protocols.conversation import Conversation, Part, file_part, image_part, read_parts
from laneway.protocols.thinking import UNSIGNED, RedactedThinking, Thinking
from laneway.protocols.tools import function_name
from laneway.protocols.writer import encode

# Claude Code opens its system prompt with this line, which differs between conversations.
_BILLING_LINE = "x-anthropic-billing-header"
# What only Anthropic's own servers can read or act on.
_SKIPPED = ("mcp_tool_listing", "fallback")
# Of the tools that those servers ran, how the names end of those whose results are not encrypted.
_READABLE = ("code_execution", "web_fetch")
_READABLE_RESULTS = tuple(f"{name}_tool_result" for name in _READABLE)
_OWNERS = {"tool_result": "user"} | dict.fromkeys(
    ("thinking", "redacted_thinking", "tool_use"), "assistant"
)

_Content = str | list[Any]


class _Message(Struct):
    role: Literal["user", "assistant", "system"]
    content: _Content
    clear_at: str | None = None


class _Block(Struct):
    type: str


class _Citations(Struct):
    enabled: bool | None = None


class _Citable(Struct):
    citations: _Citations | None = None


class _Text(Struct):
    text: str


class _Thinking(Struct):
    thinking: str
    signature: str | None = None


class _Redacted(Struct):
    data: str = ""


class _ToolUse(Struct):
    id: Name
    name: Name
    input: dict[str, Any]


class _ToolResult(Struct):
    tool_use_id: Name
    content: _Content | None = None
    is_error: bool | None = None
    status: str | None = None


class _ServerResult(Struct):
    tool_use_id: Name
    content: dict[str, Any]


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


class _FileId(Struct, tag="file"):
    pass


class _Image(Struct):
    source: _Base64 | _Url | _FileId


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
    source: _Base64 | _Url | _PlainText | _Texts | _FileId
    title: str | None = None
    context: str | None = None


def read_history(system: _Content | None, messages: list[Any]) -> Conversation:
    conversation = Conversation()
    blocks = [{"type": "text", "text": system}] if isinstance(system, str) else system
    for place, block in enumerate(blocks or ()):
        conversation.say("system", [_without_billing_line(_part(block, f"system[{place}]"))])
        _note_mark(conversation, block, f"system[{place}]")
    read: list[_Message] = checked(messages, list[_Message], "messages")
    last_user = max((n for n, message in enumerate(read) if message.role == "user"), default=0)
    for number, message in enumerate(read):
        if message.clear_at == "next_user_message" and number < last_user:
            continue
        if isinstance(message.content, str):
            conversation.say(message.role, [message.content])
            continue
        for place, block in enumerate(message.content):
            _add(conversation, message.role, block, field := f"messages[{number}].content[{place}]")
            _note_mark(conversation, block, field)
    return conversation


def _note_mark(conversation: Conversation, block: dict[str, Any], field: str) -> None:
    """Notes a block's cache mark. One inside a tool's result counts as the result's own."""
    inner = block["content"] if isinstance(block.get("content"), list) else ()
    for each in (*inner, block):
        if isinstance(each, dict) and (mark := each.get("cache_control")):
            conversation.mark(read_mark(mark, f"{field}.cache_control"))


def read_mark(given: Any, field: str) -> Any:
    check_nesting(given, field)
    return checked(given, dict[str, Any], field)


def _add(conversation: Conversation, role: str, block: Any, field: str) -> None:
    kind = checked(block, _Block, field).type
    if (owner := _OWNERS.get(kind, role)) != role:
        raise InvalidRequest(f"{field}: a {kind} block must be the {owner}'s", field=field)
    if kind == "text":
        conversation.say(role, [checked(block, _Text, field).text])
    elif kind == "thinking":
        thought: _Thinking = checked(block, _Thinking, field)
        text, signature = thought.thinking, thought.signature
        is_signed = signature and signature != UNSIGNED
        conversation.reason(text, Thinking(text, str(signature)) if is_signed else None)
    elif kind == "redacted_thinking":
        data = checked(block, _Redacted, field).data
        conversation.reason("", RedactedThinking(data) if data else None)
    elif kind in ("tool_use", "mcp_tool_use", "server_tool_use"):
        use: _ToolUse = checked(block, _ToolUse, field)
        check_nesting(use.input, f"{field}.input")
        if kind != "server_tool_use" or use.name.endswith(_READABLE):
            conversation.call(use.id, use.name, use.input)
    elif kind in ("tool_result", "mcp_tool_result"):
        result: _ToolResult = checked(block, _ToolResult, field)
        parts = read_parts(result.content or "", f"{field}.content", _result_part)
        has_failed = result.is_error or result.status == "failed"
        conversation.result(result.tool_use_id, ["Error:", *parts] if has_failed else parts)
    elif kind.endswith(_READABLE_RESULTS):
        ran: _ServerResult = checked(block, _ServerResult, field)
        conversation.result(ran.tool_use_id, [_server_output(ran.content, f"{field}.content")])
    elif kind not in _SKIPPED and not kind.endswith("_tool_result"):
        conversation.say(role, [_part(block, field)])
        if (citations := checked(block, _Citable, field).citations) and citations.enabled:
            cause = f"{field}.citations: no backend returns citations; leave them disabled"
            raise Unsupported(cause, field=f"{field}.citations")


def _server_output(content: dict[str, Any], field: str) -> Part:
    if content.get("type") == "web_fetch_result":
        return _result_part(content.get("content"), f"{field}.content")
    check_nesting(content, field)
    return encode(content).decode()


def _result_part(block: Any, field: str) -> Part:
    """Reads part of a tool's result. A refusal here would fail every later turn too."""
    try:
        return _part(block, field)
    except Unsupported:
        return unreadable_note(f"a block of type {quote(block['type'])}")


def _part(block: Any, field: str) -> Part:
    match checked(block, _Block, field).type:
        case "text":
            return str(checked(block, _Text, field).text)
        case "image":
            if isinstance(source := checked(block, _Image, field).source, _FileId):
                raise unserved_kind(f"{field}.source", "file")
            return image_part(source.url)
        case "document":
            document: _Document = checked(block, _Document, field)
            if isinstance(document.source, _PlainText | _Texts):
                texts = document.title, document.context, document.source.data
                return "\n".join(filter(None, texts))
            if not isinstance(document.source, _Base64):
                raise unserved_kind(f"{field}.source", block["source"]["type"])
            return file_part(document.source.url, document.title)
        case "search_result":
            found: _SearchResult = checked(block, _SearchResult, field)
            return "\n".join([found.title, found.source, *(each.text for each in found.content)])
        case "tool_reference":  # A deferred tool is sent from the start, to keep the prefix whole.
            name = function_name(checked(block, _ToolReference, field).tool_name)
            return f"The tool {name} is available."
        case other:
            raise unserved_kind(field, other)


def _without_billing_line(part: Part) -> Part:
    if isinstance(part, str) and part.startswith(_BILLING_LINE):
        return part.partition("\n")[2]
    return part
