"""One tenant chats steadily while others misbehave, under a memory cap. Linux only; six minutes.

An argument picks the loads whose names contain it.
"""

import asyncio
import contextlib
import os
import resource
import statistics
import sys
import tempfile
from pathlib import Path

os.environ.setdefault("GRPC_VERBOSITY", "NONE")
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
os.environ |= {name: name for name in ("quiet", "loud", "limited")}
os.environ |= {"no_proxy": "127.0.0.1", "LANEWAY_API_KEY": "quiet", "FIRST_TOKEN_S": "0.02"}

import psutil
import uvloop

from benchmarks.neighbours.loads import LOADS
from benchmarks.speed.clients import GrpcClient, HttpClient, Tally, messages
from benchmarks.speed.measures import p99
from tests.support.process import LANEWAY, get, started, wait_for, write_config
from tests.support.rig import free_port

CAP_BYTES = 1536 << 20
LOAD_S, REST_S, CHATS_A_SECOND, CHAT_TOKENS = 15, 6, 20, 5
TENANTS = [{"name": name, "api_key_env": name} for name in ("quiet", "loud", "limited")]
TENANTS[-1]["limits"] = {"requests_per_minute": 1}


async def chat(clients, gateway, seconds):
    """Returns each chat's TTFT in ms, how many were lost, and the gateway's peak memory."""
    tallies, calls, peak = [], [], 0
    for number in range(seconds * CHATS_A_SECOND):
        tallies.append(Tally())
        asking = clients[number % 2].call(
            tallies[-1], messages(CHAT_TOKENS, 100, 64), "interactive"
        )
        calls.append(asyncio.create_task(asyncio.wait_for(asking, 20)))
        peak = max(peak, gateway.memory_info().rss)
        await asyncio.sleep(1 / CHATS_A_SECOND)
    await asyncio.gather(*calls, return_exceptions=True)
    times = [tally.ttft_s * 1e3 for tally in tallies if tally.tokens == CHAT_TOKENS]
    return times, len(tallies) - len(times), peak


async def main(folder, stack):
    *others, own_core = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, others or [own_core])
    ports = [free_port() for _ in range(4)]
    stack.enter_context(started(sys.executable, "-m", "benchmarks.speed.engine", *ports))
    backends = [{"name": f"e{p}", "adapter": "vllm", "url": f"127.0.0.1:{p}"} for p in ports]
    path, listen = write_config(folder, *backends, tenants=TENANTS, state=str(folder))
    limited = ["taskset", "--cpu-list", own_core, "prlimit", f"--data={CAP_BYTES}"]
    log = stack.enter_context((folder / "log").open("w"))
    process = stack.enter_context(started(*limited, LANEWAY, "serve", "--config", path, stderr=log))
    stack.callback(process.kill)
    wait_for(lambda: get(f"http://{listen['admin']}/readyz"))
    gateway, port = (
        psutil.Process(process.pid),
        lambda protocol: int(listen[protocol].split(":")[1]),
    )
    clients = HttpClient(port("http")), GrpcClient(port("grpc"))
    await chat(clients, gateway, 9)
    alone, lost, level = await chat(clients, gateway, LOAD_S)
    print("| beside | lost | median TTFT | p99 | peak memory | afterwards | its own answers |")
    print("|---" * 7 + "|")
    median, tail = statistics.median(alone), p99(alone)
    print(f"| Nothing | {lost} | {median:.0f} ms | {tail:.0f} ms | {level / 1e6:.0f} MB | | |")
    for name in (name for name in LOADS if any(w in name for w in sys.argv[1:] or [""])):
        command = ["nice", "-n19", sys.executable, "-m", "benchmarks.neighbours.loads", name]
        load = await asyncio.create_subprocess_exec(
            *command, listen["http"], listen["grpc"], str(LOAD_S - 1), stdout=-1
        )
        times, lost, peak = await chat(clients, gateway, LOAD_S)
        answers = (await load.stdout.readline()).decode().strip()
        with contextlib.suppress(ProcessLookupError):
            load.kill()
        await load.wait()
        await chat(clients, gateway, REST_S)
        if process.poll() is not None:
            raise SystemExit(f"The gateway has died beside: {name}")
        ratios = f"{statistics.median(times) / median:.2f}x | {p99(times) / tail:.1f}x"
        memory = f"{peak / 1e6:.0f} MB | {gateway.memory_info().rss / 1e6:.0f} MB"
        print(f"| {name} | {lost} | {ratios} | {memory} | {answers} |", flush=True)


resource.setrlimit(resource.RLIMIT_NOFILE, [resource.getrlimit(resource.RLIMIT_NOFILE)[1]] * 2)
with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as running:
    uvloop.run(main(Path(scratch), running))
