"""Makes the ids of tool calls for the APIs whose clients send back only a call's id.

Those clients need an id that is unique in the conversation, and has only letters, digits, `_` and
`-`. Backends need their own back: Kimi reads its `functions.look:0`, and Gemini refuses a later
turn unless each call returns with its signature. So both are packed into the id that a client sees.
"""

import base64
import os
import re
from collections.abc import Container

import msgspec

from laneway.core.choices import json_object
from laneway.core.events import ToolCall
from laneway.core.request import Request
from laneway.protocols.body import commas_and_brackets

_MARK = "__with__"
_PLAIN_ID = re.compile(r"[\w-]{1,64}", re.ASCII)
# The limit on a body's values cannot see into base64.
MAX_PACKED_VALUES = 64


def used_ids(request: Request) -> set[str]:
    """Returns the ids of the calls in a conversation, as its backend sees them."""
    return {call["id"] for message in request.messages for call in message.get("tool_calls", ())}


def packed_id(call: ToolCall, used: Container[str]) -> str:
    call_id, packed = call.id, call.extras or {}
    if call_id in used or _MARK in call_id or not _PLAIN_ID.fullmatch(call_id):
        call_id, packed = f"call_{os.urandom(5).hex()}", packed | {"id": call_id}
    if not packed:
        return call_id
    return (
        call_id + _MARK + base64.urlsafe_b64encode(msgspec.json.encode(packed)).decode().rstrip("=")
    )


def unpacked_id(call_id: str) -> tuple[str, dict[str, object]]:
    """Returns the backend's own id, and the call's extra fields."""
    if _MARK not in call_id:
        return call_id, {}
    start, _, packed = call_id.partition(_MARK)
    try:
        json = base64.urlsafe_b64decode(f"{packed}==")
        extras = commas_and_brackets(json) <= MAX_PACKED_VALUES and json_object(json.decode())
    except ValueError:
        extras = None
    return (str(extras.pop("id", start)), extras) if extras else (call_id, {})
