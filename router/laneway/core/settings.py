"""The settings of a backend and of its models, which adapters and the scheduler read."""

import ssl
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self
from urllib.parse import urlsplit

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    field_validator,
    model_validator,
)
from pydantic.json_schema import SkipJsonSchema

from laneway.core.durations import (
    PositiveDuration,
)
from laneway.core.files import read_keys, tls_context
from laneway.core.headers import FromEnvironment, Headers
from laneway.core.limits import Limits
from laneway.core.pools import DiscoveryKind, Pool, address_in, as_pool, entry_of, service_in
from laneway.core.prices import CLAUDE_CACHE_READ_FACTOR, PRICE_ADVICE, Price, TokenPrice
from laneway.core.section import (
    File,
    Section,
    Tag,
    Tags,
    Word,
    as_list,
    as_lower_case,
    as_name_map,
    as_url_section,
    check_variable,
    check_word,
    plain_keys,
    plain_url,
    problems_at,
)

_TOKEN_PRICES = frozenset({"input_per_mtok", "output_per_mtok"})
_AUDIO_PRICES = frozenset({"per_audio_hour", "per_million_characters"})


class ModelSettings(Section):
    """One model's own settings on one backend. What it leaves out is the backend's."""

    #: The backend's name for the model. Left out, it is the public name.
    name: str = ""
    context_tokens: Annotated[int, Field(ge=1)] | None = None
    price: TokenPrice = TokenPrice()
    limits: Limits = Limits()
    supports: Tags = ()
    lacks: Tags = ()


def _own_names(value: Any) -> Any:
    """Reduces `models` to the backend's name for each public name."""
    if not isinstance(value := as_name_map(value), dict):
        return value
    return {
        public: (plain_keys(own).get("name") if isinstance(own, dict) else own) or public
        for public, own in value.items()
    }


def _own_settings(value: Any) -> Any:
    """Picks from `models` those that have settings."""
    entries = value.items() if isinstance(value, dict) else ()
    return {public: own for public, own in entries if isinstance(own, dict)}


class BackendTls(Section):
    """A private authority to trust, and a certificate to show."""

    ca: File | None = None
    cert: File | None = None
    key: File | None = None

    @model_validator(mode="after")
    def _has_both(self) -> Self:
        if bool(self.cert) != bool(self.key):
            raise ValueError("`cert` and `key` go together")
        return self


def _exporter_url(text: str) -> str:
    url = urlsplit(plain_url(text))
    return url._replace(path=url.path or "/metrics").geturl()


class Dcgm(Section):
    """Where a backend's GPUs report their temperature and energy."""

    url: Annotated[str, AfterValidator(_exporter_url)]
    #: By index or UUID. Left out, all that the exporter has.
    gpus: Annotated[tuple[str, ...], BeforeValidator(as_list)] = ()
    max_celsius: float = Field(85, ge=40, le=120)


class TransferProtocol(NamedTuple):
    """How an adapter's engines pass a prompt's KV cache from a prefill engine to a decode one."""

    #: Engines are paired only if this is the same.
    name: str
    #: The `Request.features` that a disaggregated request cannot have.
    lacks: frozenset[str] = frozenset()
    #: Whether a decode engine can also serve a whole request, including its prefill.
    serves_whole: bool = True
    #: The attempt fails if the first token has not come this long after the hand-over.
    expires_in_s: float | None = None


