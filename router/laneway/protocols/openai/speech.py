"""The body and the reply of `/v1/audio/speech`, which is always sent as it comes."""

import base64
from collections.abc import Sequence
from typing import Any, Literal

from laneway.core.audio_requests import build_speech_request
from laneway.core.errors import GatewayError
from laneway.core.events import Delta, Finish, Reply, Usage
from laneway.core.parameters import checked
from laneway.core.request import Call
from laneway.protocols.body import decode_body
from laneway.protocols.envelope import Envelope
from laneway.protocols.statuses import error_body
from laneway.protocols.writer import Writer, one_line


class _Speech(Envelope):
    input: Any = None
    stream_format: Literal["audio", "sse"] | None = None
    stream: bool | None = None


def read_speech(body: bytes, headers: dict[str, str]) -> tuple[Call, Writer | None]:
    """Returns a writer if the caller wants events. Otherwise the reply is the audio itself."""
    fields = decode_body(body, headers)
    asked: _Speech = checked(fields, _Speech, "")
    others = {k: v for k, v in fields.items() if k not in _Speech.__struct_fields__}
    call = asked.call(build_speech_request(asked.model, asked.input, others), True, headers)
    return call, _SpeechWriter() if asked.stream_format == "sse" else None


class _SpeechWriter(Writer):
    def events(self, deltas: Sequence[Delta]) -> bytes:
        audio = base64.b64encode(b"".join(each.sound.data for each in deltas if each.sound))
        return b'data: {"type":"speech.audio.delta","audio":"%b"}\n\n' % audio

    def last_events(self, finish: Finish) -> bytes:
        used = finish.usage or Usage(0, 0)
        usage = {"input_tokens": used.prompt_tokens, "output_tokens": used.completion_tokens}
        usage["total_tokens"] = sum(usage.values())
        return b"data: %b\n\n" % one_line({"type": "speech.audio.done", "usage": usage})

    def error_events(self, error: GatewayError) -> bytes:
        return b"data: %b\n\n" % error_body(error)

    def text_event(self, text: str, is_reasoning: bool, /) -> bytes:
        return b""

    def whole(self, reply: Reply) -> bytes:
        raise NotImplementedError
