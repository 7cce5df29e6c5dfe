"""What one replica tells the others of a backend, and how they enter it in their own state.

A share is a replica's whole present load there, so each replaces the last. Its times are ages, so
no two clocks need agree. Replicas of different versions exchange these: only add fields, at the end
and with a default.
"""

from dataclasses import dataclass, field
from itertools import islice

from msgspec import Struct

from laneway.scheduling import tuning
from laneway.scheduling.backend_state import BackendState
from laneway.scheduling.occupancy import Counts
from laneway.scheduling.ticket import Lease, PeerPrompt

_LONG_AGO_S = 3600.0


class Speeds(Struct, array_like=True, gc=False):
    #: What `LatencyModel.export` gives, for a backend that has one model.
    first_token: list[float]
    step: list[float]
    slots: int
    #: The same by model, for a backend that has several.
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

    def counts(self) -> Counts:
        context_tokens = round(self.context_tokens)
        return Counts(self.sequences, self.decoding, self.streams, self.bulk, context_tokens)


def own_share(backend: BackendState, now: float, with_speeds: bool) -> Share:
    backend.review(now)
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
        [(e.number, now - e.started_at, e.prompt_tokens, e.work_tokens) for e in leases],
        [(rank, until - now, tpot_s) for rank, until, tpot_s in backend.deadlines.own(now)],
        _speeds(backend) if with_speeds else None,
        {e.number: e.deployment.model for e in leases} if len(backend.deployments) > 1 else {},
    )


def _speeds(backend: BackendState) -> Speeds:
    weights = {model: each.latency.export() for model, each in backend.deployments.items()}
    if len(weights) == 1:
        return Speeds(*weights.popitem()[1], backend.capacity.slots)
    return Speeds([], [], backend.capacity.slots, {m: w for m, w in weights.items() if any(w)})


@dataclass(slots=True)
class PeerLoad:
    """One peer's part of one backend's load."""

    peer: str
    backend: BackendState
    _share: Share | None = None
    _prompts: dict[int, PeerPrompt] = field(default_factory=dict)

    def update(self, share: Share, now: float) -> None:
        """Replaces the peer's last share. An empty one takes the peer out."""
        backend, old = self.backend, self._share or Share(tokens_done=share.tokens_done)
        if share.speeds:
            self._adopt(share.speeds)
        if backend.deployments and (share.prompts or self._prompts):
            self._follow_prompts(share, now)
        tokens_done = max(0.0, share.tokens_done - old.tokens_done)
        backend.occupancy.change_peer(old.counts(), share.counts(), tokens_done)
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
        for number, age_s, tokens, work_tokens in share.prompts:
            if not (prompt := before.get(number)):
                deployment = backend.deployments.get(share.models.get(number, ""), first)
                prompt = PeerPrompt(deployment, now - age_s, round(tokens), round(work_tokens))
                is_busy = bool(backend.occupancy.sequences)
                backend.begin_prefill(prompt, *backend.prefills.expect(prompt, is_busy))
            self._prompts[number] = prompt

    def _adopt(self, speeds: Speeds) -> None:
        deployments = self.backend.deployments
        sole = (speeds.first_token, speeds.step) if len(deployments) == 1 else ([], [])
        for model, deployment in deployments.items():
            deployment.latency.adopt(*speeds.by_model.get(model, sole))
        self.backend.capacity.adopt(speeds.slots)
