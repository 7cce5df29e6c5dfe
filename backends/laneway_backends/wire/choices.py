"""Turns the decoded chunks of one reply into deltas and a finish. It does no I/O."""

from collections import defaultdict
from typing import Any

from laneway.adapter import BackendError, Delta, Extras, Finish, join_extras
from laneway_backends.wire.chunks import ChatDelta, Choice, Chunk, unknown_fields
from laneway_backends.wire.finish_reasons import MAX_REASON_CHARS, read_finish_reason
from laneway_backends.wire.logprobs import Entry, Logprobs
from laneway_backends.wire.tool_calls import ToolCallNumbering
from laneway_backends.wire.usage import UsageReader

MAX_EARLY_DELTAS = 65_536

# The gateway gives a reply its own of these. `obfuscation` is padding.
_OF_A_REPLY = frozenset(
    {*Chunk.__struct_fields__, "id", "object", "created", "model", "obfuscation"}
)
_OF_A_CHOICE = frozenset(Choice.__struct_fields__)
_OF_PLAIN_TEXT = frozenset({"role", "content"})
_OF_A_MESSAGE = frozenset({*ChatDelta.__struct_fields__, "role"})


class ChoiceReader:
    def __init__(self, choice_count: int, keeps_aborts: bool, forces_tool: bool) -> None:
        """With `keeps_aborts`, `abort` is a finish reason like any other, and not a failure.

        With `forces_tool`, a call may end with `stop`, as OpenAI ends one that was forced by name.
        """
        self.reasons = [""] * choice_count
        #: Whether the last chunk had nothing for its choices that Laneway does not know.
        self.was_plain = False
        self._keeps_aborts = keeps_aborts
        self._forces_tool = forces_tool
        self._usage = UsageReader()
        self._tool_calls: dict[int, ToolCallNumbering] = defaultdict(ToolCallNumbering)
        # Log probabilities of tokens that a parser holds back must not pass for a first token.
        self._early: list[Delta] | None = []
        #: What came with no output, to go with a choice's next. The reply's go with any choice's.
        self._waiting: dict[int, Extras | None] = {}
        self._of_reply: dict[str, Any] = {}
        self._untold: dict[str, Any] = {}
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
            if "timings" in raw:
                self._usage.read_timings(raw["timings"])
        if usage := chunk.usage or (chunk.x_groq and chunk.x_groq.usage):
            self._usage.read(usage)
        self.was_plain = True
        for choice, given in zip(chunk.choices or (), raw.get("choices") or (), strict=True):
            index = choice.index or 0
            if not 0 <= index < len(self.reasons):
                raise BackendError("it sent a choice that was not asked for")
            if (text := _only_text(choice, given)) is None:
                self._add(self._delta(choice, given, index), deltas)
                self._usage.read_choice(index, given.get("usage"))
            elif text:
                self._add(Delta(text, index=index), deltas)
            if choice.finish_reason:
                self._end(index, choice.finish_reason)

    def end_whole(self) -> None:
        """Ends a reply that came as one document, which is whole even with no finish reason."""
        if self.has_begun and self.reasons == [""]:
            self.reasons = ["stop"]

    def last_deltas(self) -> list[Delta]:
        if not self._tool_calls:
            return self._early or []
        calls = ((index, each.last_pieces()) for index, each in self._tool_calls.items())
        return (self._early or []) + [Delta(tool_calls=p, index=index) for index, p in calls if p]

    def finish(self) -> Finish:
        extras = list(map(self._waiting.get, range(len(self.reasons))))
        if self._untold or self._usage.extras:
            extras[0] = join_extras([extras[0], Extras(self._untold, usage=self._usage.extras)])
        reasons = list(self.reasons)
        for index in () if self._forces_tool else self._tool_calls:
            reasons[index] = "tool_calls" if reasons[index] == "stop" else reasons[index]
        return Finish(reasons, self._usage.of_generation(), extras if any(extras) else ())

    def _end(self, index: int, given: str) -> None:
        """Notes a choice's finish reason. A later one hides neither a call nor a cut."""
        is_kept = given in ("stop", "length") or (given == "abort" and self._keeps_aborts)
        reason = given if is_kept else read_finish_reason(given, self.has_begun)
        earlier = self.reasons[index]
        if not reason or (earlier and reason == "stop") or earlier in ("length", "content_filter"):
            return
        if reason != given:
            native = Extras(choice={"native_finish_reason": given[:MAX_REASON_CHARS]})
            self._waiting[index] = join_extras([native, self._waiting.get(index)])
        self.reasons[index] = reason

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
        logprobs = choice.logprobs
        if isinstance(logprobs, float):
            delta.logprobs = [Entry(delta.text, logprobs).read()] if delta.text else ()
        elif logprobs:
            logprobs = Logprobs(logprobs) if isinstance(logprobs, list) else logprobs
            if logprobs.is_of_token_ids:
                extras.choice["logprobs"] = raw["logprobs"]
            else:
                delta.logprobs = logprobs.read()
        if extras.choice or extras.message or extras.reasoning_key:
            delta.extras, self.was_plain = extras, False
        return delta


def _only_text(choice: Choice, raw: dict[str, Any]) -> str | None:
    """Returns the text, which may be empty, of a chat delta that has nothing else."""
    if not choice.delta or choice.logprobs or isinstance(text := choice.delta.content, list):
        return None
    is_plain = _OF_PLAIN_TEXT.issuperset(raw["delta"]) and not unknown_fields(raw, _OF_A_CHOICE)
    return text or "" if is_plain else None
