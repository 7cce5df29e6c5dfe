"""Reads the headers in which llm-d's callers say how urgent a request is."""

import contextlib
from collections.abc import Mapping
from typing import NamedTuple

from laneway.core.errors import InvalidRequest

_NAME, _TTFT, _TPOT = OBJECTIVE_HEADERS = (
    "x-llm-d-inference-objective",
    "x-llm-d-slo-ttft-ms",
    "x-llm-d-slo-tpot-ms",
)
_LONGEST_MS = 86_400_000


class Objective(NamedTuple):
    #: It is taken for the name of a class, if there is such a class.
    name: str
    ttft_s: float | None
    tpot_s: float | None


def objective_in(headers: Mapping[str, str]) -> Objective:
    name = headers.get(_NAME, "").strip().lower()
    return Objective(name, _seconds(headers, _TTFT), _seconds(headers, _TPOT))


def _seconds(headers: Mapping[str, str], name: str) -> float | None:
    """As in llm-d, 0 means that there is no objective."""
    with contextlib.suppress(ValueError):
        if 0 <= (milliseconds := float(headers.get(name) or 0)) <= _LONGEST_MS:
            return milliseconds / 1000 or None
    raise InvalidRequest(f"{name} must be a number of milliseconds, up to a day", field=name)
