"""The bodies and the replies of `/v1/audio/transcriptions` and `/v1/audio/translations`."""

import base64
import html
import re
from collections.abc import Sequence
from typing import Any

import msgspec

from laneway.core.audio import AudioSize
from laneway.core.audio_requests import build_transcription_request
from laneway.core.errors import BadReply, GatewayError, InvalidRequest
from laneway.core.events import Delta, Finish, Reply
from laneway.core.parameters import checked
from laneway.core.request import Call, Operation
from laneway.protocols.body import MODEL_IN_PATH, decode_body, refuse_compressed
from laneway.protocols.envelope import Envelope
from laneway.protocols.form import READ_BYTES, Form, is_form
from laneway.protocols.statuses import error_body
from laneway.protocols.writer import Json, Writer, encode, one_line

# The adapter may have asked for these, only to learn the recording's length.
_VERBOSE = frozenset({"task", "language", "duration", "segments", "words"})
_MEDIA_TYPES = {"text": "text/plain", "srt": "text/plain", "vtt": "text/vtt"}
_FLAGS = {"true": True, "1": True, "false": False, "0": False, "": None}
_METADATA = re.compile(r"metadata\[(.+)\]")


class _Transcription(Envelope):
    stream: bool | None = None
    filename: str = ""


_OWN_FIELDS = frozenset({"file", "stream_include_usage", "stream_continuous_usage_stats"}).union(
    _Transcription.__struct_fields__
)


class Segment(msgspec.Struct):
    start: float
    end: float
    text: str


def read_transcription(
    operation: Operation, body: bytes, headers: dict[str, str], _: str
) -> tuple[Call, Writer]:
    """Reads a form, or as on a line of a job, JSON whose `file` is in base64."""
    recording, fields = (_read_form if is_form(headers) else _read_json)(body, headers)
    asked: _Transcription = checked(fields, _Transcription, "")
    others = {name: value for name, value in fields.items() if name not in _OWN_FIELDS}
    request = build_transcription_request(asked.model, operation, recording, asked.filename, others)
    assert request.audio
    form = request.audio.fields.get("response_format", "json")
    if asked.stream and form not in ("json", "text"):
        raise InvalidRequest("only json and text can be streamed", field="response_format")
    writer = _TranscriptWriter(form, request.audio.size)
    return asked.call(request, bool(asked.stream), headers), writer


def told_in(finish: Finish) -> Json:
    """Returns the fields of the backend's reply, other than its text."""
    return extras.reply if finish.extras and (extras := finish.extras[0]) else {}


def segments_in(finish: Finish) -> list[Segment]:
    try:
        return msgspec.convert(told_in(finish).get("segments", []), list[Segment], strict=False)
    except ValueError:
        raise BadReply("the backend's segments are malformed") from None


def _read_form(body: bytes, headers: dict[str, str]) -> tuple[bytes, Json]:
    refuse_compressed(headers)
    form, starts = Form(headers, "model"), range(0, len(body), READ_BYTES)
    recording = b"".join([form.feed(body[start : start + READ_BYTES]) for start in starts])
    fields: Json = {}
    metadata = {}
    for name, value in form.end():
        if tag := _METADATA.fullmatch(name):
            metadata[tag[1]] = value
        elif name.endswith("[]") or name == "timestamp_granularities":
            fields.setdefault(name, []).append(value)
        else:
            fields[name] = _FLAGS.get(value.lower(), value) if name == "stream" else value
    if MODEL_IN_PATH in headers:
        fields["model"] = headers[MODEL_IN_PATH]
    return recording, {"metadata": metadata} | fields | {"filename": form.file_name}


def _read_json(body: bytes, headers: dict[str, str]) -> tuple[bytes, Json]:
    usage = (
        "send multipart/form-data with the fields `file` and `model`, or JSON with `file` in base64"
    )
    fields = decode_body(body, headers) if body.lstrip().startswith(b"{") else {}
    given: Any = fields.pop("file", None)
    try:
        return base64.b64decode(given.rpartition("base64,")[2], validate=True), fields
    except (AttributeError, ValueError):
        raise InvalidRequest(usage, field="file") from None


class _TranscriptWriter(Writer):
    def __init__(self, form: str, size: AudioSize) -> None:
        self._form, self._size = form, size
        self._texts: list[str] = []
        if form in _MEDIA_TYPES:
            self.media_type = f"{_MEDIA_TYPES[form]}; charset=utf-8"

    def whole(self, reply: Reply) -> bytes:
        text = reply.choices[0].text
        if self._form in ("srt", "vtt"):
            seconds = reply.finish.usage.audio_seconds if reply.finish.usage else 0.0
            segments = segments_in(reply.finish) or ([Segment(0, seconds, text)] if text else [])
            return _subtitles(segments, self._form == "vtt").encode()
        return (
            f"{text}\n".encode() if self._form == "text" else encode(self._json(text, reply.finish))
        )

    def events(self, deltas: Sequence[Delta]) -> bytes:
        return b"".join([self.text_event(each.text, False) for each in deltas if each.text])

    def text_event(self, text: str, is_reasoning: bool, /) -> bytes:
        self._texts.append(text)
        return b"data: %b\n\n" % one_line({"type": "transcript.text.delta", "delta": text})

    def last_events(self, finish: Finish) -> bytes:
        done = self._json("".join(self._texts), finish) | {"type": "transcript.text.done"}
        return b"data: %b\n\ndata: [DONE]\n\n" % one_line(done)

    def error_events(self, error: GatewayError) -> bytes:
        return b"data: %b\n\n" % error_body(error)

    def _json(self, text: str, finish: Finish) -> Json:
        told = told_in(finish)
        if self._form in ("json", "text"):
            told = {name: value for name, value in told.items() if name not in _VERBOSE}
        seconds = finish.usage.audio_seconds if finish.usage else 0
        if self._size.is_estimate and seconds == self._size.seconds:  # No backend has measured it.
            return {"text": text} | told
        return {"text": text, "usage": {"type": "duration", "seconds": round(seconds, 3)}} | told


def _subtitles(segments: Sequence[Segment], is_vtt: bool) -> str:
    cues = []
    for number, segment in enumerate(segments, start=1):
        times = " --> ".join(_clock(each, is_vtt) for each in (segment.start, segment.end))
        text = " ".join(segment.text.split())  # A blank line would end the cue.
        if is_vtt:
            cues.append(f"{times}\n{html.escape(text, quote=False)}\n\n")
        else:
            cues.append(f"{number}\n{times}\n{text}\n\n")
    return "WEBVTT\n\n" * is_vtt + "".join(cues)


def _clock(seconds: float, is_vtt: bool) -> str:
    whole, milliseconds = divmod(round(1000 * min(1e9, max(0.0, seconds))), 1000)
    mark = "." if is_vtt else ","
    return f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02}{mark}{milliseconds:03}"