class BackendSettings(Section):
    """The keys of any entry under `backends`. An adapter subclasses this to add its own."""

    #: A subclass sets this if its adapter implements `prefill`. Its backends can then have a role.
    transfer_protocol: ClassVar[TransferProtocol | None] = None

    name: Word
    adapter: Tag
    hardware: str = "other"
    labels: Tags = ()
    enabled: bool = True
    models: Annotated[
        dict[str, str],
        BeforeValidator(_own_names, dict[str, str | ModelSettings] | list[str] | str),
    ] = {}
    #: The other half of the key `models`: the settings of those that have their own.
    per_model: Annotated[
        SkipJsonSchema[dict[str, ModelSettings]],
        BeforeValidator(_own_settings),
        Field(validation_alias="models", exclude=True),
    ] = {}
    price: Price = Price()
    limits: Limits = Limits()
    supports: Tags = ()
    lacks: Tags = ()
    api_key_env: str | None = None
    api_key_file: File | None = None
    #: Sent with every call. A value is text, or `{env: NAME}`.
    headers: Headers = Field({}, repr=False)
    tls: BackendTls | None = None
    #: The longest that it may be silent in a reply. It replaces both timeouts under `failover`.
    timeout_s: PositiveDuration | None = Field(None, alias="timeout")
    dcgm: Annotated[Dcgm | None, BeforeValidator(as_url_section, Dcgm | str | None)] = None
    pool: Annotated[Pool | None, BeforeValidator(as_pool, Pool | DiscoveryKind | bool | None)] = (
        None
    )
    role: Annotated[Literal["prefill", "decode", "both"] | None, BeforeValidator(as_lower_case)] = (
        None
    )
    #: Engines are paired only within a group. Left out, the group is the backend's `hardware`.
    transfer_group: Tag | None = None

    # Not in the annotations, so that they still apply when a subclass gives another default.
    _check_hardware = field_validator("hardware")(lambda value: check_word(value).lower())
    _check_variable = field_validator("api_key_env")(lambda value: value and check_variable(value))

    def is_hosted(self) -> bool:
        """Whether prompts sent here leave the operator's network. A label overrides this."""
        return False

    def address(self) -> str:
        """For a member of a pool, the IP address to connect to in place of its URL's host."""
        return address_in(self.name)

    @property
    def entry(self) -> str:
        return entry_of(self.name)

    @property
    def prefills_for_others(self) -> bool:
        return self.role in ("prefill", "both")

    @property
    def takes_transfers(self) -> bool:
        return self.role in ("decode", "both")

    @property
    def serves_whole(self) -> bool:
        """Whether the backend can do both the prefill and the decoding of one request."""
        if not (self.role and self.transfer_protocol):
            return True
        return self.takes_transfers and self.transfer_protocol.serves_whole

    def pairing(self, model: str) -> tuple[str, ...]:
        """Returns the settings that a prefill engine and its decode engine must share."""
        protocol = self.transfer_protocol.name if self.transfer_protocol else ""
        return protocol, self.transfer_group or self.hardware, self.models.get(model, model)

    def api_key(self) -> str:
        variable = None if self.api_key_file else self.api_key_env  # An adapter may preset it.
        return next(iter(read_keys(variable, self.api_key_file, f"backend {self.name}")), "")

    def extra_headers(self) -> dict[str, str]:
        """Returns `headers`, named in lower case, with the environment's values in place."""
        owner = f"backend {self.name}"
        return {
            name: value if isinstance(value, str) else read_keys(value.env, None, owner)[0]
            for name, value in self.headers.items()
        }

    def variables(self) -> list[str]:
        """Returns the environment variables that it needs."""
        named = [each.env for each in self.headers.values() if isinstance(each, FromEnvironment)]
        return [self.api_key_env, *named] if self.api_key_env and not self.api_key_file else named

    def key_files(self) -> list[Path]:
        """Returns the files that hold its credentials."""
        return [self.api_key_file] if self.api_key_file else []

    def ssl_context(self) -> ssl.SSLContext | None:
        """For `https`, if the `tls` key asks for more than the system's defaults."""
        if not (tls := self.tls):
            return None
        owner = f"backend {self.name}"
        return tls_context(ssl.Purpose.SERVER_AUTH, tls.ca, tls.cert, tls.key, owner)

    @cached_property
    def tags(self) -> frozenset[str]:
        """The words by which `prefer`, `spill` and `require` can name this backend."""
        tags = {self.entry.lower(), self.hardware, *self.labels} - {"owned", "hosted"}
        owned = "owned" in self.labels or (self.pool and self.pool.is_kubernetes)
        hosted = "hosted" in self.labels or (self.is_hosted() and not owned)
        return frozenset(tags | {"hosted" if hosted else "owned"})

    @model_validator(mode="after")
    def _check_across_keys(self) -> Self:
        if {"owned", "hosted"} <= set(self.labels):
            raise problems_at((("labels",), "a backend is either owned or hosted"))
        self._check_caps()
        if self.pool:
            self._check_pool()
        self._check_role()
        if "hosted" in self.tags and not self.models:
            raise problems_at((("models",), "a hosted backend must list the models to use on it"))
        return self

    def _check_caps(self) -> None:
        cause = "a cap in dollars needs a `price` by the token"
        if self.limits.caps_dollars and not is_metered(self):
            raise problems_at((("limits",), cause))
        for model in unpriced_models(self) if self.limits.caps_dollars else ():
            unseen = f"the cap would not count {model} in full; {PRICE_ADVICE}"
            raise problems_at((("models", model), unseen))
        for model, own in self.per_model.items():
            if own.limits.caps_dollars and not model_settings(self, model).price.metered:
                raise problems_at((("models", model, "limits"), cause))

    def _check_role(self) -> None:
        if not self.role:
            if self.transfer_group:
                raise problems_at((("transfer_group",), "only a backend with a `role` has a group"))
            return
        if not (protocol := self.transfer_protocol):
            cause = f"the adapter {self.adapter} cannot transfer a KV cache, so it takes no role"
        elif "hosted" in self.tags:
            cause = "a role is for engines that you own"
        elif self.role == "both" and not protocol.serves_whole:
            cause = f"an engine of the adapter {self.adapter} has one role: prefill or decode"
        else:
            return
        raise problems_at((("role",), cause))

    def _check_pool(self) -> None:
        if not (url := getattr(self, "url", None)) or "hosted" in self.tags:
            raise problems_at((("pool",), "a pool needs the `url` of servers that you own"))
        if {self.limits, *(own.limits for own in self.per_model.values())} != {Limits()}:
            raise problems_at((("limits",), "a pool takes no limits"))
        if self.pool and self.pool.is_kubernetes and not service_in(url):
            raise problems_at((("url",), "in a Kubernetes pool, the host is SERVICE.NAMESPACE"))
        if self.dcgm and urlsplit(self.dcgm.url).hostname != urlsplit(url).hostname:
            cause = "in a pool, each member's exporter is at its own address: use the host of `url`"
            raise problems_at((("dcgm",), cause))


