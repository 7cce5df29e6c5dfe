"""Chooses a class's backends by `prefer`, `spill` and `require`, ignoring health and load."""

from collections.abc import Iterable, Sequence
from typing import Generic, NamedTuple, Protocol, TypeVar

from laneway.core.latency_class import LatencyClass


class Tagged(Protocol):
    """A backend's settings, or a deployment."""

    @property
    def tags(self) -> frozenset[str]: ...

    @property
    def hardware(self) -> str: ...

    @property
    def role(self) -> str | None: ...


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

    `unlisted` are the backends that have not yet said which models they serve. They count as
    possible matches, so that a GPU that is down at start-up does not send bulk work to a paid API.

    `prefer` and `spill` choose the backend that writes the reply. An engine that only prefills
    joins the first tier that has a decode engine.
    """
    allowed = [b for b in serving if b.tags.issuperset(require)]
    prefillers = tuple(b for b in allowed if b.role == "prefill")
    awaited = [b for b in unlisted if b.tags.issuperset(require) and b.role != "prefill"]
    preferred, spill = _sort(latency_class, [b for b in allowed if b.role != "prefill"], awaited)
    if any(b.role for b in preferred) or len(prefillers) == len(allowed):
        return Tiers(preferred + prefillers, spill)
    return Tiers(preferred, spill + prefillers if any(b.role for b in spill) else spill)


def _sort(latency_class: LatencyClass, allowed: list[T], awaited: Sequence[Tagged]) -> Tiers[T]:
    wanted = latency_class.prefer + latency_class.spill
    candidates: list[Tagged] = [*allowed, *awaited]
    owned = [b for b in candidates if "owned" in b.tags]
    if latency_class.ttft_s is None and owned:
        owned_hardware = {b.hardware for b in owned}
        allowed = [b for b in allowed if _takes_bulk(b, latency_class, owned_hardware)]
    preferred = tuple(b for b in allowed if not b.tags.isdisjoint(latency_class.prefer))
    others = (b for b in allowed if b.tags.isdisjoint(latency_class.prefer))
    spill = tuple(b for b in others if not b.tags.isdisjoint(latency_class.spill))
    if not (preferred or spill or any(not b.tags.isdisjoint(wanted) for b in awaited)):
        return Tiers(tuple(allowed), ())
    if not preferred and all(b.tags.isdisjoint(wanted) for b in owned):
        # Otherwise a hosted `spill` backend would get all the work while owned hardware sat idle.
        preferred = tuple(b for b in allowed if "owned" in b.tags)
    return Tiers(preferred, spill)


def may_fall_back(
    latency_class: LatencyClass, earlier: Iterable[Sequence[Tagged]], serving: Sequence[Tagged]
) -> bool:
    """Whether a class may fall back from `earlier` models to another, given each one's backends.

    Bulk work waits for an owned model rather than use a hosted backend that its class does not
    name. A model with no known backend counts as owned, since hosted backends list their models.
    """
    if latency_class.ttft_s is not None or not serving:
        return True
    if all(each and all("hosted" in b.tags for b in each) for each in earlier):
        return True
    return any(_takes_bulk(b, latency_class) for b in serving)


def _takes_bulk(backend: Tagged, latency_class: LatencyClass, owned: Iterable[str] = ()) -> bool:
    """Whether bulk work may use a backend, when the `owned` kinds of hardware can also serve it.

    The class must name a hosted backend. The word `gpu` and the `owned` kinds do not name it.
    """
    words = backend.tags - ({backend.hardware} & {*owned}) - {"gpu"}
    return "owned" in words or not words.isdisjoint(latency_class.prefer + latency_class.spill)
