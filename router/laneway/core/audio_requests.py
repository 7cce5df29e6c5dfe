"""Checks and builds the requests to transcribe, to translate and to speak."""

import re
from typing import Annotated, Any, Literal

from msgspec import Meta

from laneway.core.audio import Audio, AudioSize
from laneway.core.errors import InvalidRequest, quote
from laneway.core.parameters import MAX_PARAMETERS, check_nesting, checked
from laneway.core.recordings import FEWEST_BYTES_PER_S, USUAL_BYTES_PER_S, read_length
from laneway.core.request import SHAPE_FEATURES, Operation, Request

MAX_SPOKEN_CHARACTERS = 100_000

_TranscriptFormat = Literal["json", "text", "srt", "vtt", "verbose_json", "diarized_json"]
# Every backend that serves the operation takes these. Any other field is a feature.
_OF_TRANSCRIPTS = frozenset(
    {"language", "prompt", "response_format", "temperature", "timestamp_granularities[]"}
)
_OF_SPEECH = frozenset({"voice", "response_format", "speed"})
# With these a caller could jump an engine's queue, or have it fetch an address.
_DROPPED = frozenset({"priority", "cache_salt", "url", "file_url"})
_FIELD_NAME = re.compile(r"[\w.\[\]-]{1,100}", re.ASCII)
_EXTENSION = re.compile(r"\.([a-z\d]{2,5})$")


def build_transcription_request(
    model: str, operation: Operation, recording: bytes, file_name: str, fields: dict[str, Any]
) -> Request:
    """`operation` is `TRANSCRIPTION` or `TRANSLATION`. Values become text, as in a form."""
    if not recording:
        raise InvalidRequest("file is required, and may not be empty", field="file")
    form = dict(_as_form(name, value) for name, value in _kept(fields).items())
    checked(form.get("response_format", "json"), _TranscriptFormat, "response_format")
    seconds, is_stated, extension = read_length(recording)
    named = _EXTENSION.search(file_name.lower())
    # Files that were joined end to end have the header of the first.
    by_size = len(recording) / (USUAL_BYTES_PER_S if is_stated else FEWEST_BYTES_PER_S)
    size = AudioSize(seconds, max(seconds, by_size), is_estimate=not is_stated)
    audio = Audio(size, form, recording, extension or (named[1] if named else ""))
    return _request(model, operation, audio, _OF_TRANSCRIPTS)


def build_speech_request(model: str, text: Any, fields: dict[str, Any]) -> Request:
    """Its `prompt` is the text."""
    checked(text, Annotated[str, Meta(min_length=1, max_length=MAX_SPOKEN_CHARACTERS)], "input")
    audio = Audio(AudioSize(characters=len(text)), _kept(fields))
    return _request(model, Operation.SPEECH, audio, _OF_SPEECH, text)


def _request(
    model: str, operation: Operation, audio: Audio, usual: frozenset[str], text: str | None = None
) -> Request:
    if not model:
        raise InvalidRequest("model is required", field="model")
    others = (name.partition("[")[0] for name in audio.fields.keys() - usual)
    features = {f"parameter {name}" if name in SHAPE_FEATURES else name for name in others}
    return Request(
        model=model,
        operation=operation,
        prompt=text,
        audio=audio,
        features=frozenset({operation.value, *features}),
    )


def _kept(fields: dict[str, Any]) -> dict[str, Any]:
    if len(fields) > MAX_PARAMETERS:
        raise InvalidRequest(f"a request may have at most {MAX_PARAMETERS} parameters")
    check_nesting(fields, "the request")
    return {k: v for k, v in fields.items() if v not in (None, "", []) and k not in _DROPPED}


def _as_form(name: str, value: Any) -> tuple[str, str | list[str]]:
    values = value if isinstance(value, list) else [value]
    is_plain = len(values) <= MAX_PARAMETERS and all(
        isinstance(v, str | float | int) for v in values
    )
    if not (is_plain and _FIELD_NAME.fullmatch(name)):
        raise InvalidRequest(f"{quote(name)} cannot be sent as a field of a form", field=name)
    texts = [str(each).lower() if isinstance(each, bool) else str(each) for each in values]
    if isinstance(value, list) or name == "timestamp_granularities" or name.endswith("[]"):
        return f"{name.removesuffix('[]')}[]", texts
    return name, texts[0]
