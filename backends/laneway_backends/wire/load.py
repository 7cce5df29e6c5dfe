"""Reads an engine's load from its Prometheus metrics."""

import math
import re
from collections import defaultdict
from typing import NamedTuple

from prometheus_client.parser import text_string_to_metric_families

from laneway.adapter import Load


class LoadMetrics(NamedTuple):
    running: str
    waiting: str
    #: The names under which its versions give the share of the KV cache in use.
    kv_usage: tuple[str, ...] = ()
    #: The metric whose labels give the size of that cache, as vLLM's do.
    cache_config: tuple[str, ...] = ()


def read_load(exposition: bytes, names: LoadMetrics) -> Load | None:
    """Returns an engine's load over its data-parallel ranks, or None without these metrics."""
    # Parsing all of vLLM's 70 KB would hold up the event loop for milliseconds, every second.
    every_name = names.running, names.waiting, *names.kv_usage, *names.cache_config
    wanted = "|".join(map(re.escape, every_name))
    lines = re.findall(rf"\n((?:{wanted})[{{ ][^\n]*)".encode(), b"\n" + exposition)
    values: dict[str, list[float]] = defaultdict(list)
    configs: list[dict[str, str]] = []
    try:
        for family in text_string_to_metric_families(b"\n".join(lines).decode()):
            for sample in family.samples:
                if sample.name in names.cache_config:
                    configs.append(sample.labels)
                elif math.isfinite(sample.value) and not _is_repeat(
                    sample.labels, sample.name == names.waiting
                ):
                    values[sample.name].append(sample.value)
    except ValueError:
        return None
    if not values[names.running]:
        return None
    shares = [share for name in names.kv_usage for share in values[name]]
    running, waiting = (round(sum(values[name])) for name in (names.running, names.waiting))
    return Load(running, waiting, sum(shares) / len(shares) if shares else None, _size(configs))


def _is_repeat(labels: dict[str, str], is_queue: bool) -> bool:
    """SGLang gives each count again by priority, and its queue for each stage of a pipeline."""
    return bool(labels.get("priority")) or (is_queue and labels.get("pp_rank", "0") != "0")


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
