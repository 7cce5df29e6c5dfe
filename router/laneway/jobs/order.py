"""Validates the options of a new job, for both the gRPC and the HTTP server."""

import math
import re
from typing import Any

import msgspec
from msgspec import Struct

from laneway.core.errors import InvalidRequest
from laneway.core.parameters import check_nesting
from laneway.jobs.job import BatchSpec, TuningSpec
from laneway.jobs.readers.endpoints import endpoint_named

DEFAULT_WINDOW_S = 86_400.0
MAX_WINDOW_S = 30 * 86_400.0
MAX_PARAMETER_BYTES = 64 << 10
MAX_METADATA = 16
MAX_KEY_CHARACTERS, MAX_VALUE_CHARACTERS = 64, 512
MAX_NAME_CHARACTERS = 255
#: The default, minimum and maximum of each hyperparameter.
HYPERPARAMETERS: dict[str, tuple[float, float, float]] = {
    "epochs": (3, 1, 20),
    "learning_rate": (2e-4, 1e-6, 1e-2),
    "batch_size": (8, 1, 256),
    "rank": (16, 1, 64),
    "max_example_tokens": (2048, 16, 32_768),
    "seed": (0, 0, 2**31 - 1),
}


class Order(Struct, frozen=True, kw_only=True):
    spec: BatchSpec | TuningSpec
    window_s: float
    metadata: dict[str, str]
    idempotency_key: str
    keep_results_s: float | None = None


def batch_spec(
    endpoint: str,
    parameters: dict[str, Any],
    prompt_column: str,
    id_column: str,
    per_second: float | None,
) -> BatchSpec:
    if per_second is not None and not 0.001 <= per_second <= 100_000:
        cause = "requests_per_second must be from 0.001 to 100,000"
        raise InvalidRequest(cause, field="requests_per_second")
    check_nesting(parameters, "parameters")
    if len(msgspec.json.encode(parameters)) > MAX_PARAMETER_BYTES:
        cause = f"parameters may be at most {MAX_PARAMETER_BYTES >> 10} KiB"
        raise InvalidRequest(cause, field="parameters")
    return BatchSpec(
        endpoint=endpoint and endpoint_named(endpoint, "endpoint"),
        parameters=parameters,
        prompt_column=printable(prompt_column, "prompt_column"),
        id_column=printable(id_column, "id_column"),
        requests_per_second=per_second,
    )


def tuning_spec(model: str, name: str, given: dict[str, float]) -> TuningSpec:
    if not re.fullmatch(r"[A-Za-z0-9][\w.-]{0,39}|", name, re.ASCII):
        raise InvalidRequest("name may have up to 40 letters, digits and . _ -", field="name")
    values: dict[str, Any] = {}
    for key, (default, least, most) in HYPERPARAMETERS.items():
        values[key] = given.get(key, default)
        if not least <= values[key] <= most:
            raise InvalidRequest(f"{key} must be from {least:,} to {most:,}", field=key)
    return TuningSpec(model=model, name=name, **values)


def build_order(
    spec: BatchSpec | TuningSpec,
    window_s: float | None,
    metadata: dict[str, str],
    idempotency_key: str,
    keep_results_s: float | None = None,
) -> Order:
    window_s = DEFAULT_WINDOW_S if window_s is None else window_s
    if not (math.isfinite(window_s) and 1 <= window_s <= MAX_WINDOW_S):
        cause = "completion_window must be from 1 s to 30 days"
        raise InvalidRequest(cause, field="completion_window")
    if len(metadata) > MAX_METADATA or any(
        len(key) > MAX_KEY_CHARACTERS or len(value) > MAX_VALUE_CHARACTERS
        for key, value in metadata.items()
    ):
        raise InvalidRequest(
            f"metadata may have {MAX_METADATA} pairs, with keys of {MAX_KEY_CHARACTERS} "
            f"characters and values of {MAX_VALUE_CHARACTERS}",
            field="metadata",
        )
    return Order(
        spec=spec,
        window_s=window_s,
        metadata=metadata,
        idempotency_key=printable(idempotency_key, "idempotency_key"),
        keep_results_s=keep_results_s,
    )


def printable(name: str, field: str) -> str:
    if len(name) > MAX_NAME_CHARACTERS or not all(
        c.isprintable() or c in "\xa0\u202f\u3000" for c in name
    ):
        cause = f"{field} may have at most {MAX_NAME_CHARACTERS} characters, all printable"
        raise InvalidRequest(cause, field=field)
    return name
