"""The chunks of an OpenAI-style stream, as lenient as the servers in use need them to be."""

from collections.abc import Sequence
from typing import Any

from msgspec import Struct

from laneway.adapter import TokenLogprob, Usage


class Function(Struct, gc=False):
    name: str | None = None
    arguments: str | None = None


class ToolCallPiece(Struct, gc=False):
    index: int | None = None
    id: str | None = None
    function: Function | None = None


class ChatDelta(Struct, gc=False):
    content: str | None = None
    refusal: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[ToolCallPiece] | None = None


class _ChatLogprob(Struct, gc=False):
    token: str
    logprob: float | None = None
    bytes: list[int] | None = None
    top_logprobs: "list[_ChatLogprob] | None" = None

    def read(self) -> TokenLogprob:
        others = [other.read() for other in self.top_logprobs or ()]
        return TokenLogprob(self.token, self.logprob, self.bytes, others)


class Logprobs(Struct, gc=False):
    """Log probabilities: in `content` for chat, and in three parallel lists for text."""

    content: list[_ChatLogprob] | None = None
    tokens: list[str] | None = None
    token_logprobs: list[float | None] | None = None
    top_logprobs: list[dict[str, float] | None] | None = None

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
    #: The stop string or token that ended it, as vLLM and as SGLang name that.
    stop_reason: Any = None
    matched_stop: Any = None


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
