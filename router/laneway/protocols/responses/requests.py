"""Reads the body of `/v1/responses`."""

from collections.abc import Mapping
from typing import Any, Literal

from msgspec import Struct

from laneway.core.errors import InvalidRequest, Unsupported
from laneway.core.parameters import check_nesting, checked
from laneway.core.request import MaxTokens
from laneway.protocols.agent_request import (
    AgentCall,
    build_agent_request,
    check_length,
    refuse_chat_fields,
    refuse_unserved,
)
from laneway.protocols.call_ids import used_ids
from laneway.protocols.conversation import Conversation
from laneway.protocols.envelope import Envelope
from laneway.protocols.responses.items import add_item, referenced_id
from laneway.protocols.responses.tools import Toolbox
from laneway.protocols.writer import Json

#: This API's names for the chat fields that an error can blame.
FIELD_NAMES = {
    "messages": "input",
    "max_tokens": "max_output_tokens",
    "response_format": "text.format",
}

_UNSERVED = (
    "background",
    "conversation",
    "prompt",
    "context_management",
    "top_logprobs",
    "moderation",
)
_CHAT_FIELDS = {
    "max_tokens": "max_output_tokens",
    "max_completion_tokens": "max_output_tokens",
    "response_format": "text.format",
    "reasoning_effort": "reasoning.effort",
}
_LOGPROBS = "message.output_text.logprobs"
_CACHE_HINTS = ("prompt_cache_retention", "prompt_cache_options", "cache_control")
# What a response repeats of its request, with the value for each that was left out.
_ECHOED: Json = {
    **dict.fromkeys(("instructions", "previous_response_id", "max_output_tokens")),
    **dict.fromkeys(("max_tool_calls", "safety_identifier", "prompt_cache_key")),
    **dict.fromkeys(("temperature", "top_p"), 1.0),
    **dict.fromkeys(("presence_penalty", "frequency_penalty"), 0.0),
    "metadata": {},
    "tool_choice": "auto",
    "parallel_tool_calls": True,
}


class _Reasoning(Struct):
    effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None
    summary: str | None = None


class _PlainFormat(Struct, tag="text"):
    pass


class _ObjectFormat(Struct, tag="json_object"):
    pass


class _SchemaFormat(Struct, tag="json_schema"):
    schema: dict[str, Any]
    name: str = "response"
    description: str | None = None
    strict: bool | None = None


class _Text(Struct):
    format: _PlainFormat | _ObjectFormat | _SchemaFormat | None = None


class _CacheOptions(Struct):
    prewarm: bool | None = None


class _Body(Envelope, kw_only=True):
    input: str | list[Any] | None = None
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool | None = None
    stream: bool | None = None
    include: list[str] | None = None
    max_output_tokens: MaxTokens | None = None
    max_tool_calls: int | None = None
    tools: list[Any] | None = None
    tool_choice: Literal["auto", "none", "required"] | dict[str, Any] | None = None
    parallel_tool_calls: bool | None = None
    reasoning: _Reasoning | None = None
    text: _Text | None = None
    prompt_cache_options: _CacheOptions | None = None


class ResponseRequest:
    """A request, read in two steps so that what it refers to can be fetched between them."""

    def __init__(self, fields: Json) -> None:
        self._fields = fields
        self._body: _Body = checked(fields | {"agent_mode": True}, _Body, "")
        refuse_unserved(fields, _UNSERVED)
        refuse_chat_fields(fields, _CHAT_FIELDS)
        if _LOGPROBS in (self._body.include or ()):
            raise Unsupported(f"include: {_LOGPROBS} is not served", field="include")
        if self._body.prompt_cache_options and self._body.prompt_cache_options.prewarm:
            field = "prompt_cache_options.prewarm"
            raise Unsupported(f"{field} is not served by this gateway", field=field)
        given = self._body.input or []
        self._input = [{"role": "user", "content": given}] if isinstance(given, str) else given
        check_length(self._input, "input")
        for key in ("input", "tools", "tool_choice"):
            check_nesting(fields.get(key), key)
        self.previous_id = self._body.previous_response_id
        self.asks_to_store = self._body.store is not False
        #: The item that each `item_reference` names, by its place in the input.
        self.references = {
            place: name
            for place, item in enumerate(self._input)
            if (name := referenced_id(item, f"input[{place}]"))
        }
        self.toolbox = Toolbox()
        #: Once it has been read: every item before the reply, those of earlier responses too.
        self.history: list[Any] = []

    def read(
        self, headers: dict[str, str], earlier: list[Any], referenced: Mapping[int, Any]
    ) -> AgentCall:
        """`earlier` are the items up to the end of `previous_id`, and `referenced` those that
        `references` name."""
        body, conversation = self._body, Conversation()
        self.toolbox.declare(body.tools or [], "tools")
        conversation.say("system", [body.instructions or ""])
        own = [referenced.get(place, item) for place, item in enumerate(self._input)]
        self.history = earlier + own
        if not (self.history or body.instructions):
            raise InvalidRequest("input is required, and may not be empty", field="input")
        for item in earlier:
            add_item(conversation, self.toolbox, item, "previous_response_id")
        for place, item in enumerate(own):
            add_item(conversation, self.toolbox, item, f"input[{place}]")
        parameters = self.toolbox.parameters(body.tool_choice)
        parameters["parallel_tool_calls"] = body.parallel_tool_calls
        parameters["response_format"] = _response_format(body.text)
        parameters |= {name: self._fields.get(name) for name in _CACHE_HINTS}
        effort = body.reasoning.effort if body.reasoning else None
        request = build_agent_request(
            self._fields, conversation, body.max_output_tokens, parameters, effort
        )
        self.toolbox.used_ids = used_ids(request)
        return AgentCall(body.call(request, bool(body.stream), headers), self.toolbox.omitted)

    def echo(self) -> Json:
        """Returns the fields that a response repeats. Call it after `read`."""
        body, given = self._body, {k: v for k, v in self._fields.items() if v is not None}
        return {name: given.get(name, usual) for name, usual in _ECHOED.items()} | {
            "model": body.model,
            "tools": self.toolbox.echoed,
            "reasoning": body.reasoning,
            "text": {"format": (body.text and body.text.format) or _PlainFormat()},
            "truncation": "disabled",
            "background": False,
            "service_tier": "default",
            "top_logprobs": 0,
        }


def _response_format(text: _Text | None) -> Json | None:
    match text and text.format:
        case _SchemaFormat(schema, name, description, strict):
            optional = {"description": description, "strict": strict}
            named = {"name": name, "schema": schema} | {k: v for k, v in optional.items() if v}
            return {"type": "json_schema", "json_schema": named}
        case _ObjectFormat():
            return {"type": "json_object"}
    return None
