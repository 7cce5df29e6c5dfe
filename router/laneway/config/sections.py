"""The top-level keys of the configuration. Each section is checked by itself here."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, PlainValidator, model_validator

from laneway.config.classes import ClassMap
from laneway.config.media import Media
from laneway.config.plugins import find_adapter
from laneway.config.rules import FloodSettings, Rule
from laneway.config.servers import Cors, Listen, ServerTls
from laneway.config.storage import Coordination, JobSettings, ResponseSettings, check_state
from laneway.config.tenants import Admin, Jwt, Tenant
from laneway.config.trainers import Trainer
from laneway.config.virtual_models import VirtualModelMap
from laneway.core.durations import Duration, PositiveDuration
from laneway.core.section import Section, as_url_section, plain_keys, problems_at
from laneway.core.settings import BackendSettings

MAX_WORKERS = 64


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
    named: list[Path | None] = [*backend.key_files()]
    if tls := backend.tls:
        named += tls.ca, tls.cert, tls.key
    return [path for path in named if path]


def _workers(value: Any) -> int | str:
    if (text := str(value).strip().lower()) == "auto":
        return text
    if not (text.isdecimal() and 1 <= int(text) <= MAX_WORKERS):
        raise ValueError(f"expected `auto`, or a number from 1 to {MAX_WORKERS}")
    return int(text)


class Tracing(Section):
    #: An OTLP/HTTP collector. By default, OpenTelemetry's environment variables name it.
    endpoint: Annotated[str, Field(pattern=r"^https?://\S+$")] | None = None
    sample: float = Field(1.0, ge=0, le=1)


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
    state: Annotated[str, AfterValidator(check_state)] = "./laneway-state"
    coordination: Annotated[
        Coordination | None, BeforeValidator(as_url_section, Coordination | str | None)
    ] = None
    jobs: JobSettings = JobSettings()
    responses: ResponseSettings = ResponseSettings()
    cors: Cors = Cors()
    media: Media = Media()
    admin: Admin | None = None
    jwt: Jwt | None = None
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
        """Drops null sections, such as a `rules:` whose entries are all commented out."""
        if not isinstance(given, dict):
            return given
        return {key: value for key, value in given.items() if value is not None}

    def listed_models(self) -> set[str]:
        return {model for backend in self.backends for model in backend.models}

    def lists_every_model(self) -> bool:
        """Whether every backend has `models`. A backend without that key may serve any model."""
        return all(backend.models for backend in self.backends)

    def runs_an_engine(self) -> bool:
        return any(
            b.adapter.lower() == "local" or getattr(b, "launch", None) for b in self.backends
        )

    def files(self) -> list[Path]:
        """Returns the key and certificate files. A change to any of them causes a reload."""
        named = [tenant.api_key_file for tenant in self.tenants]
        named += [path for backend in self.backends for path in files_of(backend)]
        named.append(self.admin.api_key_file if self.admin else None)
        named.append(self.jwt.jwks_file if self.jwt else None)
        if self.tls:
            named += self.tls.cert, self.tls.key, self.tls.client_ca
        return sorted({path for path in named if path})
