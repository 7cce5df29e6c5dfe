"""The tools of one request of the Responses API, as the plain functions that a backend knows."""

from typing import Any, Literal, NamedTuple

from msgspec import Struct

from laneway.core.errors import InvalidRequest, quote
from laneway.core.parameters import checked
from laneway.protocols.tools import (
    ToolName,
    check_tool_count,
    check_vendor_tools,
    forced_hosted_tool,
    function_name,
    function_tool,
)
from laneway.protocols.writer import Json

_KINDS = ("function", "custom")
#: The function that stands for a search for tools which the client runs.
TOOL_SEARCH = "tool_search"


class Tool(NamedTuple):
    name: str
    namespace: str | None = None
    #: A `custom` tool's input is free text, which a backend writes as the argument `input`.
    kind: str = "function"


class _Typed(Struct):
    type: str


class _Format(Struct):
    syntax: str = ""
    definition: str = ""


class _Declared(Struct):
    type: str
    name: ToolName
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None
    format: _Format | None = None


class _Namespace(Struct):
    name: ToolName
    tools: list[Any]
    description: str | None = None


class _Named(Struct):
    name: ToolName
    namespace: str | None = None


class _Allowed(Struct):
    tools: list[Any]
    mode: Literal["auto", "required", "none"] = "auto"


class Toolbox:
    def __init__(self) -> None:
        #: The tools that can be served, as a response repeats them.
        self.echoed: list[Json] = []
        #: The ids of the conversation's earlier calls.
        self.used_ids: set[str] = set()
        #: The field and the type of each of the others.
        self._vendors: list[tuple[str, str]] = []
        self._count = 0
        self._tools: dict[str, Tool] = {}
        self._by_short_name: dict[str, str] = {}
        self._functions: dict[str, Json] = {}

    @property
    def omitted(self) -> list[str]:
        return [kind for _, kind in self._vendors]

    def declare(self, tools: list[Any], field: str) -> None:
        """Adds tools. One that is declared again replaces the earlier."""
        self._count_in(tools, field)
        for number, given in enumerate(tools):
            at = f"{field}[{number}]"
            if checked(given, _Typed, at).type == "namespace":
                namespace: _Namespace = checked(given, _Namespace, at)
                self._count_in(namespace.tools, f"{at}.tools")
                for place, member in enumerate(namespace.tools):
                    # The model reads the namespace's description once, with its first tool.
                    preface = None if place else namespace.description
                    self._add(member, f"{at}.tools[{place}]", namespace.name, preface)
                self.echoed.append({"description": ""} | given)
            elif self._add(given, at):
                unset = {"description": None, "parameters": None, "strict": False}
                self.echoed.append(unset | given if given["type"] == "function" else given)

    def called(self, name: str) -> Tool:
        """Returns the tool that a backend's name stands for."""
        return self._tools.get(name) or Tool(name)

    def parameters(self, choice: str | Json | None) -> Json:
        """Returns the chat parameters for these tools and a `tool_choice`."""
        functions = self._functions
        check_vendor_tools(self._vendors, bool(functions))
        if isinstance(choice, dict):
            if checked(choice, _Typed, "tool_choice").type != "allowed_tools":
                name = self._chosen(choice, "tool_choice")
                if name is None:
                    raise forced_hosted_tool(choice["type"])
                choice = {"type": "function", "function": {"name": name}}
            else:
                allowed: _Allowed = checked(choice, _Allowed, "tool_choice")
                names = {self._chosen(each, "tool_choice.tools") for each in allowed.tools}
                functions = {name: each for name, each in functions.items() if name in names}
                choice = allowed.mode
        if choice == "required" and self.omitted and not functions:
            raise forced_hosted_tool(self.omitted[0])
        return {"tools": list(functions.values()), "tool_choice": choice}

    def _count_in(self, tools: list[Any], field: str) -> None:
        self._count += len(tools)
        check_tool_count(self._count, field)

    def _add(
        self, given: Any, field: str, namespace: str | None = None, preface: str | None = None
    ) -> bool:
        """Adds one tool, and returns whether it can be served."""
        kind = checked(given, _Typed, field).type
        if kind == TOOL_SEARCH and given.get("execution") == "client":
            given = given | {"name": TOOL_SEARCH}
        elif kind not in _KINDS:
            self._vendors.append((field, kind))
            return False
        declared: _Declared = checked(given, _Declared, field)
        tool = Tool(declared.name, namespace, kind)
        name = function_name(tool.name, namespace)
        if self._tools.setdefault(name, tool) != tool:
            raise InvalidRequest(f"{field}: two tools would be named {quote(name)}", field=field)
        self._by_short_name.setdefault(tool.name, name)
        schema = _text_schema(declared.format) if kind == "custom" else declared.parameters
        description = "\n\n".join(filter(None, (preface, declared.description)))
        self._functions[name] = function_tool(name, description, schema, declared.strict)
        return True

    def _chosen(self, choice: Any, field: str) -> str | None:
        """Returns the backend's name for the tool that a choice names, or None for a hosted one."""
        if checked(choice, _Typed, field).type not in _KINDS:
            return None
        named: _Named = checked(choice, _Named, field)
        if (name := function_name(named.name, named.namespace)) in self._tools:
            return name
        if named.name not in self._by_short_name:
            raise InvalidRequest(f"{field}: there is no tool {quote(named.name)}", field=field)
        return self._by_short_name[named.name]


def _text_schema(wanted: _Format | None) -> Json:
    description = "The tool's whole input, as plain text."
    if wanted and wanted.definition:
        description += f" It must follow this {wanted.syntax} grammar:\n{wanted.definition}"
    text = {"type": "string", "description": description}
    return {"type": "object", "properties": {"input": text}, "required": ["input"]}
