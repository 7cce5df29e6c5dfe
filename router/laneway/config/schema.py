"""The configuration's schema and the checks that span its sections. It reads no file."""

import ipaddress
import re
from collections.abc import Collection, Iterable, Iterator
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

from laneway.config.plugins import find_adapter
from laneway.config.trainers import Trainer
from laneway.config.virtual_models import VirtualModelMap, find_problems
from laneway.core.section import (
    File,
    Section,
    Tag,
    Tags,
    Variable,
    Word,
    as_list,
    as_url_section,
    did_you_mean,
    plain_keys,
    problems_at,
    split_url,
)
from laneway.core.settings import BackendSettings, Duration, LatencyClass, Limits, PositiveDuration

DEFAULT_CLASSES: dict[str, dict[str, Any]] = {
    "interactive": {
        "priority": 100,
        "ttft": "500ms",
        "tpot": "50ms",
        "prefer": ["lpu", "tpu"],
        "spill": ["owned"],
        "hedge": True,
    },
    "standard": {
        "priority": 50,
        "ttft": "5s",
        "tpot": "100ms",
        "prefer": ["owned"],
        "spill": ["hosted"],
    },
    "batch": {"priority": 0, "prefer": ["gpu"], "preemptible": True},
}
AGENT_TTFT_S_PER_1K_TOKENS = 0.1
MAX_WORKERS = 64

_Keys = tuple[str | int, ...]
_Problem = tuple[_Keys, str]


