"""Real images and recordings, and the parts of a message that carry them."""

import base64
import io
import struct
from functools import cache

from PIL import Image

FORMATS = ("PNG", "JPEG", "GIF", "WEBP")


@cache
def image(width, height, form="PNG", shade=0, **options):
    Image.new("L", (width, height), shade).save(file := io.BytesIO(), form, **options)
    return file.getvalue()


def claiming(width, height):
    """A PNG of one pixel, whose header says otherwise."""
    return image(1, 1)[:16] + struct.pack(">II", width, height) + image(1, 1)[24:]


def mp4(seconds):
    """The boxes that give an MP4's length, and filler for its frames."""

    def box(name, body):
        return struct.pack(">I4s", 8 + len(body), name) + body

    header = box(b"mvhd", struct.pack(">5I", 0, 0, 0, 1000, 1000 * seconds) + bytes(80))
    return (
        box(b"ftyp", b"isom" + bytes(4)) + box(b"mdat", bytes(100 * seconds)) + box(b"moov", header)
    )


def encoded(data):
    return base64.b64encode(data).decode()


def data_url(data, media_type="image/png"):
    return f"data:{media_type};base64,{encoded(data)}"


def image_part(data, **fields):
    url = data if isinstance(data, str) else data_url(data)
    return {"type": "image_url", "image_url": {"url": url} | fields}


def user(*parts):
    content = [{"type": "text", "text": p} if isinstance(p, str) else p for p in parts]
    return {"role": "user", "content": content}
