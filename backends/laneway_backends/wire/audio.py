"""The bodies and replies of OpenAI's audio routes. It does no I/O."""

import re
import secrets
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import msgspec

from laneway.adapter import (
    Audio,
    BackendError,
    BadReply,
    Delta,
    Extras,
    Finish,
    Receiver,
    Sound,
    Usage,
)
from laneway_backends.wire.connection import Reader, ReadState
from laneway_backends.wire.failures import StatusOverride, http_failure, stream_failure
from laneway_backends.wire.rate_limits import LimitHeader, read_rate_limits
from laneway_backends.wire.sse import EventParser
from laneway_backends.wire.usage import UsageReader

MAX_WHOLE_BYTES, MAX_SPEECH_BYTES = 32 << 20, 1 << 30

_SOUND_TYPE = re.compile(r"audio/[\w.+-]+(; ?[\w-]+=[\w.-]+){0,4}|application/(octet-stream|ogg)")


def form_body(fields: Mapping[str, Any], audio: Audio) -> tuple[bytes, str]:
    """Returns a multipart form and its media type. Servers tell a format by the file's name."""
    boundary = secrets.token_hex(16)
    start = f"--{boundary}\r\nContent-Disposition: form-data; name="
    head = "".join(
        f'{start}"{name}"\r\n\r\n{value}\r\n'
        for name, values in fields.items()
        for value in (values if isinstance(values, list) else [values])
    )
    head += f'{start}"file"; filename="audio.{audio.extension or "bin"}"\r\n'
    head += "Content-Type: application/octet-stream\r\n\r\n"
    parts = head.encode(errors="replace"), audio.recording, f"\r\n--{boundary}--\r\n".encode()
    return b"".join(parts), f"multipart/form-data; boundary={boundary}"


class AudioReader(Reader):
    """Keeps a reply until its end, unless a subclass finds that it can be read as it comes."""

    def __init__(
        self,
        receiver: Receiver,
        limit_headers: Sequence[LimitHeader],
        status_overrides: Sequence[StatusOverride],
    ) -> None:
        self._receiver = receiver
        self._limit_headers, self._status_overrides = limit_headers, status_overrides
        self._status, self._media_type = 0, ""
        self._headers: dict[str, str] = {}
        self._kept = bytearray()

    def can_pause(self, pause: Callable[[bool], None]) -> None:
        self._receiver.can_pause(pause)

    def head(self, status: int, headers: dict[str, str]) -> None:
        self._status, self._headers = status, headers
        self._media_type = headers.get("content-type", "").lower() if status == 200 else ""
        if limits := read_rate_limits(headers, self._limit_headers):
            self._receiver.rate_limits(limits)

    def body(self, data: bytes) -> ReadState | None:
        self._kept += data
        if len(self._kept) > MAX_WHOLE_BYTES:
            raise BadReply(f"its reply is over {MAX_WHOLE_BYTES >> 20} MiB")
        return None

    def finish(self) -> Finish:
        if self._status != 200:
            body = bytes(self._kept)
            raise http_failure(self._status, self._headers, body, self._status_overrides)
        return Finish(["stop"])


class SpeechReader(AudioReader):
    _size_bytes = 0

    def body(self, data: bytes) -> ReadState | None:
        if self._status != 200:
            return super().body(data)
        media_type = self._media_type or "application/octet-stream"
        if not (usable := _SOUND_TYPE.match(media_type)):
            raise BackendError("its reply is not audio")
        self._size_bytes += len(data)
        if self._size_bytes > MAX_SPEECH_BYTES:
            raise BadReply(f"its speech is over {MAX_SPEECH_BYTES >> 20:,} MiB")
        self._receiver.deltas([Delta(sound=Sound(data, usable[0][:200]))])
        return None

    def finish(self) -> Finish:
        finish = super().finish()
        if not self._size_bytes:
            raise BackendError("its reply has no audio")
        return finish


class TranscriptReader(AudioReader):
    """Reads a whole transcript, OpenAI's events, or vLLM's, which are shaped like a chat's."""

    _events: EventParser | None = None
    _has_text = False
    #: The whole reply, or the event that ended the stream.
    _last: dict[str, Any] | None = None

    def head(self, status: int, headers: dict[str, str]) -> None:
        super().head(status, headers)
        self._events = EventParser() if self._media_type.startswith("text/event-stream") else None

    def body(self, data: bytes) -> ReadState | None:
        if not self._events:
            return super().body(data)
        for _, payload in self._events.feed(data):
            event = {} if payload == b"[DONE]" else self._object(payload)
            if payload == b"[DONE]" or event.get("type") == "transcript.text.done":
                self._last = event
                return ReadState.DONE
            self._say(_text_in(event))
        return None

    def finish(self) -> Finish:
        super().finish()
        if not self._events:
            self._last = self._object(self._kept)
            if not isinstance(self._last.get("text"), str):
                raise BackendError("its reply is not a transcript")
        if self._last is None:
            raise BackendError("its transcript was cut short")
        fields = {name: value for name, value in self._last.items() if value is not None}
        text = fields.pop("text", "")
        fields.pop("type", None)
        if not self._has_text:
            self._say(text)
        return Finish(["stop"], _usage(fields), [Extras(fields)])

    def _say(self, text: object) -> None:
        if text and isinstance(text, str):
            self._has_text = True
            self._receiver.text(text, 1, False)

    def _object(self, payload: bytes | bytearray) -> dict[str, Any]:
        try:
            fields = msgspec.json.decode(payload, type=dict[str, Any])
        except (ValueError, RecursionError):
            raise BackendError("its transcript is not a JSON object") from None
        if fields.get("error") or fields.get("type") == "error":
            raise stream_failure(fields, self._status_overrides)
        return fields


def _text_in(event: dict[str, Any]) -> object:
    match event:
        case {"type": "transcript.text.delta", "delta": text}:
            return text
        case {"choices": [{"finish_reason": "abort" | "error"}]}:
            raise BackendError("it gave up the transcript")
        case {"choices": [{"delta": {"content": text}}]}:
            return text
    return ""


def _usage(fields: dict[str, Any]) -> Usage:
    """A length is in `usage` as it is billed, or else in the `duration` of a verbose reply."""
    usage = fields["usage"] if isinstance(fields.get("usage"), dict) else {}
    (reader := UsageReader()).read(usage)
    counted = reader.of_generation() or Usage(0, 0)
    try:
        seconds = float(usage.get("seconds") or fields.get("duration") or 0)
    except (TypeError, ValueError, OverflowError):
        seconds = 0.0
    return Usage(counted.prompt_tokens, counted.completion_tokens, audio_seconds=max(0.0, seconds))
