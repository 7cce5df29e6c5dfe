"""Packs a tool call's extra fields into its id, for the APIs whose clients send back only that.

Gemini, for one, refuses a later turn unless each call returns with the signature that it had.
"""

import base64

from laneway.core.choices import json_object
from laneway.core.events import ToolCall
from laneway.protocols.writer import Json, encode

_MARK = "__with__"


def packed_id(call: ToolCall) -> str:
    if not call.extras:
        return call.id
    return call.id + _MARK + base64.urlsafe_b64encode(encode(call.extras)).decode().rstrip("=")


def unpacked_id(call_id: str) -> tuple[str, Json]:
    """Returns the backend's own id, and the call's extra fields."""
    if _MARK not in call_id:
        return call_id, {}
    own, _, packed = call_id.partition(_MARK)
    try:
        extras = json_object(base64.urlsafe_b64decode(f"{packed}==").decode())
    except ValueError:
        extras = None
    return (own, extras) if extras else (call_id, {})
