"""The sessions that are using one endpoint's KV memory."""

from collections import Counter, OrderedDict
from typing import NamedTuple, TypeVar

from msgspec import Struct

from laneway.scheduling.state.prefixes import Prefixes

K = TypeVar("K")


class Turn(Struct, array_like=True, gc=False):
    """One request of a session. Replicas exchange these: only add fields, last, with a default."""

    #: Its lease's.
    number: int
    session: int
    #: Whether the caller named the session, and so is likely to send another turn.
    named: bool
    model: str
    priority: int
    prompt_bytes: int
    prompt_tokens: int
    prefixes: Prefixes
    tenant: str = ""


class _Member(NamedTuple):
    turn: Turn
    #: Those that it does not share with other sessions.
    tokens: int


class WorkingSet:
    """An endpoint's active sessions. A session leaves when it moves elsewhere or stays idle."""

    def __init__(self) -> None:
        self.tokens = 0
        #: By the session's key.
        self.members: dict[int, _Member] = {}
        self.idle_since: OrderedDict[int, float] = OrderedDict()
        self.by_tenant: Counter[str] = Counter()
        self.by_priority: Counter[int] = Counter()

    def __len__(self) -> int:
        return len(self.members)

    def add(self, turn: Turn, tokens: int) -> None:
        self.remove(turn.session)
        self.members[turn.session] = _Member(turn, tokens)
        self._count(turn, tokens)

    def remove(self, session: int) -> None:
        if member := self.members.pop(session, None):
            self.idle_since.pop(session, None)
            self._count(member.turn, -member.tokens)

    def went_idle(self, session: int, now: float) -> None:
        if session in self.members:
            self.idle_since[session] = now

    def expire(self, idle_before: float) -> None:
        while self.idle_since and next(iter(self.idle_since.values())) < idle_before:
            self.remove(next(iter(self.idle_since)))

    def _count(self, turn: Turn, tokens: int) -> None:
        self.tokens += tokens
        count(self.by_tenant, turn.tenant, tokens)
        count(self.by_priority, turn.priority, tokens)


def count(counter: Counter[K], key: K, amount: int) -> None:
    """Adds to a counter, and drops a key that comes to zero."""
    counter[key] += amount
    if not counter[key]:
        del counter[key]
