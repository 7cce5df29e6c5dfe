"""The limits on what a backend, a tenant or a key may use."""

from typing import Annotated

from pydantic import Field

from laneway.core.section import Amount, Section


class Limits(Section):
    """Caps on a tenant's or a backend's use, and a provider's limits that no header reports."""

    dollars_per_hour: Amount | None = None
    dollars_per_day: Amount | None = None
    tokens_per_day: Amount | None = None
    tokens_per_minute: Annotated[Amount, Field(ge=1)] | None = None
    requests_per_minute: Annotated[Amount, Field(ge=1)] | None = None

    @property
    def caps_dollars(self) -> bool:
        return self.dollars_per_hour is not None or self.dollars_per_day is not None
