"""Notices endpoints that hang or crawl, and streams that stall, while health checks pass."""

import asyncio
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from itertools import count
from time import monotonic
from weakref import WeakKeyDictionary

from laneway.core.attempt import AttemptOutcome
from laneway.core.errors import BackendError, BadReply
from laneway.fleet.registry import Fleet
from laneway.scheduling.state.endpoint import Endpoint
from laneway.scheduling.state.queued import Lease
from laneway.serving.queueing import Queueing
from laneway.serving.retry import RetryLimits

TICK_S = 0.2
TICKS_A_SWEEP = 5
# A silence triggers a canary request once it is this long, and this many times the predicted wait.
MIN_SILENCE_S = 1.0
SILENCE_FACTOR = 3.0
SILENT_STEPS = 4
# Until a deployment has had this many first tokens, its predictions are not relied on.
UNPROVEN_SAMPLES, UNPROVEN_SILENCE_S = 5, 10.0
# With nothing streamed, only the ends of replies are signs of life.
UNSTREAMED_SILENCE_S = 60.0
# Some models think in silence. Each alarm doubles the limit, up to this.
MAX_TOLERANCE = 32.0
TOLERANCE_DECAY = 0.995
CRAWL_FACTOR, CRAWL_DELTAS = 1.5, 8
MOVES_A_SWEEP = 8


@dataclass(slots=True)
class _Alarm:
    tolerance: float = 1.0
    raised_at: float = 0.0


class Watchdog:
    """Ends attempts that are silent or too slow, by reading the token times that relays record."""

    def __init__(self, limits: RetryLimits, fleet: Fleet, queueing: Queueing) -> None:
        self._limits = limits
        self._fleet = fleet
        self._queueing = queueing
        self._alarms: WeakKeyDictionary[Endpoint, _Alarm] = WeakKeyDictionary()

    async def run(self) -> None:
        for tick in count():
            slept_at = monotonic()
            await asyncio.sleep(TICK_S)
            now = monotonic()
            # If the gateway itself stood still, tokens are waiting unread.
            if now - slept_at > 3 * TICK_S:
                continue
            open_leases = self._queueing.scheduler.leases.on
            for turn, state in enumerate(self._queueing.scheduler.backends.values(), start=tick):
                leases: Collection[Lease] = open_leases.get(state.name, ())
                if state.settings.takes_transfers:  # Some are only reserved, during their prefill.
                    leases = [each for each in leases if each.sent]
                if leases and not state.is_paused:
                    is_sweep = turn % TICKS_A_SWEEP == 0  # Not all at once: that is a long pause.
                    for endpoint, own in _by_endpoint(leases, state.endpoints).items():
                        alarm = self._alarms.setdefault(endpoint, _Alarm())
                        self._check_silence(own, alarm, now)
                        if is_sweep:
                            alarm.tolerance = max(1.0, alarm.tolerance * TOLERANCE_DECAY)
                    if is_sweep:
                        self._check_streams(list(leases), now)

    def _check_silence(self, leases: Collection[Lease], alarm: _Alarm, now: float) -> None:
        oldest = next(iter(leases))
        backend, breaker = self._fleet.backends[oldest.backend], self._fleet.breaker_of(oldest)
        for lease in leases:
            if lease.arrivals:
                breaker.alive_at = max(breaker.alive_at, min(now, lease.heard_at))
                if now - breaker.alive_at < TICK_S:
                    return
        since = max(breaker.alive_at, oldest.started_at, min(now, oldest.held_back_until))
        if now - since < MIN_SILENCE_S:
            return
        if fault := backend.fault or breaker.down_reason:
            alarm.raised_at = now
            for lease in list(leases):
                if self._queueing.submissions[lease.queued].policy.can_leave(lease, now):
                    self._give_up(lease, BackendError(fault))
            return
        limit_s = _longest_silence_s(leases)
        if now - since > limit_s * alarm.tolerance and since > alarm.raised_at:
            alarm.raised_at, alarm.tolerance = now, min(2 * alarm.tolerance, MAX_TOLERANCE)
            breaker.check(limit_s)

    def _check_streams(self, leases: list[Lease], now: float) -> None:
        settings, moves = self._limits.settings, 0
        for lease in leases:
            own_s = lease.deployment.backend.settings.timeout_s
            first_s = own_s or settings.first_token_timeout_s
            stall_s = own_s or settings.stall_timeout_s
            if not lease.arrivals:
                limit_s = own_s or first_s + _unseen_reply_s(lease)
                if now - max(lease.started_at, lease.held_back_until) > limit_s:
                    self._give_up(lease, BackendError(f"no first token in {limit_s:g} s"))
            elif now - _last_sign_at(lease, first_s - stall_s) > stall_s + _group_s(lease):
                self._give_up(lease, BackendError(f"no further token in {stall_s:g} s"))
            elif moves < MOVES_A_SWEEP and _crawls(lease, now):
                moves += 1
                if self._would_be_on_target_elsewhere(lease, now):
                    self._give_up(lease, BadReply("its tokens are too slow for the target"))

    def _would_be_on_target_elsewhere(self, lease: Lease, now: float) -> bool:
        policy, scheduler = (
            self._queueing.submissions[lease.queued].policy,
            self._queueing.scheduler,
        )
        return policy.can_leave(lease, now) and scheduler.would_keep_target(
            policy.elsewhere(lease, now), now
        )

    def _give_up(self, lease: Lease, error: BackendError) -> None:
        self._queueing.interrupt(lease, AttemptOutcome.TIMED_OUT, error)


