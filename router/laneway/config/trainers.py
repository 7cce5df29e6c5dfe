"""An entry under `trainers`: a Ray cluster that fine-tunes models."""

from functools import cached_property
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, Field

from laneway.core.files import read_keys
from laneway.core.section import File, ModelNames, Section, Tags, Variable, Word, plain_url


def _absolute(path: Path) -> Path:
    if not path.is_absolute():
        raise ValueError("give a whole path, which is the same on the trainer and the engines")
    return path


class Trainer(Section):
    name: Word
    url: Annotated[str, AfterValidator(plain_url)]
    api_key_env: Variable | None = None
    labels: Tags = ()
    #: For each public name, the weights that transformers is to load.
    models: ModelNames = Field(min_length=1)
    folder: Annotated[File, AfterValidator(_absolute)]
    gpus: int = Field(1, ge=0, le=16)
    max_jobs: int = Field(1, ge=1, le=1000)
    shares_gpus_with: Tags = ()
    python: str = "python"

    def api_key(self) -> str:
        return next(iter(read_keys(self.api_key_env, None, f"trainer {self.name}")), "")

    @cached_property
    def tags(self) -> frozenset[str]:
        """The words by which `require` can name it."""
        owned = () if "hosted" in self.labels else ("owned",)
        return frozenset({self.name.lower(), "gpu" if self.gpus else "cpu", *self.labels, *owned})
