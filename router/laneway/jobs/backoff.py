"""Retries with exponential back-off while storage is down, so that a job loses only time."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from typing import TypeVar

from laneway.core.errors import Overloaded, Unavailable

T = TypeVar("T")

FIRST_PAUSE_S, LONGEST_PAUSE_S = 0.1, 3.0
WARN_EVERY_S = 30.0

log = logging.getLogger(__name__)


class Backoff:
    def __init__(self) -> None:
        #: Why the last try failed. Empty if it did not.
        self.error_message = ""
        self._warned_at = -WARN_EVERY_S

    async def retry(self, attempt: Callable[[], Awaitable[T]]) -> T:
        pause_s = FIRST_PAUSE_S
        while True:
            try:
                outcome = await attempt()
            except (Unavailable, Overloaded) as error:
                self.error_message = error.cause
                if time.monotonic() - self._warned_at > WARN_EVERY_S:
                    self._warned_at = time.monotonic()
                    log.warning("jobs are waiting", extra={"cause": error.cause})
                await asyncio.sleep(pause_s)
                pause_s = min(2 * pause_s, LONGEST_PAUSE_S)
            else:
                self.error_message = ""
                return outcome
