"""Sums over one class's ended requests, which take the same room however many there were."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from msgspec import Struct

#: TTFTs are counted in this many steps to a doubling, so a percentile is within about 2%.
STEPS_AN_OCTAVE = 16


class Figures(Struct, kw_only=True):
    outcomes: dict[str, int]
    #: Those whose target the gateway missed, as `laneway_target_misses_total` counts them.
    misses: int
    tokens: float
    mean_queue_s: float
    #: These are None if no request got a token.
    ttft_p50_s: float | None
    ttft_p95_s: float | None


class Tally:
    __slots__ = ("misses", "outcomes", "queue_s", "tokens", "ttft_steps")

    def __init__(self) -> None:
        self.outcomes: defaultdict[str, int] = defaultdict(int)
        self.ttft_steps: defaultdict[int, int] = defaultdict(int)
        self.tokens = self.queue_s = 0.0
        self.misses = 0

    def add(self, other: "Tally") -> None:
        add_counts(self.outcomes, other.outcomes)
        add_counts(self.ttft_steps, other.ttft_steps)
        self.tokens += other.tokens
        self.queue_s += other.queue_s
        self.misses += other.misses


def add_counts(counts: defaultdict[Any, Any], more: Mapping[Any, float]) -> None:
    for key, amount in more.items():
        counts[key] += amount


def figures(tallies: Sequence[Tally]) -> Figures:
    whole = Tally()
    for tally in tallies:
        whole.add(tally)
    return Figures(
        outcomes=dict(whole.outcomes),
        misses=whole.misses,
        tokens=whole.tokens,
        mean_queue_s=whole.queue_s / max(1, sum(whole.outcomes.values())),
        ttft_p50_s=_percentile_s(whole.ttft_steps, 0.5),
        ttft_p95_s=_percentile_s(whole.ttft_steps, 0.95),
    )


def _percentile_s(steps: Mapping[int, int], share: float) -> float | None:
    left = share * sum(steps.values())
    for step in sorted(steps):
        if (left := left - steps[step]) <= 0:
            return float(2 ** ((step + 0.5) / STEPS_AN_OCTAVE))
    return None
