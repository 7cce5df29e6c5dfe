"""Turns the bytes of a streamed reply into deltas and a finish. It does no I/O."""

from collections.abc import Callable, Sequence
from typing import Any

import msgspec

from laneway.adapter import BackendError, BadReply, Delta, Finish, Receiver
from laneway_backends.wire.choices import ChoiceReader
from laneway_backends.wire.chunk_template import ChunkTemplate, find_template
from laneway_backends.wire.chunks import Chunk
from laneway_backends.wire.connection import Reader, ReadState
from laneway_backends.wire.failures import StatusOverride, http_failure, stream_failure
from laneway_backends.wire.rate_limits import LimitHeader, read_rate_limits
from laneway_backends.wire.sse import EventParser

MAX_WHOLE_BYTES = 128 << 20
# Some servers put a time or random padding in their events, so that no template lasts.
MAX_TEMPLATES = 32
# From this size, parsing only a read's ends saves more than passing it on in three parts costs.
LONG_READ_BYTES = 8 << 10

_decode_object = msgspec.json.Decoder(dict[str, Any]).decode
_decode_string = msgspec.json.Decoder(str).decode


class EventReader(Reader):
    """The base of readers for a reply that is server-sent events, one JSON document or an error."""

    def __init__(
        self,
        receiver: Receiver,
        limit_headers: Sequence[LimitHeader],
        status_overrides: Sequence[StatusOverride],
    ) -> None:
        self._receiver, self._events = receiver, EventParser()
        self._limit_headers, self._status_overrides = limit_headers, status_overrides
        self._status = 200
        self._headers: dict[str, str] = {}
        #: The body so far, if it is not a stream of events.
        self._unstreamed: bytearray | None = None

    def can_pause(self, pause: Callable[[bool], None]) -> None:
        self._receiver.can_pause(pause)

    def head(self, status: int, headers: dict[str, str]) -> None:
        self._status, self._headers = status, headers
        if self._limit_headers and (limits := read_rate_limits(headers, self._limit_headers)):
            self._receiver.rate_limits(limits)
        if status != 200 or headers.get("content-type", "").startswith("application/json"):
            self._unstreamed = bytearray()
            if status == 200:
                self._receiver.not_streamed()

    def _as_events(self, body: bytearray) -> list[tuple[bytes, bytes]]:
        """Returns a whole body as one event, or raises the error that its status means."""
        if self._status != 200:
            raise http_failure(self._status, self._headers, bytes(body), self._status_overrides)
        return [(b"", bytes(body))]


def extend_body(body: bytearray, data: bytes) -> None:
    body += data
    if len(body) > MAX_WHOLE_BYTES:
        raise BadReply(f"its reply is over {MAX_WHOLE_BYTES >> 20} MiB")


class ReplyReader(EventReader):
    """Reads one reply. It is complete once every choice has finished, with or without `[DONE]`."""

    def __init__(
        self,
        receiver: Receiver,
        choice_count: int,
        limit_headers: Sequence[LimitHeader] = (),
        status_overrides: Sequence[StatusOverride] = (),
        keeps_aborts: bool = False,
        forces_tool: bool = False,
    ) -> None:
        super().__init__(receiver, limit_headers, status_overrides)
        #: Whether the reply had `extra_content`, which is where Gemini puts a thought signature.
        self.is_signed = False
        self._choices = ChoiceReader(choice_count, keeps_aborts, forces_tool)
        #: Set only after the first token, and while no event is half read.
        self._template: ChunkTemplate | None = None
        self._last_template: ChunkTemplate | None = None
        self._templates_left = MAX_TEMPLATES

    @property
    def whole(self) -> bool:
        return all(self._choices.reasons)

    @property
    def has_begun(self) -> bool:
        return self._choices.has_begun

    @property
    def reasoning_key(self) -> str:
        return self._choices.reasoning_key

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
            self._read_events(self._as_events(self._unstreamed))
            self._choices.end_whole()
        if not self.whole:
            if any(self._choices.reasons):  # It ignored `n`, which says nothing of its health.
                raise BadReply("it sent fewer choices than were asked for")
            raise BackendError("its reply ended with no finish reason")
        if last := self._choices.last_deltas():
            self._receiver.deltas(last)
        return self._choices.finish()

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
            extend_body(self._unstreamed, data)
            return None
        begun, events = self._choices.has_begun, self._events.feed(data)
        if self._read_events(events):
            return ReadState.DONE
        self._template = None
        if self.whole:
            return ReadState.AWAITING_USAGE
        is_plain = begun and events and self._choices.was_plain
        if is_plain and self._templates_left and self._events.is_between_events:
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
            else:
                self._receiver.still_working()

    def _read_event(self, name: bytes, payload: bytes, deltas: list[Delta]) -> None:
        if name == b"error":
            raise stream_failure(_lenient_json(payload), self._status_overrides)
        if not payload or name not in (b"", b"message"):
            return
        try:
            chunk = msgspec.convert(raw := _decode_object(payload), Chunk, strict=False)
        except (ValueError, RecursionError) as error:
            raise BackendError("it sent a malformed chunk", detail=str(error)) from None
        if chunk.error:
            raise stream_failure(_lenient_json(payload), self._status_overrides)
        if (groq := chunk.x_groq) and groq.error:
            raise stream_failure({"error": groq.error}, self._status_overrides)
        self.is_signed = self.is_signed or b'"extra_content":' in payload
        self._choices.read(chunk, raw, deltas)


def _lenient_json(payload: bytes) -> Any:
    try:
        return msgspec.json.decode(payload)
    except (ValueError, RecursionError):
        return payload.decode(errors="replace")
