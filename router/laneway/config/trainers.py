"""An entry under `trainers`: a Ray cluster that fine-tunes models."""

from functools import cached_property
from pathlib import Path
from typing import Annotated, Self

from pydantic import AfterValidator, Field, ValidationInfo, field_validator, model_validator

from laneway.core.files import read_keys
from laneway.core.hosts import is_private
from laneway.core.section import (
    File,
    ModelNames,
    Section,
    Tags,
    Variable,
    Word,
    problems_at,
    split_url,
    url_for_key,
)


def _absolute(path: Path) -> Path:
    if not path.is_absolute():
        raise ValueError(
            "give an absolute path, which must be the same on the trainer and the engines"
        )
    return path


class Trainer(Section):
    name: Word
    api_key_env: Variable | None = None
    url: str
    labels: Tags = ()
    #: Maps each public model name to the weights that `transformers` loads.
    models: ModelNames = Field(min_length=1)
    folder: Annotated[File, AfterValidator(_absolute)]
    gpus: int = Field(1, ge=0, le=16)
    max_jobs: int = Field(1, ge=1, le=1000)
    shares_gpus_with: Tags = ()
    python: str = "python"

    @field_validator("url")
    @classmethod
    def _check_url(cls, text: str, info: ValidationInfo) -> str:
        return url_for_key(text, has_key=bool(info.data.get("api_key_env")))

    @model_validator(mode="after")
    def _says_whose_it_is(self) -> Self:
        is_labelled = not {"owned", "hosted"}.isdisjoint(self.labels)
        if not (is_labelled or is_private(split_url(self.url).hostname or "")):
            cause = (
                "this address may be outside your network; add `labels: [owned]` if the cluster "
                "is yours, or else `labels: [hosted]`"
            )
            raise problems_at((("url",), cause))
        return self

    def api_key(self) -> str:
        return next(iter(read_keys(self.api_key_env, None, f"trainer {self.name}")), "")

    @cached_property
    def tags(self) -> frozenset[str]:
        """The words that `require` can match: the trainer's name, hardware and labels."""
        owned = () if "hosted" in self.labels else ("owned",)
        return frozenset({self.name.lower(), "gpu" if self.gpus else "cpu", *self.labels, *owned})
