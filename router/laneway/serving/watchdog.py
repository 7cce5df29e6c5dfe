"""Notices backends that hang or crawl, and streams that stall, while health checks pass."""

import asyncio
import time
from collections import defaultdict
from itertools import count

from laneway.config.schema import Failover
from laneway.core.errors import BackendError, BadReply
from laneway.fleet.backend import Backend
from laneway.fleet.registry import Fleet
from laneway.scheduling.ticket import Lease
from laneway.serving.admission import Admission
from laneway.serving.retry import Recovery

TICK_S = 0.2
TICKS_A_SWEEP = 5
# A silence this long, and this many times what was predicted, prompts a canary.
MIN_SILENCE_S = 1.0
SILENCE_FACTOR = 3.0
UNPROVEN_SILENCE_S = 10.0
# Some models think in silence. Each alarm doubles the limit, up to this.
MAX_TOLERANCE = 32.0
TOLERANCE_DECAY = 0.995
CRAWL_FACTOR = 1.5
MOVES_A_SWEEP = 8


class Watchdog:
    """It reads the times that relays note anyway, so it adds nothing to the token path."""

    def __init__(self, settings: Failover, fleet: Fleet, admission: Admission) -> None:
        self.settings = settings
        self._fleet = fleet
        self._admission = admission
        #: Each attempt enters itself here, under its backend.
        self.running: dict[str, dict[Lease, Recovery]] = defaultdict(dict)
        self._tolerance: dict[str, float] = defaultdict(lambda: 1.0)
        self._asked_at: dict[str, float] = {}

    async def run(self) -> None:
        for tick in count():
            slept_at = time.monotonic()
            await asyncio.sleep(TICK_S)
            now = time.monotonic()
            # If the gateway itself stood still, tokens are waiting unread.
            if now - slept_at > 3 * TICK_S:
                continue
            for turn, (name, running) in enumerate(self.running.items(), start=tick):
                if running:
                    self._check_silence(self._fleet.backends[name], running, now)
                    if turn % TICKS_A_SWEEP == 0:  # Not all at once, which would be a long pause.
                        self._admission.scheduler.ledgers[name].review(now)
                        self._check_streams(running, now)
                        self._tolerance[name] = max(1.0, self._tolerance[name] * TOLERANCE_DECAY)

    def forget(self, backend: str) -> None:
        for known in (self.running, self._tolerance, self._asked_at):
            known.pop(backend, None)

    def _check_silence(self, backend: Backend, running: dict[Lease, Recovery], now: float) -> None:
        for lease in running:
            if lease.arrivals and lease.arrivals[-1] > backend.alive_at:
                backend.alive_at = lease.arrivals[-1]
                if now - backend.alive_at < TICK_S:
                    return
        since = max(backend.alive_at, next(iter(running)).started_at)
        if now - since < MIN_SILENCE_S:
            return
        if backend.down_reason:
            self._asked_at[backend.name] = now
            for lease, recovery in running.items():
                if not lease.void and recovery.can_leave(lease):
                    self._admission.interrupt(lease, BackendError(backend.down_reason))
            return
        limit_s = self._longest_silence_s(backend.name, running)
        asked_already = since <= self._asked_at.get(backend.name, 0)
        if now - since > limit_s * self._tolerance[backend.name] and not asked_already:
            self._asked_at[backend.name] = now
            self._tolerance[backend.name] = min(2 * self._tolerance[backend.name], MAX_TOLERANCE)
            backend.breaker.check(limit_s)

    def _longest_silence_s(self, name: str, running: dict[Lease, Recovery]) -> float:
        ledger = self._admission.scheduler.ledgers[name]
        # A later prompt's prediction includes its wait behind this one.
        prefill_s = next((lease.predicted_ttft_s for lease in running if not lease.arrivals), 0.0)
        expected_s = max(prefill_s, 4 * ledger.step_s() * ledger.predictor.tokens_per_delta)
        # With every slot taken, a canary could only queue.
        proven = ledger.predictor.first_token.samples >= 5 and len(running) < ledger.capacity.slots
        return max(MIN_SILENCE_S if proven else UNPROVEN_SILENCE_S, SILENCE_FACTOR * expected_s)

    def _check_streams(self, running: dict[Lease, Recovery], now: float) -> None:
        settings, moves = self.settings, 0
        for lease, recovery in running.items():
            if not lease.arrivals:
                if now - lease.started_at > settings.first_token_timeout_s:
                    cause = f"no first token in {settings.first_token_timeout_s:g} s"
                    self._admission.interrupt(lease, BackendError(cause))
            elif now - lease.arrivals[-1] > settings.stall_timeout_s:
                cause = f"no further token in {settings.stall_timeout_s:g} s"
                self._admission.interrupt(lease, BackendError(cause))
            elif moves < MOVES_A_SWEEP and self._crawls(lease, now):
                moves += 1
                if recovery.would_be_on_target_elsewhere(lease):
                    self._admission.interrupt(lease, BadReply("it crawls"))

    def _crawls(self, lease: Lease, now: float) -> bool:
        """The stream is slow, and so is the backend even when it has nothing to prefill."""
        tpot_s, arrivals = lease.ticket.latency_class.tpot_s, lease.arrivals
        if not (tpot_s and lease.ticket.streaming) or len(arrivals) < 8:
            return False
        ledger = self._admission.scheduler.ledgers[lease.backend]
        gap_s = (now - arrivals[-8]) / 8 / ledger.predictor.tokens_per_delta
        return min(gap_s, ledger.step_s()) > CRAWL_FACTOR * tpot_s
