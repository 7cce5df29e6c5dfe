"""The `pool` key, which makes one entry stand for many servers."""

from typing import Any

from pydantic import Field

from laneway.core.durations import Duration, PositiveDuration
from laneway.core.section import (
    Section,
)


class Pool(Section):
    """Each address of the host in `url` is a backend. These keys say how many are wanted."""

    cold_start_s: Duration = Field(180.0, alias="cold_start")
    utilization: float = Field(0.7, ge=0.05, le=1)
    finish_jobs_in_s: PositiveDuration = Field(3600.0, alias="finish_jobs_in")


def entry_of(backend: str) -> str:
    """A backend's name in the file. A member of a pool is named `ENTRY@ADDRESS`."""
    return backend.partition("@")[0]


def as_pool(value: Any) -> Any:
    return ({} if value else None) if isinstance(value, bool) else value
