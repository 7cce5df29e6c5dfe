"""What a request to transcribe or to speak holds, and its size in the units of text."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from msgspec import Struct

#: A second of a recording counts as this many prompt tokens, which is what Whisper makes of it.
TOKENS_PER_SECOND = 50
# Fast speech has about 5 tokens a second, and OpenAI's voices about 1.4 for each character.
_TEXT_TOKENS_PER_SECOND, _AUDIO_TOKENS_PER_CHARACTER = 8, 1.4


class AudioSize(NamedTuple):
    """A recording has seconds, and a text to be spoken has characters."""

    seconds: float = 0.0
    #: The length that a budget reserves for, since a header may be missing or wrong.
    most_seconds: float = 0.0
    characters: int = 0
    #: Whether `seconds` comes from the file's size, because its header gives no length.
    is_estimate: bool = False

    @property
    def most_reply_tokens(self) -> int:
        spoken = _AUDIO_TOKENS_PER_CHARACTER * self.characters
        return math.ceil(_TEXT_TOKENS_PER_SECOND * self.seconds + spoken) + 1


class Audio(Struct, frozen=True):
    size: AudioSize
    #: The fields of OpenAI's audio API, less `model`, `file`, `input` and `stream`. For a
    #: transcription each is a string, or under a name that ends in `[]`, a list of them.
    fields: Mapping[str, Any] = {}
    #: The file to transcribe, as it came, and the extension of its format, if that is known.
    recording: bytes = b""
    extension: str = ""
