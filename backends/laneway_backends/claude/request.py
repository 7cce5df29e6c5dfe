"""Writes a request as a body for the Messages API."""

from collections.abc import Mapping
from typing import Any, Literal

from msgspec import Struct

from laneway.adapter import ClaudeHints, InvalidRequest, Request
from laneway_backends.claude.history import THINKING_TYPES, Block, Markable, read_as, write_history
from laneway_backends.claude.models import Model, model_named
from laneway_backends.wire.tenancy import tenant_id

MIN_BUDGET_TOKENS = 1024
# The `budget_tokens` for each effort, on a model whose thinking is not adaptive.
_BUDGETS = {"low": 2048, "medium": 8192, "high": 16_384, "xhigh": 24_576, "max": 24_576}
_SAMPLING = ("temperature", "top_p", "top_k")
_MODES = {"auto": "auto", "required": "any", "none": "none"}
# Any other feature that is a parameter is one that the operator has said the backend `supports`.
_TRANSLATED = frozenset(
    {"stop", "tools", "tool_choice", "parallel_tool_calls", "response_format", "reasoning_effort"}
)
_NO_HINTS = ClaudeHints()


class _Function(Markable):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class _Tool(Markable):
    type: Literal["function"]
    function: _Function


class _NamedChoice(Struct):
    function: _Function


class _Schema(Struct):
    schema: dict[str, Any]
    description: str | None = None


class _Format(Struct):
    type: Literal["json_schema"]
    json_schema: _Schema


def write_body(request: Request, keeps_thinking: bool = True) -> dict[str, Any]:
    """Without `keeps_thinking`, the signed thinking of earlier turns is left out."""
    model, hints = model_named(request.model), request.claude or _NO_HINTS
    given = request.parameters
    system, turns = write_history(hints.messages or request.messages, keeps_thinking)
    if mark := hints.cache_control or given.get("cache_control"):
        for block in turns[-1]["content"][-1:]:  # Not every cloud takes it on the request itself.
            block.setdefault("cache_control", mark)
    _end_with_prefill(turns, request.reply_so_far)
    body = {k: v for k, v in given.items() if k in request.features and k not in _TRANSLATED}
    body |= {"model": request.model, "messages": turns, "stream": True}
    body["max_tokens"] = request.max_tokens or model.default_max_tokens
    if system:
        body["system"] = system
    if stops := given.get("stop"):
        body["stop_sequences"] = stops
    if "tools" in given:
        body |= _tools(given, hints.tool_marks)
    if user := request.hints.get("safety_identifier") or request.hints.get("user"):
        body["metadata"] = {"user_id": tenant_id(request.cache_salt, user)}
    if "thinking" not in body and (thinking := _thinking(request, model, body)):
        body["thinking"] = thinking
    if config := _output_config(request, model):
        body["output_config"] = config
    return body


def _end_with_prefill(turns: list[Block], reply_so_far: str) -> None:
    """A final assistant's turn is the start of the reply, and may not end in white space."""
    if reply_so_far and turns[-1]["role"] != "assistant":
        turns.append({"role": "assistant", "content": [{"type": "text", "text": ""}]})
    if turns[-1]["role"] == "assistant" and "text" in (last := turns[-1]["content"][-1]):
        last["text"] = (last["text"] + reply_so_far).rstrip()


def _tools(given: Mapping[str, Any], marks: Mapping[str, Any]) -> dict[str, Any]:
    tools = []
    for each in read_as(given["tools"], list[_Tool], "tools"):
        function = each.function
        schema = {"type": "object"} | (function.parameters or {"properties": {}})
        optional = {"description": function.description, "strict": function.strict}
        optional["cache_control"] = marks.get(function.name)
        tool = {"name": function.name, "input_schema": schema}
        tools.append(each.marked(function.marked(tool | {k: v for k, v in optional.items() if v})))
    choice: Block
    if isinstance(wanted := given.get("tool_choice", "auto"), str):
        choice = {"type": _MODES[wanted]}
    else:
        name = read_as(wanted, _NamedChoice, "tool_choice").function.name
        choice = {"type": "tool", "name": name}
    if given.get("parallel_tool_calls") is False and wanted != "none":
        choice["disable_parallel_tool_use"] = True
    return {"tools": tools} | ({} if choice == {"type": "auto"} else {"tool_choice": choice})


