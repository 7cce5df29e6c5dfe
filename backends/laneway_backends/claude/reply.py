"""Turns the bytes of a reply of the Messages API into deltas and a finish."""

from collections.abc import Sequence
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import asdict

from laneway.adapter import BackendError, BadReply, Delta, Extras, Finish, Receiver, ToolCall, Usage
from laneway_backends.wire.connection import ReadState
from laneway_backends.wire.failures import StatusOverride, stream_failure
from laneway_backends.wire.finish_reasons import MAX_REASON_CHARS, read_finish_reason
from laneway_backends.wire.rate_limits import LimitHeader
from laneway_backends.wire.reply import EventReader, extend_body
from laneway_backends.wire.sse import MAX_EVENT_BYTES
from laneway_backends.wire.tool_calls import MAX_CALLS

# An error within a stream has only a type.
_STATUSES = {
    "invalid_request_error": 400,
    "authentication_error": 401,
    "billing_error": 402,
    "permission_error": 403,
    "rate_limit_error": 429,
    "overloaded_error": 529,
}
_USUAL_REASONS = ("end_turn", "max_tokens", "stop_sequence", "tool_use")

_Count = Annotated[int, Meta(ge=0, le=100_000_000)] | None


class _Written(Struct):
    ephemeral_1h_input_tokens: _Count = None


class _Output(Struct):
    thinking_tokens: _Count = None


class _Usage(Struct):
    input_tokens: _Count = None
    output_tokens: _Count = None
    cache_read_input_tokens: _Count = None
    cache_creation_input_tokens: _Count = None
    cache_creation: _Written | None = None
    output_tokens_details: _Output | None = None


class _Piece(Struct, gc=False):
    """A content block, more of one, or the end of the message."""

    type: str = ""
    text: str | None = None
    thinking: str | None = None
    signature: str | None = None
    data: str | None = None
    id: str = ""
    name: str = ""
    input: Any = None
    partial_json: str | None = None
    stop_reason: str | None = None
    stop_sequence: str | None = None


class _Event(_Piece):
    """An event, or a whole message."""

    message: "_Event | None" = None
    content: list[_Piece] | None = None
    content_block: _Piece | None = None
    delta: _Piece | None = None
    usage: _Usage | None = None
    error: dict[str, Any] | None = None


_decode_event = msgspec.json.Decoder(_Event).decode


