"""Writes chat messages as the `system` and `messages` of the Messages API."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import Meta, Struct

from laneway.adapter import InvalidRequest, Message

Block = dict[str, Any]
T = TypeVar("T")

THINKING_TYPES = ("thinking", "redacted_thinking")

_DATA_URL = re.compile(r"data:([\w.+/-]+)(?:;[\w.=-]+)*?;base64,", re.IGNORECASE)


class Markable(Struct, kw_only=True):
    cache_control: dict[str, Any] | None = None

    def marked(self, block: Block) -> Block:
        return block | {"cache_control": self.cache_control} if self.cache_control else block


class _Image(Struct):
    url: str


class _File(Struct):
    file_data: str
    filename: str | None = None


class _Part(Markable):
    type: str
    text: str = ""
    refusal: str = ""
    image_url: _Image | str | None = None
    file: _File | None = None


class _Function(Struct):
    name: str
    arguments: str | dict[str, Any] | None = None


class _Call(Markable):
    id: str
    function: _Function
    #: How many of its message's last thinking blocks stood just before it.
    thinking_before: Annotated[int, Meta(ge=0)] = 0


class _Thinking(Struct):
    type: str
    thinking: str = ""
    signature: str | None = None
    data: str | None = None


class _Message(Markable):
    role: str
    content: str | list[_Part] | None = None
    refusal: str | None = None
    tool_calls: list[_Call] | None = None
    tool_call_id: str = ""
    thinking_blocks: list[_Thinking] | None = None


class _CallIds:
    """Claude needs each call's id to be plain and unique, which other models' are not."""

    def __init__(self) -> None:
        self._uses: Counter[str] = Counter()
        self._latest: dict[str, str] = {}

    def of_call(self, given: str) -> str:
        plain = re.sub(r"[^A-Za-z0-9_-]", "_", given) or "call"
        self._uses[plain] += 1
        self._latest[given] = plain if self._uses[plain] == 1 else f"{plain}--{self._uses[plain]}"
        return self._latest[given]

    def of_result(self, given: str) -> str:
        return self._latest.get(given, given)


def write_history(
    messages: Sequence[Message], keeps_thinking: bool
) -> tuple[list[Block], list[Block]]:
    """Returns the system prompt's blocks and the turns. Later instructions become the user's."""
    system: list[Block] = []
    turns: list[Block] = []
    ids = _CallIds()
    for message in read_as(messages, list[_Message], "messages"):
        blocks, role = _content(message), "assistant" if message.role == "assistant" else "user"
        if message.role == "tool":
            blocks = [_result(ids.of_result(message.tool_call_id), blocks)]
        elif message.role == "assistant":
            blocks = _with_calls(blocks, message, ids, keeps_thinking)
        if not blocks:
            continue
        blocks[-1] = message.marked(blocks[-1])
        if message.role in ("system", "developer") and not turns:
            system += blocks
        elif turns and turns[-1]["role"] == role:
            turns[-1]["content"] += blocks
        else:
            turns.append({"role": role, "content": blocks})
    return (system, turns) if turns else ([], [{"role": "user", "content": system}])


def read_as(value: Any, expected: type[T], field: str) -> T:
    try:
        return msgspec.convert(value, expected)
    except msgspec.ValidationError as error:
        problem = str(error).replace("`$", f"`{field}")
        raise InvalidRequest(
            f"Claude cannot be sent these {field}: {problem}", field=field
        ) from None


def _content(message: _Message) -> list[Block]:
    """Leaves out text that is blank, which the API refuses."""
    parts = message.content or message.refusal or ""
    if isinstance(parts, str):
        return [{"type": "text", "text": parts}] if parts.strip() else []
    blocks = (part.marked(_block(part)) for part in parts)
    return [block for block in blocks if block["type"] != "text" or block["text"].strip()]


def _block(part: _Part) -> Block:
    if part.type in ("text", "refusal"):
        return {"type": "text", "text": part.text or part.refusal}
    if part.type == "image_url" and (image := part.image_url):
        url = image if isinstance(image, str) else image.url
        return {"type": "image", "source": _inline(url) or {"type": "url", "url": url}}
    if part.type == "file" and part.file:
        data, title = part.file.file_data, part.file.filename
        source = _inline(data) or {"type": "base64", "media_type": "application/pdf", "data": data}
        return {"type": "document", "source": source} | ({"title": title} if title else {})
    raise InvalidRequest("Claude reads only text, images and files", field="messages")


def _inline(url: str) -> Block | None:
    if not (start := _DATA_URL.match(url)):
        return None
    return {"type": "base64", "media_type": start[1].lower(), "data": url[start.end() :]}


def _result(call_id: str, blocks: list[Block]) -> Block:
    """A mark on a part of a result moves to the result, which is where the API takes it."""
    result: Block = {"type": "tool_result", "tool_use_id": call_id}
    for block in blocks:
        if mark := block.pop("cache_control", None):
            result["cache_control"] = mark
    return result | {"content": blocks} if blocks else result


def _with_calls(
    content: list[Block], message: _Message, ids: _CallIds, keeps_thinking: bool
) -> list[Block]:
    """Puts an assistant's signed thinking, its content and its calls in the order they came in."""
    thinking = list(filter(None, map(_signed, message.thinking_blocks or ())))
    calls = message.tool_calls or ()
    if not (keeps_thinking and (content or calls)):  # No turn may end with thinking.
        thinking = []
    taken = max(0, len(thinking) - sum(call.thinking_before for call in calls))
    blocks = thinking[:taken] + content
    for call in calls:
        blocks += thinking[taken : taken + call.thinking_before]
        taken += call.thinking_before
        use = {"type": "tool_use", "id": ids.of_call(call.id), "name": call.function.name}
        blocks.append(call.marked(use | {"input": _input(call.function.arguments)}))
    return blocks


def _signed(block: _Thinking) -> Block | None:
    if block.type == "redacted_thinking" and block.data:
        return {"type": block.type, "data": block.data}
    if block.type == "thinking" and block.signature:
        return {"type": block.type, "thinking": block.thinking, "signature": block.signature}
    return None


def _input(arguments: str | Block | None) -> Block:
    if not isinstance(arguments, str):
        return arguments or {}
    try:
        return msgspec.json.decode(arguments.strip() or "{}", type=dict[str, Any])
    except (ValueError, RecursionError):
        return {"INVALID_JSON": arguments}
