"""The backends that are open to a request."""

from collections.abc import Callable
from dataclasses import dataclass, field


@dataclass(frozen=True, slots=True)
class Lane:
    """Backends by name: those to use first, and those to use when that keeps the target."""

    preferred: tuple[str, ...]
    spill: tuple[str, ...] = ()
    # Lanes are keys on every decision, and may hold hundreds of names.
    _hash: int = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "_hash", hash((self.preferred, self.spill)))

    def __hash__(self) -> int:
        return self._hash

    @property
    def backends(self) -> tuple[str, ...]:
        return self.preferred + self.spill

    def only(self, keep: Callable[[str], bool]) -> "Lane":
        return Lane(tuple(filter(keep, self.preferred)), tuple(filter(keep, self.spill)))
