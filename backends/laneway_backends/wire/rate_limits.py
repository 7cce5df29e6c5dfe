"""Reads a provider's allowances from the `x-ratelimit-*` headers of a reply."""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

from laneway.adapter import RateLimit

MINUTE_S = 60.0
HOUR_S = 3600.0
DAY_S = 86_400.0


class LimitHeader(NamedTuple):
    """What `x-ratelimit-limit-SUFFIX` counts, which differs between providers."""

    suffix: str
    unit: Literal["tokens", "requests"]
    window_s: float
    #: The names of the two headers, for a provider that has its own.
    form: str = "x-ratelimit-{part}-{suffix}"


def read_rate_limits(headers: dict[str, str], known: Sequence[LimitHeader]) -> list[RateLimit]:
    limits = []
    for suffix, unit, window_s, form in known:
        try:
            limit = float(headers[form.format(part="limit", suffix=suffix)])
            remaining = float(headers[form.format(part="remaining", suffix=suffix)])
        except (KeyError, ValueError):
            continue
        if 0 < limit < math.inf and 0 <= remaining <= limit:
            limits.append(RateLimit(unit, window_s, limit, remaining))
    return limits
