"""What a streaming caller has been sent, and how to ask another backend for the rest."""

from collections.abc import Sequence

from msgspec.structs import replace

from laneway.core.events import Delta, Usage
from laneway.core.request import Request

# With any other feature, such as a schema or a parameter that Laneway does not know, the engine may
# hold some state that the text alone cannot restore.
_STATELESS_FEATURES = frozenset(
    {"prompt", "images", "audio", "video", "tools", "parallel_tool_calls", "reasoning_effort"}
    | {"temperature", "top_p", "top_k", "min_p", "seed", "logit_bias", "ignore_eos"}
    | {"frequency_penalty", "presence_penalty", "repetition_penalty"}
    | {"stop", "more_than_4_stops", "logprobs", "top_logprobs"}
)


class Transcript:
    __slots__ = ("_has_tool_call", "_request", "has_reasoning", "owed_space", "text", "tokens")

    def __init__(self, request: Request) -> None:
        self._request = request
        self.text = bytearray()
        self.has_reasoning = self._has_tool_call = False
        #: Tokens sent by backends that then failed.
        self.tokens = 0
        #: White space that the caller has, but that the continuing backend was not shown.
        self.owed_space = ""

    def note(self, deltas: Sequence[Delta]) -> None:
        for delta in deltas:
            self.text += delta.text.encode()
            self.has_reasoning |= bool(delta.reasoning)
            self._has_tool_call |= bool(delta.tool_calls)

    def obstacle(self) -> str:
        """Why no other backend could soundly go on with this reply. Empty if one could."""
        request = self._request
        if stateful := sorted(request.features - _STATELESS_FEATURES):
            return f"it uses {stateful[0][:40]!r}"
        if request.messages and request.messages[-1]["role"] == "assistant":
            return "the conversation ends with an assistant's turn"
        if self._has_tool_call:
            return "it has a tool call"
        return "it has reasoning" if self.has_reasoning else ""

    def rest(self) -> Request:
        """Chat templates trim a message's last white space, and a token often begins with it."""
        request, text = self._request, self.text.decode().rstrip()
        left = request.max_tokens and max(1, request.max_tokens - self.tokens)
        if isinstance(request.prompt, str):
            return replace(request, prompt=request.prompt + text, max_tokens=left)
        features = request.features | {"continue"} if text else request.features
        return replace(request, reply_so_far=text, max_tokens=left, features=features)

    def cut(self, tokens: int) -> None:
        """The backend failed after sending `tokens` more."""
        text = self.text.decode()
        self.tokens += tokens
        self.owed_space = text[len(text.rstrip()) :]

    def without_owed_space(self, deltas: Sequence[Delta]) -> Sequence[Delta]:
        kept = []
        for delta in deltas:
            text = delta.text
            while self.owed_space and text:
                if text[0].isspace():
                    text, self.owed_space = text[1:], self.owed_space[1:]
                else:
                    self.owed_space = ""
            if text or delta.reasoning or delta.tool_calls or delta.logprobs:
                kept.append(replace(delta, text=text))
        return kept

    def whole_usage(self, last: Usage | None) -> Usage | None:
        """The last backend counted the earlier tokens as part of its prompt."""
        if last is None or not self.tokens:
            return last
        prompt_tokens = max(1, last.prompt_tokens - self.tokens)
        return Usage(
            prompt_tokens,
            last.completion_tokens + self.tokens,
            min(last.cached_tokens, prompt_tokens),
            last.reasoning_tokens,
        )
