"""Keeps a tenant's large bodies and refusals from taking the event loop from others."""

import asyncio
import random
from time import monotonic

from laneway.core.errors import GatewayFull
from laneway.scheduling.state.meters import Bucket

# Parsing blocks the event loop for about a millisecond per megabyte of parsed data.
PARSED_BYTES_A_SECOND = 128 << 20
FREE_PARSED_BYTES = 1 << 20
# The total delay that a long parse causes grows with the square of its length. Above this size, so
# does the charge for it.
LONG_HOLD_BYTES = 16 << 20
CREDIT_S, MAX_PAUSE_S = 0.5, 0.04
MAX_TURN_WAIT_S = 5.0

REFUSALS_A_SECOND = 50
REFUSAL_DELAY_S = 0.5
# Each refusal that is already being delayed adds a millisecond to the next one's delay, so that
# more callers do not mean more refusals per second.
MAX_DELAYED_REFUSALS = 4096


def pause_after_s(parsed_bytes: int) -> float:
    """Returns how long to leave the loop to others after one step of work on a large body."""
    return MAX_PAUSE_S * (parsed_bytes > LONG_HOLD_BYTES)


class ParsePacer:
    """Rate-limits each tenant's large bodies, so that parsing takes a small share of the CPU."""

    def __init__(self) -> None:
        self._paid_until: dict[str, float] = {}

    def wait_s(self, tenant: str, now: float) -> float:
        """Returns the wait for a tenant's next turn, or raises if that is too long."""
        wait_s = self._paid_until.get(tenant, 0.0) - CREDIT_S - now
        if wait_s > MAX_TURN_WAIT_S:
            cause = "the tenant is sending large requests too fast"
            raise GatewayFull(cause, retry_after_s=wait_s - MAX_TURN_WAIT_S + 1)
        return max(0.0, wait_s)

    def charge(self, tenant: str, parsed_bytes: int, now: float, paid_bytes: int = 0) -> None:
        """Charges for a body, less what was charged when it was thought to take `paid_bytes`."""
        if (price_s := _price_s(parsed_bytes) - _price_s(paid_bytes)) > 0:
            self._paid_until[tenant] = max(now, self._paid_until.get(tenant, 0.0)) + price_s


def _price_s(parsed_bytes: int) -> float:
    if parsed_bytes <= FREE_PARSED_BYTES:
        return 0.0
    return parsed_bytes * max(1, parsed_bytes / LONG_HOLD_BYTES) / PARSED_BYTES_A_SECOND


class RefusalPacer:
    """Delays refusals to a tenant that gets many, since its callers must be retrying at once."""

    def __init__(self) -> None:
        self._buckets: dict[str, Bucket] = {}
        self._delayed = 0

    async def wait(self, tenant: str) -> None:
        """Waits before a refusal, if need be. All callers with no valid key count as one tenant."""
        if not (bucket := self._buckets.get(tenant)):
            bucket = self._buckets[tenant] = Bucket(2 * REFUSALS_A_SECOND, 2)
        if bucket.level(now := monotonic()) >= 1:
            bucket.take(1, now)
        elif self._delayed < MAX_DELAYED_REFUSALS:
            self._delayed += 1
            try:
                await asyncio.sleep(
                    max(REFUSAL_DELAY_S, self._delayed / 1000) * random.uniform(0.5, 1.5)
                )
            finally:
                self._delayed -= 1