class MessageReader(EventReader):
    """Reads one reply, whose blocks come one at a time. It is whole once it has a stop reason.

    A thinking block's text is passed on as reasoning. At its end the whole block follows, with its
    signature, in the `thinking_blocks` of the message's extras.
    """

    def __init__(
        self,
        receiver: Receiver,
        limit_headers: Sequence[LimitHeader] = (),
        status_overrides: Sequence[StatusOverride] = (),
    ) -> None:
        super().__init__(receiver, limit_headers, status_overrides)
        self._counts: dict[str, Any] = {}
        self._ending: _Piece | None = None
        self.has_begun = False
        # The open block, with its thinking and its signature so far, or whether it has arguments.
        self._block = _Piece()
        self._thinking: list[str] = []
        self._signature, self._has_arguments = "", False
        self._calls = self._signed = 0
        #: The signed blocks since the last call. None until there has been text or a call.
        self._signed_since: int | None = None

    @property
    def whole(self) -> bool:
        return bool(self._ending)

    def body(self, data: bytes) -> ReadState | None:
        if self._unstreamed is None:
            return self._read_events(self._events.feed(data))
        extend_body(self._unstreamed, data)
        return None

    def finish(self) -> Finish:
        if self._unstreamed is not None:
            self._read_events(self._as_events(self._unstreamed))
        given = self._ending.stop_reason or "" if self._ending else ""
        if not (self._ending and (reason := read_finish_reason(given, self.has_begun))):
            raise BackendError("its reply ended with no finish reason")
        told = {} if given in _USUAL_REASONS else {"native_finish_reason": given[:MAX_REASON_CHARS]}
        if self._ending.stop_sequence:
            told["stop_reason"] = self._ending.stop_sequence  # Where vLLM tells it.
        return Finish([reason], self._usage(), [Extras(choice=told)] if told else ())

    def _read_events(self, events: list[tuple[bytes, bytes]]) -> ReadState | None:
        deltas: list[Delta] = []
        try:
            for _, payload in events:
                if payload and self._read_event(payload, deltas):
                    return ReadState.DONE
            return ReadState.AWAITING_USAGE if self._ending else None
        finally:  # Even those that came in the same read as an error.
            self._pass_on(deltas)

    def _pass_on(self, deltas: list[Delta]) -> None:
        if not deltas:
            self._receiver.still_working()
            return
        self.has_begun, first = True, deltas[0]
        if len(deltas) == 1 and (text := first.text or first.reasoning):
            self._receiver.text(text, 1, not first.text)
        else:
            self._receiver.deltas(deltas)

    def _read_event(self, payload: bytes, deltas: list[Delta]) -> bool:
        """Returns whether it was the last. Types that are not known are skipped."""
        try:
            event = _decode_event(payload)
        except (ValueError, RecursionError) as error:
            raise BackendError("it sent a malformed event", detail=str(error)) from None
        if event.type == "content_block_delta" and event.delta:
            self._add(event.delta, deltas)
        elif event.type == "content_block_start" and event.content_block:
            self._open(event.content_block, deltas)
        elif event.type == "content_block_stop":
            self._close(deltas)
        elif event.type == "message_start" and event.message:
            self._count(event.message.usage)
            if usage := self._usage():
                self._receiver.prompt_counted(usage)
        elif event.type in ("message_delta", "message"):
            for block in event.content or ():
                self._open(block, deltas)
                self._close(deltas)
            self._count(event.usage)
            if (ending := event.delta or event).stop_reason:
                self._ending = ending
        elif event.error is not None:
            status = _STATUSES.get(str(event.error.get("type")))
            raise stream_failure({"status_code": status} | event.error, self._status_overrides)
        return event.type == "message_stop"

    def _open(self, block: _Piece, deltas: list[Delta]) -> None:
        self._block, self._thinking = block, []
        self._signature, self._has_arguments = "", False
        if block.type == "tool_use":
            if self._calls == MAX_CALLS:
                raise BadReply(f"it made over {MAX_CALLS:,} tool calls")
            # Each API hands over calls after all else, so this keeps their place among the rest.
            place = {"thinking_before": self._signed_since} if self._signed_since else None
            deltas.append(
                Delta(tool_calls=[ToolCall(self._calls, block.id, block.name, "", place)])
            )
            self._calls, self._signed_since = self._calls + 1, 0
        self._add(block, deltas)

    def _add(self, piece: _Piece, deltas: list[Delta]) -> None:
        if piece.text:
            self._signed_since = self._signed_since or 0
            deltas.append(Delta(piece.text))
        elif piece.thinking:
            self._thinking.append(piece.thinking)
            deltas.append(Delta(reasoning=piece.thinking))
        elif piece.partial_json and self._block.type == "tool_use":
            self._has_arguments = True
            call = ToolCall(self._calls - 1, arguments=piece.partial_json)
            deltas.append(Delta(tool_calls=[call]))
        if piece.signature:
            self._signature += piece.signature
            if len(self._signature) > MAX_EVENT_BYTES:
                raise BadReply(f"it sent a signature of over {MAX_EVENT_BYTES >> 20} MiB")

    def _close(self, deltas: list[Delta]) -> None:
        block, self._block = self._block, _Piece()
        if block.type == "tool_use" and not self._has_arguments:
            arguments = msgspec.json.encode(block.input or {}).decode()
            deltas.append(Delta(tool_calls=[ToolCall(self._calls - 1, arguments=arguments)]))
        elif block.type == "thinking" and self._signature:
            signed = {"thinking": "".join(self._thinking), "signature": self._signature}
            deltas.append(self._signed_block({"type": block.type} | signed))
        elif block.type == "redacted_thinking" and block.data:
            deltas.append(self._signed_block({"type": block.type, "data": block.data}))

    def _signed_block(self, block: dict[str, str]) -> Delta:
        """OpenAI's SDK cannot join a streamed list of objects unless each has an `index`."""
        numbered = {**block, "index": self._signed}
        self._signed += 1
        if self._signed_since is not None:
            self._signed_since += 1
        return Delta(extras=Extras(message={"thinking_blocks": [numbered]}))

    def _count(self, usage: _Usage | None) -> None:
        """Counts are running totals, and a later event may leave some out."""
        if usage:
            self._counts |= {name: value for name, value in asdict(usage).items() if value}

    def _usage(self) -> Usage | None:
        if not self._counts:
            return None
        counts = _Usage(**self._counts)
        read, written = counts.cache_read_input_tokens or 0, counts.cache_creation_input_tokens or 0
        for_an_hour = (counts.cache_creation or _Written()).ephemeral_1h_input_tokens or 0
        return Usage(
            (counts.input_tokens or 0) + read + written,
            counts.output_tokens or 0,
            read,
            (counts.output_tokens_details or _Output()).thinking_tokens or 0,
            written,
            min(for_an_hour, written),
        )
