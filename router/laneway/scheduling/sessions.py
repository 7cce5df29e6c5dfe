"""Conversations: which one a prompt continues, and where its last turn ran. It keeps hashes."""

from __future__ import annotations

import math
from collections import OrderedDict
from dataclasses import dataclass
from typing import TYPE_CHECKING

from msgspec import Struct

from laneway.core.request import BYTES_A_TOKEN
from laneway.scheduling import tuning
from laneway.scheduling.prefixes import Prefixes
from laneway.scheduling.ticket import Lease, Ticket

if TYPE_CHECKING:
    from laneway.scheduling.deployment import Deployment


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


@dataclass(eq=False, slots=True)
class Session:
    key: int
    #: Where its last turn ran, the size of that, and how much of it is in whole blocks.
    home: Deployment
    prompt_bytes: int = 0
    blocked_bytes: int = 0
    #: How many of its first blocks others had sent before it, such as a system prompt's.
    shared_blocks: int = 0
    running: int = 0
    used_at: float = 0.0
    #: The prefixes by which its next turn is recognised, if it has no name.
    anchors: tuple[int, ...] = ()
    #: Where room is kept for it after a pause, until its turn starts.
    admitted_to: Deployment | None = None

    @property
    def is_long(self) -> bool:
        return self.prompt_bytes / BYTES_A_TOKEN >= self.home.backend.kv.long_tokens


class SessionTable:
    """Keys include the tenant and the model, so a session belongs to those alone."""

    def __init__(self) -> None:
        #: A session that has been idle for longer is not expected back soon.
        self.idle_limit_s = tuning.PRIOR_IDLE_LIMIT_S
        #: From the least recently used.
        self._sessions: OrderedDict[int, Session] = OrderedDict()
        self._by_anchor: dict[int, Session] = {}

    def __len__(self) -> int:
        return len(self._sessions)

    def get(self, key: int) -> Session | None:
        return self._sessions.get(key)

    def find(self, ticket: Ticket) -> Session | None:
        """Returns the session that a ticket names, or else the idle one whose prompt it extends."""
        if ticket.session:
            return self._sessions.get(ticket.session)
        for _, key in reversed(ticket.prefixes):
            if session := self._by_anchor.get(key):
                return None if session.running and not ticket.retry else session
        return None

    def turn_of(self, lease: Lease) -> Turn | None:
        """Describes a lease as a turn, unless it is a hedge, or too short to be worth following."""
        ticket = lease.ticket
        is_long = ticket.prefixes and lease.prompt_tokens >= tuning.MIN_SESSION_TOKENS
        if ticket.hedge or not (ticket.session or is_long):
            return None
        session = self.find(ticket)
        if (
            session
            and session.is_long
            and ticket.rough_tokens < session.home.backend.kv.long_tokens
        ):
            return None  # An agent's request on the side, such as for a title.
        key = (
            session.key
            if session
            else ticket.session or hash((ticket.prefixes[-1][1], lease.number))
        )
        return _turn(ticket, lease.number, key, lease.deployment, lease.prompt_tokens)

    def start(self, turn: Turn, deployment: Deployment, found_blocks: int, now: float) -> Session:
        """Enters a turn, of this replica or of another, that found some of its blocks cached."""
        if session := self._sessions.pop(turn.session, None):
            if session.is_long and not (session.running or session.admitted_to):
                self._learn_gap(now - session.used_at)
            self._drop_anchors(session)
            self._leave_all_but(session, deployment)
        is_expected_back = turn.named or session is not None
        session = session or Session(turn.session, deployment, shared_blocks=found_blocks)
        self._sessions[session.key] = session
        session.home, session.prompt_bytes, session.used_at = deployment, turn.prompt_bytes, now
        session.blocked_bytes = turn.prefixes[-1][0] if turn.prefixes else 0
        session.running += 1
        if turn.prefixes and not turn.named:
            self._set_anchors(session, turn.prefixes)
        if is_expected_back:
            deployment.backend.residents.add(session, turn, now)
        self._expire(now)
        return session

    def admit(self, ticket: Ticket, deployment: Deployment, now: float) -> None:
        """Keeps room on a deployment for a paused session, until its turn starts or is given up."""
        if not (session := self.find(ticket)):
            if not ticket.session:
                return
            session = self._sessions[ticket.session] = Session(ticket.session, deployment)
        self._leave_all_but(session, deployment)
        session.admitted_to, session.used_at = deployment, now
        tokens, residents = (
            deployment.tokens.in_prompt(ticket.prompt_bytes),
            deployment.backend.residents,
        )
        residents.add(session, _turn(ticket, 0, session.key, deployment, tokens), now)
        residents.went_idle(session, now)

    def end(self, session: Session, now: float) -> None:
        session.running -= 1
        session.used_at = now
        if not session.running:
            session.home.backend.residents.went_idle(session, now)

    def _set_anchors(self, session: Session, prefixes: Prefixes) -> None:
        """Picks its last block, and one halfway down its own, as a client may rewrite the end."""
        last = len(prefixes) - 1
        halfway = min(last, (last + session.shared_blocks + 1) // 2)
        session.anchors = prefixes[last][1], prefixes[halfway][1]
        self._by_anchor.update(dict.fromkeys(session.anchors, session))

    def _drop_anchors(self, session: Session) -> None:
        for key in session.anchors:
            if self._by_anchor.get(key) is session:
                del self._by_anchor[key]

    def _learn_gap(self, gap_s: float) -> None:
        """Moves the idle limit towards the time within which nearly all turns follow the last."""
        was_longer = gap_s * tuning.IDLE_LIMIT_SLACK > self.idle_limit_s
        factor = math.exp(tuning.SMOOTHING * (was_longer - tuning.GAPS_BEYOND_IDLE_LIMIT))
        limit_s = self.idle_limit_s * factor
        self.idle_limit_s = min(tuning.MAX_IDLE_LIMIT_S, max(tuning.MIN_IDLE_LIMIT_S, limit_s))

    def _expire(self, now: float) -> None:
        while True:
            oldest = next(iter(self._sessions.values()))
            if len(self) <= tuning.MAX_SESSIONS and now - oldest.used_at < tuning.SESSION_KEPT_S:
                return
            self._drop_anchors(self._sessions.pop(oldest.key))
            self._leave_all_but(oldest, None)

    def _leave_all_but(self, session: Session, kept: Deployment | None) -> None:
        for each in filter(None, (session.home, session.admitted_to)):
            if not (kept and each.backend is kept.backend):
                each.backend.residents.remove(session)
        session.admitted_to = None


def _turn(ticket: Ticket, number: int, key: int, deployment: Deployment, tokens: int) -> Turn:
    named, priority = bool(ticket.session), ticket.latency_class.priority
    return Turn(
        number, key, named, deployment.model, priority, ticket.prompt_bytes, tokens, ticket.prefixes
    )
