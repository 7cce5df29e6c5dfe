"""Where a class may go, from `prefer`, `spill` and `require`. It does not know health or load."""

from collections.abc import Iterable, Sequence
from typing import Generic, NamedTuple, Protocol, TypeVar

from laneway.core.settings import LatencyClass


class Tagged(Protocol):
    """A backend's settings, or a deployment."""

    @property
    def tags(self) -> frozenset[str]: ...

    @property
    def hardware(self) -> str: ...


T = TypeVar("T", bound=Tagged)


class Tiers(NamedTuple, Generic[T]):
    preferred: tuple[T, ...]
    spill: tuple[T, ...]

    @property
    def all(self) -> tuple[T, ...]:
        return self.preferred + self.spill


def find_tiers(
    latency_class: LatencyClass,
    require: Iterable[str],
    serving: Sequence[T],
    unlisted: Sequence[Tagged] = (),
) -> Tiers[T]:
    """Sorts the backends that are `serving` a model into a class's tiers.

    `unlisted` are the backends that have not yet said which models they serve.

    A class whose lists match none of a model's backends uses them all. An unlisted backend that
    matches prevents that, or a GPU that is down at start-up would send bulk work to a paid API.
    """
    allowed = [b for b in serving if b.tags.issuperset(require)]
    wanted = latency_class.prefer + latency_class.spill
    candidates: list[Tagged] = [*allowed, *(b for b in unlisted if b.tags.issuperset(require))]
    if latency_class.ttft_s is None and any(
        "owned" in b.tags and b.hardware in wanted for b in candidates
    ):
        # For work that can wait, `gpu` means one's own: a hosted one must be named or labelled.
        allowed = [
            b
            for b in allowed
            if "owned" in b.tags or not (b.tags - {b.hardware}).isdisjoint(wanted)
        ]
    preferred = tuple(b for b in allowed if not b.tags.isdisjoint(latency_class.prefer))
    others = (b for b in allowed if b.tags.isdisjoint(latency_class.prefer))
    spill = tuple(b for b in others if not b.tags.isdisjoint(latency_class.spill))
    if any(not b.tags.isdisjoint(wanted) for b in candidates):
        return Tiers(preferred, spill)
    return Tiers(tuple(allowed), ())