def _by_endpoint(
    leases: Collection[Lease], endpoints: list[Endpoint]
) -> Mapping[Endpoint, Collection[Lease]]:
    if len(endpoints) == 1:
        return {endpoints[0]: leases}
    groups: dict[Endpoint, list[Lease]] = {}
    for lease in leases:
        groups.setdefault(lease.endpoint, []).append(lease)
    return groups


def _last_sign_at(lease: Lease, excused_s: float) -> float:
    """Returns a stream's last sign of life. Pings count for up to `excused_s` after a token."""
    return max(lease.heard_at, min(lease.pinged_at, lease.heard_at + excused_s))


def _group_s(lease: Lease) -> float:
    """Returns how long the rest of a group of tokens may take, if every step is a full prefill."""
    speed = lease.speed
    return (lease.stream_interval - 1) * (lease.step_s + speed.prefill_s(speed.chunk_tokens, 0))


def _unseen_reply_s(lease: Lease) -> float:
    """Returns the longest that an engine may take to write a reply that is not streamed."""
    if audio := lease.queued.audio:  # An engine hears a recording at least as fast as it plays.
        return round(audio.seconds)
    deployment = lease.deployment
    tokens = lease.queued.max_tokens or deployment.context_tokens or 0
    return 0.0 if lease.streamed else round(SILENCE_FACTOR * tokens * lease.step_s)


def _longest_silence_s(leases: Collection[Lease]) -> float:
    if not any(lease.streamed for lease in leases):
        return UNSTREAMED_SILENCE_S
    # A later prompt's prediction includes its wait behind this one.
    waiting = next((lease for lease in leases if not lease.arrivals), None)
    lease = waiting or next(iter(leases))
    interval = min(each.stream_interval for each in leases)
    steps_s = SILENT_STEPS * lease.step_s * max(interval, lease.tokens_per_delta)
    expected_s = max(waiting.predicted_ttft_s if waiting else 0.0, steps_s)
    # With every slot taken, a canary could only queue.
    has_room = len(leases) < lease.endpoint.slots
    is_proven = has_room and lease.speed.samples >= UNPROVEN_SAMPLES
    return max(MIN_SILENCE_S if is_proven else UNPROVEN_SILENCE_S, SILENCE_FACTOR * expected_s)


def _crawls(lease: Lease, now: float) -> bool:
    """Whether a stream is slow, and so is its backend even when it has nothing to prefill."""
    tpot_s, arrivals = lease.queued.latency_class.tpot_s, lease.arrivals
    if not (tpot_s and lease.queued.streaming) or len(arrivals) < CRAWL_DELTAS:
        return False
    if lease.held_back_until > 0:
        return False
    gap_s = (now - arrivals[-CRAWL_DELTAS]) / CRAWL_DELTAS / lease.tokens_per_delta
    return min(gap_s, lease.step_s) > CRAWL_FACTOR * tpot_s
