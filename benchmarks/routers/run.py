"""One run: a fresh fleet, one gateway in front of it, and a seed's traffic."""

import asyncio
import contextlib
import os
import sys
import tempfile
from pathlib import Path
from time import monotonic

import aiohttp
import uvloop

from benchmarks.routers.callers import Callers
from benchmarks.routers.gateways import Deployment, deploy
from benchmarks.routers.lag import LoopLag
from benchmarks.routers.scenarios import Scenario
from benchmarks.routers.score import score
from tests.support.process import get, started, wait_for
from tests.support.rig import free_port

START_UP_S = 60
WARM_UP_S = 20
# Traffic goes on for this long after the window, so that its last calls can be judged.
OVERTIME_S = 10
_NO_TELEMETRY = {"DO_NOT_TRACK": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_OFFLINE": "1"}


def run(scenario: Scenario, gateway: str, seed: int, seconds: float) -> dict[str, float]:
    meter_port, ports = free_port(), [free_port() for _ in scenario.hardware]
    meter_url, *urls = (f"http://127.0.0.1:{port}" for port in (meter_port, *ports))
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        serve = sys.executable, "-m", "benchmarks.routers.fleet", scenario.name, meter_port, *ports
        stack.enter_context(started(*serve))
        wait_for(lambda: get(meter_url), START_UP_S)
        fleet = list(zip(scenario.hardware, urls, strict=True))
        deployment = deploy(gateway, scenario, fleet, folder)
        log, env = stack.enter_context((folder / "log").open("w")), os.environ | _NO_TELEMETRY
        for command in deployment.commands:
            process = stack.enter_context(started(*command, stdout=log, stderr=log, env=env))
            stack.callback(process.kill)  # Or it would wait for its open calls.
        try:
            return uvloop.run(_measure(scenario, deployment, meter_url, seed, seconds))
        except TimeoutError:
            raise RuntimeError(f"{gateway} did not answer:\n{Path(log.name).read_text()}") from None


async def _measure(
    scenario: Scenario, deployment: Deployment, meter_url: str, seed: int, seconds: float
) -> dict[str, float]:
    connector, lag = aiohttp.TCPConnector(limit=0), LoopLag()
    async with aiohttp.ClientSession(connector=connector, timeout=aiohttp.ClientTimeout()) as http:

        async def read_meters() -> tuple[float, float, float]:
            """Returns the time, the provider's charges, and the worse of the two loops' lags."""
            meter = await (await http.get(meter_url)).json()
            return monotonic(), meter["dollars"], max(meter["lag_s"], lag.take_p99_s())

        callers = Callers(http, deployment.stream_url, deployment.bulk_url)
        await asyncio.wait_for(callers.until_answered(), START_UP_S)
        async with asyncio.TaskGroup() as group:
            load = group.create_task(callers.run(scenario, WARM_UP_S + seconds + OVERTIME_S, seed))
            watching = group.create_task(lag.watch())
            await asyncio.sleep(WARM_UP_S)
            start, dollars_before, _ = await read_meters()
            await asyncio.sleep(seconds)
            end, dollars, lag_s = await read_meters()
            await asyncio.sleep(OVERTIME_S)
            load.cancel()
            watching.cancel()
    metered = {"spend": (dollars - dollars_before) * 3600 / (end - start), "lag": lag_s * 1e3}
    return score(callers.calls, scenario.target(), start, end) | metered
