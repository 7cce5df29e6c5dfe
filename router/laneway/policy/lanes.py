"""Where a class may go, from `prefer`, `spill` and `require`. It does not know health or load."""

from collections.abc import Iterable, Sequence

from laneway.core.lane import Lane
from laneway.core.settings import BackendSettings, LatencyClass


def find_lane(
    latency_class: LatencyClass,
    require: Iterable[str],
    serving: Sequence[BackendSettings],
    unlisted: Sequence[BackendSettings] = (),
) -> Lane:
    """`serving` are the backends of a model. `unlisted` have not yet said which models they serve.

    A class whose lists match none of a model's backends uses them all. An unlisted backend that
    matches prevents that, or a GPU that is down at start-up would send bulk work to a paid API.
    """
    allowed = [b for b in serving if b.tags.issuperset(require)]
    wanted = latency_class.prefer + latency_class.spill
    candidates = [*allowed, *(b for b in unlisted if b.tags.issuperset(require))]
    if latency_class.ttft_s is None and any(
        "owned" in b.tags and b.hardware in wanted for b in candidates
    ):
        # For work that can wait, `gpu` means one's own: a hosted one must be named or labelled.
        allowed = [
            b
            for b in allowed
            if "owned" in b.tags or not (b.tags - {b.hardware}).isdisjoint(wanted)
        ]
    preferred = tuple(b.name for b in allowed if not b.tags.isdisjoint(latency_class.prefer))
    spill = tuple(
        b.name
        for b in allowed
        if b.name not in preferred and not b.tags.isdisjoint(latency_class.spill)
    )
    if preferred or spill:
        return Lane(preferred, spill)
    if any(not b.tags.isdisjoint(wanted) for b in candidates):
        return Lane((), ())
    return Lane(tuple(b.name for b in allowed), ())
