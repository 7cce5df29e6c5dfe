"""A scenario's servers, in one process. Usage: fleet.py SCENARIO METER_PORT PORT...

The meter gives the provider's charges so far, and this process's lag since it was last read.
"""

import sys

import uvloop
from aiohttp import web

from benchmarks.routers.lag import LoopLag
from benchmarks.routers.scenarios import PROVIDER, SCENARIOS, Scenario
from benchmarks.routers.server import Server
from laneway.cli.fleet_demo.emulator import EmulatedAdapter


async def serve(scenario: Scenario, meter_port: int, *ports: int) -> None:
    servers, lag = [], LoopLag()
    for hardware, port in zip(scenario.hardware, ports, strict=True):
        hosted = hardware == PROVIDER
        device = EmulatedAdapter(scenario.device(hardware), hosted)
        await device.start()
        servers.append(server := Server(device, hosted))
        await _listen(server.app, port)

    async def read(_: web.Request) -> web.Response:
        dollars = sum(server.dollars for server in servers)
        return web.json_response({"dollars": dollars, "lag_s": lag.take_p99_s()})

    meter = web.Application()
    meter.router.add_get("/", read)
    await _listen(meter, meter_port)
    await lag.watch()


async def _listen(app: web.Application, port: int) -> None:
    runner = web.AppRunner(app, access_log=None, handler_cancellation=True)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", port, backlog=1024).start()


if __name__ == "__main__":
    uvloop.run(serve(SCENARIOS[sys.argv[1]], *map(int, sys.argv[2:])))
