"""What the Responses and Messages APIs share about tools: their limits, names and kinds."""

from collections.abc import Sequence
from typing import Annotated, Any

from msgspec import Meta
from xxhash import xxh3_64_hexdigest

from laneway.core.errors import InvalidRequest, Unsupported, quote

MAX_TOOLS = 10_000
MAX_NAME_CHARS = 256
_BACKEND_NAME_CHARS = 64  # The limit of most providers.

#: The name of a tool or of a namespace.
ToolName = Annotated[str, Meta(min_length=1, max_length=MAX_NAME_CHARS)]

# How the types of the vendors' own tools begin, for those that may be left out. Agents offer a web
# search unasked. The others are only ways to reach functions, all of which the model is sent.
_OPTIONAL = ("web_search", "tool_search", "programmatic_tool_calling")
# Agents offer these unasked too, but in a request with no function they are what it is for.
_OPTIONAL_BESIDE_FUNCTIONS = ("image_generation", "advisor")


def check_vendor_tools(tools: Sequence[tuple[str, str]], has_functions: bool) -> None:
    """Refuses a vendor's own tool if the answer depends on it. Each is a field and a type."""
    optional = _OPTIONAL + _OPTIONAL_BESIDE_FUNCTIONS if has_functions else _OPTIONAL
    for field, kind in tools:
        if not kind.startswith(optional):
            cause = (
                f"{field}.type: only its vendor's own API can offer the tool {quote(kind)}; "
                "remove it, or declare it as a function that your program runs"
            )
            raise Unsupported(cause, field=f"{field}.type")


def check_tool_count(count: int, field: str) -> None:
    if count > MAX_TOOLS:
        raise InvalidRequest(f"a request may have at most {MAX_TOOLS:,} tools", field=field)


def forced_hosted_tool(name: str) -> Unsupported:
    cause = f"tool_choice forces {quote(name)}, which only its vendor's own API can offer"
    return Unsupported(cause, field="tool_choice")


def function_name(name: str, namespace: str | None = None) -> str:
    """Returns a backend's name for a tool, which is the same on every turn."""
    joined = f"{namespace}__{name}" if namespace else name
    if len(joined) <= _BACKEND_NAME_CHARS:
        return joined
    return f"{joined[9 - _BACKEND_NAME_CHARS :]}_{xxh3_64_hexdigest(joined.encode())[:8]}"


def function_tool(
    name: str, description: str | None, schema: dict[str, Any] | None, strict: bool | None
) -> dict[str, Any]:
    function: dict[str, Any] = {"name": name}
    if description:
        function["description"] = description
    function["parameters"] = schema or {"type": "object", "properties": {}}
    return {"type": "function", "function": function | ({"strict": True} if strict else {})}
