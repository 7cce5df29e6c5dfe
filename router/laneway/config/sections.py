"""The sections of the configuration, each checked by itself."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    ByteSize,
    Field,
    PlainValidator,
    model_validator,
)

from laneway.config.classes import ClassMap
from laneway.config.media import Media
from laneway.config.plugins import find_adapter
from laneway.config.trainers import Trainer
from laneway.config.virtual_models import VirtualModelMap
from laneway.core.hosts import is_loopback
from laneway.core.section import (
    File,
    Section,
    Tag,
    Tags,
    Variable,
    Word,
    as_list,
    as_url_section,
    plain_keys,
    problems_at,
    split_url,
)
from laneway.core.settings import BackendSettings, Duration, Limits, PositiveDuration

MAX_WORKERS = 64


class Address(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def is_loopback(self) -> bool:
        return is_loopback(self.host)


def _address(value: Any) -> Address:
    host, colon, port = str(value).strip().lower().rpartition(":")
    if not (port.isdecimal() and int(port) < 65536) or (colon and not host) or "/" in host:
        raise ValueError(f"{value!r} is not an address; write HOST:PORT, as in 127.0.0.1:8080")
    # A name with two addresses would bind one and hide that the other's port is taken.
    return Address("127.0.0.1" if host in ("", "localhost") else host.strip("[]"), int(port))


def _backend(given: Any) -> BackendSettings:
    """Checks an entry against the settings of the adapter that it names."""
    given = plain_keys(given)
    if not isinstance(given, dict) or not given.get("adapter"):
        raise ValueError("each backend needs the keys `name` and `adapter`, as in `adapter: vllm`")
    try:
        adapter = find_adapter(str(given["adapter"]).lower())
    except LookupError as error:
        raise problems_at((("adapter",), str(error))) from None
    return adapter.Settings.model_validate(given)


def files_of(backend: BackendSettings) -> list[Path]:
    named = [backend.api_key_file]
    if tls := backend.tls:
        named += tls.ca, tls.cert, tls.key
    return [path for path in named if path]


def _workers(value: Any) -> int | str:
    if (text := str(value).strip().lower()) == "auto":
        return text
    if not (text.isdecimal() and 1 <= int(text) <= MAX_WORKERS):
        raise ValueError(f"expected `auto`, or a number from 1 to {MAX_WORKERS}")
    return int(text)


def _state(value: str) -> str:
    scheme, is_url, _ = value.strip().partition("://")
    if not scheme or (is_url and scheme.lower() not in ("postgresql", "postgres")):
        raise ValueError("expected a folder, or a URL that begins with postgresql://")
    return value.strip()


def _as_typed(value: Any) -> Any:
    """A caller's metadata is all text, but YAML takes `true` for a truth value."""
    if isinstance(value, list):
        return [_as_typed(each) for each in value]
    return str(value).lower() if isinstance(value, bool) else value


_Listening = Annotated[Address, PlainValidator(_address, json_schema_input_type=str | int)]
_AnyOf = Annotated[frozenset[str], BeforeValidator(as_list)]


class Listen(Section):
    grpc: _Listening = Address("127.0.0.1", 50051)
    http: _Listening = Address("127.0.0.1", 8080)
    admin: _Listening = Address("127.0.0.1", 9464)

    @model_validator(mode="after")
    def _ports_differ(self) -> Self:
        fixed = [address for _, address in self if address.port]
        if len(set(fixed)) < len(fixed):
            raise ValueError("each server needs a port of its own")
        return self


class ServerTls(Section):
    cert: File
    key: File
    #: Callers must then show a certificate that this authority has signed.
    client_ca: File | None = None
    doors: Annotated[frozenset[Literal["grpc", "http", "admin"]], BeforeValidator(as_list)] = Field(
        frozenset(("grpc", "http")), min_length=1
    )


def _store_url(text: str) -> str:
    url = split_url(text)
    sound = re.fullmatch(r"/?\d*", url.path)
    if url.scheme not in ("redis", "rediss", "valkey", "valkeys") or not sound:
        raise ValueError("expected a URL such as redis://store:6379, or rediss:// for TLS")
    return url._replace(scheme=url.scheme.replace("valkey", "redis")).geturl()


class Coordination(Section):
    """The Redis or Valkey through which replicas act as one."""

    url: Annotated[str, AfterValidator(_store_url)]
    password_env: Variable | None = None
    namespace: Word = "laneway"
    #: How many there are taken to be, by one that has not yet been able to count them.
    assumed_replicas: int = Field(2, ge=1, le=1000)


class Tracing(Section):
    #: An OTLP/HTTP collector. Left out, OpenTelemetry's own environment variables say.
    endpoint: Annotated[str, Field(pattern=r"^https?://\S+$")] | None = None
    sample: float = Field(1.0, ge=0, le=1)


class Span(Section):
    """Both ends are included."""

    min: int = Field(0, ge=0)
    max: int = Field(2**31, ge=0)

    @model_validator(mode="after")
    def _is_not_empty(self) -> Self:
        if self.min > self.max:
            raise ValueError("`min` is above `max`")
        return self


class Condition(Section):
    """Matches when all the keys that are set do. A list matches any of its values."""

    tenant: _AnyOf | None = None
    model: _AnyOf | None = None
    user: _AnyOf | None = None
    streaming: bool | None = None
    metadata: dict[str, Annotated[_AnyOf, BeforeValidator(_as_typed)]] = {}
    prompt_tokens: Span | None = None
    features: Tags | None = None

    def has_only(self, key: str) -> bool:
        """Whether it asks nothing of a call, except perhaps under this key."""
        return self.model_fields_set <= {key}


