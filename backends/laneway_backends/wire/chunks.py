"""The chunks of an OpenAI-style stream, as lenient as the servers in use need them to be."""

from collections.abc import Sequence
from typing import Any

import msgspec
from msgspec import Struct

from laneway.adapter import Extras, TokenLogprob, Usage


class Function(Struct, gc=False):
    name: str | None = None
    #: Some servers send the object itself.
    arguments: str | dict[str, Any] | None = None

    def arguments_text(self) -> str:
        given = self.arguments
        return msgspec.json.encode(given).decode() if isinstance(given, dict) else given or ""


class ToolCallPiece(Struct, gc=False):
    index: int | None = None
    id: str | None = None
    function: Function | None = None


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


class _ChatLogprob(Struct, gc=False):
    token: str | None = None
    logprob: float | None = None
    bytes: list[int] | None = None
    top_logprobs: "list[_ChatLogprob] | None" = None

    def read(self) -> TokenLogprob:
        others = [other.read() for other in self.top_logprobs or ()]
        return TokenLogprob(self.token or "", self.logprob, self.bytes, others)


class Logprobs(Struct, gc=False):
    """Log probabilities: in `content` for chat, and in three parallel lists for text."""

    content: list[_ChatLogprob] | None = None
    tokens: list[str] | None = None
    token_logprobs: list[float | None] | None = None
    top_logprobs: list[dict[str, float] | None] | None = None

    @property
    def is_of_token_ids(self) -> bool:
        return bool(self.content and self.content[0].token is None)

    def read(self) -> Sequence[TokenLogprob]:
        if not self.tokens:
            return [entry.read() for entry in self.content or ()]
        tops = self.top_logprobs or [None] * len(self.tokens)
        return [
            TokenLogprob(
                token, logprob, None, [TokenLogprob(*pair) for pair in (top or {}).items()]
            )
            for token, logprob, top in zip(
                self.tokens, self.token_logprobs or (), tops, strict=False
            )
        ]


class Choice(Struct, gc=False):
    index: int | None = None
    delta: ChatDelta | None = None
    message: ChatDelta | None = None
    text: str | None = None
    logprobs: Logprobs | None = None
    finish_reason: str | None = None


class _TokenDetails(Struct, gc=False):
    cached_tokens: int | None = None
    reasoning_tokens: int | None = None


class TokenCounts(Struct, gc=False):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: _TokenDetails | None = None
    completion_tokens_details: _TokenDetails | None = None

    def read(self) -> Usage:
        prompt, completion = self.prompt_tokens_details, self.completion_tokens_details
        return Usage(
            max(0, self.prompt_tokens or 0),
            max(0, self.completion_tokens or 0),
            (prompt.cached_tokens or 0) if prompt else 0,
            (completion.reasoning_tokens or 0) if completion else 0,
        )


class _GroqExtension(Struct, gc=False):
    usage: TokenCounts | None = None
    error: Any = None


class Chunk(Struct, gc=False):
    choices: list[Choice] | None = None
    usage: TokenCounts | None = None
    error: Any = None
    x_groq: _GroqExtension | None = None


_TOTALS = frozenset({"prompt_tokens", "completion_tokens", "total_tokens"})
_COUNTS = _TOTALS.union(TokenCounts.__struct_fields__)
_DETAILS = frozenset(_TokenDetails.__struct_fields__)


def unknown_fields(raw: dict[str, Any], known: frozenset[str]) -> dict[str, Any]:
    """Returns the fields that are not `known`, less those that are null or empty."""
    if known.issuperset(raw):
        return {}
    return {k: v for k, v in raw.items() if k not in known and v not in (None, "", [], {})}


def usage_extras(raw: dict[str, Any]) -> dict[str, Any]:
    if _TOTALS.issuperset(raw):
        return {}
    extras = unknown_fields(raw, _COUNTS)
    for name in ("prompt_tokens_details", "completion_tokens_details"):
        if others := unknown_fields(raw.get(name) or {}, _DETAILS):
            extras[name] = others
    return extras


def extras_of_whole(content: bytes | bytearray, payload: str) -> Extras | None:
    """Returns the unknown fields of a reply, without parsing its `payload` field again."""
    known = {"id", "object", "model", "created", payload}
    fields = msgspec.json.decode(content, type=dict[str, msgspec.Raw])
    others = {k: msgspec.json.decode(v) for k, v in fields.items() if k not in known}
    usage = usage_extras(others.pop("usage", None) or {})
    return Extras(unknown_fields(others, frozenset()), usage=usage) if others or usage else None
