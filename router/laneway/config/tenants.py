"""The sections that say who may call the gateway: the tenants, their issuer, and the admin."""

from typing import Annotated, Any, Self

from pydantic import AfterValidator, ByteSize, Field, PlainValidator, model_validator

from laneway.core.durations import Duration
from laneway.core.hosts import is_loopback
from laneway.core.limits import Limits
from laneway.core.section import AnyOf, File, Section, Tag, Tags, Variable, Word, split_url

#: Maps each claim to its accepted values, or to the claims that must be nested in it.
Claims = dict[str, "tuple[str, ...] | Claims"]


def claim_text(value: object) -> str:
    """Returns a claim as text for comparison, since YAML reads an id of digits as a number."""
    return str(value).lower() if isinstance(value, bool) else str(value)


def _claims(given: Any) -> Claims:
    if not (isinstance(given, dict) and given):
        raise ValueError("expected a claim and its value, as in {groups: search-team}")
    claims: Claims = {}
    for name, wanted in given.items():
        values = wanted if isinstance(wanted, list) else [wanted]
        if isinstance(wanted, dict):
            claims[str(name)] = _claims(wanted)
        elif values and all(isinstance(each, str | int) for each in values):
            claims[str(name)] = tuple(map(claim_text, values))
        else:
            raise ValueError(f"the claim {name} needs a value, or a list of values")
    return claims


def is_safe_for_keys(url: str) -> bool:
    """Whether a URL uses HTTPS or loopback, so that its signing keys cannot be forged."""
    parts = split_url(url)
    return "://" in url and (
        parts.scheme == "https" or (parts.scheme == "http" and is_loopback(parts.hostname or ""))
    )


class Jwt(Section):
    """The issuer whose tokens callers may send in place of a key."""

    issuer: Annotated[str, Field(min_length=1), AfterValidator(str.strip)]
    audience: Annotated[AnyOf, Field(min_length=1)]
    #: By default, the keys are found by OpenID Connect discovery.
    jwks_file: File | None = None
    #: The claim that names the end user, for a request that names none.
    user_claim: str = "sub"

    @model_validator(mode="after")
    def _has_a_safe_source_of_keys(self) -> Self:
        if not (self.jwks_file or ("://" in self.issuer and is_safe_for_keys(self.issuer))):
            raise ValueError("`issuer` must begin with https://, unless `jwks_file` has its keys")
        return self


class Tenant(Section):
    name: Word
    api_key_env: Variable | None = None
    api_key_file: File | None = None
    #: A token that has all of these claims authenticates as this tenant.
    claims: Annotated[
        dict[str, Any] | None, PlainValidator(_claims, json_schema_input_type=dict[str, Any])
    ] = None
    #: A client certificate that has one of these names authenticates as this tenant.
    certificate: AnyOf = frozenset()
    #: The models that the tenant may use. By default, it may use all of them.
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
            raise ValueError("the admin needs `api_key_env` or `api_key_file`")
        return self
