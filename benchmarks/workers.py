"""Requests a second by the number of workers. The callers and the engines share their cores."""

import asyncio
import os
import sys
import tempfile
from pathlib import Path
from time import monotonic

import psutil
import uvloop

from benchmarks.speed.clients import HttpClient
from benchmarks.speed.measures import WARM_UP_S, ask
from tests.support.process import serving, started
from tests.support.rig import free_port

CALLERS, COUNTED_S = 64, 10


async def answered(port: int, seconds: float) -> int:
    until = monotonic() + seconds

    async def keep_asking() -> int:
        client, count = HttpClient(port), 0
        while monotonic() < until:
            count += (await ask(client)).tokens
        await client.close()
        return count

    return sum(await asyncio.gather(*(keep_asking() for _ in range(CALLERS))))


def cpu_s(process: psutil.Process) -> float:
    return sum(sum(each.cpu_times()[:2]) for each in (process, *process.children()))


def measure(workers: int, engines: list[int]) -> tuple[float, float]:
    """Returns the requests answered a second, and the cores that the gateway used."""
    backends = [{"name": f"e{n}", "adapter": "vllm", "url": f"127.0.0.1:{n}"} for n in engines]
    with (
        tempfile.TemporaryDirectory() as folder,
        serving(Path(folder), *backends, workers=workers) as (process, listen),
    ):
        port, gateway = int(listen["http"].partition(":")[2]), psutil.Process(process.pid)
        uvloop.run(answered(port, WARM_UP_S))
        before_s = cpu_s(gateway)
        count = uvloop.run(answered(port, COUNTED_S))
        return count / COUNTED_S, (cpu_s(gateway) - before_s) / COUNTED_S


if __name__ == "__main__":
    ports, counts = [free_port() for _ in range(4)], [1]
    while 2 * counts[-1] <= len(os.sched_getaffinity(0)):
        counts.append(2 * counts[-1])
    with started(sys.executable, "-m", "benchmarks.speed.engine", *ports):
        print("| workers | requests a second | the gateway's cores |\n|---|---|---|")
        for count in counts:
            print("| {} | {:,.0f} | {:.2f} |".format(count, *measure(count, ports)), flush=True)
