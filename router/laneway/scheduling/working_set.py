"""Admits sessions to the engines whose KV memory can hold them, and has the rest wait their turn.

Past that memory, each prompt evicts a cache just before its next use, and every turn is computed
afresh. It is better that some sessions wait between turns, and the rest run at full speed.
"""

import math

from laneway.scheduling import tuning
from laneway.scheduling.backend_state import BackendState
from laneway.scheduling.deployment import Deployment
from laneway.scheduling.prefixes import blocks_of
from laneway.scheduling.sessions import Session, SessionTable
from laneway.scheduling.ticket import Ticket


class WorkingSets:
    def __init__(self, sessions: SessionTable) -> None:
        self._sessions = sessions

    def should_pause(self, ticket: Ticket, others_wait: bool, now: float) -> bool:
        """Whether a ticket is a session's turn that must wait for memory."""
        if ticket.retry or ticket.hedge or ticket.rough_tokens < tuning.MIN_PAUSED_TOKENS:
            return False
        # One that must leave its backend is admitted elsewhere as a new one would be.
        if (session := self._sessions.find(ticket)) and not session.home.backend.down_reason:
            home = session.home.backend
            if session in home.residents.turns:
                return (
                    ticket.rough_tokens >= home.kv.long_tokens
                    and not session.running
                    and self._must_yield(session, now)
                )
            if home.kv.cached_bytes(ticket.prefixes) > ticket.prompt_bytes * tuning.WARM_SHARE:
                return False
        elif not (session or ticket.session):
            return False
        if all(
            ticket.rough_tokens < each.backend.kv.long_tokens for each in ticket.lane.deployments
        ):
            return False
        return others_wait or not self.place_for(ticket, now)

    def place_for(self, ticket: Ticket, now: float, must: bool = False) -> list[Deployment]:
        """Returns the deployments that have room for a waiting session, the best first.

        If it `must` go now, the one with the most room will do.
        """
        lane = ticket.lane
        # Work with no target spills only if it must.
        may_spill = ticket.due_at < math.inf or not lane.preferred
        up = [
            each
            for each in (lane.deployments if may_spill else lane.preferred)
            if not each.backend.down_reason and _within_budget(ticket, each, now)
        ]
        spare = {each: self._spare_tokens(ticket, each, now) for each in up}
        fitting = [each for each in up if spare[each] >= 0 or self._takes_anyway(ticket, each, now)]
        spill = set(lane.spill)
        return sorted(
            fitting or (up if must else ()),
            key=lambda each: (each in spill, each.price.metered, -spare[each]),
        )

    def _must_yield(self, session: Session, now: float) -> bool:
        backend = session.home.backend
        self._expire(backend, now)
        tokens = backend.residents.blocks.tokens
        if tokens <= _limit(backend) or len(backend.residents) < 2:
            return False
        share = 1.0 if tokens > backend.kv.size else tuning.YIELDING_SHARE
        return backend.residents.is_among_earliest(session, share)

    def _spare_tokens(self, ticket: Ticket, deployment: Deployment, now: float) -> float:
        backend = deployment.backend
        self._expire(backend, now)
        tokens = deployment.tokens.in_prompt(ticket.prompt_bytes)
        blocks = blocks_of(ticket.prefixes, ticket.prompt_bytes, tokens)
        needed = backend.residents.blocks.tokens + backend.residents.blocks.missing_tokens(blocks)
        return _limit(backend) - needed

    def _takes_anyway(self, ticket: Ticket, deployment: Deployment, now: float) -> bool:
        """Whether a full engine has time to spare for a swap, or sessions of a lower class."""
        residents = deployment.backend.residents
        busy_share = residents.inflow_per_s(now) * deployment.latency.prefill_s_per_token
        outranks = residents.are_outranked_by(ticket.latency_class.priority)
        return busy_share < tuning.IDLE_PREFILL_SHARE or outranks or not residents

    def _expire(self, backend: BackendState, now: float) -> None:
        backend.residents.expire(now - self._sessions.idle_limit_s)


def _within_budget(ticket: Ticket, deployment: Deployment, now: float) -> bool:
    if not deployment.budget.binds(now):
        return True
    amount = deployment.estimate(ticket, deployment.tokens.in_prompt(ticket.prompt_bytes))
    return deployment.budget.wait_s(amount, now, 0.0) <= 0


def _limit(backend: BackendState) -> float:
    """Returns the tokens that resident sessions may hold."""
    if backend.kv.is_reliable and "owned" in backend.settings.tags:
        return backend.kv.size * tuning.WORKING_SET_SHARE
    return math.inf