class Address(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def is_loopback(self) -> bool:
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return False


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


def _over_default_classes(given: Any) -> Any:
    if not isinstance(given, dict):
        return given
    classes: dict[str, Any] = dict(DEFAULT_CLASSES)
    names = [str(name).lower() for name in given]
    if twice := next((name for name in names if names.count(name) > 1), None):
        raise problems_at(((twice,), "this class is set twice"))
    for name, keys in zip(names, given.values(), strict=True):
        keys = plain_keys({} if keys is None else keys)
        classes[name] = DEFAULT_CLASSES.get(name, {}) | keys if isinstance(keys, dict) else keys
    return classes


def _with_agent_class(classes: dict[str, LatencyClass]) -> dict[str, LatencyClass]:
    """Adds the class `agent` between the file's `standard` and `interactive`, if it has none."""
    standard, interactive = classes["standard"], classes["interactive"]
    changes = {
        "priority": max(standard.priority, (standard.priority + interactive.priority) // 2),
        "ttft_s_per_1k_tokens": max(standard.ttft_s_per_1k_tokens, AGENT_TTFT_S_PER_1K_TOKENS),
        "require": tuple(dict.fromkeys(standard.require + interactive.require)),
        "min_share": 0.0,
    }
    return classes if "agent" in classes else classes | {"agent": standard.changed(**changes)}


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
    def _doors_differ(self) -> Self:
        fixed = [address for _, address in self if address.port]
        if len(set(fixed)) < len(fixed):
            raise ValueError("each door needs a port of its own")
        return self


class DoorTls(Section):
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
    """The web pages whose scripts may call the HTTP door."""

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


class Config(Section):
    listen: Listen = Listen()
    workers: Annotated[
        int | Literal["auto"],
        PlainValidator(_workers, json_schema_input_type=int | Literal["auto"]),
    ] = 1
    tls: DoorTls | None = None
    tracing: Tracing | None = None
    state: Annotated[str, AfterValidator(_state)] = "./laneway-state"
    coordination: Annotated[
        Coordination | None, BeforeValidator(as_url_section, Coordination | str | None)
    ] = None
    jobs: JobSettings = JobSettings()
    responses: ResponseSettings = ResponseSettings()
    cors: Cors = Cors()
    admin: Admin | None = None
    models: VirtualModelMap = {}
    backends: list[Annotated[BackendSettings, PlainValidator(_backend)]] = Field(min_length=1)
    classes: Annotated[
        dict[Tag, LatencyClass],
        BeforeValidator(_over_default_classes),
        AfterValidator(_with_agent_class),
    ] = Field({}, validate_default=True)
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

    @model_validator(mode="after")
    def _check_across_sections(self) -> Self:
        checks = self._repeats, self._unknown_names, self._rules_without_target, self._access
        problems = [problem for check in checks for problem in check()]
        if self.workers not in (1, "auto") and self.runs_an_engine():
            cause = "each worker would start its own engine; run that apart, and give its `url`"
            problems.append((("workers",), cause))
        if problems:
            raise problems_at(*problems)
        return self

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

    def _repeats(self) -> Iterator[_Problem]:
        for section in ("backends", "tenants", "trainers"):
            names = [entry.name.lower() for entry in getattr(self, section)]
            for number, name in enumerate(names):
                if name in names[:number]:
                    yield (section, number, "name"), f"the name {name!r} is used twice"

    def _unknown_names(self) -> Iterator[_Problem]:
        tenants = {tenant.name for tenant in self.tenants}
        backends = {backend.name.lower() for backend in self.backends}
        listed, lists_all = self.listed_models(), self.lists_every_model()
        for name, problem in find_problems(self.models, listed, lists_all):
            yield ("models", name), problem
        models = listed if lists_all else None
        has_patterns = any("*" in name for name in self.models)
        names = listed | self.models.keys() if lists_all and not has_patterns else None
        for number, rule in enumerate(self.rules):
            at = "rules", number
            yield from _unknown((*at, "class"), "class", [rule.latency_class], self.classes)
            yield from _unknown((*at, "when", "tenant"), "tenant", rule.when.tenant, tenants)
            yield from _unknown((*at, "when", "model"), "model", rule.when.model, names)
        for number, tenant in enumerate(self.tenants):
            at = "tenants", number
            yield from _unknown((*at, "max_class"), "class", [tenant.max_class], self.classes)
            yield from _unknown((*at, "models"), "model", tenant.models, names)
        for number, trainer in enumerate(self.trainers):
            at, shared = ("trainers", number), trainer.shares_gpus_with
            yield from _unknown((*at, "shares_gpus_with"), "backend", shared, backends)
            yield from _unknown((*at, "models"), "model", trainer.models, models)

    def _rules_without_target(self) -> Iterator[_Problem]:
        for number, rule in enumerate(self.rules):
            given = self.classes.get(rule.latency_class or "")
            if (rule.ttft_s or rule.tpot_s) and given and not given.ttft_s:
                cause = f"class {rule.latency_class} has no target for a rule to change"
                yield ("rules", number, "class"), cause

    def _access(self) -> Iterator[_Problem]:
        for number, tenant in enumerate(self.tenants):
            if not (tenant.api_key_env or tenant.api_key_file or self.admin):
                cause = "a tenant needs `api_key_env` or `api_key_file`, or `admin` to issue keys"
                yield ("tenants", number), cause
        if self.tenants and self.allow_anonymous:
            cause = "with tenants every call needs a key; remove one or the other"
            yield ("allow_anonymous",), cause
        if self.tenants or self.allow_anonymous:
            return
        for door, address in self.listen:
            asks_for_certificate = self.tls and self.tls.client_ca and door in self.tls.doors
            if not (address.is_loopback or asks_for_certificate):
                cause = (
                    f"{address} is reachable from other machines, and no key would be asked for; "
                    "add `tenants`, or `allow_anonymous: true` if that is meant"
                )
                yield ("listen", door), cause


def _unknown(
    at: _Keys, kind: str, names: Iterable[str | None] | None, known: Collection[str] | None
) -> Iterator[_Problem]:
    """`known` is None where any name may turn out to be right."""
    if names and known is not None:
        for name in sorted({name for name in names if name is not None}.difference(known)):
            yield at, f"no {kind} {name!r}; {did_you_mean(name, known)}"
