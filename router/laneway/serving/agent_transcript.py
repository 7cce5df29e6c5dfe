"""The transcript of an agent's reply, which survives a crash during reasoning or a tool call."""

import os
import re
from collections.abc import Sequence

from msgspec.structs import replace

from laneway.core.choices import filled_tool_calls, finished_choices
from laneway.core.events import Delta, Finish, Usage
from laneway.core.request import Request
from laneway.serving.transcript import Transcript


class AgentTranscript(Transcript):
    """Holds tool calls back until the reply is whole, so that none is sent in part or twice.

    After a crash in the text, the next backend continues that text. After one before the text or
    after its end, the next backend starts again, and what the caller already has is left out.
    """

    def __init__(self, request: Request) -> None:
        super().__init__(request)
        self._calls: list[Delta] = []
        self._reasoning = bytearray()
        self._text_at_cut = self._reasoning_at_cut = self._earlier_reasoning_tokens = 0
        #: How many bytes of the caller's reasoning this attempt has repeated, until it differs.
        self._repeated: int | None = None
        #: Set once an attempt has failed in a tool call. Later text is then held in `_new_text`.
        self._text_is_whole = False
        self._new_text: list[str] = []

    def pass_on(self, deltas: Sequence[Delta]) -> Sequence[Delta]:
        kept = []
        for delta in deltas:
            if delta.tool_calls:
                self._calls.append(Delta(tool_calls=delta.tool_calls, index=delta.index))
            text, reasoning = delta.text, self._new_reasoning(delta.reasoning)
            self._reasoning += reasoning.encode()
            if self._text_is_whole:
                self._new_text.append(text)
                text = ""
            if text or reasoning or delta.logprobs or delta.extras:
                kept.append(replace(delta, text=text, reasoning=reasoning, tool_calls=()))
        passed = super().pass_on(kept)
        self.edits |= self._text_is_whole or self._repeated is not None
        return passed

    def note_text(self, text: str, is_reasoning: bool) -> None:
        (self._reasoning if is_reasoning else self._text).extend(text.encode())

    def release(self, finish: Finish) -> Sequence[Delta]:
        if self._calls:
            choices = finished_choices(self._calls, self._cut_choices(finish))
            return [replace(c, tool_calls=filled_tool_calls(c)) for c in choices if c.tool_calls]
        # The last attempt chose to answer in words, where the one that failed had called a tool.
        sent, text = self._text.decode(), "".join(self._new_text)
        if text.startswith(sent):
            rest = text[len(sent) :]
        else:
            rest = _after_shared_sentences(sent, text)
            rest = rest if sent[-1:].isspace() or not rest else f"\n\n{rest}"
        return [Delta(rest)] if rest else ()

    def obstacle(self) -> str:
        return "" if self._starts_again() else self._obstacle_in_request()

    def carried(self, tokens: int) -> int:
        return 0 if self._starts_again() else self.tokens + self._text_tokens(tokens)

    def rest(self) -> Request:
        return self._request if self._starts_again() else super().rest()

    def cut(self, tokens: int) -> None:
        if self._starts_again():
            self.tokens = self._earlier_reasoning_tokens = 0
            self.owed_space = "" if self._text.strip() else self._text.decode()
            self._text_is_whole |= bool(self._calls and self._text.strip())
        else:
            self._earlier_reasoning_tokens += tokens - self._text_tokens(tokens)
            super().cut(self._text_tokens(tokens))
        self._calls, self._new_text = [], []
        self._text_at_cut, self._reasoning_at_cut = len(self._text), len(self._reasoning)
        self._repeated, self.edits = 0 if self._reasoning else None, True

    def whole_usage(self, last: Usage | None) -> Usage | None:
        if (usage := super().whole_usage(last)) and (more := self._earlier_reasoning_tokens):
            return replace(
                usage,
                completion_tokens=usage.completion_tokens + more,
                reasoning_tokens=usage.reasoning_tokens + more,
            )
        return usage

    def _starts_again(self) -> bool:
        """Whether the next attempt would be asked for the whole reply."""
        if self._request.choice_count > 1 or "logprobs" in self._request.features:
            return False
        if self._has_other_output:
            return False
        return self._text_is_whole or bool(self._calls) or not self._text.strip()

    def _text_tokens(self, tokens: int) -> int:
        """Returns how many of this attempt's tokens were text, going by their bytes."""
        text = len(self._text) - self._text_at_cut
        return round(tokens * text / max(1, text + len(self._reasoning) - self._reasoning_at_cut))

    def _new_reasoning(self, reasoning: str) -> str:
        """Returns what is new. Reasoning that differs from the caller's is sent from its start."""
        if self._repeated is None or not reasoning:
            return reasoning
        encoded, start = reasoning.encode(), self._repeated
        expected = self._reasoning[start : start + len(encoded)]
        if not encoded.startswith(expected):
            self._repeated = None
            return self._reasoning[:start].decode() + reasoning
        self._repeated = start + len(encoded)
        if self._repeated >= len(self._reasoning):
            self._repeated = None
        return encoded[len(expected) :].decode()


def _after_shared_sentences(sent: str, text: str) -> str:
    sent, text = sent.strip(), text.strip()
    shared = os.path.commonprefix([sent, text])  # noqa: RUF071
    if shared not in (sent, text):
        shared = shared[
            : max((end.end() for end in re.finditer(r"[.!?:]\s|\n", shared)), default=0)
        ]
    return text[len(shared) :].lstrip()