class Rule(Section):
    when: Condition = Condition()
    latency_class: Tag | None = Field(None, alias="class")
    ttft_s: PositiveDuration | None = Field(None, alias="ttft")
    tpot_s: PositiveDuration | None = Field(None, alias="tpot")
    require: Tags = ()

    @model_validator(mode="after")
    def _has_an_effect(self) -> Self:
        if not (self.latency_class or self.ttft_s or self.tpot_s or self.require):
            raise ValueError("a rule needs `class`, `ttft`, `tpot` or `require`")
        return self


class Tenant(Section):
    name: Word
    api_key_env: Variable | None = None
    api_key_file: File | None = None
    #: Left out, it may use them all.
    models: _AnyOf | None = None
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


class JobSettings(Section):
    """The limits are for each tenant."""

    retention_s: Annotated[Duration, Field(ge=1)] = Field(30 * 86_400.0, alias="retention")
    storage: ByteSize = ByteSize(10 << 30)
    max_active: int = Field(100, ge=0)


class ResponseSettings(Section):
    """The storing of the Responses API's replies. `storage` is for each tenant."""

    store: bool = True
    retention_s: Annotated[Duration, Field(ge=1)] = Field(30 * 86_400.0, alias="retention")
    storage: ByteSize = ByteSize(1 << 30)


def _origin(text: str) -> str:
    """Writes an origin as browsers send it."""
    if text.strip() == "*":
        return "*"
    url = split_url(text.lower())
    if "://" not in text or url.path.strip("/") or url.query or re.search("[*@]", url.netloc):
        raise ValueError("expected `*`, or an origin such as https://chat.example.com")
    usual_port = {"http": ":80", "https": ":443"}.get(url.scheme, "")
    return f"{url.scheme}://{url.netloc.removesuffix(usual_port).encode('idna').decode()}"


class Cors(Section):
    """The web pages whose scripts may call the HTTP server."""

    origins: Annotated[
        frozenset[Annotated[str, AfterValidator(_origin)]], BeforeValidator(as_list)
    ] = frozenset()


class FloodSettings(Section):
    """When one named user's unlabelled calls are taken for a script's."""

    open_calls: int = Field(32, ge=2)
    sustained_s: Duration = Field(10.0, alias="sustained")


class Failover(Section):
    continue_replies: bool = True
    retry_share: float = Field(0.2, ge=0, le=1)
    hedge_share: float = Field(0.03, ge=0, le=1)
    first_token_timeout_s: PositiveDuration = Field(300.0, alias="first_token_timeout")
    stall_timeout_s: PositiveDuration = Field(60.0, alias="stall_timeout")


class Sections(Section):
    """A whole file, before the checks that span its sections."""

    listen: Listen = Listen()
    workers: Annotated[
        int | Literal["auto"],
        PlainValidator(_workers, json_schema_input_type=int | Literal["auto"]),
    ] = 1
    tls: ServerTls | None = None
    tracing: Tracing | None = None
    state: Annotated[str, AfterValidator(_state)] = "./laneway-state"
    coordination: Annotated[
        Coordination | None, BeforeValidator(as_url_section, Coordination | str | None)
    ] = None
    jobs: JobSettings = JobSettings()
    responses: ResponseSettings = ResponseSettings()
    cors: Cors = Cors()
    media: Media = Media()
    admin: Admin | None = None
    models: VirtualModelMap = {}
    backends: list[Annotated[BackendSettings, PlainValidator(_backend)]] = Field(min_length=1)
    classes: ClassMap = Field({}, validate_default=True)
    rules: list[Rule] = []
    tenants: list[Tenant] = []
    trainers: list[Trainer] = []
    failover: Failover = Failover()
    flood: FloodSettings = FloodSettings()
    request_log: Path | None = None
    allow_anonymous: bool = False
    connection_age_s: Annotated[Duration, Field(ge=0.1, le=604_800)] = Field(
        120.0, alias="connection_age"
    )
    shutdown_delay_s: Duration = Field(0.0, alias="shutdown_delay")
    shutdown_grace_s: Duration = Field(25.0, alias="shutdown_grace")

    @model_validator(mode="before")
    @classmethod
    def _drop_empty_sections(cls, given: Any) -> Any:
        """`rules:` with all of its entries commented out is read by YAML as null."""
        if not isinstance(given, dict):
            return given
        return {key: value for key, value in given.items() if value is not None}

    def listed_models(self) -> set[str]:
        return {model for backend in self.backends for model in backend.models}

    def lists_every_model(self) -> bool:
        """If not, some backend will be asked for its models, and may serve any."""
        return all(backend.models for backend in self.backends)

    def runs_an_engine(self) -> bool:
        return any(
            b.adapter.lower() == "local" or getattr(b, "launch", None) for b in self.backends
        )

    def files(self) -> list[Path]:
        """The keys and certificates that it names. A change in one is a change in it."""
        named = [tenant.api_key_file for tenant in self.tenants]
        named += [path for backend in self.backends for path in files_of(backend)]
        named.append(self.admin.api_key_file if self.admin else None)
        if self.tls:
            named += self.tls.cert, self.tls.key, self.tls.client_ca
        return sorted({path for path in named if path})
