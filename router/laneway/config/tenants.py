"""The sections that say who may call the gateway: the tenants and the admin."""

from typing import Annotated, Self

from pydantic import ByteSize, Field, model_validator

from laneway.core.durations import Duration
from laneway.core.limits import Limits
from laneway.core.section import AnyOf, File, Section, Tag, Tags, Variable, Word


class Tenant(Section):
    name: Word
    api_key_env: Variable | None = None
    api_key_file: File | None = None
    #: Left out, it may use them all.
    models: AnyOf | None = None
    limits: Limits = Limits()
    max_class: Tag | None = None
    require: Tags = ()
    storage: ByteSize | None = None


class Admin(Section):
    api_key_env: Variable | None = None
    api_key_file: File | None = None
    usage_retention_s: Annotated[Duration, Field(ge=86_400)] = Field(
        400 * 86_400.0, alias="usage_retention"
    )

    @model_validator(mode="after")
    def _has_a_key(self) -> Self:
        if not (self.api_key_env or self.api_key_file):
            raise ValueError("it needs `api_key_env` or `api_key_file`")
        return self
