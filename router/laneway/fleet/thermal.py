"""Turns GPUs' temperatures into heat for the scheduler, and counts their energy."""

import asyncio
import http.client
import logging
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from laneway.core.fetch import fetch
from laneway.core.settings import Dcgm
from laneway.core.supervise import supervise
from laneway.fleet.backend import is_placeholder
from laneway.fleet.registry import Fleet
from laneway.scheduling.scheduler import Scheduler
from laneway.telemetry.dcgm import Reading, read_exporter

POLL_S = 2.0
TIMEOUT_S = 2.0
MAX_EXPOSITION_BYTES = 8 << 20
# Heat rises from 0 to 1 over this many degrees below the limit.
RAMP_CELSIUS = 8.0
MAX_MEMORY_CELSIUS = 95.0
# A GPU cools in seconds, and by default the exporter looks every 30 s. So load returns slowly.
COOLING_S = 60.0
ENERGY_WINDOW_S = 300.0

log = logging.getLogger(__name__)


class ThermalState:
    """What is known of one backend's GPUs."""

    def __init__(self, settings: Dcgm) -> None:
        self.settings = settings
        self.reading: Reading | None = None
        self.error_message = ""
        self.heat = 0.0
        self.energy_joules: float | None = None
        self._last: Reading | None = None
        self._read_at = 0.0
        self._history: deque[tuple[float, float, float]] = deque()

    @property
    def joules_per_token(self) -> float | None:
        if not (self.reading and self._history):
            return None
        (_, joules_then, tokens_then), (_, joules, tokens) = self._history[0], self._history[-1]
        return (joules - joules_then) / (tokens - tokens_then) if tokens > tokens_then else None

    def note(self, reading: Reading | None, tokens_done: float, now: float) -> None:
        """Takes a reading. With none, its heat fades as if it were cool."""
        self.reading, wanted = reading, 0.0
        if reading:
            last = self._last or reading
            self._last = reading
            margin = min(
                self.settings.max_celsius - reading.celsius,
                MAX_MEMORY_CELSIUS - reading.memory_celsius,
            )
            slowed = reading.is_slowed or _rise(last.thermal_slowdown_s, reading.thermal_slowdown_s)
            wanted = 1.0 if slowed else min(1.0, 1 - margin / RAMP_CELSIUS)
            if reading.energy_joules:
                joules = _rise(last.energy_joules, reading.energy_joules)
                self.energy_joules = (self.energy_joules or 0.0) + joules
                if joules:  # Between the exporter's own looks, the counter stands still.
                    self._history.append((now, self.energy_joules, tokens_done))
        while self._history and now - self._history[0][0] > ENERGY_WINDOW_S:
            self._history.popleft()
        self.heat = max(0.0, wanted, self.heat - (now - self._read_at) / COOLING_S)
        self._read_at = now


class ThermalMonitor:
    def __init__(self, fleet: Fleet, scheduler: Scheduler) -> None:
        self.states: dict[str, ThermalState] = {}
        self._fleet = fleet
        self._scheduler = scheduler
        self._watching: dict[str, asyncio.Task[None]] = {}

    async def run(self) -> None:
        self.states.clear()  # Their tasks ended with any earlier run.
        async with asyncio.TaskGroup() as group:
            while True:
                self._follow_fleet(group)
                await asyncio.sleep(POLL_S)

    def _follow_fleet(self, group: asyncio.TaskGroup) -> None:
        wanted = {
            b.name: b.settings.dcgm
            for b in self._fleet
            if b.settings.dcgm and not is_placeholder(b.settings)
        }
        for name, state in list(self.states.items()):
            if wanted.get(name) != state.settings:
                del self.states[name]
                self._watching.pop(name).cancel()
                self._scheduler.set_heat(name, 0.0)
        for name in wanted.keys() - self.states.keys():
            self.states[name] = state = ThermalState(wanted[name])
            watch = partial(self._watch, name, state)
            self._watching[name] = group.create_task(supervise("GPU telemetry", watch))

    async def _watch(self, name: str, state: ThermalState) -> None:
        """Polls one exporter, on a thread of its own, so that one that hangs delays no other."""
        thread = ThreadPoolExecutor(1, "dcgm")
        try:
            while True:
                await self._read(name, state, thread)
                await asyncio.sleep(POLL_S)
        finally:
            thread.shutdown(wait=False, cancel_futures=True)

    async def _read(self, name: str, state: ThermalState, threads: ThreadPoolExecutor) -> None:
        reading, error_message = await try_reading(state.settings, threads)
        if error_message and not state.error_message:
            log.warning("no GPU telemetry", extra={"backend": name, "cause": error_message})
        state.error_message, was_hot = error_message, bool(state.heat)
        tokens_done = sum(each.tokens_done for each in self._scheduler.backends[name].endpoints)
        state.note(reading, tokens_done, time.monotonic())
        self._scheduler.set_heat(name, state.heat)
        if was_hot != bool(state.heat):
            message = "backend has cooled" if was_hot else "backend is hot"
            log.warning(message, extra={"backend": name, "celsius": reading and reading.celsius})


async def try_reading(
    settings: Dcgm, threads: ThreadPoolExecutor | None
) -> tuple[Reading | None, str]:
    """Returns a reading, or why there is none."""
    try:
        async with asyncio.timeout(10 * TIMEOUT_S):
            return await asyncio.get_running_loop().run_in_executor(threads, _fetch, settings), ""
    except (OSError, ValueError, http.client.HTTPException) as error:
        return None, str(getattr(error, "reason", error))[:200] or "no answer"


def _fetch(settings: Dcgm) -> Reading:
    exposition = fetch(settings.url, TIMEOUT_S, MAX_EXPOSITION_BYTES).text()
    return read_exporter(exposition, settings.gpus)


def _rise(before: dict[str, float], after: dict[str, float]) -> float:
    """Sums how far counters have risen. One that has fallen was reset with its driver."""
    return sum(max(0.0, value - before.get(gpu, value)) for gpu, value in after.items())
