"""Runs a gateway, in this process or in several workers."""

import asyncio
import signal
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path

import uvloop

from laneway.config.loading import load_config
from laneway.config.schema import Config
from laneway.gateway import Gateway
from laneway.gateway.garbage import collect_when_needed
from laneway.gateway.process import prepare_process, serve_until_stopped, stop_signals
from laneway.gateway.reloading import Reloader, announce
from laneway.gateway.workers.supervisor import Supervisor, worker_count
from laneway.state.checking import check_state

_EMBEDDED = {"backends": [{"name": "local", "adapter": "local"}]}


def run_gateway(path: Path | None, log_level: str) -> None:
    reloader = Reloader(path) if path else None
    config = load_config(path) if path else Config.model_validate(_EMBEDDED)
    check_state(config.state)
    prepare_process(log_level)
    uvloop.run(_serve(config, reloader, log_level))


async def _serve(config: Config, reloader: Reloader | None, log_level: str) -> None:
    stops, count = stop_signals(), worker_count(config)
    service = Supervisor(config, count, log_level) if count > 1 else Gateway(config)
    chores: dict[str, Callable[[], Awaitable[None]]] = {}
    if isinstance(service, Gateway):
        chores["garbage collection"] = partial(collect_when_needed, service.permits)
    if reloader:
        asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, reloader.ask)
        chores["reloads"] = partial(reloader.run, service)
    announce(config)
    await serve_until_stopped(service, stops, chores)
