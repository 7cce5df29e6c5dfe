"""Starts the emulated engines, and a gateway in front of them on a core of its own."""

import asyncio
import contextlib
import os
import sys
import tempfile
from collections.abc import AsyncIterator
from dataclasses import dataclass
from pathlib import Path
from time import monotonic

import psutil

from benchmarks.peers import PEERS, peer_command
from benchmarks.speed.clients import Client, GrpcClient, HttpClient, Tally, messages
from tests.support.process import LANEWAY, started, write_config
from tests.support.rig import free_port

NAMES = ("vllm-router", "laneway", "laneway-grpc", "laneway-responses", "laneway-messages", "smg")
ENGINES = 16

_POLICIES = {"vllm-router": "round_robin", "smg": "cache_aware"}
# The engines answer at once however many streams they have, so no target should hold any back.
_CLASSES = {"interactive": {"ttft": "10m", "tpot": "5m"}}
*_OTHER_CORES, _GATEWAY_CORE = sorted(os.sched_getaffinity(0))


@dataclass
class Stand:
    client: Client
    direct: HttpClient
    process: psutil.Process
    start_up_s: float

    def cpu_s(self) -> float:
        return sum(self.process.cpu_times()[:2])

    def rss_bytes(self) -> int:
        return self.process.memory_info().rss


@contextlib.asynccontextmanager
async def stand(name: str) -> AsyncIterator[Stand]:
    os.sched_setaffinity(0, _OTHER_CORES or [_GATEWAY_CORE])
    ports = [free_port() for _ in range(ENGINES)]
    async with contextlib.AsyncExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        stack.enter_context(started(sys.executable, "-m", "benchmarks.speed.engine", *ports))
        direct = HttpClient(ports[-1])
        stack.push_async_callback(direct.close)
        await _until_answered(direct)
        command, port = _command(name, [f"http://127.0.0.1:{port}" for port in ports], folder)
        log, began = stack.enter_context((folder / "log").open("w")), monotonic()
        pinned = ["taskset", "--cpu-list", _GATEWAY_CORE, *command]
        process = stack.enter_context(started(*pinned, stdout=log, stderr=log))
        stack.callback(process.kill)
        await _until_answered(client := HttpClient(port["http"]))
        start_up_s = monotonic() - began
        if (api := name.removeprefix("laneway-")) != name:
            await client.close()
            client = GrpcClient(port["grpc"]) if api == "grpc" else HttpClient(port["http"], api)
        stack.push_async_callback(client.close)
        yield Stand(client, direct, psutil.Process(process.pid), start_up_s)


def _command(name: str, urls: list[str], folder: Path) -> tuple[list, dict[str, int]]:
    if name in PEERS:
        port = free_port()
        return peer_command(name, f"--policy {_POLICIES[name]}", port, urls), {"http": port}
    backends = [{"name": f"e{n}", "adapter": "vllm", "url": url} for n, url in enumerate(urls)]
    path, listen = write_config(folder, *backends, classes=_CLASSES, state=str(folder / "state"))
    ports = {protocol: int(address.partition(":")[2]) for protocol, address in listen.items()}
    return [LANEWAY, "serve", "--config", path], ports


async def _until_answered(client: HttpClient) -> None:
    async with asyncio.timeout(60):
        tally = Tally()
        while not tally.tokens:
            with contextlib.suppress(OSError):
                await client.call(tally, messages(1, 1, 0), "interactive")
            await asyncio.sleep(0.01)
