"""Turns the bytes of a streamed reply into deltas and a finish. It does no I/O."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import msgspec

from laneway.adapter import BackendError, Delta, Finish, Receiver, Usage
from laneway_backends.wire.chunk_template import ChunkTemplate, find_template
from laneway_backends.wire.chunks import Choice, Chunk
from laneway_backends.wire.connection import Reader, ReadState
from laneway_backends.wire.failures import StatusOverride, http_failure, stream_failure
from laneway_backends.wire.rate_limits import LimitHeader, read_rate_limits
from laneway_backends.wire.sse import MAX_EVENT_BYTES, EventParser
from laneway_backends.wire.tool_calls import ToolCallNumbering

# Some servers put a time or random padding in their events, so that no template lasts.
MAX_TEMPLATES = 32
MAX_EARLY_DELTAS = 65_536
# From this size, parsing only a read's ends saves more than passing it on in three parts costs.
LONG_READ_BYTES = 8 << 10
MAX_REASON_CHARS = 100

_decode_chunk = msgspec.json.Decoder(Chunk).decode
_decode_string = msgspec.json.Decoder(str).decode


class ReplyReader(Reader):
    """Reads one reply. It is whole once every choice has finished; `[DONE]` proves nothing."""

    def __init__(
        self,
        receiver: Receiver,
        choice_count: int,
        limit_headers: Sequence[LimitHeader] = (),
        status_overrides: Sequence[StatusOverride] = (),
    ) -> None:
        self._limit_headers = limit_headers
        self._status_overrides = status_overrides
        self._receiver = receiver
        self._events = EventParser()
        self._reasons = [""] * choice_count
        self._stop_sequence = ""
        self._usage: Usage | None = None
        self._tool_calls: dict[int, ToolCallNumbering] = defaultdict(ToolCallNumbering)
        self._status = 200
        self._headers: dict[str, str] = {}
        self._unstreamed: bytearray | None = None
        # Log probabilities of tokens that a parser holds back must not pass for a first token.
        self._early: list[Delta] | None = []
        #: Set only after the first token, and while no event is half read.
        self._template: ChunkTemplate | None = None
        self._last_template: ChunkTemplate | None = None
        self._templates_left = MAX_TEMPLATES

    @property
    def whole(self) -> bool:
        return all(self._reasons)

    def can_pause(self, pause: Callable[[bool], None]) -> None:
        # A receiver that was written before this method was may not have it.
        getattr(self._receiver, "can_pause", lambda _: None)(pause)

    def head(self, status: int, headers: dict[str, str]) -> None:
        self._status, self._headers = status, headers
        if limits := read_rate_limits(headers, self._limit_headers):
            self._receiver.rate_limits(limits)
        if status != 200 or headers.get("content-type", "").startswith("application/json"):
            self._unstreamed = bytearray()
            if status == 200:
                self._receiver.not_streamed()

    def body(self, data: bytes) -> ReadState | None:
        if self._template:
            start, end, string, separator, is_reasoning = self._template
            if data.startswith(start) and data.endswith(end):
                parts = data[string].split(separator)
                try:
                    text = _decode_string(b"".join(parts))
                except ValueError:
                    return self._parse(data)
                if text:
                    self._receiver.text(text, len(parts), is_reasoning)
                return None
        return self._parse(data) if len(data) < LONG_READ_BYTES else self._read_long(data)

    def finish(self) -> Finish:
        if self._unstreamed is not None:
            if self._status != 200:
                body = bytes(self._unstreamed)
                raise http_failure(self._status, self._headers, body, self._status_overrides)
            self._read_events([(b"", bytes(self._unstreamed))])
        if not self.whole:
            raise BackendError("its reply ended with no finish reason")
        if self._early:
            self._receiver.deltas(self._early)
        return Finish(self._reasons, self._usage, self._stop_sequence)

    def _read_long(self, data: bytes) -> ReadState | None:
        """Parses only the ends of a long read, and takes the events between by template.

        A gateway that is behind gets such reads. Parsing them whole would put it further behind.
        """
        first, last = data.find(b"\n\n") + 2, data.rfind(b"\n\n") + 2
        if first == last:
            return self._parse(data)
        if self._parse(data[:first]) is ReadState.DONE:
            return ReadState.DONE
        whole_events, template = data[first:last], self._template
        fits = (
            template
            and whole_events.startswith(template.start)
            and whole_events.endswith(template.end)
        )
        state = self.body(whole_events) if fits else self._parse(whole_events)
        if state is ReadState.DONE or last == len(data):
            return state
        return self._parse(data[last:])

    def _parse(self, data: bytes) -> ReadState | None:
        if self._unstreamed is not None:
            self._unstreamed += data
            return ReadState.DONE if len(self._unstreamed) > MAX_EVENT_BYTES else None
        begun, events = self._early is None, self._events.feed(data)
        if self._read_events(events):
            return ReadState.DONE
        self._template = None
        if self.whole:
            return ReadState.AWAITING_USAGE
        if begun and events and self._templates_left and self._events.is_between_events:
            self._template = find_template(events[-1][1])
            if not self._template or self._template != self._last_template:
                self._templates_left -= 1
            self._last_template = self._template
        return None

    def _read_events(self, events: list[tuple[bytes, bytes]]) -> bool:
        deltas: list[Delta] = []
        try:
            for name, payload in events:
                if payload == b"[DONE]":
                    return True
                self._read_event(name, payload, deltas)
            return False
        finally:
            if deltas:  # Even those that came in the same read as an error.
                self._receiver.deltas(deltas)

    def _read_event(self, name: bytes, payload: bytes, deltas: list[Delta]) -> None:
        if name == b"error":
            raise stream_failure(_lenient_json(payload), self._status_overrides)
        if not payload or name not in (b"", b"message"):
            return
        try:
            chunk = _decode_chunk(payload)
        except (ValueError, RecursionError) as error:
            raise BackendError("it sent a malformed chunk", detail=str(error)) from None
        if chunk.error:
            raise stream_failure(_lenient_json(payload), self._status_overrides)
        if (groq := chunk.x_groq) and groq.error:
            raise stream_failure({"error": groq.error}, self._status_overrides)
        if counts := chunk.usage or (groq and groq.usage):
            self._usage = counts.read()
        for choice in chunk.choices or ():
            index = choice.index or 0
            if not 0 <= index < len(self._reasons):
                raise BackendError("it sent a choice that was not asked for")
            delta = self._delta(choice, index)
            if delta.text or delta.reasoning or delta.tool_calls:
                if self._early is not None:
                    deltas += self._early
                    self._early = None
                deltas.append(delta)
            elif delta.logprobs:
                (deltas if self._early is None else self._early).append(delta)
                if len(self._early or ()) > MAX_EARLY_DELTAS:
                    raise BackendError("it sent only log probabilities")
            if reason := choice.finish_reason:
                if reason in ("abort", "error"):
                    raise BackendError("it aborted the reply")
                self._reasons[index] = reason[:MAX_REASON_CHARS]
                if not index and isinstance(stop := choice.stop_reason or choice.matched_stop, str):
                    self._stop_sequence = stop

    def _delta(self, choice: Choice, index: int) -> Delta:
        logprobs = choice.logprobs.read() if choice.logprobs else ()
        if (chat := choice.delta or choice.message) is None:
            return Delta(choice.text or "", "", (), logprobs, index)
        return Delta(
            chat.content or chat.refusal or "",
            chat.reasoning or chat.reasoning_content or "",
            list(map(self._tool_calls[index].read, chat.tool_calls)) if chat.tool_calls else (),
            logprobs,
            index,
        )


def _lenient_json(payload: bytes) -> Any:
    try:
        return msgspec.json.decode(payload)
    except (ValueError, RecursionError):
        return payload.decode(errors="replace")
