"""Tracks which conversation a prompt continues, and where its last turn ran. It stores no text."""

from collections import OrderedDict
from dataclasses import dataclass

from laneway.scheduling import tuning
from laneway.scheduling.state.backend import Leg
from laneway.scheduling.state.prefixes import Prefixes
from laneway.scheduling.state.regression import toward_quantile
from laneway.scheduling.state.working_set import Turn


@dataclass(eq=False, slots=True)
class Session:
    key: int
    #: Where its last turn ran, the size of that, and how much of it is in whole blocks.
    home: Leg
    prompt_bytes: int = 0
    blocked_bytes: int = 0
    #: How many of its first blocks others had sent before it, such as a system prompt's.
    shared_blocks: int = 0
    running: int = 0
    used_at: float = 0.0
    #: Where its last turn that was split had its prefill.
    prefilled_on: Leg | None = None
    #: The prefixes by which its next turn is recognised, if it has no name.
    anchors: tuple[int, ...] = ()


class SessionTable:
    """Keys include the tenant and the model, so a session belongs to those alone."""

    def __init__(self) -> None:
        #: Nearly every turn follows the last within this time. Longer gaps wait for a person.
        self.idle_limit_s = tuning.RECENT_S / 2
        #: From the least recently used.
        self._sessions: OrderedDict[int, Session] = OrderedDict()
        self._by_anchor: dict[int, Session] = {}

    def __len__(self) -> int:
        return len(self._sessions)

    def find(self, name: int, prefixes: Prefixes = ()) -> Session | None:
        """Returns the session of this name, or with none, one whose last prompt this extends."""
        if name:
            return self._sessions.get(name)
        return next(filter(None, (self._by_anchor.get(key) for _, key in reversed(prefixes))), None)

    def start(self, turn: Turn, home: Leg, found_blocks: int, now: float) -> Session:
        """Enters a turn, of this replica or of another, that found some of its blocks cached."""
        is_long = turn.prompt_tokens >= tuning.MIN_SESSION_TOKENS
        if last := self._sessions.pop(turn.session, None):
            if is_long and not last.running:
                limit_s = toward_quantile(self.idle_limit_s, now - last.used_at)
                self.idle_limit_s = min(tuning.RECENT_S, max(1.0, limit_s))
            self._forget(last)
        session = last or Session(turn.session, home, shared_blocks=found_blocks)
        self._sessions[session.key] = session
        session.home, session.prompt_bytes, session.used_at = home, turn.prompt_bytes, now
        session.blocked_bytes = turn.prefixes[-1][0] if turn.prefixes else 0
        session.running += 1
        if turn.prefixes and not turn.named:
            # Its last block, and one halfway down its own, since a client may rewrite the end.
            end = len(turn.prefixes) - 1
            halfway = min(end, (end + session.shared_blocks + 1) // 2)
            session.anchors = turn.prefixes[end][1], turn.prefixes[halfway][1]
            self._by_anchor.update(dict.fromkeys(session.anchors, session))
        if is_long and (turn.named or last):
            shared = turn.prefixes[: session.shared_blocks]
            own_share = 1 - (shared[-1][0] / turn.prompt_bytes if shared else 0)
            home.endpoint.working_set.add(turn, round(turn.prompt_tokens * own_share))
        self._expire(now)
        return session

    def end(self, session: Session, now: float) -> None:
        session.running -= 1
        session.used_at = now
        if not session.running:
            session.home.endpoint.working_set.went_idle(session.key, now)

    def _forget(self, session: Session) -> None:
        session.home.endpoint.working_set.remove(session.key)
        for key in session.anchors:
            if self._by_anchor.get(key) is session:
                del self._by_anchor[key]

    def _expire(self, now: float) -> None:
        while True:
            oldest = next(iter(self._sessions.values()))
            if len(self) <= tuning.MAX_SESSIONS and now - oldest.used_at < tuning.SESSION_KEPT_S:
                return
            self._forget(self._sessions.pop(oldest.key))
