"""The latest routing decisions. They hold only the gateway's words, never a caller's."""

from collections import defaultdict, deque
from itertools import chain, islice, zip_longest

from msgspec import Struct

from laneway.core.events import Route

SHOWN = 9


class Decision(Struct, gc=False):
    #: In seconds since the history began.
    ended_s: float
    route: Route
    model: str
    outcome: str
    ttft_s: float | None
    #: When its first token was due, from its arrival. Infinite, so null in JSON, with no target.
    due_s: float


class Decisions:
    """Kept by kind, so that neither a flood nor the routine pushes out the one that was late."""

    def __init__(self) -> None:
        self._kinds: defaultdict[tuple[str, str, str], deque[Decision]] = defaultdict(
            lambda: deque(maxlen=SHOWN)
        )

    def add(self, decision: Decision) -> None:
        route = decision.route
        self._kinds[route.latency_class, route.reason, decision.outcome].appendleft(decision)

    def forget_before(self, moment_s: float) -> None:
        for kind in [kind for kind, kept in self._kinds.items() if kept[0].ended_s < moment_s]:
            del self._kinds[kind]

    def sample(self) -> list[Decision]:
        """The classes take turns, and so do the kinds within each. The newest comes first."""
        by_class: defaultdict[str, list[deque[Decision]]] = defaultdict(list)
        for kept in sorted(self._kinds.values(), key=lambda kept: -kept[0].ended_s):
            by_class[kept[0].route.latency_class].append(kept)
        chosen = _take_turns([_take_turns(kinds) for kinds in by_class.values()])
        return sorted(chosen, key=lambda decision: -decision.ended_s)


def _take_turns(lines: list[deque[Decision]]) -> deque[Decision]:
    return deque(islice(filter(None, chain.from_iterable(zip_longest(*lines))), SHOWN))
