"""Durations as the configuration and the commands take them, such as `500ms` or `7d`."""

import math
import re
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, WithJsonSchema

_SECONDS = {"us": 1e-6, "ms": 1e-3, "s": 1.0, "m": 60.0, "min": 60.0, "h": 3600.0, "d": 86_400.0}


def parse_duration(value: Any) -> float:
    match = re.fullmatch(r"(\d+\.?\d*|\.\d+)\s*([a-z]+)", str(value).strip().lower())
    if match and match[2] in _SECONDS:
        return float(match[1]) * _SECONDS[match[2]]
    if value == 0:
        return 0.0
    raise ValueError(f"{value!r} is not a duration; give a unit, as in 500ms, 5s or 2m")


def rough_duration(seconds: float) -> str:
    """Writes a duration for a person to read, as in `3 min`."""
    minutes, hours = seconds / 60, seconds / 3600
    if seconds < 100:
        return f"{math.ceil(seconds)} s"
    if minutes < 100:
        return f"{minutes:.0f} min"
    return f"{hours:.1f} h" if hours < 48 else f"{hours / 24:.0f} days"


_DURATION_PATTERN = rf"^(\d+\.?\d*|\.\d+) *({'|'.join(_SECONDS)})$"
_DURATION_SCHEMA = {"anyOf": [{"type": "string", "pattern": _DURATION_PATTERN}, {"const": 0}]}

Duration = Annotated[float, BeforeValidator(parse_duration), WithJsonSchema(_DURATION_SCHEMA)]
PositiveDuration = Annotated[Duration, Field(gt=0)]
