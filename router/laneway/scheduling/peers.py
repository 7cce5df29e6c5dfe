"""What one replica tells the others of a backend, and how they enter it in their own state.

A share is a replica's whole present load there, so each replaces the last. Its times are ages, so
no two clocks need agree. Replicas of different versions exchange these: only add fields, at the end
and with a default.
"""

from collections.abc import Container
from dataclasses import dataclass, field
from itertools import islice

from msgspec import Struct
from msgspec.structs import replace

from laneway.scheduling import tuning
from laneway.scheduling.backend_state import BackendState
from laneway.scheduling.kv_cache import CacheUse
from laneway.scheduling.occupancy import Counts
from laneway.scheduling.prefixes import blocks_of
from laneway.scheduling.scheduler import Scheduler
from laneway.scheduling.sessions import Session, Turn
from laneway.scheduling.ticket import Lease, PeerPrompt

_LONG_AGO_S = 3600.0
_IDLE = -1


class Speeds(Struct, array_like=True, gc=False):
    #: Always empty. Fields go by position, so these two places stay reserved.
    reserved_0: tuple[float, ...]
    reserved_1: tuple[float, ...]
    slots: int
    #: What `LatencyModel.export` gives.
    by_model: dict[str, tuple[list[float], list[float]]] = {}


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
    #: For each rank of its streams: that, their least slack, and their time a token.
    deadlines: list[tuple[int, float, float]] = []
    speeds: Speeds | None = None
    #: The model of each prompt, for a backend that has several.
    models: dict[int, str] = {}
    #: The turns of sessions that have begun since its last share, the numbers of all that are
    #: running, and the sessions that it has paused since then.
    new_turns: list[Turn] = []
    running_turns: list[int] = []
    paused: list[int] = []

    def counts(self) -> Counts:
        context_tokens = round(self.context_tokens)
        return Counts(self.sequences, self.decoding, self.streams, self.bulk, context_tokens)


def own_share(
    backend: BackendState, now: float, with_speeds: bool, told: Container[int] | None
) -> Share:
    """Describes this replica's load. `told` has the turns that were told last time, if known."""
    backend.review(now)
    turns, residents = [turn for turn, _ in backend.turns.values()], backend.residents
    new_turns = [turn for turn in turns if told is None or turn.number not in told]
    if told is None:  # A newcomer must learn where the idle sessions are too.
        idle = (turn for session, (turn, _) in residents.turns.items() if not session.running)
        new_turns += (replace(t, number=_IDLE) for t in islice(idle, tuning.MAX_SHARED_SESSIONS))
    paused = [residents.paused.popleft() for _ in range(len(residents.paused))]
    occupancy, streams = backend.occupancy, len(backend.deadlines)
    own = (prompt for prompt in backend.prefills.pending if isinstance(prompt, Lease))
    leases = list(islice(own, tuning.MAX_SHARED_PROMPTS))
    return Share(
        occupancy.sequences - occupancy.peers.sequences,
        len(occupancy.decoding),
        streams,
        len(backend.leases) - streams,
        occupancy.context_tokens - occupancy.peers.context_tokens,
        occupancy.own_tokens_done,
        min(_LONG_AGO_S, now - backend.answered_at),
        [(e.number, now - e.started_at, e.prompt_tokens, e.new_tokens) for e in leases],
        [(rank, until - now, tpot_s) for rank, until, tpot_s in backend.deadlines.own(now)],
        _speeds(backend) if with_speeds else None,
        {e.number: e.deployment.model for e in leases} if len(backend.deployments) > 1 else {},
        new_turns,
        [turn.number for turn in turns],
        paused,
    )


def _speeds(backend: BackendState) -> Speeds:
    weights = {model: each.latency.export() for model, each in backend.deployments.items()}
    by_model = {model: each for model, each in weights.items() if any(each)}
    return Speeds((), (), backend.capacity.slots, by_model)


@dataclass(slots=True)
class PeerLoad:
    """One peer's part of one backend's load."""

    peer: str
    backend: BackendState
    scheduler: Scheduler
    _share: Share | None = None
    _prompts: dict[int, PeerPrompt] = field(default_factory=dict)
    _turns: dict[int, tuple[Session, CacheUse]] = field(default_factory=dict)

    def update(self, share: Share, now: float) -> None:
        """Replaces the peer's last share. An empty one takes the peer out."""
        backend, old = self.backend, self._share or Share(tokens_done=share.tokens_done)
        if share.speeds:
            self._adopt(share.speeds)
        if backend.deployments and (share.prompts or self._prompts):
            self._follow_prompts(share, now)
        tokens_done = max(0.0, share.tokens_done - old.tokens_done)
        backend.occupancy.change_peer(old.counts(), share.counts(), tokens_done)
        self._follow_turns(share, round(tokens_done), now)
        backend.deadlines.set_peer(
            self.peer, [(rank, now + slack_s, tpot_s) for rank, slack_s, tpot_s in share.deadlines]
        )
        backend.capacity.seen_warm(share.decoding, now)
        self._share = share

    def _follow_prompts(self, share: Share, now: float) -> None:
        backend, answered_at = self.backend, now - share.answered_ago_s
        before, self._prompts = self._prompts, {}
        still = {prompt[0] for prompt in share.prompts}
        for number, gone in before.items():
            if number not in still and gone in backend.prefills.pending:
                if answered_at > gone.started_at:
                    backend.end_prefill(gone, answered_at)
                else:
                    backend.withdraw_prefill(gone, now)
        first = next(iter(backend.deployments.values()))
        for number, age_s, tokens, new_tokens in share.prompts:
            if not (prompt := before.get(number)):
                deployment = backend.deployments.get(share.models.get(number, ""), first)
                prompt = PeerPrompt(
                    deployment, now - age_s, round(tokens), max(1, round(new_tokens))
                )
                is_busy = bool(backend.occupancy.sequences)
                backend.begin_prefill(prompt, *backend.prefills.expect(prompt, is_busy))
            self._prompts[number] = prompt

    def _follow_turns(self, share: Share, tokens_done: int, now: float) -> None:
        backend, sessions = self.backend, self.scheduler.sessions
        for turn in share.new_turns:
            is_known = (
                sessions.get(turn.session) if turn.number == _IDLE else turn.number in self._turns
            )
            if not is_known and (deployment := backend.deployments.get(turn.model)):
                use = backend.kv.open(
                    blocks_of(turn.prefixes, turn.prompt_bytes, turn.prompt_tokens), now
                )
                self._turns[turn.number] = (
                    sessions.start(turn, deployment, use.found_blocks, now),
                    use,
                )
                if turn.number == _IDLE:
                    self._end_turn(_IDLE, now)
        for number in self._turns.keys() - share.running_turns:
            tokens_done -= self._end_turn(number, now)
        for session in filter(None, map(sessions.get, share.paused)):
            backend.residents.remove(session)
        backend.residents.expire(now - sessions.idle_limit_s)
        backend.kv.add_unmatched(tokens_done, now)
        self.scheduler.evict(backend)

    def _end_turn(self, number: int, now: float) -> int:
        """Ends a turn, and returns the tokens of its blocks."""
        session, use = self._turns.pop(number)
        self.backend.kv.close(use, 0, True, now)
        self.scheduler.sessions.end(session, now)
        return sum(tokens for _, tokens in use.blocks)

    def _adopt(self, speeds: Speeds) -> None:
        for model, weights in speeds.by_model.items():
            if deployment := self.backend.deployments.get(model):
                deployment.latency.adopt(*weights)
        self.backend.capacity.adopt(speeds.slots)
