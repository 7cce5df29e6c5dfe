"""Builds chat messages from an agent's history, in one form however its client wrapped it.

The form suits strict chat templates, and a history that grows keeps its earlier bytes.
"""

from collections.abc import Callable, Iterable
from itertools import groupby
from typing import Any

from msgspec import Struct, to_builtins

from laneway.core.choices import json_object
from laneway.core.request import Message
from laneway.protocols.call_ids import unpacked_id
from laneway.protocols.thinking import Signed
from laneway.protocols.tools import function_name
from laneway.protocols.writer import encode

#: Text, or a part of a chat message such as an image.
Part = str | dict[str, Any]


class _Turn(Struct):
    role: str
    parts: list[Part] = []
    reasoning: list[str] = []
    signed: list[Signed] = []
    calls: list[dict[str, Any]] = []
    call_id: str = ""
    #: Cache marks, each under `content` or `tool_calls` with its place there.
    marks: dict[tuple[str, int], Any] = {}


class Conversation:
    """Neighbouring entries of one role become one message."""

    def __init__(self) -> None:
        self._turns: list[_Turn] = []
        self._result_count = 0
        self._latest: tuple[_Turn, str, int] | None = None
        self.marks: list[Any] = []
        #: As in `Request`.
        self.tool_media: list[tuple[int, dict[str, Any]]] = []

    def say(self, role: str, parts: Iterable[Part]) -> None:
        """Adds content. Instructions that come once the conversation has begun become the user's:
        many templates refuse them there, and at the front each would spoil the cached prefix."""
        if role in ("system", "developer"):
            role = "user" if self._turns and self._turns[-1].role != "system" else "system"
        if (parts := list(filter(None, parts))) or role == "user":
            turn = self._turn(role)
            turn.parts += parts
            if parts:
                self._latest = turn, "content", len(turn.parts) - 1

    def reason(self, text: str, signed: Signed | None = None) -> None:
        if text:
            self._turn("assistant").reasoning.append(text)
        if signed:
            self._turn("assistant").signed.append(signed)

    def mark(self, cache_control: Any) -> None:
        """Puts a cache mark on the latest content, call or result."""
        if self._latest:
            turn, key, place = self._latest
            turn.marks[key, place] = cache_control
            self.marks.append(cache_control)

    def call(
        self, call_id: str, name: str, arguments: dict[str, Any], namespace: str | None = None
    ) -> None:
        own_id, extras = unpacked_id(call_id)
        function = {"name": function_name(name, namespace), "arguments": encode(arguments).decode()}
        turn = self._turn("assistant")
        self._latest = turn, "tool_calls", len(turn.calls)
        turn.calls.append(extras | {"id": own_id, "type": "function", "function": function})

    def result(self, call_id: str, parts: Iterable[Part]) -> None:
        """Adds a tool's result, straight after its call. Its images follow as the user's, since
        most backends take only text from a tool."""
        turns = self._turns
        follows_call = len(turns) > 1 and (turns[-2].calls or turns[-2].role == "tool")
        place = len(turns) - bool(follows_call and turns[-1].role == "user")
        turn = _Turn("tool", call_id=unpacked_id(call_id)[0])
        turns.insert(place, turn)
        self._latest = turn, "content", 0
        for part in filter(None, parts):
            if isinstance(part, str):
                turn.parts.append(part)
            else:
                self.say("user", [part])
                self.tool_media.append((self._result_count, part))
        self._result_count += 1

    def take_prefill(self) -> str:
        """Removes and returns a final assistant's turn that is only text."""
        if len(self._turns) < 2 or (last := self._turns[-1]).role != "assistant" or last.calls:
            return ""
        if isinstance(text := chat_content(last.parts), list):
            return ""
        self._turns.pop()
        return text.rstrip()

    def messages(self) -> list[Message]:
        return [_message(turn) for turn in self._turns]

    def marked_messages(self) -> list[Message]:
        """Returns the messages with their cache marks. No texts are joined, marked or not, so that
        a message keeps its blocks when a later turn has moved the mark."""
        return [_marked_message(turn) for turn in self._turns]

    def _turn(self, role: str) -> _Turn:
        if not self._turns or self._turns[-1].role != role:
            self._turns.append(_Turn(role))
        return self._turns[-1]


def read_parts(
    content: str | list[Any], field: str, read: Callable[[Any, str], Part]
) -> list[Part]:
    """Reads content that is a string or a list. `read` gets each entry and its field's name."""
    if isinstance(content, str):
        return [content]
    return [read(given, f"{field}[{place}]") for place, given in enumerate(content)]


def arguments_object(arguments: str) -> dict[str, Any]:
    """Decodes a call's arguments. What is not an object is wrapped in one, and so not lost."""
    decoded = json_object(arguments)
    return {"INVALID_JSON": arguments} if decoded is None else decoded


def image_part(url: str, detail: str | None = None) -> Part:
    hint = {"detail": detail} if detail in ("low", "high") else {}
    return {"type": "image_url", "image_url": {"url": url} | hint}


def file_part(data_url: str, name: str | None) -> Part:
    return {"type": "file", "file": {"filename": name or "file", "file_data": data_url}}


def _message(turn: _Turn) -> Message:
    message: Message = {"role": turn.role, "content": chat_content(turn.parts)}
    if turn.reasoning:
        message["reasoning"] = "".join(turn.reasoning)
    if turn.signed:
        message["thinking_blocks"] = to_builtins(turn.signed)
    if turn.calls:
        message["tool_calls"] = turn.calls
    if turn.role == "tool":
        message["tool_call_id"] = turn.call_id
    return message


def _marked_message(turn: _Turn) -> Message:
    message = _message(turn)
    if turn.role == "tool":
        return message | {"cache_control": turn.marks.get(("content", 0))}
    parts = [{"type": "text", "text": p} if isinstance(p, str) else p for p in turn.parts]
    message |= {"content": parts, "tool_calls": list(turn.calls)}
    for (key, place), mark in turn.marks.items():
        message[key][place] = message[key][place] | {"cache_control": mark}
    return message


def chat_content(parts: list[Part]) -> str | list[Any]:
    """Joins neighbouring texts. Content that is all text becomes one string."""
    if len(parts) == 1 and isinstance(parts[0], str):
        return parts[0]
    content: list[Any] = []
    for is_text, run in groupby(parts, lambda part: isinstance(part, str)):
        if is_text:
            content.append({"type": "text", "text": "\n".join(map(str, run))})
        else:
            content += run
    if len(content) == 1 and content[0]["type"] == "text":
        return str(content[0]["text"])
    return content or ""
