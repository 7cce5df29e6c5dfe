"""The configuration's JSON Schema, for editors. It has only the usual spelling of each key."""

from typing import Any

from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue, models_json_schema
from pydantic_core import core_schema

from laneway.config.plugins import find_adapter, installed_adapters
from laneway.config.schema import Config
from laneway.core.section import Section, as_list

_NAME = {"type": ["string", "integer"]}


class _AsTyped(GenerateJsonSchema):
    def function_before_schema(
        self, schema: core_schema.BeforeValidatorFunctionSchema
    ) -> JsonSchemaValue:
        inner = super().function_before_schema(schema)
        if schema["function"]["function"] is not as_list:
            return inner
        item = _NAME if inner["items"] == {"type": "string"} else inner["items"]
        return {"anyOf": [item, {"type": "array", "items": item}]}

    def default_schema(self, schema: core_schema.WithDefaultSchema) -> JsonSchemaValue:
        """Omits defaults, because their parsed form is not what a user would type."""
        return self.generate_inner(schema["schema"])

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def config_schema() -> dict[str, Any]:
    settings = {name: find_adapter(name).Settings for name in sorted(installed_adapters())}
    models: list[type[Section]] = [Config, *settings.values()]
    references, whole = models_json_schema(
        [(model, "validation") for model in models],
        schema_generator=_AsTyped,
    )
    schema: dict[str, Any] = whole["$defs"].pop("Config")
    schema["properties"]["backends"]["items"] = {
        "type": "object",
        "required": ["name", "adapter"],
        "properties": {"adapter": {"type": "string", "examples": list(settings)}},
        "allOf": [
            {
                "if": {"required": ["adapter"], "properties": {"adapter": {"const": name}}},
                "then": references[model, "validation"],
            }
            for name, model in settings.items()
        ],
    }
    del schema["title"]
    heading = {"$schema": _AsTyped.schema_dialect, "title": "Laneway's configuration"}
    return heading | schema | whole
