"""Updates the scheduler's state when a lease opens, produces its first token or closes."""

import math
from collections import defaultdict
from collections.abc import Callable
from operator import itemgetter

from msgspec import Struct
from msgspec.structs import replace

from laneway.core.attempt import AttemptOutcome, AttemptResult
from laneway.core.errors import BackendError, GatewayError, Overloaded
from laneway.core.events import Usage
from laneway.scheduling import tuning
from laneway.scheduling.predict.usage import estimate
from laneway.scheduling.state.backend import Leg, Role
from laneway.scheduling.state.budget import Amount
from laneway.scheduling.state.deadlines import rank_of
from laneway.scheduling.state.placement import Candidate
from laneway.scheduling.state.prefixes import Blocks, blocks_of
from laneway.scheduling.state.queued import Lease, QueuedRequest
from laneway.scheduling.state.sessions import Session, SessionTable
from laneway.scheduling.state.working_set import Turn

_NOTHING = Amount()


class Holding(Struct):
    """What an open lease holds of its endpoint's memory."""

    blocks: Blocks
    found_blocks: int
    turn: Turn | None = None
    session: Session | None = None
    #: For a split, the time that its endpoint had spent on prefills when its own prefill ended.
    prefills_s: float = 0.0


class Leases:
    def __init__(self, sessions: SessionTable) -> None:
        #: This replica's open leases on each backend, from the oldest.
        self.on: dict[str, dict[Lease, Holding]] = defaultdict(dict)
        #: Samples, each with the function that learns from it. Fitting in batches is much faster.
        self.samples: list[tuple[Callable[..., None], tuple[object, ...]]] = []
        self._sessions = sessions

    def open(
        self, queued: QueuedRequest, chosen: Candidate, reason: str, is_overdue: bool, now: float
    ) -> Lease:
        deployment, endpoint, prediction = chosen.deployment, chosen.endpoint, chosen.prediction
        tokens, target = prediction.prompt_tokens, queued.latency_class
        budget = deployment.budget
        amount = estimate(queued, deployment, tokens) if budget.binds(now) else _NOTHING
        lease = Lease(
            speed=chosen.speed,
            started_at=now,
            prompt_tokens=tokens,
            new_tokens=tokens - prediction.cached_tokens,
            reloaded_tokens=prediction.reloaded_tokens,
            is_transferred=bool(chosen.prefill),
            choice_count=queued.choice_count,
            tenant="" if target.preemptible else queued.tenant,
            tokens_per_delta=deployment.tokens.per_delta,
            stream_interval=_stream_interval(queued, chosen),
            queued=queued,
            candidate=chosen,
            backend=deployment.backend.name,
            deployment=deployment,
            endpoint=endpoint,
            reason=reason,
            predicted_ttft_s=prediction.ttft_s,
            reservation=budget.reserve(amount, now),
        )
        may_stop = not is_overdue and queued.preemptions < tuning.MAX_PREEMPTIONS
        endpoint.add(lease, target.priority if target.preemptible and may_stop else None)
        replies = chosen.leg.role is not Role.PREFILL
        if target.ttft_s and replies:
            _watch_deadline(lease, target.ttft_s)
        holding = self.on[lease.backend][lease] = Holding((), 0)
        if queued.prefixes:
            holding.blocks = blocks_of(queued.prefixes, queued.prompt_bytes, tokens)
            holding.found_blocks = endpoint.open_blocks(holding.blocks)
        if replies and not queued.hedge and (queued.session or queued.prefixes):
            self._start_turn(lease, holding)
        if chosen.prefill:
            endpoint.transfers.add(lease, now + prediction.ttft_s + prediction.margin_s)
            lease.prefill = self.open(queued, chosen.prefill, reason, is_overdue, now)
            lease.prefill.decode = lease
            if holding.session:
                holding.session.prefilled_on = chosen.prefill.leg
        return lease

    def prefilled(self, lease: Lease, now: float) -> None:
        """Ends the prefill lease of a disaggregated request, whose prefill has finished."""
        prediction = lease.candidate.prediction
        lease.arrivals.append(now)
        lease.endpoint.end_prefill_for_another(lease, now)
        if decode := lease.decode:
            self.on[decode.backend][decode].prefills_s = decode.endpoint.prefills.done_s(now)
        # Here it is usual for later prompts to share its step, so that is part of what is learned.
        if lease.held_back_until < 0:
            sample = prediction.terms, prediction.known_s, prediction.ttft_s, now - lease.started_at
            self.samples.append((lease.speed.learn_first_token, sample))
        self.close(lease, AttemptOutcome.FINISHED, now)

    def first_token(self, lease: Lease, now: float) -> None:
        endpoint, prediction = lease.endpoint, lease.candidate.prediction
        if lease.queued.audio:
            endpoint.deadlines.remove(lease, now)
        endpoint.begin_decoding(lease, now, is_seen=lease.queued.streaming)
        if prefill := lease.prefill:
            if not prefill.result:  # Its engine's answer may come after the decode engine's.
                self.prefilled(prefill, now)
            lease.deployment.failed_splits.pop(prefill.backend, None)
            if lease.streamed and lease.held_back_until < 0:
                stalled_s = endpoint.prefills.done_s(now) - self.on[lease.backend][lease].prefills_s
                transfer_s = now - prefill.ended_at - prediction.known_s - max(0.0, stalled_s)
                self.samples.append(
                    (lease.speed.learn_transfer, (prediction.terms, transfer_s, now))
                )
        elif lease.streamed:
            endpoint.end_prefill(lease, now, was_answered=True)
            # A prompt that came after it may have shared its step, which nobody could foresee.
            # With audio that is usual, since a request stays pending until its text comes.
            is_shared = endpoint.prefills.pending and lease.speed.shares_device
            is_fair = bool(lease.queued.audio) or not is_shared
            if (media := lease.queued.media).size:  # A guess at its tokens would mislead.
                is_fair &= lease.deployment.tokens.media.knows(media)
            if is_fair and lease.held_back_until < 0:
                sample = prediction.terms, prediction.known_s, prediction.ttft_s
                self.samples.append(
                    (lease.speed.learn_first_token, (*sample, now - lease.started_at))
                )

    def fit(self) -> None:
        """Learns from the samples that have gathered."""
        for learn, sample in self.samples:
            learn(*sample)
        self.samples.clear()

    def close(
        self,
        lease: Lease,
        outcome: AttemptOutcome,
        now: float,
        usage: Usage | None = None,
        error: GatewayError | None = None,
    ) -> None:
        """Ends a lease, settles its budget, and gives it its result.

        The two leases of a split end together, unless it is the prefill that has finished.
        """
        deployment, endpoint = lease.deployment, lease.endpoint
        holding = self.on[lease.backend].pop(lease)
        if usage and not lease.queued.audio:
            self.samples.append((_learn_usage, (lease, usage)))
        usage = usage or _estimated_usage(lease, outcome)
        tokens = usage.prompt_tokens + usage.completion_tokens
        is_billed = deployment.price.metered and not lease.decode  # A split's decode engine bills.
        dollars = _dollars(lease, usage) if is_billed else 0.0
        lease.result, lease.ended_at = AttemptResult(outcome, usage, dollars, error), now
        lease.reservation.settle(tokens, dollars, now)
        if isinstance(error, Overloaded) and error.retry_after_s and lease.at_fault is lease:
            deployment.budget.provider.pause(now + error.retry_after_s)

        endpoint.remove(lease, tokens, now)
        if lease.arrivals:
            endpoint.memory.add_idle(tokens - sum(map(itemgetter(1), holding.blocks)))
        if holding.blocks:
            kept = len(holding.blocks) if lease.arrivals else holding.found_blocks
            is_wanted = lease.session in endpoint.working_set.members
            endpoint.memory.close(holding.blocks, kept, now if is_wanted else -math.inf)
        if holding.session:
            self._sessions.end(holding.session, now)
        if lease.prefill or lease.decode:
            self._close_other_leg(lease, outcome, now, error)

    def _close_other_leg(
        self, lease: Lease, outcome: AttemptOutcome, now: float, error: GatewayError | None
    ) -> None:
        decode, lease.decode = lease.decode, None
        if decode and not decode.result and outcome is not AttemptOutcome.FINISHED:
            self.close(decode, outcome, now, error=error)
        if prefill := lease.prefill:
            if not prefill.result:
                self.close(prefill, AttemptOutcome.CANCELLED, now)
            if isinstance(error, BackendError) and not lease.arrivals:
                lease.deployment.note_failed_split(prefill.backend, now)

    def _start_turn(self, lease: Lease, holding: Holding) -> None:
        """Records a lease as a session's turn, unless its prompt is too short to track."""
        queued, is_long = lease.queued, lease.prompt_tokens >= tuning.MIN_SESSION_TOKENS
        if not (queued.session or is_long):
            return
        last = self._sessions.find(queued.session, queued.prefixes)
        if last and not queued.session and last.running and not queued.retry:
            last = None  # It only shares a prefix with a turn that is running.
        was_long = bool(last and last.key in last.home.endpoint.working_set.members)
        if was_long and not is_long:
            return  # An agent's request on the side, such as for a title.
        key = last.key if last else queued.session or hash((queued.prefixes[-1][1], lease.number))
        lease.session = key
        lease.moved = bool(last and is_long and last.home.endpoint is not lease.endpoint)
        holding.turn = Turn(
            lease.number,
            key,
            bool(queued.session),
            lease.deployment.model,
            queued.latency_class.priority,
            queued.prompt_bytes,
            lease.prompt_tokens,
            queued.prefixes,
            queued.tenant,
        )
        home, found = Leg(lease.deployment, lease.endpoint), holding.found_blocks
        holding.session = self._sessions.start(holding.turn, home, found, lease.started_at)