def model_settings(backend: BackendSettings, model: str) -> ModelSettings:
    """Lays a model's own settings over its backend's. `limits` are only the model's own."""
    own = backend.per_model.get(model) or ModelSettings()
    name = backend.models.get(model, model)
    prices = backend.price.model_dump(exclude={"per_hour"})
    prices |= own.price.model_dump(exclude_unset=True)
    is_claude = backend.adapter == "anthropic" or "claude" in name.lower()  # Azure takes any name.
    if prices["cached_input_per_mtok"] is None and is_claude:
        prices["cached_input_per_mtok"] = CLAUDE_CACHE_READ_FACTOR * prices["input_per_mtok"]
    return ModelSettings.model_construct(
        name=name,
        context_tokens=own.context_tokens,
        price=TokenPrice.model_construct(**prices),
        limits=own.limits,
        supports=(*own.supports, *(each for each in backend.supports if each not in own.lacks)),
        lacks=(*own.lacks, *(each for each in backend.lacks if each not in own.supports)),
    )


def is_metered(backend: BackendSettings) -> bool:
    """Whether any of its models is paid for by use: by tokens, audio or characters."""
    return backend.price.metered or any(own.price.metered for own in backend.per_model.values())


def cache_formats_match(one: str, other: str) -> bool:
    """Whether two engines can share a KV cache. An engine that reports no format matches any."""
    return one == other or not (one and other)


def is_priced(backend: BackendSettings, model: str, for_text: bool = False) -> bool:
    """Whether a model has a stated price, which covers all of its tokens if it covers any.

    With `for_text`, a price for audio alone is not enough.
    """
    own = backend.per_model.get(model) or ModelSettings()
    stated = backend.price.model_fields_set | own.price.model_fields_set
    if stated & _AUDIO_PRICES and not stated & _TOKEN_PRICES:
        return not for_text
    if stated & _AUDIO_PRICES or backend.price.metered or own.price.metered:
        return stated >= _TOKEN_PRICES
    return bool(stated)


def unpriced_models(backend: BackendSettings) -> list[str]:
    """Among several models, only one with its own price for audio is taken to need no other."""

    def may_chat(model: str) -> bool:
        own = backend.per_model.get(model) or ModelSettings()
        return len(backend.models) > 1 and not own.price.model_fields_set & _AUDIO_PRICES

    return [model for model in backend.models if not is_priced(backend, model, may_chat(model))]
