"""The configuration's schema. It reads no file."""

from typing import Self

from pydantic import model_validator

from laneway.config.checks import find_problems
from laneway.config.sections import Sections
from laneway.core.section import problems_at


class Config(Sections):
    @model_validator(mode="after")
    def _check_across_sections(self) -> Self:
        if problems := list(find_problems(self)):
            raise problems_at(*problems)
        return self
