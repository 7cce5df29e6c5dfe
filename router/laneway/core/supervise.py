"""Keeps a background task running, so that a fault in it cannot end the process."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable

FIRST_BACKOFF_S, MAX_BACKOFF_S = 0.5, 30.0

log = logging.getLogger(__name__)


async def supervise(name: str, run: Callable[[], Awaitable[None]]) -> None:
    """Calls `run` until it returns. Each crash is logged, and followed by a growing back-off."""
    backoff_s = FIRST_BACKOFF_S
    while True:
        started_at = time.monotonic()
        try:
            return await run()
        except Exception as error:
            cause = error.exceptions[0] if isinstance(error, ExceptionGroup) else error
            log.error("a background task crashed", exc_info=cause, extra={"task": name})
            if (task := asyncio.current_task()) and task.cancelling():
                return None
        if time.monotonic() - started_at > MAX_BACKOFF_S:
            backoff_s = FIRST_BACKOFF_S
        await asyncio.sleep(backoff_s)
        backoff_s = min(2 * backoff_s, MAX_BACKOFF_S)
