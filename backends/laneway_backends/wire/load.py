"""Reads an engine's load from its Prometheus metrics."""

import math
import re
from collections import defaultdict
from typing import NamedTuple

from prometheus_client.parser import text_string_to_metric_families

from laneway.adapter import Load

_Replica = frozenset[tuple[str, str]]


class LoadMetrics(NamedTuple):
    running: str
    waiting: str
    #: The names under which its versions give the share of the KV cache in use.
    kv_usage: tuple[str, ...] = ()
    #: The metric whose labels give the size of that cache, as vLLM's do.
    cache_config: tuple[str, ...] = ()
    #: The metric whose value is that size, in tokens.
    kv_tokens: tuple[str, ...] = ()


def read_load(exposition: bytes, names: LoadMetrics) -> Load | None:
    """Returns an engine's load over its data-parallel ranks, or None without these metrics."""
    # Parsing all of vLLM's 70 KB would hold up the event loop for milliseconds, every second.
    every_name = (
        names.running,
        names.waiting,
        *names.kv_usage,
        *names.cache_config,
        *names.kv_tokens,
    )
    wanted = "|".join(map(re.escape, every_name))
    lines = re.findall(rf"\n((?:{wanted})[{{ ][^\n]*)".encode(), b"\n" + exposition)
    by_replica: dict[str, dict[_Replica, float]] = defaultdict(dict)
    configs: list[dict[str, str]] = []
    try:
        for family in text_string_to_metric_families(b"\n".join(lines).decode()):
            for sample in family.samples:
                if sample.name in names.cache_config:
                    configs.append(sample.labels)
                # SGLang gives each count again for each priority.
                elif math.isfinite(sample.value) and not sample.labels.get("priority"):
                    values, replica = by_replica[sample.name], _replica(sample.labels)
                    values[replica] = max(sample.value, values.get(replica, 0))
    except ValueError:
        return None
    if not by_replica[names.running]:
        return None

    def total(*metrics: str) -> int:
        return round(sum(sum(by_replica[name].values()) for name in metrics))

    shares = [share for name in names.kv_usage for share in by_replica[name].values()]
    usage = sum(shares) / len(shares) if shares else None
    size = total(*names.kv_tokens) or _size(configs)
    return Load(total(names.running), total(names.waiting), usage, size)


def _replica(labels: dict[str, str]) -> _Replica:
    """Names the copy of the model that a sample is from, such as a `dp_rank` or vLLM's `engine`.

    Ranks of any other kind share one copy, and each reports the same requests.
    """
    return frozenset(
        (name, value)
        for name, value in labels.items()
        if name == "dp_rank" or not name.endswith("_rank")
    )


def _size(configs: list[dict[str, str]]) -> int | None:
    """Returns the tokens that all ranks' caches hold.

    `kv_cache_size_tokens` is each rank's own, and allows for models with sliding windows. Versions
    without it give every rank the sum of their blocks.
    """
    if tokens := sum(_count(each, "kv_cache_size_tokens") for each in configs):
        return tokens
    sizes = (_count(each, "num_gpu_blocks") * _count(each, "block_size") for each in configs)
    return max(sizes, default=0) or None


def _count(labels: dict[str, str], name: str) -> int:
    """Reads a label's number. One that is not known yet is `None`."""
    return int(labels[name]) if re.fullmatch(r"[0-9]{1,12}", labels.get(name, "")) else 0
