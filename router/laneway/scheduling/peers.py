"""The load that one replica reports to the others for an endpoint, and how they apply it.

A `Share` is a replica's whole current load on the endpoint, so each replaces the last. Its times
are relative, so clocks need not agree. Replicas of different versions exchange shares, so only add
fields, at the end and with a default.
"""

import math
from collections.abc import Container
from dataclasses import dataclass, field
from itertools import islice

from msgspec import Struct
from msgspec.structs import replace

from laneway.scheduling.scheduler import Scheduler
from laneway.scheduling.state.backend import Leg
from laneway.scheduling.state.endpoint import UNKNOWN_SLOTS, Counts, Endpoint
from laneway.scheduling.state.prefixes import Blocks, blocks_of
from laneway.scheduling.state.queued import Lease
from laneway.scheduling.state.sequence import Sequence
from laneway.scheduling.state.sessions import Session
from laneway.scheduling.state.working_set import Turn

# The most unanswered prompts, and idle sessions, on one endpoint that a share lists.
MAX_LISTED = 128
_LONG_AGO_S = 3600.0
_IDLE = -1


class Share(Struct, array_like=True, gc=False):
    sequences: int = 0
    decoding: int = 0
    streams: int = 0
    bulk: int = 0
    context_tokens: float = 0.0
    #: Since the replica started.
    tokens_done: float = 0.0
    answered_ago_s: float = _LONG_AGO_S
    #: Each unanswered prompt's number, age, tokens, and tokens that are not cached.
    prompts: list[tuple[int, float, float, float]] = []
    #: Its earliest deadlines: each stream's rank, its slack, and its time per token.
    deadlines: list[tuple[int, float, float]] = []
    #: Fields go by position, so the places of those that were dropped stay reserved.
    reserved_0: object = None
    #: The model of each prompt, for a backend that has several.
    models: dict[int, str] = {}
    #: The turns of sessions that have begun since its last share, and the numbers of all that run.
    new_turns: list[Turn] = []
    running_turns: list[int] = []
    reserved_1: object = ()
    #: What it has learned, now and then: the slots, and for each model what `Speed.export` gives.
    slots: int = UNKNOWN_SLOTS
    speeds: dict[str, tuple[list[float], list[float]]] = {}

    def counts(self) -> Counts:
        context_tokens = round(self.context_tokens)
        return Counts(self.sequences, self.decoding, self.streams, self.bulk, context_tokens)


def own_share(
    scheduler: Scheduler,
    endpoint: Endpoint,
    now: float,
    with_speeds: bool,
    told: Container[int] | None,
) -> Share:
    """Describes this replica's load. `told` holds the turns in its last report, if any."""
    backend = scheduler.backends[endpoint.backend_name]
    holdings = scheduler.leases.on[backend.name].items()
    turns = [each.turn for lease, each in holdings if each.turn and lease.endpoint is endpoint]
    new_turns = [turn for turn in turns if told is None or turn.number not in told]
    if told is None:  # A newcomer must learn where the idle sessions are too.
        sessions = endpoint.working_set
        idle = islice(reversed(sessions.idle_since), MAX_LISTED)
        new_turns += (replace(sessions.members[key].turn, number=_IDLE) for key in idle)
    own = (each for each in endpoint.prefills.pending if isinstance(each, Lease))
    leases, streams = list(islice(own, MAX_LISTED)), len(endpoint.deadlines)
    return Share(
        endpoint.sequences - endpoint.peers.sequences,
        len(endpoint.decoding),
        streams,
        endpoint.requests - streams,
        endpoint.context_tokens - endpoint.peers.context_tokens,
        endpoint.own_tokens_done,
        min(_LONG_AGO_S, now - endpoint.answered_at),
        [(e.number, now - e.started_at, e.prompt_tokens, e.new_tokens) for e in leases],
        [(rank, due_at - now, tpot_s) for rank, due_at, tpot_s in endpoint.deadlines.earliest(now)],
        None,
        {e.number: e.deployment.model for e in leases} if len(backend.deployments) > 1 else {},
        new_turns,
        [turn.number for turn in turns],
        slots=endpoint.slots if with_speeds else UNKNOWN_SLOTS,
        speeds={m: each.export() for m, each in endpoint.speeds.items()} if with_speeds else {},
    )


