"""Reads the body of `/v1/messages`, and of `/v1/messages/count_tokens`."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, to_builtins
from msgspec.structs import replace

from laneway.core.errors import InvalidRequest, Unsupported
from laneway.core.parameters import Name, check_nesting, checked
from laneway.core.request import FASTEST_TIER, ClaudeHints, MaxTokens, longest_ttl
from laneway.protocols.agent_request import (
    AgentCall,
    build_agent_request,
    check_length,
    refuse_chat_fields,
    refuse_unserved,
)
from laneway.protocols.anthropic.history import read_history, read_mark
from laneway.protocols.envelope import Envelope
from laneway.protocols.tools import (
    ToolName,
    check_tool_count,
    check_vendor_tools,
    forced_hosted_tool,
    function_name,
    function_tool,
)
from laneway.protocols.writer import encode

#: This API's names for the chat fields that an error can blame.
FIELD_NAMES = {"stop": "stop_sequences", "response_format": "output_config.format"}

_UNSERVED = ("mcp_servers", "container", "thread", "compaction")
_CHAT_FIELDS = {"response_format": "output_config.format"}
_MODES = {"auto": "auto", "any": "required", "none": "none"}
# The least `budget_tokens` that asks for each effort.
_BUDGETS = {"high": 16_384, "medium": 4096, "low": 0}


class _Tool(Struct):
    name: str = ""
    type: str | None = None
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    input_examples: list[Any] | None = None
    strict: bool | None = None
    cache_control: Any = None


class _ToolChoice(Struct):
    type: Literal["auto", "any", "tool", "none"]
    name: str = ""
    disable_parallel_tool_use: bool | None = None


class _Thinking(Struct, omit_defaults=True):
    type: str
    budget_tokens: Annotated[int, Meta(ge=0)] | None = None
    display: str | None = None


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
    inference_geo: str | None = None
    speed: Literal["standard", "fast"] | None = None
    metadata: dict[str, str | None] | None = None
    cache_control: Any = None


def read_messages_call(
    fields: dict[str, Any], headers: dict[str, str], counting: bool = False
) -> AgentCall:
    """Reads a request for a message, or if `counting`, for the length of its prompt."""
    body: _Body = checked(fields, _Body, "")
    if body.max_tokens is None and not counting:
        raise InvalidRequest("max_tokens is required", field="max_tokens")
    refuse_unserved(fields, _UNSERVED)
    refuse_chat_fields(fields, _CHAT_FIELDS)
    if body.inference_geo not in (None, "global"):
        cause = "inference_geo is not served: the gateway's policy decides where a request may go"
        raise Unsupported(cause, field="inference_geo")
    check_length(body.messages, "messages")
    check_tool_count(len(body.tools or ()), "tools")
    conversation = read_history(body.system, body.messages)
    prefill = conversation.take_prefill()
    parameters, omitted = _tool_parameters(body)
    parameters["stop"] = body.stop_sequences
    if wanted := (body.output_config and body.output_config.format) or body.output_format:
        schema = {"name": "response", "schema": wanted.schema}
        parameters["response_format"] = {"type": "json_schema", "json_schema": schema}
    request = build_agent_request(fields, conversation, body.max_tokens, parameters, _effort(body))
    tool_marks = {}
    for number, tool in enumerate(body.tools or ()):
        if tool.cache_control:
            field = f"tools[{number}].cache_control"
            tool_marks[function_name(tool.name)] = read_mark(tool.cache_control, field)
    claude = ClaudeHints(
        messages=conversation.marked_messages() if conversation.marks else (),
        tool_marks=tool_marks,
        cache_control=body.cache_control and read_mark(body.cache_control, "cache_control"),
        thinking=to_builtins(body.thinking),
        effort=body.output_config.effort if body.output_config else None,
    )
    marks = [*conversation.marks, *tool_marks.values(), *filter(None, [claude.cache_control])]
    request = replace(request, claude=claude, cache_ttl=longest_ttl(marks) if marks else "")
    if prefill:
        request = replace(request, reply_so_far=prefill, features=request.features | {"continue"})

    tags = {key: value for key, value in (body.metadata or {}).items() if value is not None}
    envelope: Envelope = checked(fields | {"metadata": tags, "agent_mode": True}, Envelope, "")
    # Claude Code puts JSON there, which names no person.
    if not (user := tags.get("user_id", "")).startswith("{"):
        envelope.user = user
    # This API's tiers choose a class. They are no hint, since no backend knows them.
    tier = FASTEST_TIER if body.speed == "fast" else envelope.service_tier or ""
    envelope.service_tier = None
    call = replace(envelope.call(request, bool(body.stream), headers), service_tier=tier)
    return AgentCall(call, omitted)


def shows_thinking(fields: dict[str, Any]) -> bool:
    """Whether a request that has been read wants the model's reasoning in its reply."""
    return bool((fields.get("thinking") or {}).get("type") != "disabled")


def tool_names(fields: dict[str, Any]) -> dict[str, str]:
    """Returns the names of the tools of a request that has been read, by the backend's names."""
    return {function_name(name := tool.get("name", "")): name for tool in fields.get("tools") or ()}


def _description(tool: _Tool, field: str) -> str | None:
    if not tool.input_examples:
        return tool.description
    check_nesting(tool.input_examples, f"{field}.input_examples")
    examples = (f"Example input: {encode(each).decode()}" for each in tool.input_examples)
    return "\n".join([tool.description or "", *examples]).lstrip()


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
    tools, omitted, vendors = [], [], []
    for number, tool in enumerate(body.tools or ()):
        at = f"tools[{number}]"
        if tool.type is not None and tool.type != "custom":
            omitted.append(tool.name or tool.type)
            vendors.append((at, tool.type))
            continue
        name = function_name(checked(tool.name, ToolName, f"{at}.name"))
        checked(tool.input_schema, dict[str, Any], f"{at}.input_schema")
        tools.append(function_tool(name, _description(tool, at), tool.input_schema, tool.strict))
    check_vendor_tools(vendors, bool(tools))
    parameters: dict[str, Any] = {"tools": tools}
    if choice := body.tool_choice:
        if choice.type == "tool" and choice.name in omitted:
            raise forced_hosted_tool(choice.name)
        if choice.type == "any" and omitted and not tools:
            raise forced_hosted_tool(omitted[0])
        if choice.type == "tool":
            name = function_name(checked(choice.name, ToolName, "tool_choice.name"))
            parameters["tool_choice"] = {"type": "function", "function": {"name": name}}
        else:
            parameters["tool_choice"] = _MODES[choice.type]
        parameters["parallel_tool_calls"] = not choice.disable_parallel_tool_use
    return parameters, omitted
