"""Reads the body of `/v1/messages`, and of `/v1/messages/count_tokens`."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct
from msgspec.structs import replace

from laneway.core.errors import InvalidRequest
from laneway.core.parameters import Name, checked
from laneway.core.request import FASTEST_TIER, MaxTokens
from laneway.protocols.agent_request import (
    AgentCall,
    build_agent_request,
    check_length,
    forced_hosted_tool,
    refuse_unserved,
)
from laneway.protocols.anthropic.history import read_history
from laneway.protocols.conversation import function_tool
from laneway.protocols.envelope import Envelope

#: This API's names for the chat fields that an error can blame.
FIELD_NAMES = {"stop": "stop_sequences", "response_format": "output_config.format"}

_UNSERVED = ("mcp_servers", "container")
_MODES = {"auto": "auto", "any": "required", "none": "none"}
# The least `budget_tokens` that asks for each effort.
_BUDGETS = {"high": 16_384, "medium": 4096, "low": 0}


class _Tool(Struct):
    name: str = ""
    type: str | None = None
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    strict: bool | None = None


class _ToolChoice(Struct):
    type: Literal["auto", "any", "tool", "none"]
    name: str = ""
    disable_parallel_tool_use: bool | None = None


class _Thinking(Struct):
    type: str
    budget_tokens: Annotated[int, Meta(ge=0)] | None = None


class _Format(Struct):
    type: Literal["json_schema"]
    schema: dict[str, Any]


class _OutputConfig(Struct):
    effort: Literal["low", "medium", "high", "xhigh", "max"] | None = None
    format: _Format | None = None


class _Body(Struct):
    model: Name
    messages: Annotated[list[Any], Meta(min_length=1)]
    max_tokens: MaxTokens | None = None
    system: str | list[Any] | None = None
    stream: bool | None = None
    stop_sequences: Annotated[list[Name], Meta(max_length=64)] | None = None
    tools: list[_Tool] | None = None
    tool_choice: _ToolChoice | None = None
    thinking: _Thinking | None = None
    output_config: _OutputConfig | None = None
    #: The older place of `output_config.format`.
    output_format: _Format | None = None
    speed: Literal["standard", "fast"] | None = None
    metadata: dict[str, str | None] | None = None


def read_messages_call(
    fields: dict[str, Any], headers: dict[str, str], counting: bool = False
) -> AgentCall:
    """Reads a request for a message, or if `counting`, for the length of its prompt."""
    body: _Body = checked(fields, _Body, "")
    if body.max_tokens is None and not counting:
        raise InvalidRequest("max_tokens is required", field="max_tokens")
    refuse_unserved(fields, _UNSERVED)
    check_length(body.messages, "messages")
    conversation = read_history(body.system, body.messages)
    prefill = conversation.take_prefill()
    parameters, omitted = _tool_parameters(body)
    parameters["stop"] = body.stop_sequences
    if wanted := (body.output_config and body.output_config.format) or body.output_format:
        schema = {"name": "response", "schema": wanted.schema}
        parameters["response_format"] = {"type": "json_schema", "json_schema": schema}
    request = build_agent_request(fields, conversation, body.max_tokens, parameters, _effort(body))
    if prefill:
        request = replace(request, reply_so_far=prefill, features=request.features | {"continue"})

    tags = {key: value for key, value in (body.metadata or {}).items() if value is not None}
    envelope: Envelope = checked(fields | {"metadata": tags, "agent_mode": True}, Envelope, "")
    # Claude Code puts JSON there, which names no person.
    if not (user := tags.get("user_id", "")).startswith("{"):
        envelope.user = user
    if body.speed == "fast":
        envelope.service_tier = FASTEST_TIER
    return AgentCall(envelope.call(request, bool(body.stream), headers), omitted)


def shows_thinking(fields: dict[str, Any]) -> bool:
    """Whether a request that has been read wants the model's reasoning in its reply."""
    return bool((fields.get("thinking") or {}).get("type") != "disabled")


def _effort(body: _Body) -> str | None:
    if body.thinking and body.thinking.type == "disabled":
        return "none"
    if body.output_config and body.output_config.effort:
        return body.output_config.effort
    if body.thinking and (budget := body.thinking.budget_tokens) is not None:
        return next(effort for effort, least in _BUDGETS.items() if budget >= least)
    return None


def _tool_parameters(body: _Body) -> tuple[dict[str, Any], list[str]]:
    """Returns the chat parameters for tools, and the names of the tools that are left out."""
    tools, omitted = [], []
    for number, tool in enumerate(body.tools or ()):
        if tool.type not in (None, "custom"):
            omitted.append(tool.name or tool.type or "")
            continue
        checked(tool.name, Name, f"tools[{number}].name")
        checked(tool.input_schema, dict[str, Any], f"tools[{number}].input_schema")
        tools.append(function_tool(tool.name, tool.description, tool.input_schema, tool.strict))
    parameters: dict[str, Any] = {"tools": tools}
    if choice := body.tool_choice:
        if choice.type == "tool" and choice.name in omitted:
            raise forced_hosted_tool(choice.name)
        if choice.type == "any" and omitted and not tools:
            raise forced_hosted_tool(omitted[0])
        if choice.type == "tool":
            name = checked(choice.name, Name, "tool_choice.name")
            parameters["tool_choice"] = {"type": "function", "function": {"name": name}}
        else:
            parameters["tool_choice"] = _MODES[choice.type]
        parameters["parallel_tool_calls"] = not choice.disable_parallel_tool_use
    return parameters, omitted
