"""Keeps an engine's server running: starts it, restarts it when it exits, and stops it."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence

from laneway.adapter import BackendError, SetupError
from laneway_backends.processes.child import child_process

MAX_RESTART_DELAY_S = 60.0
PROBE_TIMEOUT_S = 5.0

log = logging.getLogger(__name__)


class Supervisor:
    def __init__(self, backend: str, command: Sequence[str], env: Mapping[str, str]) -> None:
        self._backend = backend
        self._command = command
        self._env = env
        self._has_served = False
        self._task: asyncio.Task[int] | None = None

    async def start(self, probe: Callable[[], Awaitable[object]]) -> None:
        """Launches the server, and returns when `probe` passes, however long weights take.

        A server that exits before it has ever served is misconfigured, so it is not restarted.
        """
        self._task = asyncio.create_task(self._keep_running())
        while not self._has_served:
            if (await asyncio.wait([self._task], timeout=0.25))[0]:
                raise SetupError(
                    f"backend {self._backend}: {self._command[0]} exited with status "
                    f"{self._task.result()} while starting; its own output is above"
                )
            with contextlib.suppress(BackendError, TimeoutError):
                async with asyncio.timeout(PROBE_TIMEOUT_S):
                    await probe()
                self._has_served = True

    async def stop(self) -> None:
        if self._task:
            self._task.cancel()
            await asyncio.wait([self._task])

    async def _keep_running(self) -> int:
        delay_s = 1.0
        while True:
            log.info("launching", extra={"backend": self._backend, "program": self._command[0]})
            started_at = time.monotonic()
            async with child_process(self._command, self._env, stdout=None) as process:
                status = await process.wait()
            if not self._has_served:
                return status
            if time.monotonic() - started_at > 10 * MAX_RESTART_DELAY_S:
                delay_s = 1.0
            fields = {"backend": self._backend, "status": status, "restart_in_s": delay_s}
            log.warning("engine exited", extra=fields)
            await asyncio.sleep(delay_s)
            delay_s = min(2 * delay_s, MAX_RESTART_DELAY_S)
