"""The sessions that one backend's KV memory is being kept for."""

from __future__ import annotations

import math
from collections import OrderedDict, deque
from itertools import islice
from typing import TYPE_CHECKING

from laneway.scheduling import tuning
from laneway.scheduling.prefixes import Blocks, BlockSet, blocks_of

if TYPE_CHECKING:
    from laneway.scheduling.sessions import Session, Turn


class Residents:
    """A session is resident from its admission until it is paused, moves, or stays idle."""

    def __init__(self) -> None:
        self.blocks = BlockSet()
        #: Each one's last turn, and the blocks of that.
        self.turns: dict[Session, tuple[Turn, Blocks]] = {}
        #: The keys of those that this replica has paused, until other replicas are told.
        self.paused: deque[int] = deque(maxlen=tuning.MAX_SHARED_PROMPTS)
        # For each priority, from the one admitted first.
        self._by_priority: dict[int, dict[Session, None]] = {}
        self._idle_since: OrderedDict[Session, float] = OrderedDict()
        # The tokens that sessions' turns have brought, fading.
        self._inflow, self._inflow_at = 0.0, 0.0

    def __len__(self) -> int:
        return len(self.turns)

    def add(self, session: Session, turn: Turn, now: float) -> None:
        """Admits a session, or takes its next turn. A short turn leaves it as it was."""
        self._idle_since.pop(session, None)
        if turn.prompt_tokens < tuning.MIN_SESSION_TOKENS:
            return
        before, blocks = (
            self.blocks.tokens,
            blocks_of(turn.prefixes, turn.prompt_bytes, turn.prompt_tokens),
        )
        self.blocks.add(blocks)
        self._inflow = self.inflow_per_s(now) * tuning.INFLOW_MEMORY_S + self.blocks.tokens - before
        self._inflow_at = now
        if (last := self.turns.get(session)) and last[0].priority == turn.priority:
            self.blocks.remove(last[1])
        else:
            self.remove(session)
            self._by_priority.setdefault(turn.priority, {})[session] = None
        self.turns[session] = turn, blocks

    def remove(self, session: Session) -> None:
        if last := self.turns.pop(session, None):
            turn, blocks = last
            self.blocks.remove(blocks)
            self._idle_since.pop(session, None)
            del self._by_priority[turn.priority][session]
            if not self._by_priority[turn.priority]:
                del self._by_priority[turn.priority]

    def pause(self, session: Session) -> None:
        self.remove(session)
        self.paused.append(session.key)

    def went_idle(self, session: Session, now: float) -> None:
        if session in self.turns:
            self._idle_since[session] = now

    def expire(self, idle_before: float) -> None:
        while self._idle_since and next(iter(self._idle_since.values())) < idle_before:
            self.remove(next(iter(self._idle_since)))

    def inflow_per_s(self, now: float) -> float:
        """Returns the recent rate at which sessions have brought new tokens."""
        fading = math.exp(min(0.0, self._inflow_at - now) / tuning.INFLOW_MEMORY_S)
        return self._inflow * fading / tuning.INFLOW_MEMORY_S

    def outrank(self, priority: int) -> bool:
        """Whether any of them has a higher priority."""
        return any(each > priority for each in self._by_priority)

    def are_outranked_by(self, priority: int) -> bool:
        """Whether any of them has a lower priority."""
        return any(each < priority for each in self._by_priority)

    def is_among_earliest(self, session: Session, share: float) -> bool:
        """Whether it has the lowest priority, and is in this share of those admitted first."""
        lowest = self._by_priority[min(self._by_priority)]
        return session in islice(lowest, math.ceil(share * len(lowest)))
