"""Finds a recording's length and format from its container, without decoding it."""

import contextlib
import io
from typing import NamedTuple

#: For a recording whose header gives no length. Browsers write Opus at 4,000 to 16,000.
USUAL_BYTES_PER_S = 8000
#: Opus at its lowest rate.
FEWEST_BYTES_PER_S = 750
# Lossless silence takes about a tenth of that. A header that claims less is wrong.
_CREDIBLE_BYTES_PER_S = 50
# The parser walks over whatever is damaged, so its reads are limited, in proportion to the size.
_FREE_READS, _BYTES_A_READ, _MAX_READS = 200, 100, 30_000
_EXTENSIONS = {"mpeg": "mp3", "mp4": "m4a", "vnd.ms-asf": "wma"}
_WEBM = b"\x1a\x45\xdf\xa3"


class Length(NamedTuple):
    seconds: float
    #: False if it was estimated from the size, as for a browser's WebM.
    is_stated: bool
    #: The usual extension of its format. Empty if that is not known.
    extension: str


class LimitedReads(io.BytesIO):
    """A file that fails once a parser has read from it more often than its size can explain."""

    def __init__(self, data: bytes) -> None:
        super().__init__(data)
        self._reads_left = min(_MAX_READS, _FREE_READS + len(data) // _BYTES_A_READ)

    def read(self, size: int | None = -1, /) -> bytes:
        self._reads_left -= 1
        if self._reads_left < 0:
            raise OSError("the container has too many parts")
        return super().read(size)


def read_length(data: bytes) -> Length:
    """Reads WAV, MP3, MP4, Ogg, FLAC and AIFF. The length of anything else is estimated."""
    from tinytag import TinyTag, TinyTagException  # A gateway that gets no audio does not load it.

    seconds, extension = 0.0, "webm" if data.startswith(_WEBM) else ""
    with contextlib.suppress(TinyTagException):
        tag = TinyTag.get(file_obj=LimitedReads(data), tags=False)
        kind = (tag.mime_type or "").partition(";")[0].partition("/")[2]
        seconds, extension = tag.duration or 0.0, _EXTENSIONS.get(kind, kind)
        if kind == "wav" and tag.is_lossless and tag.bitrate:  # A piped WAV states 0, or 4 GiB.
            by_size = len(data) * 8 / 1000 / tag.bitrate
            seconds = min(seconds or by_size, by_size)
    if 0 < seconds <= len(data) / _CREDIBLE_BYTES_PER_S:
        return Length(seconds, True, extension)
    return Length(len(data) / USUAL_BYTES_PER_S, False, extension)
