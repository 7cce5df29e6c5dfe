"""The chunks of an OpenAI-style stream, as lenient as the servers in use need them to be."""

from typing import Any

import msgspec
from msgspec import Struct

from laneway_backends.wire.logprobs import Entry, Logprobs


class Function(Struct, gc=False):
    name: str | None = None
    #: Some servers send the object itself.
    arguments: str | dict[str, Any] | None = None

    def arguments_text(self) -> str:
        given = self.arguments
        return msgspec.json.encode(given).decode() if isinstance(given, dict) else given or ""


class ToolCallPiece(Struct, gc=False):
    index: int | None = None
    given_id: str | int | None = msgspec.field(default=None, name="id")
    function: Function | None = None

    @property
    def id(self) -> str:
        return "" if self.given_id is None else str(self.given_id)


class _Part(Struct, gc=False):
    text: str | None = None
    thinking: "str | list[_Part] | None" = None


def _text_of(content: str | list[_Part] | None) -> str:
    return "".join(p.text or "" for p in content) if isinstance(content, list) else content or ""


class ChatDelta(Struct, gc=False):
    content: str | list[_Part] | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[ToolCallPiece] | None = None

    def text_and_reasoning(self) -> tuple[str, str]:
        reasoning = self.reasoning or self.reasoning_content
        if not isinstance(parts := self.content, list):
            return parts or "", reasoning or ""
        return _text_of(parts), reasoning or "".join(_text_of(part.thinking) for part in parts)


class Choice(Struct, gc=False):
    index: int | None = None
    delta: ChatDelta | None = None
    message: ChatDelta | None = None
    text: str | None = None
    #: Some servers send chat's list bare, and Together streams a number for its one token.
    logprobs: Logprobs | list[Entry] | float | None = None
    finish_reason: str | None = None


class _GroqExtension(Struct, gc=False):
    usage: Any = None
    error: Any = None


class Chunk(Struct, gc=False):
    choices: list[Choice] | None = None
    usage: Any = None
    error: Any = None
    x_groq: _GroqExtension | None = None


def unknown_fields(raw: dict[str, Any], known: frozenset[str]) -> dict[str, Any]:
    """Returns the fields that are not `known`, less those that are null or empty."""
    if known.issuperset(raw):
        return {}
    return {k: v for k, v in raw.items() if k not in known and v not in (None, "", [], {})}
