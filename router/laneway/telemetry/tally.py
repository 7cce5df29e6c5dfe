"""Sums over one class's ended requests, which take the same room however many there were."""

from collections import Counter, defaultdict
from collections.abc import Sequence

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


def figures(tallies: Sequence[Tally]) -> Figures:
    outcomes: Counter[str] = Counter()
    steps: Counter[int] = Counter()
    tokens = queue_s = 0.0
    for tally in tallies:
        outcomes.update(tally.outcomes)
        steps.update(tally.ttft_steps)
        tokens += tally.tokens
        queue_s += tally.queue_s
    return Figures(
        outcomes=dict(outcomes),
        misses=sum(tally.misses for tally in tallies),
        tokens=tokens,
        mean_queue_s=queue_s / max(1, outcomes.total()),
        ttft_p50_s=_percentile_s(steps, 0.5),
        ttft_p95_s=_percentile_s(steps, 0.95),
    )


def _percentile_s(steps: Counter[int], share: float) -> float | None:
    left = share * steps.total()
    for step in sorted(steps):
        if (left := left - steps[step]) <= 0:
            return float(2 ** ((step + 0.5) / STEPS_AN_OCTAVE))
    return None
