"""Turns the decoded chunks of one reply into deltas and a finish. It does no I/O."""

from collections import defaultdict
from typing import Any

from laneway.adapter import BackendError, BadReply, Delta, Extras, Finish, Usage, join_extras
from laneway_backends.wire.chunks import ChatDelta, Choice, Chunk, unknown_fields, usage_extras
from laneway_backends.wire.tool_calls import ToolCallNumbering

MAX_EARLY_DELTAS = 65_536
MAX_REASON_CHARS = 100

# The gateway gives a reply its own of these. `obfuscation` is padding.
_OF_A_REPLY = frozenset(
    {*Chunk.__struct_fields__, "id", "object", "created", "model", "obfuscation"}
)
_OF_A_CHOICE = frozenset(Choice.__struct_fields__)
_OF_PLAIN_TEXT = frozenset({"role", "content"})
_OF_A_MESSAGE = frozenset({*ChatDelta.__struct_fields__, "role"})


class ChoiceReader:
    def __init__(self, choice_count: int, keeps_aborts: bool) -> None:
        """With `keeps_aborts`, `abort` is a finish reason like any other, and not a failure."""
        self.reasons = [""] * choice_count
        #: Whether the last chunk had nothing for its choices that Laneway does not know.
        self.was_plain = False
        self._keeps_aborts = keeps_aborts
        self._usage: Usage | None = None
        self._tool_calls: dict[int, ToolCallNumbering] = defaultdict(ToolCallNumbering)
        # Log probabilities of tokens that a parser holds back must not pass for a first token.
        self._early: list[Delta] | None = []
        #: What came with no output, to go with a choice's next. The reply's go with any choice's.
        self._waiting: dict[int, Extras | None] = {}
        self._of_reply: dict[str, Any] = {}
        self._untold: dict[str, Any] = {}
        self._of_usage: dict[str, Any] = {}
        self.reasoning_key = ""

    @property
    def has_begun(self) -> bool:
        return self._early is None

    def read(self, chunk: Chunk, raw: dict[str, Any], deltas: list[Delta]) -> None:
        """Adds a chunk's output to `deltas`. `raw` is the same chunk as plain JSON."""
        if not _OF_A_REPLY.issuperset(raw):
            for name, value in unknown_fields(raw, _OF_A_REPLY).items():
                if self._of_reply.get(name) != value:
                    self._of_reply[name] = self._untold[name] = value
        if counts := chunk.usage or (chunk.x_groq and chunk.x_groq.usage):
            self._usage = counts.read()
            self._of_usage = usage_extras((raw if chunk.usage else raw["x_groq"])["usage"])
        self.was_plain = True
        for choice, given in zip(chunk.choices or (), raw.get("choices") or (), strict=True):
            index = choice.index or 0
            if not 0 <= index < len(self.reasons):
                raise BackendError("it sent a choice that was not asked for")
            if (text := _only_text(choice, given)) is None:
                self._add(self._delta(choice, given, index), deltas)
            elif text:
                self._add(Delta(text, index=index), deltas)
            if reason := choice.finish_reason:
                if reason == "error":
                    raise BackendError("it aborted the reply")
                if reason == "abort" and not self._keeps_aborts:
                    raise BadReply("it aborted the reply")
                self.reasons[index] = reason[:MAX_REASON_CHARS]

    def last_deltas(self) -> list[Delta]:
        calls = ((index, each.last_pieces()) for index, each in self._tool_calls.items())
        return (self._early or []) + [Delta(tool_calls=p, index=index) for index, p in calls if p]

    def finish(self) -> Finish:
        extras = [self._waiting.get(index) for index in range(len(self.reasons))]
        if self._untold or self._of_usage:
            extras[0] = join_extras([extras[0], Extras(self._untold, usage=self._of_usage)])
        return Finish(self.reasons, self._usage, extras if any(extras) else ())

    def _add(self, delta: Delta, deltas: list[Delta]) -> None:
        extras = delta.extras
        is_output = delta.text or delta.reasoning or delta.tool_calls
        if is_output or (extras and (extras.message or "token_ids" in extras.choice)):
            if self._untold or self._waiting:
                untold, self._untold = Extras(self._untold) if self._untold else None, {}
                delta.extras = join_extras([untold, self._waiting.pop(delta.index, None), extras])
            if self._early is not None:
                deltas += self._early
                self._early = None
            deltas.append(delta)
            return
        if extras:
            delta.extras = None
            self._waiting[delta.index] = join_extras([self._waiting.get(delta.index), extras])
        if delta.logprobs:
            (deltas if self._early is None else self._early).append(delta)
            if len(self._early or ()) > MAX_EARLY_DELTAS:
                raise BackendError("it sent only log probabilities")

    def _delta(self, choice: Choice, raw: dict[str, Any], index: int) -> Delta:
        delta, extras = Delta(index=index), Extras(choice=unknown_fields(raw, _OF_A_CHOICE))
        if choice.logprobs and choice.logprobs.is_of_token_ids:
            extras.choice["logprobs"] = raw["logprobs"]
        elif choice.logprobs:
            delta.logprobs = choice.logprobs.read()
        if (chat := choice.delta or choice.message) is None:
            delta.text = choice.text or ""
        else:
            given = raw["delta" if choice.delta else "message"]
            delta.text, delta.reasoning = chat.text_and_reasoning()
            extras.message = unknown_fields(given, _OF_A_MESSAGE)
            if chat.tool_calls:
                for number, whole_call in enumerate(() if choice.delta else chat.tool_calls):
                    whole_call.index = number
                pieces = map(self._tool_calls[index].read, chat.tool_calls, given["tool_calls"])
                delta.tool_calls = [piece for piece in pieces if piece]
            if chat.reasoning_content and not self.reasoning_key:
                self.reasoning_key = extras.reasoning_key = "reasoning_content"
        if extras.choice or extras.message or extras.reasoning_key:
            delta.extras, self.was_plain = extras, False
        return delta


def _only_text(choice: Choice, raw: dict[str, Any]) -> str | None:
    """Returns the text, which may be empty, of a chat delta that has nothing else."""
    if not choice.delta or choice.logprobs or isinstance(text := choice.delta.content, list):
        return None
    is_plain = _OF_PLAIN_TEXT.issuperset(raw["delta"]) and not unknown_fields(raw, _OF_A_CHOICE)
    return text or "" if is_plain else None
