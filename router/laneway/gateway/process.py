"""Runs a gateway as a process: its limits, its logging and its signals."""

import asyncio
import contextlib
import resource
import signal
import sys
from collections.abc import Awaitable, Callable, Mapping
from typing import Protocol

from laneway.core.supervise import supervise
from laneway.serving.scope import CancelScope
from laneway.telemetry.logs import configure_logging

# While a thread runs, the event loop waits this long for the interpreter after each system call.
SWITCH_INTERVAL_S = 0.0005


class Service(Protocol):
    def running(self) -> contextlib.AbstractAsyncContextManager[None]: ...

    async def drain(self) -> None: ...


def prepare_process(log_level: str) -> None:
    configure_logging(log_level)
    sys.setswitchinterval(SWITCH_INTERVAL_S)
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)  # The soft one is usually 1,024.
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def stop_signals() -> asyncio.Queue[None]:
    signals: asyncio.Queue[None] = asyncio.Queue()
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        asyncio.get_running_loop().add_signal_handler(number, signals.put_nowait, None)
    return signals


async def _cancel_on_stop(scope: CancelScope, stops: asyncio.Queue[None]) -> None:
    await stops.get()
    scope.cancel()


async def serve_until_stopped(
    service: Service,
    stops: asyncio.Queue[None],
    chores: Mapping[str, Callable[[], Awaitable[None]]],
) -> None:
    """Serves, with `chores` running. The first stop drains; a second ends open requests at once.

    A stop also ends a start, which may be waiting for the state.
    """
    async with contextlib.AsyncExitStack() as stack:
        with CancelScope() as start:
            early_stop = asyncio.create_task(_cancel_on_stop(start, stops))
            try:
                await stack.enter_async_context(service.running())
            finally:
                early_stop.cancel()
        if start.cancelled:
            return
        tasks = [asyncio.create_task(supervise(name, run)) for name, run in chores.items()]
        await stops.get()
        waits = [asyncio.create_task(service.drain()), asyncio.create_task(stops.get())]
        await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
        for task in (*waits, *tasks):
            task.cancel()
