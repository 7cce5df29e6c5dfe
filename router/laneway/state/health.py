"""Tracks whether a background task can reach the state, and logs each change."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from laneway.core.errors import GatewayError

# How long a start or a stop waits for the state.
PATIENCE_S = 5.0

log = logging.getLogger(__name__)


class StorageHealth:
    def __init__(self, what: str) -> None:
        self.is_up = True
        self._what = what

    @asynccontextmanager
    async def trying(self) -> AsyncIterator[None]:
        """Runs a block that uses the state. A failure or a long silence ends only the block."""
        try:
            async with asyncio.timeout(PATIENCE_S):
                yield
        except (GatewayError, TimeoutError) as error:
            if self.is_up:
                cause = error.cause if isinstance(error, GatewayError) else "it does not answer"
                log.warning("the state is out of reach", extra={"for": self._what, "cause": cause})
            self.is_up = False
        else:
            if not self.is_up:
                log.info("the state is in reach again", extra={"for": self._what})
            self.is_up = True
