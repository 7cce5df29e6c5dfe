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


def read_load(exposition: bytes, names: LoadMetrics) -> Load | None:
    """Returns an engine's load over its data-parallel ranks, or None without these metrics."""
    # Parsing all of vLLM's 70 KB would hold up the event loop for milliseconds, every second.
    wanted = "|".join(map(re.escape, (names.running, names.waiting, *names.kv_usage)))
    lines = re.findall(rf"\n((?:{wanted})[{{ ][^\n]*)".encode(), b"\n" + exposition)
    values: dict[str, list[float]] = defaultdict(list)
    try:
        for family in text_string_to_metric_families(b"\n".join(lines).decode()):
            for sample in family.samples:
                # SGLang gives each count in total, and again split by priority.
                if math.isfinite(sample.value) and not sample.labels.get("priority"):
                    values[sample.name].append(sample.value)
    except ValueError:
        return None
    if not values[names.running]:
        return None
    shares = [share for name in names.kv_usage for share in values[name]]
    running, waiting = (round(sum(values[name])) for name in (names.running, names.waiting))
    return Load(running, waiting, sum(shares) / len(shares) if shares else None)
