"""One run: a gateway in front of idle engines with empty caches, and a seed's traffic."""

import asyncio
import tempfile
from pathlib import Path
from time import monotonic
from typing import NamedTuple

import aiohttp
import psutil
import uvloop

from benchmarks.routers.callers import Callers
from benchmarks.routers.engines import Server
from benchmarks.routers.gateways import Deployment, deploy
from benchmarks.routers.processes import running
from benchmarks.routers.scenarios import Scenario
from benchmarks.routers.score import score

START_UP_S = 60
# A gateway gets this long to find its second engine, and to subscribe to KV events.
SETTLING_S = 1
# Traffic goes on for this long after the window, so that its last calls can be judged.
OVERTIME_S = 4


class _Meters(NamedTuple):
    prompt_tokens: float
    cached_tokens: float
    cpu_s: float
    idle_cpu_s: float


def run(scenario: Scenario, servers: list[Server], gateway: str, seed: int) -> dict[str, float]:
    for server in servers:
        server.reset()
    with tempfile.TemporaryDirectory() as name:
        deployment, log = deploy(gateway, scenario, servers, Path(name)), Path(name) / "log"
        with running(deployment.command, log):
            try:
                return uvloop.run(_measure(scenario, servers, deployment, seed))
            except TimeoutError:
                raise SystemExit(f"{gateway} did not answer:\n{log.read_text()}") from None


async def _measure(
    scenario: Scenario, servers: list[Server], deployment: Deployment, seed: int
) -> dict[str, float]:
    async def read_at(moment: float) -> _Meters:
        await asyncio.sleep(moment - monotonic())
        return await asyncio.to_thread(_read_meters, servers)

    connector = aiohttp.TCPConnector(limit=0)
    async with aiohttp.ClientSession(connector=connector, timeout=aiohttp.ClientTimeout()) as http:
        callers = Callers(http, deployment.url, scenario, seed)
        await asyncio.wait_for(callers.until_answered(), START_UP_S)
        await asyncio.sleep(SETTLING_S)
        # A router that joins a stream of KV events midway cannot know what is cached until it
        # sees the cache cleared, so the engines are reset again now that it listens.
        await asyncio.gather(*(asyncio.to_thread(server.reset) for server in servers))
        start = monotonic() + scenario.warm_up_s
        end = start + scenario.measured_s
        seconds = scenario.warm_up_s + scenario.measured_s + OVERTIME_S
        async with asyncio.TaskGroup() as group:
            load = group.create_task(callers.run(seconds, deployment.bulk_calls))
            before, after = await read_at(start), await read_at(end)
            await asyncio.sleep(end + OVERTIME_S - monotonic())
            load.cancel()
    gained = _Meters(*(late - early for early, late in zip(before, after, strict=True)))
    return score(callers.calls, scenario.ttft_s, start, end) | {
        "cached": 100 * gained.cached_tokens / max(1, gained.prompt_tokens),
        "idle_cpu": 100 * gained.idle_cpu_s / gained.cpu_s,
    }


def _read_meters(servers: list[Server]) -> _Meters:
    cpu, pages = psutil.cpu_times(), [server.metrics() for server in servers]
    return _Meters(
        sum(page["vllm:prompt_tokens_total"] for page in pages),
        sum(page["vllm:prompt_tokens_cached_total"] for page in pages),
        sum(cpu),
        cpu.idle,
    )
