"""Where a class may go, from `prefer`, `spill` and `require`. It does not know health or load."""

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

    `unlisted` are the backends that have not yet said which models they serve.

    A class whose lists match none of a model's backends uses them all, or if it has no target, all
    the owned ones. Unlisted backends count, or a GPU that is down at start-up would send bulk work
    to a paid API.

    The lists are of where a reply may be written. An engine that only prefills goes with the first
    tier that has a decode engine.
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
        has_own_kind = any(b.hardware in wanted for b in owned)
        allowed = [b for b in allowed if _takes_bulk(b, latency_class, has_own_kind)]
    preferred = tuple(b for b in allowed if not b.tags.isdisjoint(latency_class.prefer))
    others = (b for b in allowed if b.tags.isdisjoint(latency_class.prefer))
    spill = tuple(b for b in others if not b.tags.isdisjoint(latency_class.spill))
    if preferred or spill or any(not b.tags.isdisjoint(wanted) for b in awaited):
        return Tiers(preferred, spill)
    return Tiers(tuple(allowed), ())


def may_fall_back(
    latency_class: LatencyClass, earlier: Iterable[Sequence[Tagged]], serving: Sequence[Tagged]
) -> bool:
    """Whether a class may go on from some models to another, given the backends of each.

    Work with no target waits for an owned model, and does not go on to a hosted backend that its
    class does not name. A model with no known backend is owned, since hosted ones are listed.
    """
    if latency_class.ttft_s is not None or not serving:
        return True
    if all(each and all("hosted" in b.tags for b in each) for each in earlier):
        return True
    return any(_takes_bulk(b, latency_class, has_own_kind=False) for b in serving)


def _takes_bulk(backend: Tagged, latency_class: LatencyClass, has_own_kind: bool) -> bool:
    """Whether work with no target may use a backend, when there is owned hardware for it.

    A hosted backend must be named. Its hardware does not name it if that is `gpu`, the default, or
    if the class also names a kind of owned hardware.
    """
    words = backend.tags - {"gpu", backend.hardware if has_own_kind else ""}
    return "owned" in words or not words.isdisjoint(latency_class.prefer + latency_class.spill)
