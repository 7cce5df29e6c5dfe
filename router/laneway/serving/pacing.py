"""Keeps a tenant's large bodies and refusals from taking the event loop from others."""

import asyncio
import random
from time import monotonic

from laneway.core.errors import GatewayFull
from laneway.scheduling.state.meters import Bucket

# Parsing holds the loop for about a millisecond for each megabyte that it makes.
PARSED_BYTES_A_SECOND = 128 << 20
FREE_PARSED_BYTES = 1 << 20
# The delay that one long hold causes grows with its square. From this size, so does its price.
LONG_HOLD_BYTES = 16 << 20
CREDIT_S, MAX_PAUSE_S = 0.5, 0.04
MAX_TURN_WAIT_S = 5.0

REFUSALS_A_SECOND = 50
REFUSAL_DELAY_S = 0.5
# Each that is already delayed adds a millisecond, so that more callers do not mean more refusals.
MAX_DELAYED_REFUSALS = 4096


def pause_after_s(parsed_bytes: int) -> float:
    """Returns how long to leave the loop to others after one step of work on a large body."""
    return MAX_PAUSE_S * (parsed_bytes > LONG_HOLD_BYTES)


class ParsePacer:
    """Spaces out each tenant's large bodies, so that parsing them takes little of the time."""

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
    """Delays the refusals of a tenant that has many, whose callers evidently try again at once."""

    def __init__(self) -> None:
        self._buckets: dict[str, Bucket] = {}
        self._delayed = 0

    async def wait(self, tenant: str) -> None:
        """Call it before each refusal. All callers with no valid key count as one."""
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
