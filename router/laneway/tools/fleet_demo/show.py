"""Sets up the emulated fleet, sends it load for a while, and prints a summary."""

import asyncio
import signal
import tempfile

import uvloop
from rich.console import Console

from laneway.client import AsyncClient
from laneway.config.schema import Config
from laneway.gateway import Gateway
from laneway.telemetry.logs import configure_logging
from laneway.tools.fleet_demo.emulator import EmulatedAdapter
from laneway.tools.fleet_demo.load_generator import LoadGenerator
from laneway.tools.fleet_demo.summary import Summary
from laneway.tools.simulation.catalog import device_models

MODEL = "emulated-70b"
_BACKENDS = (
    {"name": "emulated-gpu-a", "hardware": "gpu", "price": {"per_hour": 12}},
    {"name": "emulated-gpu-b", "hardware": "gpu", "price": {"per_hour": 12}},
    {"name": "emulated-tpu", "hardware": "tpu", "price": {"per_hour": 21.6}},
    {
        "name": "emulated-lpu",
        "hardware": "lpu",
        "labels": ["hosted"],
        "price": {"input_per_mtok": 0.59, "output_per_mtok": 0.79},
    },
)


def run_fleet_demo(seconds: float) -> None:
    configure_logging("error")
    with tempfile.TemporaryDirectory() as state:
        uvloop.run(_show(Console(highlight=False, markup=False), state, seconds))


def _gateway(state: str) -> Gateway:
    # The adapter named here only checks the keys. It is never made, and its URL is never used.
    usual = {"adapter": "vllm", "url": "127.0.0.1", "models": [MODEL]}
    config = Config.model_validate(
        {
            "listen": dict.fromkeys(("grpc", "http", "admin"), "127.0.0.1:0"),
            "state": state,
            "backends": [usual | backend for backend in _BACKENDS],
        }
    )
    models = device_models(config)
    return Gateway(config, lambda each: EmulatedAdapter(models[each.name], "hosted" in each.tags))


async def _show(console: Console, state: str, seconds: float) -> None:
    gateway, summary, loop = _gateway(state), Summary(), asyncio.get_running_loop()
    gateway.observers.add([summary])
    over = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        loop.add_signal_handler(number, over.set)
    async with gateway.running(), AsyncClient(str(gateway.addresses["grpc"])) as client:
        await gateway.probed()
        console.print(
            "A real gateway is routing bursts of chat, coding agents' sessions and a flood of bulk "
            "work over two GPU servers, a TPU slice and a hosted LPU. All four are emulated: no "
            "model runs, and their speeds and prices are assumed.\n"
        )
        console.print(f"Watch it at http://{gateway.addresses['admin']}/", style="bold")
        console.print(f"It ends in {seconds:g} s, or on Ctrl-C.\n")
        loop.call_later(seconds, over.set)
        async with asyncio.TaskGroup() as group:
            load = group.create_task(LoadGenerator(client, MODEL).run(seconds))
            await over.wait()
            table = summary.table(gateway.config.classes)  # Before the open calls are cut off.
            load.cancel()
    console.print(table)