def _stream_interval(queued: QueuedRequest, chosen: Candidate) -> int:
    """Returns how many tokens the engine should send per chunk.

    Bulk work that nobody is waiting for is sent in groups, except for a few streams that measure
    the engine's speed. An engine's API server has one thread. If it sends an event per token of
    bulk work, it takes hundreds of milliseconds to pass an urgent request to the device.
    """
    endpoint, is_awaited = chosen.endpoint, queued.streaming or queued.due_at < math.inf
    if is_awaited or chosen.deployment.price.metered or "owned" not in chosen.deployment.tags:
        return 1
    return tuning.STREAM_INTERVAL if endpoint.requests - endpoint.grouped >= tuning.OUTLIERS else 1


def _watch_deadline(lease: Lease, ttft_s: float) -> None:
    """Tracks a stream's token deadlines. They are relaxed if the stream cannot meet its target."""
    queued, target = lease.queued, lease.queued.latency_class
    is_late, due_at = lease.candidate.cost.miss >= 1, queued.due_at
    if is_late:
        due_at = lease.started_at + lease.predicted_ttft_s + ttft_s
    tpot_s, best_step_s = target.tpot_s or ttft_s, lease.speed.step_s(1, lease.prompt_tokens)
    if best_step_s > tpot_s * (tuning.STEP_SHARE if is_late else 1):
        tpot_s = 2.5 * best_step_s
    lease.endpoint.deadlines.add(lease, rank_of(target.priority, is_late), due_at, ttft_s, tpot_s)


