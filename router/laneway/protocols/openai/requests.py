"""Reads the body of a chat or text completion request."""

from typing import Any

import msgspec

from laneway.core.errors import InvalidRequest
from laneway.core.parameters import GATEWAY_FIELDS, MAX_NESTING, checked
from laneway.core.request import MAX_VALUES, Call, Request, build_request
from laneway.core.session_headers import session_in
from laneway.core.settings import parse_duration
from laneway.core.text import utf8_or_text, without_half_characters

_NOT_BEFORE_A_VALUE = bytes(set(range(256)) - set(b",[{"))


class StreamOptions(msgspec.Struct):
    include_usage: bool | None = None


class Envelope(msgspec.Struct):
    """The fields that are for the gateway. All others are parameters for the backend."""

    model: str = ""
    latency_class: str | None = None
    service_tier: str | None = None
    user: str | None = None
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None
    session_id: str | None = None
    ttft_target: str | None = None
    metadata: dict[str, str] | None = None
    agent_mode: bool | None = None

    def call(self, request: Request, streaming: bool, headers: dict[str, str]) -> Call:
        return Call(
            request=request,
            streaming=streaming,
            declared_class=headers.get("x-laneway-class") or self.latency_class or "",
            service_tier=self.service_tier or "",
            user=self.user or self.safety_identifier or "",
            metadata=self.metadata or {},
            session=self.session_id or session_in(headers) or self.prompt_cache_key or "",
            wanted_ttft_s=_wanted_ttft_s(headers.get("x-laneway-ttft-target", self.ttft_target)),
            agent_mode=bool(self.agent_mode),
            agent_task=headers.get("x-claude-code-request-class", "").lower(),
        )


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
    parameters = {name: value for name, value in fields.items() if name not in GATEWAY_FIELDS}
    if not chat and type(count := parameters.get("logprobs")) is int:
        parameters |= {"logprobs": True, "top_logprobs": count}
    limits = (envelope.max_completion_tokens, envelope.max_tokens)
    max_tokens = next((limit for limit in limits if limit is not None), None)
    if not chat and "max_tokens" not in fields and max_tokens is None:
        max_tokens = 16  # This route's default in the OpenAI API; `null` lifts it.
    request = build_request(
        envelope.model, envelope.messages, envelope.prompt, max_tokens, parameters
    )
    call = envelope.call(request, bool(envelope.stream), headers)
    return call, bool(envelope.stream_options and envelope.stream_options.include_usage)


def _wanted_ttft_s(given: str | None) -> float | None:
    try:
        return None if given is None else parse_duration(given)
    except ValueError:
        cause = "a TTFT target needs a number and a unit, as in 200ms"
        raise InvalidRequest(cause, field="ttft_target") from None


def count_values(body: bytes) -> int:
    """Returns the most values that JSON can hold, and refuses one that may hold too many."""
    if (values := len(body.translate(None, _NOT_BEFORE_A_VALUE))) > MAX_VALUES:
        raise InvalidRequest(f"the body may have at most {MAX_VALUES:,} commas and brackets")
    return values


def decode_body(body: bytes, headers: dict[str, str]) -> dict[str, Any]:
    if headers.get("content-encoding", "identity") != "identity":
        raise InvalidRequest("a compressed request body is not supported")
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
    return fields
