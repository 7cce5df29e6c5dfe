"""Keeps a tenant's large bodies, and its refused calls, from taking the event loop from others."""

import asyncio
import random
from time import monotonic

from laneway.config.schema import Tenant
from laneway.core.errors import GatewayFull
from laneway.scheduling.meters import Bucket

# Parsing holds the loop for about a millisecond for each megabyte that it makes.
PARSED_BYTES_A_SECOND = 128 << 20
FREE_PARSED_BYTES = 1 << 20
# The delay that one long hold causes grows with its square. From this size, so does its price.
LONG_HOLD_BYTES = 16 << 20
MAX_TURN_WAIT_S = 5.0

REFUSALS_A_SECOND = 50
REFUSAL_DELAY_S = 0.5
MAX_DELAYED_REFUSALS = 4096


class ParsePacer:
    """Spaces out each tenant's large bodies, so that parsing them takes little of the time."""

    def __init__(self) -> None:
        self._next_turn_at: dict[str, float] = {}

    def check(self, tenant: str, parsed_bytes: int, now: float) -> float:
        """Returns the wait for a body's turn, or raises if that is too long."""
        if parsed_bytes <= FREE_PARSED_BYTES:
            return 0.0
        if (wait_s := self._next_turn_at.get(tenant, now) - now) > MAX_TURN_WAIT_S:
            cause = "the tenant is sending large requests too fast"
            raise GatewayFull(cause, retry_after_s=wait_s - MAX_TURN_WAIT_S + 1)
        return max(0.0, wait_s)

    def take_turn(self, tenant: str, parsed_bytes: int, now: float) -> float:
        wait_s = self.check(tenant, parsed_bytes, now)
        if parsed_bytes > FREE_PARSED_BYTES:
            price_s = parsed_bytes * max(1, parsed_bytes / LONG_HOLD_BYTES) / PARSED_BYTES_A_SECOND
            self._next_turn_at[tenant] = now + wait_s + price_s
        return wait_s


class RefusalPacer:
    """Delays the refusals of a tenant that has many, whose callers evidently try again at once."""

    def __init__(self) -> None:
        self._buckets: dict[str, Bucket] = {}
        self._delayed = 0

    async def wait(self, tenant: Tenant | None) -> None:
        """Call it before each refusal. All callers with no valid key count as one."""
        if not (bucket := self._buckets.get(name := tenant.name if tenant else "")):
            bucket = self._buckets[name] = Bucket(2 * REFUSALS_A_SECOND, 2)
        if bucket.level(now := monotonic()) >= 1:
            bucket.take(1, now)
        elif self._delayed < MAX_DELAYED_REFUSALS:
            self._delayed += 1
            try:
                await asyncio.sleep(REFUSAL_DELAY_S * random.uniform(0.5, 1.5))
            finally:
                self._delayed -= 1
