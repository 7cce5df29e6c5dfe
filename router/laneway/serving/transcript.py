"""Records what a streaming caller has been sent, so that another backend can continue the reply."""

from collections.abc import Sequence

from msgspec.structs import replace

from laneway.core.choices import cut_choices
from laneway.core.events import Delta, Finish, ToolCall, Usage
from laneway.core.parameters import KNOWN_PARAMETERS
from laneway.core.request import SHAPE_FEATURES, Request

# With any other feature, such as a schema or a parameter that Laneway does not know, the engine may
# hold some state that the text alone cannot restore.
_STATELESS_FEATURES = frozenset(
    {"prompt", "images", "audio", "video", "tools", "parallel_tool_calls", "reasoning_effort"}
    | {"temperature", "top_p", "top_k", "min_p", "seed", "logit_bias", "ignore_eos"}
    | {"frequency_penalty", "presence_penalty", "repetition_penalty"}
    | {"stop", "more_than_4_stops", "logprobs", "top_logprobs", "continue"}
)


class Transcript:
    #: The tokens that failed backends sent, which the current backend received as prompt.
    tokens = 0
    #: White space that the caller has, but that the continuing backend was not shown.
    owed_space = ""
    #: Whether `pass_on` may change plain text. If not, the relay calls the cheaper `note_text`.
    edits = False
    _has_reasoning = _has_tool_call = _has_other_output = False

    def __init__(self, request: Request) -> None:
        self._request = request
        self._text = bytearray()
        #: By choice, the pieces that may complete its latest tool call, which are not yet sent.
        self._closing: dict[int, list[ToolCall]] = {}

    def pass_on(self, deltas: Sequence[Delta]) -> Sequence[Delta]:
        """Records a backend's output, and returns the part of it to send to the caller."""
        if self.owed_space:
            deltas = self._without_owed_space(deltas)
            self.edits = bool(self.owed_space)
        for delta in deltas:
            self._text += delta.text.encode()
            if delta.reasoning:
                self._has_reasoning = True
            if delta.tool_calls:
                self._has_tool_call = True
            if (extras := delta.extras) and (
                "audio" in extras.message
                or "refusal" in extras.message
                or "token_ids" in extras.choice
            ):
                self._has_other_output = True
        return self._holding_closing_pieces(deltas) if self._has_tool_call else deltas

    def note_text(self, text: str, is_reasoning: bool) -> None:
        if is_reasoning:
            self._has_reasoning = True
        else:
            self._text += text.encode()

    def release(self, finish: Finish) -> Sequence[Delta]:
        """Returns what was held back until the reply had finished."""
        if not self._closing:
            return ()
        cut = self._cut_choices(finish)
        return [
            Delta(tool_calls=pieces, index=index)
            for index, pieces in self._closing.items()
            if pieces and not cut[index]
        ]

    def obstacle(self) -> str:
        """Returns why another backend cannot continue this reply, or an empty string if one can."""
        if obstacle := self._obstacle_in_request():
            return obstacle
        if self._has_tool_call:
            return "it has a tool call"
        return "it has reasoning" if self._has_reasoning else ""

    def carried(self, tokens: int) -> int:
        """Returns the reply tokens that `rest` would put in the prompt, after `tokens` more."""
        return self.tokens + tokens

    def rest(self) -> Request:
        """Returns the request for the rest of the reply.

        White space at the end is left out: chat templates trim it, and tokens begin with it.
        """
        request, text = self._request, self._text.decode().rstrip()
        left = request.max_tokens and max(1, request.max_tokens - self.tokens)
        if isinstance(request.prompt, str):
            return replace(request, prompt=request.prompt + text, max_tokens=left)
        features = request.features | {"continue"} if text else request.features
        so_far = request.reply_so_far + text
        return replace(request, reply_so_far=so_far, max_tokens=left, features=features)

    def cut(self, tokens: int) -> None:
        """Notes that the backend failed after sending `tokens` more."""
        text = self._text.decode()
        self.tokens += tokens
        self.owed_space = text[len(text.rstrip()) :]
        self.edits = bool(self.owed_space)

    def whole_usage(self, last: Usage | None) -> Usage | None:
        """Returns the usage of the whole reply, whose start the last backend counted as prompt."""
        if last is None or not self.tokens:
            return last
        prompt_tokens = max(1, last.prompt_tokens - self.tokens)
        return replace(
            last,
            prompt_tokens=prompt_tokens,
            completion_tokens=last.completion_tokens + self.tokens,
            cached_tokens=(cached := min(last.cached_tokens, prompt_tokens)),
            cache_write_tokens=(written := min(last.cache_write_tokens, prompt_tokens - cached)),
            cache_write_1h_tokens=min(last.cache_write_1h_tokens, written),
        )

    def _cut_choices(self, finish: Finish) -> list[bool]:
        return cut_choices(finish, self._request.parameters.get("stop", ()))

    def _obstacle_in_request(self) -> str:
        request = self._request
        if self._has_other_output:
            return "it has token ids, audio or a refusal"
        if stateful := sorted(request.features - _STATELESS_FEATURES):
            # This goes to the log, and a caller may name a parameter anything.
            known = [name for name in stateful if name in KNOWN_PARAMETERS | SHAPE_FEATURES]
            return f"it uses {known[0]!r}" if known else "it uses an engine-specific parameter"
        if request.messages and request.messages[-1]["role"] == "assistant":
            return "the conversation ends with an assistant's turn"
        return ""

    def _holding_closing_pieces(self, deltas: Sequence[Delta]) -> Sequence[Delta]:
        """Holds back a piece that may close a tool call's JSON, until more of the calls arrive.

        Engines close the JSON of a truncated call. Without the closing piece, no client can run the
        call by mistake.
        """
        kept = []
        for delta in deltas:
            held, passed = self._closing.setdefault(delta.index, []), []
            for piece in delta.tool_calls:
                text = piece.arguments.rstrip()
                if held and piece.index < held[0].index:
                    passed.append(piece)
                    continue
                if held and (text or piece.index > held[0].index):
                    passed += held
                    held.clear()
                (held if held or text.endswith("}") else passed).append(piece)
            if passed or delta.text or delta.reasoning or delta.logprobs or delta.extras:
                kept.append(replace(delta, tool_calls=passed))
        return kept

    def _without_owed_space(self, deltas: Sequence[Delta]) -> Sequence[Delta]:
        kept = []
        for delta in deltas:
            text = delta.text
            while self.owed_space and text:
                if text[0].isspace():
                    text, self.owed_space = text[1:], self.owed_space[1:]
                else:
                    self.owed_space = ""
            if text or delta.reasoning or delta.tool_calls or delta.logprobs or delta.extras:
                kept.append(replace(delta, text=text))
        return kept
