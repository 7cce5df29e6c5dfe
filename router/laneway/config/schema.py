"""The configuration's schema. It reads no file."""

from typing import Any, Self

from pydantic import model_validator

from laneway.config.checks import find_problems
from laneway.config.sections import Sections
from laneway.core.section import problems_at


class Config(Sections):
    @model_validator(mode="before")
    @classmethod
    def _refuse_litellm_file(cls, given: Any) -> Any:
        if isinstance(given, dict) and "model_list" in given:
            cause = "this is a LiteLLM file; docs/migrating.md shows how to rewrite it"
            raise problems_at((("model_list",), cause))
        return given

    @model_validator(mode="after")
    def _check_across_sections(self) -> Self:
        if problems := list(find_problems(self)):
            raise problems_at(*problems)
        return self
