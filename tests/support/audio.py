"""Recordings, and the replies of backends that transcribe and speak."""

import io
import wave

from tests.support.backend import DONE, Answer, event, whole

SEGMENTS = [
    {"start": 0, "end": 1.5, "text": " Hi <b>"},
    {"start": 1.5, "end": 3661, "text": "a\n\nb"},
]
#: A browser's WebM states no length. By its size, this one has two seconds.
WEBM = b"\x1a\x45\xdf\xa3" + bytes(15_996)


def wav(seconds):
    """It is full of commas, line ends and dashes, which a parser might trip on."""
    with wave.open(file := io.BytesIO(), "wb") as writer:
        writer.setparams((1, 1, 8000, 0, "NONE", ""))
        writer.writeframes(b",,\r\n--,," * round(1000 * seconds))
    return file.getvalue()


def transcript(form, seconds=7):
    """Answers a form as vLLM does."""
    if form.get("stream"):
        chunks = ({"delta": {"content": text}, "finish_reason": "stop"} for text in (" Hi", " you"))
        return [*(event(choices=[chunk]) for chunk in chunks), DONE]
    if form["response_format"] == "verbose_json":
        return whole(text=" Hi you", duration=str(seconds), language="en", segments=SEGMENTS)
    return whole(text=" Hi you", usage={"type": "duration", "seconds": seconds})


def speech(*steps, media_type="audio/mpeg"):
    return Answer(list(steps), headers={"content-type": media_type})
