"""Reads the load of each of an engine's data-parallel ranks from its Prometheus metrics."""

import math
import re
from collections import defaultdict
from functools import lru_cache
from typing import NamedTuple

from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample

from laneway.adapter import Load, PromptTokens

MAX_RANKS = 1024
# Whatever is reloaded from beyond the device counts as the host's, but not another engine's work.
_HOST_SOURCES = frozenset({"host", "disk", "storage", "external_unspecified"})


class LoadMetrics(NamedTuple):
    running: str
    waiting: str
    #: The names under which its versions give the share of the KV cache in use.
    kv_usage: tuple[str, ...] = ()
    #: The metric whose labels give the size of that cache, as vLLM's do.
    cache_config: str = ""
    #: The metrics whose values are the sizes of that cache and of one in host memory, in tokens.
    kv_tokens: str = ""
    host_tokens: str = ""
    #: The counters of all prompt tokens, and of cached ones by their source.
    prompt_tokens: str = ""
    cached_tokens: str = ""


def read_loads(exposition: bytes, names: LoadMetrics) -> dict[int, Load]:
    """Returns each rank's load by its number, in order. It is empty without these metrics."""
    # Parsing all of vLLM's 70 KB would hold up the event loop for milliseconds, every second.
    wanted = "|".join(map(re.escape, filter(None, (*names[:2], *names.kv_usage, *names[3:]))))
    pattern = rf"\n((?:{wanted})(?:\{{[^\n]{{0,8192}}\}})?) +(\S+)".encode()
    by_rank: dict[int, list[Sample]] = defaultdict(list)
    try:
        for series, text in re.findall(pattern, b"\n" + exposition):
            if math.isfinite(value := float(text)):
                rank, name, labels = _parse_series(series)
                by_rank[rank].append(Sample(name, labels, value))
    except ValueError:
        return {}
    found = {sample.name for samples in by_rank.values() for sample in samples}
    if not found & {names.running, names.cache_config} or len(by_rank) > MAX_RANKS:
        return {}
    return {rank: _load(by_rank[rank], names, len(by_rank)) for rank in sorted(by_rank)}


@lru_cache(maxsize=10_000)
def _parse_series(series: bytes) -> tuple[int, str, dict[str, str]]:
    """Returns a rank, a name and labels. They are slow to parse, and the same in every scrape."""
    (family,) = text_string_to_metric_families(f"{series.decode()} 0")
    name, labels, *_ = family.samples[0]
    return _count(labels, "dp_rank") or _count(labels, "engine"), name, labels


def _load(samples: list[Sample], names: LoadMetrics, ranks: int) -> Load:
    def values(*metrics: str) -> list[float]:
        """Ranks of any other kind share one copy of the model, and each reports the same."""
        by_copy: dict[object, float] = {}
        for name, labels, value, *_ in samples:
            # SGLang gives each count again for each priority.
            if name in metrics and not labels.get("priority"):
                copy = frozenset(item for item in labels.items() if not item[0].endswith("_rank"))
                by_copy[copy] = max(value, by_copy.get(copy, 0))
        return list(by_copy.values())

    def total(metric: str) -> int:
        return round(sum(values(metric)))

    shares, counts = values(*names.kv_usage), _prompt_tokens(samples, names)
    config = next((each.labels for each in samples if each.name == names.cache_config), {})
    # The first allows for sliding windows. Versions without it give the sum of all ranks' blocks.
    size = _count(config, "kv_cache_size_tokens") or (
        _count(config, "num_gpu_blocks") * _count(config, "block_size") // ranks
    )
    has_host = config.get("kv_offloading_size", "None") != "None" or (counts and counts.host)
    return Load(
        total(names.running),
        total(names.waiting),
        sum(shares) / len(shares) if shares else None,
        total(names.kv_tokens) or size or None,
        total(names.host_tokens) or (math.inf if has_host else 0),
        counts,
    )


def _prompt_tokens(samples: list[Sample], names: LoadMetrics) -> PromptTokens | None:
    cached: dict[str, float] = defaultdict(float)
    for name, labels, value, *_ in samples:
        if name == names.cached_tokens:
            cached[labels.get("source") or labels.get("cache_source", "")] += value
    if not cached:
        return None
    total = sum(each.value for each in samples if each.name == names.prompt_tokens)
    device = cached["device"] + cached["total"]  # SGLang says the latter if it has one tier.
    return PromptTokens(round(total), round(device), round(sum(cached[k] for k in _HOST_SOURCES)))


def _count(labels: dict[str, str], name: str) -> int:
    """Reads a label's number. One that is not known yet is `None`."""
    return int(labels[name]) if re.fullmatch(r"[0-9]{1,12}", labels.get(name, "")) else 0
