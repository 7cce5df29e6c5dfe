"""What it means for a reply to be on target."""

from collections.abc import Sequence


def is_on_target(
    arrivals: Sequence[float], tokens: float, due_at: float, tpot_s: float | None, streamed: bool
) -> bool:
    """Whether token n came by `due_at + (n - 1) * tpot_s`; if not streamed, the last token only.

    A delta may hold several tokens. They are taken to be spread evenly over the deltas.
    """
    if tpot_s is None:
        return arrivals[0] <= due_at
    if not streamed:
        return arrivals[-1] <= due_at + max(0, tokens - 1) * tpot_s
    step_s = tpot_s * tokens / len(arrivals)
    return all(at <= due_at + number * step_s for number, at in enumerate(arrivals))
