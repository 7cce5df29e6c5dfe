"""Growing conversations on two real vLLM engines with small KV caches, behind Laneway and SMG.

Usage: sessions.py VLLM [SECONDS]. It runs the engines on the CPU. The hit
share is from the engines' own counters.
"""

import asyncio
import json
import os
import random
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import aiohttp

from benchmarks.peers import install, peer_command
from tests.engines.vllm import MODEL, ON_CPU, ON_LOOPBACK
from tests.support.rig import free_port

CONVERSATIONS, SYSTEM_WORDS, FIRST_WORDS, TURN_WORDS, REPLY_TOKENS = 6, 600, 1500, 60, 8
KV_BLOCKS, BLOCK_TOKENS = 64, 128
WORDS = ("river", "stone", "bread", "light", "train", "apple", "cloud", "music", "paper", "green")


@contextmanager
def running(*command: str, log: Path, **env: str) -> Iterator[None]:
    with log.open("w") as output:
        process = subprocess.Popen(command, stdout=output, stderr=output, env=os.environ | env)
        try:
            yield
        finally:
            process.terminate()
            process.wait()


async def until_up(http: aiohttp.ClientSession, url: str) -> None:
    body = {"model": MODEL, "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}
    async with asyncio.timeout(300):
        while True:
            with suppress(aiohttp.ClientError):
                async with http.post(f"{url}/v1/chat/completions", json=body) as reply:
                    if reply.ok:
                        return
            await asyncio.sleep(1)


async def counters(http: aiohttp.ClientSession, engines: list[str]) -> list[float]:
    """The prompt tokens that the engines have looked up, and found."""
    text = "".join([await (await http.get(f"{url}/metrics")).text() for url in engines])
    patterns = (rf"^vllm:prefix_cache_{name}_total\S* (\S+)" for name in ("queries", "hits"))
    return [sum(map(float, re.findall(each, text, re.MULTILINE))) for each in patterns]


async def converse(
    http: aiohttp.ClientSession, url: str, system: str, number: int, until: float
) -> list[float]:
    """Returns the TTFT of each turn."""
    dice, times = random.Random(system + str(number)), []
    messages = [{"role": "system", "content": system}]
    await asyncio.sleep(2 * number)
    while time.monotonic() < until:
        words = dice.choices(WORDS, k=TURN_WORDS if times else FIRST_WORDS)
        messages.append({"role": "user", "content": " ".join(words)})
        body = {"model": MODEL, "messages": messages, "max_tokens": REPLY_TOKENS, "stream": True}
        sent_at, pieces = time.monotonic(), []
        async with http.post(f"{url}/v1/chat/completions", json=body) as reply:
            reply.raise_for_status()
            async for line in reply.content:
                choices = json.loads(line[5:])["choices"] if line.startswith(b"data: {") else []
                if choices and (piece := choices[0]["delta"].get("content")):
                    pieces.append((time.monotonic() - sent_at, piece))
        times.append(pieces[0][0] if pieces else time.monotonic() - sent_at)
        messages.append({"role": "assistant", "content": "".join(text for _, text in pieces)})
        await asyncio.sleep(dice.uniform(1, 4))
    return times


def laneway(port: int, engines: list[str], folder: Path) -> list[str]:
    config = {
        "listen": {"http": f"127.0.0.1:{port}", "grpc": "127.0.0.1:0", "admin": "127.0.0.1:0"},
        "state": str(folder),
        "backends": [
            {"name": f"vllm-{n}", "adapter": "vllm", "hardware": "cpu", "url": url}
            for n, url in enumerate(engines)
        ],
        "classes": {"interactive": {"ttft": "30s", "tpot": "5s"}},
    }
    (path := folder / "laneway.yaml").write_text(json.dumps(config))
    return [str(Path(sys.executable).with_name("laneway")), "serve", "--config", str(path)]


def smg(port: int, engines: list[str], _: Path) -> list[str]:
    install("smg")
    return peer_command("smg", "--policy cache_aware", port, engines)


def report_errors(log: str) -> None:
    lines = [dict(re.findall(r'(\w*ttft_ms)"?[=:] ?([\d.]+)', line)) for line in log.splitlines()]
    errors = [
        abs(float(each["predicted_ttft_ms"]) / float(each["ttft_ms"]) - 1)
        for each in lines
        if len(each) == 2
    ]
    deciles = statistics.quantiles(errors[2 * CONVERSATIONS :], n=10)
    print(f"Predictions after two turns each: median error {deciles[4]:.0%}, p90 {deciles[8]:.0%}")


async def main(vllm: str, seconds: float, folder: Path, stack: ExitStack) -> None:
    ports = [free_port(), free_port()]
    engines = [f"http://127.0.0.1:{port}" for port in ports]
    env = ON_LOOPBACK | ON_CPU | {"OMP_NUM_THREADS": "1", "VLLM_NO_USAGE_STATS": "1"}
    for port in ports:
        flags = (
            f"--host 127.0.0.1 --port {port} --max-model-len 6144 --dtype float32 --enforce-eager "
            f"--block-size {BLOCK_TOKENS} --num-gpu-blocks-override {KV_BLOCKS}"
        )
        log = folder / f"vllm-{port}.log"
        stack.enter_context(running(vllm, "serve", MODEL, *flags.split(), log=log, **env))
    async with aiohttp.ClientSession() as http:
        await asyncio.gather(*(until_up(http, url) for url in engines))
        print("| gateway | turns | prompt tokens cached | median TTFT |\n|---|---|---|---|")
        for gateway in (laneway, smg):
            port, name = free_port(), gateway.__name__
            url, system = (
                f"http://127.0.0.1:{port}",
                random.Random(name).choices(WORDS, k=SYSTEM_WORDS),
            )
            with running(*gateway(port, engines, folder), log=folder / f"{name}.log"):
                await until_up(http, url)
                before, until = await counters(http, engines), time.monotonic() + seconds
                turns = await asyncio.gather(
                    *(converse(http, url, " ".join(system), n, until) for n in range(CONVERSATIONS))
                )
                after = await counters(http, engines)
            times = [each for own in turns for each in own]
            share = (after[1] - before[1]) / (after[0] - before[0])
            print(f"| {name} | {len(times)} | {share:.1%} | {statistics.median(times):.2f} s |")
    report_errors((folder / "laneway.log").read_text())


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as engines_running:
        duration_s = float(sys.argv[2]) if len(sys.argv) > 2 else 120
        asyncio.run(main(sys.argv[1], duration_s, Path(scratch), engines_running))
