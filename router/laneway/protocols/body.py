"""Decodes a request's JSON body, within the limits on its shape."""

from typing import Any

import msgspec

from laneway.core.errors import InvalidRequest, UnsupportedEncoding
from laneway.core.parameters import MAX_NESTING
from laneway.core.request import MAX_VALUES
from laneway.core.text import utf8_or_text, without_half_characters

MAX_GLANCED_BYTES = 1 << 20
#: Among a request's headers, the model that its path names. No real header can have this name.
MODEL_IN_PATH = ":model"

_NOT_BEFORE_A_VALUE = bytes(set(range(256)) - set(b",[{"))


class _Urgency(msgspec.Struct):
    latency_class: str | None = None
    service_tier: str | None = None
    stream: bool | None = None


_decode_urgency = msgspec.json.Decoder(_Urgency).decode


def glance_at(body: bytes) -> tuple[str, str, bool]:
    """Returns the class and the tier that a body names, and whether it streams, at little cost.

    A body that is large or malformed counts as streamed, so that it is read rather than shed.
    """
    try:
        said = _decode_urgency(body) if len(body) <= MAX_GLANCED_BYTES else _Urgency(stream=True)
    except (ValueError, RecursionError):
        said = _Urgency(stream=True)
    return said.latency_class or "", said.service_tier or "", bool(said.stream)


def commas_and_brackets(json: bytes) -> int:
    """Returns the most values that JSON can hold."""
    return len(json.translate(None, _NOT_BEFORE_A_VALUE))


def count_values(body: bytes) -> int:
    """Returns the most values that a body can hold, and refuses one that may hold too many."""
    if (values := commas_and_brackets(body)) > MAX_VALUES:
        raise InvalidRequest(f"the body may have at most {MAX_VALUES:,} commas and brackets")
    return values


def refuse_compressed(headers: dict[str, str]) -> None:
    if headers.get("content-encoding", "").lower() not in ("", "identity"):
        raise UnsupportedEncoding(
            "a compressed body is not served; send it with no content-encoding"
        )


def decode_body(body: bytes, headers: dict[str, str]) -> dict[str, Any]:
    if "content-encoding" in headers:
        refuse_compressed(headers)
    if len(body) > MAX_VALUES:
        count_values(body)
    try:
        try:
            fields = msgspec.json.decode(utf8_or_text(body))
        except msgspec.DecodeError:
            fields = msgspec.json.decode(utf8_or_text(without_half_characters(body)))
    except UnicodeError:
        raise InvalidRequest("the body is not valid UTF-8") from None
    except msgspec.DecodeError as error:
        raise InvalidRequest(f"the body is not valid JSON: {error}") from None
    except RecursionError:
        raise InvalidRequest(f"the body is nested more than {MAX_NESTING} deep") from None
    if not isinstance(fields, dict):
        raise InvalidRequest("the body must be a JSON object")
    if MODEL_IN_PATH in headers:
        fields["model"] = headers[MODEL_IN_PATH]
    return fields