def _dollars(lease: Lease, usage: Usage) -> float:
    price, audio = lease.deployment.price, lease.queued.audio
    if audio and usage.prompt_tokens:  # With none, the backend has done no work.
        dollars = price.audio_dollars(audio, usage.audio_seconds or audio.seconds)
        if dollars is not None:
            return dollars
    return price.dollars(
        usage.prompt_tokens,
        usage.completion_tokens,
        usage.cached_tokens,
        usage.cache_write_tokens,
        usage.cache_write_1h_tokens,
    )


def _learn_usage(lease: Lease, usage: Usage) -> None:
    deployment, queued, deltas = lease.deployment, lease.queued, len(lease.arrivals)
    deltas *= lease.stream_interval == 1
    deployment.tokens.learn(queued.prompt_bytes, deltas, usage, queued.media)
    if lease.prefill:
        lease.prefill.deployment.tokens.learn(queued.prompt_bytes, 0, usage, queued.media)
    deployment.reply_length.learn(usage.completion_tokens / queued.choice_count, queued.max_tokens)


def _estimated_usage(lease: Lease, outcome: AttemptOutcome) -> Usage:
    deployment, queued = lease.deployment, lease.queued
    was_left = outcome is AttemptOutcome.CANCELLED and lease.prefill and lease.prefill.sent
    if lease.arrivals or was_left or (lease.sent and outcome is not AttemptOutcome.FAILED):
        # A reply that is not streamed is written to its end, whether or not it is awaited.
        unseen = 0 if lease.streamed else round(deployment.reply_tokens(queued.max_tokens))
        if queued.audio and queued.audio.characters:  # Its pieces say nothing of its tokens.
            return Usage(lease.prompt_tokens, queued.audio.most_reply_tokens)
        prompt = lease.prompt_usage or Usage(lease.prompt_tokens, 0)
        return replace(prompt, completion_tokens=max(lease.reply_tokens, unseen))
    return Usage(0, 0)
