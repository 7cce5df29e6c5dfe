"""The sections that say where the state is kept, and how much of it for how long."""

import re
from typing import Annotated

from pydantic import AfterValidator, ByteSize, Field

from laneway.core.durations import Duration
from laneway.core.section import Section, Variable, Word, split_url


def check_state(value: str) -> str:
    scheme, is_url, _ = value.strip().partition("://")
    if not scheme or (is_url and scheme.lower() not in ("postgresql", "postgres")):
        raise ValueError("expected a folder, or a URL that begins with postgresql://")
    return value.strip()


def _store_url(text: str) -> str:
    url = split_url(text)
    sound = re.fullmatch(r"/?\d*", url.path)
    if url.scheme not in ("redis", "rediss", "valkey", "valkeys") or not sound:
        raise ValueError("expected a URL such as redis://store:6379, or rediss:// for TLS")
    return url._replace(scheme=url.scheme.replace("valkey", "redis")).geturl()


class Coordination(Section):
    """The Redis or Valkey server through which replicas share their load and budgets."""

    url: Annotated[str, AfterValidator(_store_url)]
    password_env: Variable | None = None
    namespace: Word = "laneway"
    #: The number of replicas to assume until this replica has been able to count them.
    assumed_replicas: int = Field(2, ge=1, le=1000)


class JobSettings(Section):
    """The limits on jobs and files. Each limit applies per tenant."""

    retention_s: Annotated[Duration, Field(ge=1)] = Field(30 * 86_400.0, alias="retention")
    storage: ByteSize = ByteSize(10 << 30)
    max_active: int = Field(100, ge=0)


class ResponseSettings(Section):
    """How replies of the Responses API are stored. `storage` applies per tenant."""

    store: bool = True
    retention_s: Annotated[Duration, Field(ge=1)] = Field(30 * 86_400.0, alias="retention")
    storage: ByteSize = ByteSize(1 << 30)
