"""Whether the gateway itself is past saturation, and what it refuses if so."""

import asyncio
import math
from collections import deque
from collections.abc import Callable, Mapping
from time import monotonic, process_time, thread_time

from laneway.core.errors import GatewayFull
from laneway.core.settings import LatencyClass
from laneway.serving.gate import Gate
from laneway.serving.pacing import CallPacer
from laneway.telemetry.observers import observe

# Work with no target is refused once this share of the slots or the memory is in use.
BULK_SHARE = 0.75

TICK_S = 0.05
# The lag past which it refuses work with no target, other work, and the most urgent class.
BULK_LAG_S, LESSER_LAG_S, URGENT_LAG_S = 0.02, 0.075, 0.2
# A burst or a pause is not saturation: the loop must be behind for this long, and this many ticks.
BEHIND_S, BEHIND_TICKS = 1.0, 4
WARY_S = 5.0
# grpcio takes in one call for each pass of the loop, and queues the rest where no lag shows them.
# So a processor that is this busy with this many of them a tick counts as behind.
BUSY_SHARE, GRPC_CALLS_A_TICK = 0.9, 10
# Each tick, the count of a tenant's recent calls shrinks by this factor.
CALLS_DECAY = 0.95
# A tenant is heavy from this much of an equal share, and is paced to keep the CPU this busy.
HEAVY_SHARE, FEW_CALLS, PACED_SHARE = 0.8, 32, 0.7


class LoadShedder:
    """It measures how late the event loop runs, and whether work is the reason."""

    def __init__(self, classes: Mapping[str, LatencyClass], gate: Gate) -> None:
        self.configure(classes)
        self._gate = gate
        self._pacer = CallPacer()
        self._grpc_calls = 0
        self._recent_calls: dict[str, float] = {}
        self._lags: deque[float] = deque([0.0], maxlen=BEHIND_TICKS)
        self._kept_up_at, self._due_at = monotonic(), math.inf
        self._wary_until = -math.inf

    def configure(self, classes: Mapping[str, LatencyClass]) -> None:
        self._top_priority = max(each.priority for each in classes.values())

    async def admit(self, latency_class: LatencyClass, tenant: str) -> None:
        """Raises `GatewayFull` if a request that has entered should go no further.

        Beside other tenants, a heavy one's requests are spaced out before any is refused.
        """
        self._recent_calls[tenant] = self._recent_calls.get(tenant, 0.0) + 1
        for shares in () if latency_class.ttft_s else (self._gate.slots, self._gate.memory):
            if shares.used > BULK_SHARE * shares.size and _is_heavy(shares.by_tenant, tenant):
                raise GatewayFull("the gateway has too many open requests")
        if self._gate.has_company(tenant):
            if not self._takes_much_cpu(tenant):
                return
            await self._pacer.wait(tenant)
        if (now := monotonic()) < self._wary_until and self._is_too_late_for(latency_class, now):
            raise GatewayFull("the gateway's processor is saturated")

    def count_grpc_call(self) -> None:
        self._grpc_calls += 1

    async def run(self, on_lag: Callable[[float], None]) -> None:
        while True:
            self._due_at, used_s, self._grpc_calls = monotonic() + TICK_S, process_time(), 0
            await asyncio.sleep(TICK_S)
            observe(on_lag, lag_s := max(0.0, monotonic() - self._due_at))
            busy_share = (process_time() - used_s) / (TICK_S + lag_s)
            if busy_share > BUSY_SHARE:
                lag_s = max(lag_s, 2 * BULK_LAG_S * (self._grpc_calls >= GRPC_CALLS_A_TICK))
            elif lag_s > BULK_LAG_S and not await _has_backlog():
                lag_s = 0.0
            self.note(lag_s, monotonic())
            self._pacer.adapt(busy_share > PACED_SHARE or lag_s > BULK_LAG_S)
            calls = self._recent_calls.items()
            self._recent_calls = {name: n * CALLS_DECAY for name, n in calls if n > 0.01}

    def note(self, lag_s: float, now: float) -> None:
        self._lags.append(lag_s)
        if lag_s <= BULK_LAG_S:
            self._kept_up_at = now
        elif now < self._wary_until or (
            now - self._kept_up_at > BEHIND_S and min(self._lags) > BULK_LAG_S
        ):
            self._wary_until = now + WARY_S

    def _takes_much_cpu(self, tenant: str) -> bool:
        """Whether a tenant has about an equal share of the recent and open calls, or more."""
        recent, slots = self._recent_calls, self._gate.slots
        own, tenants = (
            recent[tenant] + slots.by_tenant.get(tenant, 0),
            len(recent | slots.by_tenant),
        )
        return own > max(FEW_CALLS, HEAVY_SHARE * (sum(recent.values()) + slots.used) / tenants)

    def _is_too_late_for(self, latency_class: LatencyClass, now: float) -> bool:
        """Whether to shed a class. Bulk work goes by this moment's lag, or it would rush in."""
        if not latency_class.ttft_s:
            return max(self._lags[-1], now - self._due_at) > BULK_LAG_S
        urgent = latency_class.priority >= self._top_priority
        return min(self._lags) > (URGENT_LAG_S if urgent else LESSER_LAG_S)


def _is_heavy(by_tenant: Mapping[str, float], tenant: str) -> bool:
    """Whether a tenant has an equal share of something, or more."""
    return by_tenant.get(tenant, 0) * len(by_tenant) >= sum(by_tenant.values())


async def _has_backlog() -> bool:
    """Whether the loop is still behind once it has done what gathered while it was late.

    A process that was only stopped, as by a CPU limit or a busy host, catches up at once.
    """
    await asyncio.sleep(0)
    used_s = thread_time()
    for _ in range(2):
        await asyncio.sleep(0)
    return thread_time() - used_s > BULK_LAG_S
