"""The limits on what a backend, a tenant or a key may use."""

from typing import Annotated

from pydantic import Field

from laneway.core.section import Amount, Section


class Limits(Section):
    """Caps and rate limits. For a backend, the rates are those that its headers do not report."""

    dollars_per_hour: Amount | None = None
    dollars_per_day: Amount | None = None
    #: By the calendar, in UTC. The other windows roll.
    dollars_per_month: Amount | None = None
    tokens_per_day: Amount | None = None
    tokens_per_minute: Annotated[Amount, Field(ge=1)] | None = None
    requests_per_minute: Annotated[Amount, Field(ge=1)] | None = None

    @property
    def caps_dollars(self) -> bool:
        return {self.dollars_per_hour, self.dollars_per_day, self.dollars_per_month} != {None}
