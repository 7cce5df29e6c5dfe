"""The `pool` key, which makes one entry stand for many servers."""

import re
from functools import lru_cache
from typing import Annotated, Any, Literal, NamedTuple, get_args
from urllib.parse import urlsplit

from pydantic import BeforeValidator, Field

from laneway.core.durations import Duration, PositiveDuration
from laneway.core.section import Section, as_lower_case, did_you_mean

DiscoveryKind = Literal["dns", "kubernetes"]

_LABEL = r"[a-z0-9](?:[a-z0-9-]{0,61}[a-z0-9])?"
_SERVICE_HOST = re.compile(rf"({_LABEL})(?:\.({_LABEL})(?:\.svc(?:\.{_LABEL})*)?)?\.?")


class Pool(Section):
    """Each server behind the host in `url` is a backend. These keys say how the servers are
    found, and how many are wanted."""

    discovery: Annotated[DiscoveryKind, BeforeValidator(as_lower_case)] = "dns"
    cold_start_s: Duration = Field(180.0, alias="cold_start")
    utilization: float = Field(0.7, ge=0.05, le=1)
    finish_jobs_in_s: PositiveDuration = Field(3600.0, alias="finish_jobs_in")

    @property
    def is_kubernetes(self) -> bool:
        return self.discovery == "kubernetes"


class Member(NamedTuple):
    """One server of a pool."""

    address: str
    #: 0 if it listens on the port in the pool's `url`.
    port: int = 0

    def host(self) -> str:
        return f"[{self.address}]" if ":" in self.address else self.address

    def name_in(self, entry: str) -> str:
        return f"{entry}@{self.host()}:{self.port}" if self.port else f"{entry}@{self.address}"


class Service(NamedTuple):
    """One port of a Kubernetes Service."""

    name: str
    #: Empty for the gateway's own.
    namespace: str
    port: int


def service_in(url: str) -> Service | None:
    """Returns the Service that a URL names, or None if its host could not be a Service's."""
    parts = urlsplit(url)
    if not (match := _SERVICE_HOST.fullmatch(parts.hostname or "")):
        return None
    return Service(match[1], match[2] or "", parts.port or (443 if parts.scheme == "https" else 80))


@lru_cache(4096)
def entry_of(backend: str) -> str:
    """A backend's name in the file. A member of a pool is named `ENTRY@ADDRESS`."""
    return backend.partition("@")[0]


def address_in(backend: str) -> str:
    """The IP address in the name of a pool's member. Empty for any other backend."""
    place = backend.partition("@")[2]
    has_port = place.startswith("[") or place.count(":") == 1
    return place.rpartition(":")[0].strip("[]") if has_port else place


def as_pool(value: Any) -> Any:
    if isinstance(value, str):
        if as_lower_case(value) not in (kinds := get_args(DiscoveryKind)):
            raise ValueError(f"unknown kind of pool; {did_you_mean(value, kinds)}")
        return {"discovery": value}
    return ({} if value else None) if isinstance(value, bool) else value
