"""vLLM's NIXL connector in pull mode: what a prefill engine is asked, and what it answers."""

import re
from typing import Any

import msgspec

from laneway.adapter import BackendError

# A prefill engine keeps a cache for 30 s by default. A decode engine that comes later still reads
# the memory, and nothing tells it that the contents have changed.
EXPIRES_IN_S = 25.0
# Without one of these, the decode engine would wait for a transfer that it never starts.
_NEEDED = (
    "remote_block_ids",
    "remote_engine_id",
    "remote_request_id",
    "remote_host",
    "remote_port",
)
_CACHE_DTYPE = re.compile(rb'\nvllm:cache_config_info\{[^\n]*?\bcache_dtype="(\w{1,40})"')


class _Prefilled(msgspec.Struct):
    kv_transfer_params: dict[str, Any] | None = None


class _Version(msgspec.Struct):
    version: str


class _Model(msgspec.Struct):
    root: str | None = None
    parent: str | None = None


class _Models(msgspec.Struct):
    data: list[_Model]


def prefill_body(body: dict[str, Any]) -> dict[str, Any]:
    """Makes a request's body into one for its prefill alone, whose one token is discarded."""
    asked = {"do_remote_decode": True, "do_remote_prefill": False} | dict.fromkeys(_NEEDED)
    kept = {name: value for name, value in body.items() if name != "min_tokens"}
    return kept | {"max_tokens": 1, "kv_transfer_params": asked}


def read_transfer(reply: bytearray) -> dict[str, Any]:
    """Returns the field that tells a decode engine where to fetch a prefill."""
    try:
        given = msgspec.json.decode(reply, type=_Prefilled).kv_transfer_params or {}
    except (ValueError, RecursionError):
        raise BackendError("its answer to a prefill is malformed") from None
    if not given.get("do_remote_prefill") or any(given.get(name) is None for name in _NEEDED):
        raise BackendError("it offered no KV transfer; start it with the connector NixlConnector")
    return {"kv_transfer_params": given}


def without_transfer(body: dict[str, Any]) -> dict[str, Any]:
    """A decode engine that refuses a request has the prefill's memory freed. Sent the same field
    again, it would read whatever had been put there since."""
    transfer = body.get("kv_transfer_params")
    if not (isinstance(transfer, dict) and transfer.get("do_remote_prefill")):
        return body
    return {name: value for name, value in body.items() if name != "kv_transfer_params"}


def cache_format(version: bytearray, models: bytearray, metrics: bytearray) -> str:
    """Describes what its pages show of all that two engines compare when they first connect.

    Raises `ValueError` if they are not vLLM's pages.
    """
    listed = msgspec.json.decode(models, type=_Models).data
    weights = next((each.root for each in listed if not each.parent), None)
    dtype = found[1].decode() if (found := _CACHE_DTYPE.search(b"\n" + metrics)) else "auto"
    number = msgspec.json.decode(version, type=_Version).version
    return f"vLLM {number}, model {weights}, cache dtype {dtype}"


def has_connector(metrics: bytearray) -> bool:
    return b"vllm:nixl_" in metrics