@dataclass(slots=True)
class PeerLoad:
    """One peer's part of one endpoint's load."""

    peer: str
    endpoint: Endpoint
    scheduler: Scheduler
    _share: Share | None = None
    _prompts: dict[int, Sequence] = field(default_factory=dict)
    _turns: dict[int, tuple[Session, Blocks]] = field(default_factory=dict)

    def update(self, share: Share, now: float) -> None:
        """Replaces the peer's last share. An empty one takes the peer out."""
        endpoint = self.endpoint
        old, self._share = self._share or Share(tokens_done=share.tokens_done), share
        if share.speeds:
            _adopt(endpoint, share)
        if endpoint.speeds and (share.prompts or self._prompts):
            self._follow_prompts(endpoint, share, now)
        tokens_done = max(0.0, share.tokens_done - old.tokens_done)
        endpoint.peer_changed(old.counts(), share.counts(), tokens_done, now)
        self._follow_turns(endpoint, share, round(tokens_done), now)
        endpoint.deadlines.of_peers.pop(self.peer, None)
        if theirs := [(rank, now + slack_s, tpot_s) for rank, slack_s, tpot_s in share.deadlines]:
            endpoint.deadlines.of_peers[self.peer] = theirs

    def _follow_prompts(self, endpoint: Endpoint, share: Share, now: float) -> None:
        answered_at, first = now - share.answered_ago_s, next(iter(endpoint.speeds.values()))
        before, self._prompts = self._prompts, {}
        for number in sorted(before.keys() - {prompt[0] for prompt in share.prompts}):
            was_answered = answered_at > before[number].started_at
            endpoint.end_prefill(before[number], answered_at if was_answered else now, was_answered)
        for number, age_s, tokens, new_tokens in share.prompts:
            if not (prompt := before.get(number)):
                prompt = Sequence(
                    speed=endpoint.speeds.get(share.models.get(number, ""), first),
                    started_at=now - age_s,
                    prompt_tokens=round(tokens),
                    new_tokens=max(1, round(new_tokens)),
                )
                endpoint.begin_prefill(prompt)
            self._prompts[number] = prompt

    def _follow_turns(self, endpoint: Endpoint, share: Share, tokens_done: int, now: float) -> None:
        sessions, backend = (
            self.scheduler.sessions,
            self.scheduler.backends.get(endpoint.backend_name),
        )
        for turn in share.new_turns:
            is_idle = turn.number == _IDLE
            is_known = sessions.find(turn.session) if is_idle else turn.number in self._turns
            if not is_known and backend and (deployment := backend.deployments.get(turn.model)):
                blocks = blocks_of(turn.prefixes, turn.prompt_bytes, turn.prompt_tokens)
                home, found = Leg(deployment, endpoint), endpoint.open_blocks(blocks)
                self._turns[turn.number] = sessions.start(turn, home, found, now), blocks
                if is_idle:
                    self._end_turn(endpoint, _IDLE, now)
        for number in self._turns.keys() - share.running_turns:
            tokens_done -= self._end_turn(endpoint, number, now)
        endpoint.memory.add_idle(tokens_done)
        self.scheduler.tidy(endpoint, now)

    def _end_turn(self, endpoint: Endpoint, number: int, now: float) -> int:
        """Ends a turn, and returns the tokens of its blocks."""
        session, blocks = self._turns.pop(number)
        is_wanted = session.key in endpoint.working_set.members
        endpoint.memory.close(blocks, len(blocks), now if is_wanted else -math.inf)
        self.scheduler.sessions.end(session, now)
        return sum(tokens for _, tokens in blocks)


def _adopt(endpoint: Endpoint, share: Share) -> None:
    for model in share.speeds.keys() & endpoint.speeds.keys():
        endpoint.speeds[model].adopt(*share.speeds[model])
    endpoint.adopt_slots(share.slots)
