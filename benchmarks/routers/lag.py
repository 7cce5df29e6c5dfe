"""Measures how late an event loop runs, which shows whether its process was short of CPU."""

import asyncio
from time import monotonic

from benchmarks.routers.score import percentile

PERIOD_S = 0.02


class LoopLag:
    def __init__(self) -> None:
        self._lags_s: list[float] = []

    async def watch(self) -> None:
        while True:
            due_at = monotonic() + PERIOD_S
            await asyncio.sleep(PERIOD_S)
            self._lags_s.append(monotonic() - due_at)

    def take_p99_s(self) -> float:
        """Returns the 99th percentile since the last call."""
        lags_s, self._lags_s = self._lags_s, []
        return percentile(lags_s, 99)
