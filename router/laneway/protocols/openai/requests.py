"""Reads the body of a chat or text completion request."""

from typing import Any

import msgspec

from laneway.core.errors import InvalidRequest
from laneway.core.parameters import GATEWAY_FIELDS, checked
from laneway.core.request import Call, build_request
from laneway.protocols.body import decode_body
from laneway.protocols.envelope import Envelope


class StreamOptions(msgspec.Struct):
    include_usage: bool | None = None


class _Completion(Envelope):
    messages: list[Any] | None = None
    prompt: Any = None
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None


def read_call(body: bytes, headers: dict[str, str], chat: bool) -> tuple[Call, bool]:
    """Returns the call, and whether a stream should end with its usage."""
    fields = decode_body(body, headers)
    envelope: _Completion = checked(fields, _Completion, "")
    if not (envelope.messages if chat else envelope.prompt is not None):
        field = "messages" if chat else "prompt"
        raise InvalidRequest(f"{field} is required, and may not be empty", field=field)
    has_limit, parameters = "max_tokens" in fields, fields
    for name in GATEWAY_FIELDS.intersection(fields):
        del parameters[name]
    if not chat and type(count := parameters.get("logprobs")) is int:
        parameters |= {"logprobs": True, "top_logprobs": count}
    newer_limit = envelope.max_completion_tokens
    max_tokens = envelope.max_tokens if newer_limit is None else newer_limit
    if not (chat or has_limit) and max_tokens is None:
        max_tokens = 16  # This route's default in the OpenAI API; `null` lifts it.
    request = build_request(
        envelope.model, envelope.messages, envelope.prompt, max_tokens, parameters
    )
    call = envelope.call(request, bool(envelope.stream), headers)
    return call, bool(envelope.stream_options and envelope.stream_options.include_usage)
