"""Detects scripts, by the number of calls with no declared class that a user keeps open."""

from collections import OrderedDict
from dataclasses import dataclass

from laneway.config.rules import FloodSettings

MAX_REMEMBERED = 10_000


@dataclass(slots=True)
class _User:
    seen_at: float
    open_calls: int = 0
    #: This grows with time while the user is at the threshold, and shrinks as fast otherwise.
    flooding_s: float = 0.0


class Floods:
    """Tracks each user, identified by a hash of tenant and name. Callers pass in the time."""

    def __init__(self, settings: FloodSettings) -> None:
        self.configure(settings)
        self._active: dict[int, _User] = {}
        # A script that sends its calls in waves has none open between them.
        self._idle: OrderedDict[int, _User] = OrderedDict()

    def configure(self, settings: FloodSettings) -> None:
        self._threshold = settings.open_calls
        self._sustained_s = settings.sustained_s

    def opened(self, user: int, now: float) -> None:
        state = self._active.get(user) or self._idle.pop(user, None) or _User(now)
        self._active[user] = state
        self._count(state, 1, now)

    def closed(self, user: int, now: float) -> None:
        state = self._active[user]
        self._count(state, -1, now)
        if not state.open_calls:
            del self._active[user]
            if state.flooding_s:
                self._idle[user] = state
                if len(self._idle) > MAX_REMEMBERED:
                    self._idle.popitem(last=False)

    def is_flooding(self, user: int, now: float) -> bool:
        """Whether the user has stayed at the threshold for long, and still has many calls open.

        The first test spares an agent's brief fan-out, and the second spares a script that has
        stopped.
        """
        state = self._active.get(user)
        if state is None or state.open_calls < self._threshold / 4:
            return False
        self._count(state, 0, now)
        return state.flooding_s > self._sustained_s

    def _count(self, state: _User, change: int, now: float) -> None:
        elapsed_s, cap_s = now - state.seen_at, 2 * self._sustained_s + 1
        is_over = state.open_calls >= self._threshold
        flooding_s = state.flooding_s + (elapsed_s if is_over else -elapsed_s)
        state.open_calls += change
        if state.open_calls >= 4 * self._threshold:
            flooding_s = cap_s
        state.flooding_s, state.seen_at = min(cap_s, max(0.0, flooding_s)), now
