"""Runs a gateway as a process: logging, signals and the event loop."""

import asyncio
import contextlib
import resource
import signal
import sys
from functools import partial
from pathlib import Path

import uvloop

from laneway.cli.garbage import collect_when_needed
from laneway.config.loading import load_config
from laneway.config.schema import Config
from laneway.core.supervise import supervise
from laneway.gateway import Gateway
from laneway.gateway.reloading import Reloader, announce
from laneway.telemetry.logs import configure_logging

# While a thread runs, the event loop waits this long for the interpreter after each system call.
SWITCH_INTERVAL_S = 0.0005

_EMBEDDED = {"backends": [{"name": "local", "adapter": "local"}]}


def run_gateway(path: Path | None, log_level: str) -> None:
    reloader = Reloader(path) if path else None
    config = load_config(path) if path else Config.model_validate(_EMBEDDED)
    configure_logging(log_level)
    _raise_open_file_limit()
    sys.setswitchinterval(SWITCH_INTERVAL_S)
    uvloop.run(_serve(config, reloader))


async def _serve(config: Config, reloader: Reloader | None) -> None:
    """Serves until SIGTERM or SIGINT. The first drains; a second ends open requests at once."""
    gateway = Gateway(config)
    signals: asyncio.Queue[None] = asyncio.Queue()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, signals.put_nowait, None)
    asyncio.get_running_loop().add_signal_handler(
        signal.SIGHUP, reloader.ask if reloader else lambda: signals.put_nowait(None)
    )
    async with gateway.running():
        announce(config)
        collect = partial(collect_when_needed, gateway.gate)
        tasks = [asyncio.create_task(supervise("garbage collection", collect))]
        if reloader:
            tasks.append(asyncio.create_task(supervise("reloads", partial(reloader.run, gateway))))
        await signals.get()
        waits = [asyncio.create_task(gateway.drain()), asyncio.create_task(signals.get())]
        await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
        for task in (*waits, *tasks):
            task.cancel()


def _raise_open_file_limit() -> None:
    """Lifts the soft limit on descriptors, usually 1,024, since a stream takes two."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