def _effort(request: Request) -> str | None:
    effort: str | None = request.parameters.get("reasoning_effort")
    return "low" if effort == "minimal" else effort


def _output_config(request: Request, model: Model) -> Block:
    config: Block = {}
    if (effort := _effort(request)) not in (None, "none") and model.takes_effort:
        # From the Messages API, a `reasoning_effort` may stand only for a budget that is sent too.
        hints = request.claude
        if not hints or hints.effort or _callers_thinking(hints, model) is None:
            config["effort"] = (hints and hints.effort) or effort
    if wanted := request.parameters.get("response_format"):
        named = read_as(wanted, _Format, "response_format").json_schema
        described = {"description": named.description} if named.description else {}
        config["format"] = {"type": "json_schema", "schema": described | named.schema}
    return config


def _callers_thinking(hints: ClaudeHints, model: Model) -> Block | None:
    """Returns the `thinking` of a caller of the Messages API, if this model takes it as it is."""
    unsuited = {"enabled", "adaptive", "disabled"} - model.thinking_types
    return (
        dict(hints.thinking) if hints.thinking and hints.thinking["type"] not in unsuited else None
    )


def _thinking(request: Request, model: Model, body: dict[str, Any]) -> Block | None:
    """Says how the model is to think, in the form that it takes."""
    effort, hints = _effort(request), request.claude
    is_adaptive = "adaptive" in model.thinking_types
    if effort == "none":
        return {"type": "disabled"} if is_adaptive else None
    # On the Messages API, an effort alone does not turn thinking on.
    is_wanted = (hints.thinking and hints.thinking["type"] != "disabled") if hints else effort
    if not (is_wanted and model.thinking_types):
        return None
    if not (thinking := hints and _callers_thinking(hints, model)):
        if is_adaptive:
            return {"type": "adaptive", "display": "summarized"}
        if (budget := _BUDGETS.get(effort or "medium")) is None:
            cause = f"reasoning_effort must be none, minimal, {', '.join(_BUDGETS)}"
            raise InvalidRequest(cause, field="reasoning_effort")
        budget = min(budget, max(MIN_BUDGET_TOKENS, body["max_tokens"] // 2))
        thinking = {"type": "enabled", "budget_tokens": budget}
    return _within_budget(thinking, request, body) if thinking["type"] == "enabled" else thinking


def _within_budget(thinking: Block, request: Request, body: dict[str, Any]) -> Block | None:
    """Fits thinking with a budget to the rest of a request, with which it often cannot go."""
    if not _can_begin_with_thinking(body["messages"]):
        return None
    is_forced = body.get("tool_choice", {}).get("type") in ("any", "tool")
    conflict = is_forced or body["max_tokens"] <= MIN_BUDGET_TOKENS
    if conflict or not request.features.isdisjoint(_SAMPLING):
        # What the caller insists on is sent, and the server says what is wrong with it.
        insists = "reasoning_effort" in request.features or (
            request.claude and request.claude.thinking == thinking
        )
        return thinking if insists else None
    if thinking.get("budget_tokens", 0) >= body["max_tokens"]:  # The gateway may have lowered it.
        return thinking | {"budget_tokens": max(MIN_BUDGET_TOKENS, body["max_tokens"] // 2)}
    return thinking


def _can_begin_with_thinking(turns: list[Block]) -> bool:
    """A tool loop is one turn to Claude, and one that began with no signed thinking gets none."""
    if turns[-1]["role"] == "assistant":
        return False
    has_thinking = True
    for turn in reversed(turns):
        first = turn["content"][0]["type"] if turn["content"] else ""
        if turn["role"] == "assistant":
            has_thinking = first in THINKING_TYPES
        elif first != "tool_result":
            break
    return has_thinking
