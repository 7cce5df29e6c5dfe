"""What the requests of the Responses and Messages APIs have in common."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from msgspec.structs import replace

from laneway.core.errors import InvalidRequest, Unsupported, quote
from laneway.core.request import MAX_MESSAGES, Call, Request, build_request
from laneway.protocols.conversation import Conversation

# They mean the same in every API. Any other field that a codec does not know is ignored.
_SHARED = frozenset(
    {"temperature", "top_p", "top_k", "min_p", "seed", "logit_bias", "stop", "ignore_eos"}
    | {"frequency_penalty", "presence_penalty", "repetition_penalty"}
    | {"chat_template_kwargs", "structured_outputs", "cache_salt"}
)
# Most backends take only low, medium and high.
_NEAREST_EFFORT = {"minimal": "low", "xhigh": "high", "max": "high"}


class AgentCall(NamedTuple):
    call: Call
    #: The hosted tools that it offered, which no backend can run.
    omitted_tools: Sequence[str]


def build_agent_request(
    fields: Mapping[str, Any],
    conversation: Conversation,
    max_tokens: int | None,
    parameters: dict[str, Any],
    effort: str | None,
) -> Request:
    """Builds a request whose `effort` is a hint: it is a parameter, and not a feature."""
    if not (messages := conversation.messages()):
        raise InvalidRequest("the conversation has no content", field="messages")
    shared = {name: value for name, value in fields.items() if name in _SHARED}
    own = {name: value for name, value in parameters.items() if value is not None}
    request = build_request(fields.get("model", ""), messages, None, max_tokens, shared | own)
    if conversation.tool_media:
        request = replace(request, tool_media=conversation.tool_media)
    if not effort:
        return request
    hint = {"reasoning_effort": _NEAREST_EFFORT.get(effort, effort)}
    return replace(request, parameters={**request.parameters, **hint})


def refuse_unserved(fields: Mapping[str, Any], names: Sequence[str]) -> None:
    for name in names:
        if fields.get(name):
            raise Unsupported(f"{name} is not served by this gateway", field=name)


def refuse_chat_fields(fields: Mapping[str, Any], own_names: Mapping[str, str]) -> None:
    """Refuses a field of chat completions that was written in place of this API's own."""
    for name, own in own_names.items():
        parent, _, child = own.partition(".")
        given = fields.get(parent)
        if fields.get(name) and not (given.get(child) if given and child else given):
            raise InvalidRequest(f"{name} is not a field of this API; write {own}", field=name)


def check_length(entries: Sequence[object], field: str) -> None:
    if len(entries) > MAX_MESSAGES:
        raise InvalidRequest(f"{field} may have at most {MAX_MESSAGES:,} entries", field=field)


def unserved_kind(field: str, kind: str) -> Unsupported:
    cause = f"{field}.type: {quote(kind)} is not served by this gateway"
    return Unsupported(cause, field=f"{field}.type")
