"""The generation parameters that Laneway knows, with their types and their neutral values.

A neutral value, such as `n: 1`, needs no support from a backend. The names are those of the OpenAI
API, and docs/api.md shows the same table to callers.
"""

import gc
from functools import cache
from typing import Annotated, Any, Literal, NamedTuple, TypedDict

import msgspec
from msgspec import Meta

from laneway.core.errors import InvalidRequest, quote

MAX_CHOICES = 128
MAX_NESTING = 64
MAX_PARAMETERS = 128

Penalty = Annotated[float, Meta(ge=-2, le=2)]
Probability = Annotated[float, Meta(ge=0, le=1)]
Name = Annotated[str, Meta(min_length=1)]


class _Function(TypedDict):
    name: Name


class _Tool(msgspec.Struct):
    type: Name
    function: _Function | None = None


class _ResponseFormat(msgspec.Struct):
    type: Name


class _Parameter(NamedTuple):
    type: Any
    neutral: tuple[Any, ...] = ()
    # A model's own default may differ from the neutral value, so that value is still sent.
    always_sent: bool = False
    # A hint never changes the answer, so it is left out for a backend that does not support it.
    is_hint: bool = False


_KNOWN = {
    "temperature": _Parameter(Annotated[float, Meta(ge=0, le=2)], (1,), always_sent=True),
    "top_p": _Parameter(Probability, (1,), always_sent=True),
    "top_k": _Parameter(Annotated[int, Meta(ge=-1)], (0, -1), always_sent=True),
    "min_p": _Parameter(Probability, (0,), always_sent=True),
    "repetition_penalty": _Parameter(Annotated[float, Meta(gt=0, le=100)], (1,), always_sent=True),
    "frequency_penalty": _Parameter(Penalty, (0,), always_sent=True),
    "presence_penalty": _Parameter(Penalty, (0,), always_sent=True),
    "logit_bias": _Parameter(dict[str, float], ({},)),
    "seed": _Parameter(int),
    "stop": _Parameter(Annotated[list[Name], Meta(max_length=64)], ([],)),
    "n": _Parameter(Annotated[int, Meta(ge=1, le=MAX_CHOICES)], (1,)),
    "logprobs": _Parameter(bool, (False,)),
    "top_logprobs": _Parameter(Annotated[int, Meta(ge=0, le=100)], (0,)),
    "tools": _Parameter(list[_Tool], ([],)),
    "tool_choice": _Parameter(Literal["auto", "none", "required"] | dict[str, Any], ("auto",)),
    "parallel_tool_calls": _Parameter(bool, (True,)),
    "response_format": _Parameter(_ResponseFormat, ({"type": "text"},)),
    "reasoning_effort": _Parameter(Name),
    "dimensions": _Parameter(Annotated[int, Meta(ge=1)]),
    "echo": _Parameter(bool, (False,)),
    "best_of": _Parameter(Annotated[int, Meta(ge=1)], (1,)),
    "suffix": _Parameter(str, ("",)),
    "modalities": _Parameter(list[str], (["text"],)),
    "store": _Parameter(bool, is_hint=True),
    "prompt_cache_retention": _Parameter(str, is_hint=True),
    "prompt_cache_options": _Parameter(dict[str, Any], is_hint=True),
    "cache_control": _Parameter(dict[str, Any], is_hint=True),
    "prediction": _Parameter(dict[str, Any], is_hint=True),
    "request_id": _Parameter(str, is_hint=True),
}
KNOWN_PARAMETERS = frozenset(_KNOWN)

# With these a caller could jump an engine's queue or probe another tenant's cache.
_SET_BY_GATEWAY = frozenset({"priority", "cache_salt"})
#: The operations that a backend serves only if its adapter lists them. Each is also a feature.
OPERATION_FEATURES = frozenset({"rerank", "generate", "transcription", "translation", "speech"})
# Features that say what a request is. A parameter of such a name must not pass for one of them.
_NOT_PARAMETERS = OPERATION_FEATURES | {"embeddings", "token_inputs", "prompt_list", "continue"}

# The servers read these fields for the gateway. Passing them on as parameters would let a caller
# bypass the gateway's decisions.
GATEWAY_FIELDS = frozenset(
    {"model", "messages", "prompt", "max_tokens", "max_completion_tokens", "stream"}
    | {"stream_options", "latency_class", "service_tier", "user", "safety_identifier"}
    | {"metadata", "prompt_cache_key", "session_id", "ttft_target", "agent_mode"}
    | {"encoding_format"}
)


def read_parameters(given: dict[str, Any]) -> tuple[dict[str, Any], set[str]]:
    """Returns the parameters worth sending, and the names of those that a backend must honour."""
    if len(given) > MAX_PARAMETERS:
        raise InvalidRequest(f"a request may have at most {MAX_PARAMETERS} parameters")
    kept: dict[str, Any] = {}
    meaningful: set[str] = set()
    for name, value in given.items():
        if value is None or name in _SET_BY_GATEWAY:
            continue
        if name in ("functions", "function_call"):
            raise InvalidRequest(f"{name} is obsolete; use tools and tool_choice", field=name)
        check_nesting(value, name)
        if name == "stop" and isinstance(value, str):
            value = [value] if value else []
        known = _KNOWN.get(name)
        if known:
            checked(value, known.type, name)
        if known and (known.is_hint or value in known.neutral or _is_moot(name, value, given)):
            if known.is_hint or known.always_sent:
                kept[name] = value
        else:
            kept[name] = value
            meaningful.add(f"parameter {name}" if name in _NOT_PARAMETERS else name)
    for name, needed in (("tool_choice", "tools"), ("top_logprobs", "logprobs")):
        if name in kept and needed not in kept:
            raise InvalidRequest(f"{name} needs {needed}", field=name)
    if isinstance(choice := kept.get("tool_choice"), dict) and "function" in choice:
        named = checked(choice["function"], _Function, "tool_choice.function")["name"]
        if named not in ((tool.get("function") or {}).get("name") for tool in kept["tools"]):
            raise InvalidRequest(f"there is no tool {quote(named)}", field="tool_choice")
    return kept, meaningful


def _is_moot(name: str, value: Any, given: dict[str, Any]) -> bool:
    """Whether another parameter leaves this one with nothing to change."""
    if name == "seed":
        return given.get("temperature") == 0
    if name == "parallel_tool_calls" or (name == "tool_choice" and value == "none"):
        return not given.get("tools")
    return False


def checked(value: Any, expected: Any, field: str) -> Any:
    """Converts `value` to the `expected` type, or raises an error that names the field."""
    try:
        return msgspec.convert((value,), _holder_of(expected)).value
    except msgspec.ValidationError as error:
        problem, _, path = str(error).partition(" - at `$[0]")
        field = (field + path.rstrip("`")).lstrip(".")
        raise InvalidRequest(f"{field or 'the request'}: {problem}", field=field) from None


@cache
def _holder_of(expected: Any) -> Any:
    """Wraps a type in a struct, since msgspec analyses any other type again for each value."""
    return msgspec.defstruct("Holder", [("value", expected)], array_like=True)


def check_nesting(value: Any, field: str) -> None:
    level = [value]
    for _ in range(MAX_NESTING + 1):
        if not (level := gc.get_referents(*level)):  # All that they contain, with no Python loop.
            return
    raise InvalidRequest(f"{quote(field)} is nested more than {MAX_NESTING} deep", field=field)
