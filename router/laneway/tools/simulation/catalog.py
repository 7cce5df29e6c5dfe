"""The device model for each backend: one by its kind of hardware, changed by the user's file."""

from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from laneway.config.loading import load_file
from laneway.config.schema import Config
from laneway.core.section import did_you_mean, problems_at
from laneway.core.settings import BackendSettings
from laneway.tools.simulation.device_model import DeviceModel

# A 70B model. Round numbers near published figures for four H100s, a v6e-8 and Groq.
BUILT_IN: dict[str, dict[str, Any]] = {
    "gpu": {
        "step": "17ms",
        "prefill_tokens_per_s": 13_000,
        "per_sequence": "67us",
        "per_1k_context": "30us",
        "kv_tokens": 450_000,
    },
    "tpu": {
        "step": "15.5ms",
        "prefill_tokens_per_s": 15_000,
        "per_sequence": "90us",
        "per_1k_context": "20us",
        "chunk_tokens": 1024,
        "slots": 128,
        "kv_tokens": 300_000,
    },
    "lpu": {
        "step": "3.5ms",
        "prefill_tokens_per_s": 40_000,
        "per_sequence": "10us",
        "chunk_tokens": 4096,
        "kv_tokens": 10_000_000,
        "prefix_cache": False,
        "latency": "100ms",
        "tokens_per_minute": 250_000,
    },
    "cpu": {
        "step": "25ms",
        "prefill_tokens_per_s": 1000,
        "per_sequence": "8ms",
        "chunk_tokens": 512,
        "slots": 4,
        "kv_tokens": 32_000,
    },
}


def device_models(config: Config, path: Path | None = None) -> dict[str, DeviceModel]:
    """The file maps a kind of hardware, a role or a backend's name to the keys that differ."""

    def build(given: Any) -> dict[str, DeviceModel]:
        if not isinstance(given, dict) or not all(isinstance(v, dict) for v in given.values()):
            raise problems_at(((), "expected a backend or a kind of hardware, then its keys"))
        names = {*BUILT_IN, *(word for b in config.backends for word in _names(b))}
        for name in given.keys() - names:
            raise problems_at(((str(name),), f"no such backend; {did_you_mean(str(name), names)}"))
        return {backend.name: _model(backend, given) for backend in config.backends}

    return load_file(path, build) if path else build({})


def _names(backend: BackendSettings) -> list[str]:
    """Returns the names under which the file may describe a backend, from the most general."""
    return [name for name in (backend.hardware, backend.role, backend.name) if name]


def _model(backend: BackendSettings, given: dict[str, dict[str, Any]]) -> DeviceModel:
    keys = BUILT_IN.get(backend.hardware, BUILT_IN["gpu"])
    if backend.limits.tokens_per_minute:
        keys = keys | {"tokens_per_minute": int(backend.limits.tokens_per_minute)}
    for name in _names(backend):
        keys = keys | given.get(name, {})
        model = TypeAdapter(dict[str, DeviceModel]).validate_python({name: keys})[name]
    return model
