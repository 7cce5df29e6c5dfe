"""What programs may rely on, as one fact on each line. Run it to add new facts to `surface.txt`.

Every fact of the last release is there. One may be deleted, by hand, only if the break helps users
and CHANGELOG.md has its upgrade step.
"""

import asyncio
import importlib
import inspect
from pathlib import Path

import msgspec
import typer.main
from msgspec.structs import asdict, replace
from prometheus_client.parser import text_string_to_metric_families
from pydantic import BaseModel

from laneway.cli.main import app
from laneway.config.json_schema import config_schema
from laneway.config.plugins import GROUP
from laneway.config.schema import Config
from laneway.core import errors
from laneway.gateway import Gateway
from laneway.protocols.statuses import status_and_headers
from laneway.telemetry.gauges import gauge_lines
from laneway.telemetry.snapshot import CapView
from laneway.tools.planning.prices import PriceList
from laneway.tools.simulation.device_model import DeviceModel

RECORD = Path(__file__).with_name("surface.txt")
MODULES = "laneway.client", "laneway.adapter", "laneway.adapter.conformance"


def of_callable(name, function):
    parameters = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    needed = [p.name for p in parameters if p.default is p.empty and "VAR" not in p.kind.name]
    is_async = inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function)
    yield f"{name} is {'async' if is_async else 'callable'} with ({', '.join(needed)})"
    for place, parameter in enumerate(parameters, start=1):
        where = "by name" if parameter.kind is parameter.KEYWORD_ONLY else f"as argument {place}"
        yield f"{name} takes {parameter.name} {where}"


def of_class(name, cls):
    own = [base for base in cls.__mro__ if base.__module__.startswith("laneway.")]
    if issubclass(cls, Exception):
        kinds = (base.__name__ for base in own[1:] if base.__name__ != "GatewayError")
        yield from (f"{name} is a kind of {kind}" for kind in kinds)
    if issubclass(cls, BaseModel):
        yield from (f"{name}.{field} exists" for field in cls.model_fields)
    elif issubclass(cls, msgspec.Struct) or any("__init__" in vars(base) for base in own):
        yield from of_callable(name, cls if issubclass(cls, msgspec.Struct) else cls.__init__)
    if inspect.isabstract(cls):
        yield f"{name} needs only {', '.join(sorted(cls.__abstractmethods__))} of a subclass"
    for member in {member for base in own for member in vars(base) if member[0] != "_"}:
        if inspect.isfunction(value := getattr(cls, member, None)):
            yield from of_callable(f"{name}.{member}", value)
        elif not member.startswith("model_"):
            yield f"{name}.{member} exists"


def python_facts():
    yield f"entry points are in the group {GROUP}"
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            value, name = getattr(module, name), f"{module.__name__}.{name}"
            yield f"{name} exists"
            if inspect.isfunction(value):
                yield from of_callable(name, value)
            elif isinstance(value, type) and value.__module__.startswith("laneway."):
                yield from () if "_pb2" in value.__module__ else of_class(name, value)


def command_facts(command, name):
    needed = [p.opts[0] for p in command.params if p.required]
    yield f"{name} runs with ({', '.join(needed)})"
    for parameter in command.params:
        yield from (f"{name} takes {flag}" for flag in parameter.opts + parameter.secondary_opts)
        if parameter.envvar:
            yield f"{name} reads {parameter.envvar}"
    for word, subcommand in getattr(command, "commands", {}).items():
        yield from command_facts(subcommand, f"{name} {word}")


def key_facts(node, path, definitions):
    if "$ref" in node:
        node = definitions[node["$ref"].rpartition("/")[2]]
    kinds = node.get("type", [])
    if kinds := [kind for kind in ([kinds] if isinstance(kinds, str) else kinds) if kind != "null"]:
        yield from (f"{path} may be {kind}" for kind in node.get("enum", kinds))
    if "properties" in node:
        yield f"{path} needs ({', '.join(node.get('required', ()))})"
    for key, child in node.get("properties", {}).items():
        yield from key_facts(child, f"{path}.{key}", definitions)
    for option in node.get("anyOf", ()):
        yield from key_facts(option, path, definitions)
    for case in node.get("allOf", ()):
        adapter = case["if"]["properties"]["adapter"]["const"]
        yield from key_facts(case["then"], f"{path}({adapter})", definitions)
    for part, mark in (("items", "[]"), ("additionalProperties", ".*")):
        if isinstance(node.get(part), dict):
            yield from key_facts(node[part], path + mark, definitions)


def configuration_facts():
    """A key that every adapter takes is stated once."""
    schema = config_schema()
    definitions = schema["$defs"]
    common = definitions["BackendSettings"]["properties"]
    for name, definition in definitions.items():
        if name != "BackendSettings" and "adapter" in definition.get("required", ()):
            own = definition["properties"].items()
            definition["properties"] = {k: v for k, v in own if v != common.get(k)}
    yield from key_facts(schema, "config", definitions)
    yield from key_facts(definitions["BackendSettings"], "config.backends[]", definitions)
    for name, model in (("prices", PriceList), ("device", DeviceModel)):
        schema = model.model_json_schema()
        yield from key_facts(schema, name, schema.get("$defs"))


async def unstarted_gateway():
    return Gateway(Config(backends=[{"name": "a", "adapter": "vllm", "url": "127.0.0.1:1"}]))


def metric_facts(gateway):
    """A gauge's labels are read from a sample, so each is given a value."""
    now = asyncio.run(gateway.snapshot())
    ones = {name: 1 for name, value in asdict(now.backends[0]).items() if value is None}
    now.backends = [replace(now.backends[0], **ones)]
    now.tenant_budgets = now.backends_wanted = {"a": 1}
    now.tenant_caps = [CapView(tenant="a", limit="a", size=1, left=1)]
    own = {each.name: each.label_names for each in gateway.metrics.families.values()}
    text = b"".join(asyncio.run(gateway.metrics.render(gauge_lines(now)))).decode()
    for family in text_string_to_metric_families(text):
        if (name := family.name).startswith("laneway_"):
            labels = own.get(name) or own.get(f"{name}_total")
            if labels is None:
                labels = {label for sample in family.samples for label in sample.labels} - {"le"}
            yield from (f"{name} is a {family.type}", *(f"{name} has {each}" for each in labels))


def http_facts(protocol):
    yield from (f"POST {path}" for path in protocol.callers)
    yield from (f"{verb} {path}" for path, verbs in protocol.routes.items() for verb in verbs)
    for error in vars(errors).values():
        if isinstance(error, type) and issubclass(error, errors.GatewayError):
            yield f"{error.code} has the status {status_and_headers(error(''))[0]}"


def facts():
    gateway = asyncio.run(unstarted_gateway())
    kinds = {
        "python": python_facts(),
        "command": command_facts(typer.main.get_command(app), "laneway"),
        "key": configuration_facts(),
        "metric": metric_facts(gateway),
        "http": http_facts(gateway.api),
    }
    return {f"{kind}: {fact}" for kind, each in kinds.items() for fact in each}


def recorded():
    return set(RECORD.read_text().splitlines())


if __name__ == "__main__":
    RECORD.write_text("".join(f"{fact}\n" for fact in sorted(recorded() | facts())))
