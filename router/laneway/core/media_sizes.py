"""Estimates the tokens of an image, audio, video or file in a prompt, from its header alone."""

import binascii
import contextlib
import math
from typing import Any, NamedTuple

from laneway.core.recordings import LimitedReads, read_length

# Qwen3-VL's rate. Qwen2-VL takes 784, and Claude 750 until it shrinks the image.
PIXELS_A_TOKEN = 1024
# Gemini's rates, rounded. Other models take fewer for audio, and differ widely for video.
AUDIO_TOKENS_PER_S, VIDEO_TOKENS_PER_S = 32, 256
# Many models enlarge a small image or pad a short clip. Qwen-VL's cap on an image is the highest.
MIN_TOKENS, MAX_IMAGE_TOKENS, MAX_RECORDING_TOKENS = 256, 16_384, 131_072
# For a URL, and for data that cannot be read.
DEFAULT_PIXELS, DEFAULT_SECONDS = 1024 * 1024, 30
# A file may be only an id.
MIN_FILE_TOKENS = 1000
# Parts of one size class then differ from its middle by at most an eighth.
STEPS_A_DOUBLING = 3

# Pillow, with which engines open an image, refuses a larger one.
_CREDIBLE_PIXELS = 179_000_000
# For a video whose header gives no length: 2 Mbit/s.
_VIDEO_BYTES_PER_S = 250_000
# PNG, JPEG, GIF and WebP. The library's work on some other formats has no bound.
_SIGNATURES = (b"\x89PNG", b"\xff\xd8", b"GIF8", b"RIFF")
# How much base64 is read at each try. A camera puts a thumbnail and more before a JPEG's size.
_HEADER_CHARACTERS = (2 << 10, 128 << 10, 1 << 20)
_MAX_SCHEME_CHARACTERS = 256
_KINDS = {"image_url": "image", "input_audio": "audio", "audio_url": "audio", "video_url": "video"}

#: The types of the parts that `size_of` takes.
SIZED_PARTS = frozenset({*_KINDS, "file"})


class SizeClass(NamedTuple):
    """Parts of one kind and nearly one size, which any model charges about the same for."""

    kind: str
    #: It rises with the logarithm of the size.
    step: int


class Size(NamedTuple):
    size_class: SizeClass
    #: As estimated with no model in mind.
    tokens: int


def size_of(part: dict[str, Any], tokens_as_text: int) -> Size:
    """Sizes a part of a message, or one of `content_parts`. A file counts as its text would."""
    if not (kind := _KINDS.get(part["type"])):
        return _size("file", tokens_as_text, max(MIN_FILE_TOKENS, tokens_as_text))
    source = part.get(part["type"], part)
    fields = source if isinstance(source, dict) else {"url": source}
    given = fields.get("url") or fields.get("data")
    text = given if isinstance(given, str) else ""
    if kind == "image":
        stated: float = _read_pixels(text)
        tokens, most = (stated or DEFAULT_PIXELS) / PIXELS_A_TOKEN, MAX_IMAGE_TOKENS
        if fields.get("detail") == "low":  # vLLM ignores it, so the image's size still matters.
            kind, most = "low-detail image", MIN_TOKENS
    else:
        stated = _read_seconds(text, kind)
        per_s = AUDIO_TOKENS_PER_S if kind == "audio" else VIDEO_TOKENS_PER_S
        tokens, most = (stated or DEFAULT_SECONDS) * per_s, MAX_RECORDING_TOKENS
    return _size(kind if stated else f"unread {kind}", tokens, min(most, max(MIN_TOKENS, tokens)))


def _size(kind: str, amount: float, tokens: float) -> Size:
    step = round(STEPS_A_DOUBLING * math.log2(max(1.0, amount)))
    return Size(SizeClass(kind, step), round(tokens))


def _read_pixels(text: str) -> int:
    """Returns an image's area, or 0 if its header gives none that can be believed."""
    import imagesize  # A gateway that gets no images does not load it.

    for characters in _HEADER_CHARACTERS:
        if not (head := _decoded(text, characters)).startswith(_SIGNATURES):
            break
        width, height = imagesize.get(LimitedReads(head), exif_rotation=False)
        if width >= 0 and height >= 0:
            return int(width * height) if width * height <= _CREDIBLE_PIXELS else 0
        if characters >= len(text):
            break
    return 0


def _read_seconds(text: str, kind: str) -> float:
    if not (data := _decoded(text, len(text))):
        return 0.0
    length = read_length(data)
    return length.seconds if length.is_stated or kind == "audio" else len(data) / _VIDEO_BYTES_PER_S


def _decoded(text: str, characters: int) -> bytes:
    """Returns the first bytes of a `data:` URL or of bare base64, and none of anything else."""
    start = 0
    if text[:5].lower() == "data:":
        start = text.find(",", 0, _MAX_SCHEME_CHARACTERS) + 1
    elif ":" in text[:_MAX_SCHEME_CHARACTERS]:
        return b""
    with contextlib.suppress(ValueError):
        digits = text[start : start + characters].encode().translate(None, b" \t\r\n")
        return binascii.a2b_base64(digits[: len(digits) // 4 * 4])
    return b""
