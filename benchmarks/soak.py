"""Random faults and cancellations for a long time. Usage: python -m benchmarks.soak [SECONDS]

A real gateway process serves both servers in front of three scripted backends, which drop, fail,
stall and crash. Every reply that ends without an error must be exact, and at the end every count
must be zero. Each outage is printed, and each error with its code and cause. Memory is shown as a
ratio to what it was after the first fifth.
"""

import asyncio
import contextlib
import random
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import aiohttp
import psutil
import uvloop

from laneway.fleet.breaker import CANARY_TIMEOUT_S
from tests.support.backend import DROP, HANG, FakeBackend, delta, ending, failure
from tests.support.process import serving
from tests.support.rig import Rig
from tests.support.rig import until as wait_until

CALLERS = 40
WORDS = 30
WHOLE = "".join(f" w{n}" for n in range(WORDS))

dice = random.Random(0)


def report(event: str) -> None:
    print(time.strftime("%H:%M:%S"), event, flush=True)


def answer(body: dict) -> object:
    last = body["messages"][-1]
    begun = len(last["content"].split()) if last["role"] == "assistant" else 0
    steps = [step for n in range(begun, WORDS) for step in (0.01, delta(content=f" w{n}"))]
    fault = dice.random()
    if fault < 0.01:
        return failure(dice.choice([429, 500, 503]))
    if fault < 0.04:
        return [*steps[: dice.randint(0, len(steps))], DROP if fault < 0.035 else HANG]
    return [*steps, *ending(completion=WORDS - begun)]


async def wreck(backends: list[FakeBackend], until: float) -> None:
    """Takes one backend out at a time. Each is brought back, the last one too."""
    while time.monotonic() + (calm_s := dice.uniform(3, 10)) < until:
        await asyncio.sleep(calm_s)
        backend = backends[number := dice.randrange(len(backends))]
        backend.seen.clear()
        if dice.random() < 0.5:
            report(f"b{number} crashes")
            backend.stop()
            await asyncio.sleep(dice.uniform(0.1, 5))
            await backend.start(backend.port)
        else:
            report(f"b{number} hangs")
            canary, backend.canary, backend.default = backend.canary, [HANG], [HANG]
            await asyncio.sleep(dice.uniform(1, 5))
            backend.canary, backend.default = canary, answer
        report(f"b{number} is back")


async def call(rig: Rig, until: float, endings: Counter[str]) -> None:
    while time.monotonic() < until:
        # From a fixed pool, so that the bounded index of prefixes is full early and hides no leak.
        who, stream = dice.randrange(1000), dice.random() < 0.7
        fields = {
            "latency_class": dice.choice(["interactive", "standard", "batch"]),
            "user": str(who),
            "messages": [{"role": "user", "content": f"{who} " * (1 + who // 3)}],
        }
        try:
            async with asyncio.timeout(dice.uniform(0, 0.4) if dice.random() < 0.2 else 120):
                result = await rig.ask(dice.choice(["grpc", "http"]), stream, **fields)
        except TimeoutError:
            endings["cancelled"] += 1
        else:
            exact = WHOLE.startswith(result.text) if result.error else result.text == WHOLE
            kind = "stream" if stream else "unary"
            endings["WRONG" if not exact else "error" if result.error else "whole"] += 1
            if result.error:
                report(f"{fields['latency_class']} {kind} call: {result.error}: {result.message}")
            await asyncio.sleep(0.5 * bool(result.error))


async def main(seconds: float, folder: Path) -> None:
    backends = [await FakeBackend().start() for _ in range(3)]
    for backend in backends:
        backend.default = answer
    entries = [{"name": f"b{n}", "adapter": "vllm", "url": b.url} for n, b in enumerate(backends)]
    started = serving(
        folder, *entries, failover={"stall_timeout": "2s", "first_token_timeout": "4s"}
    )
    process, listen = await asyncio.to_thread(started.__enter__)
    gateway, endings, sizes = psutil.Process(process.pid), Counter[str](), []
    try:
        async with aiohttp.ClientSession() as session:
            rig, until = Rig(SimpleNamespace(addresses=listen), session), time.monotonic() + seconds
            wrecker = asyncio.create_task(wreck(backends, until))
            callers = asyncio.gather(*(call(rig, until, endings) for _ in range(CALLERS)))
            for _ in range(5):
                await asyncio.sleep(seconds / 5)
                sizes.append(gateway.memory_info().rss)
            await callers
            await wrecker
            await rig.until_idle()
            with contextlib.suppress(TimeoutError):  # A canary that a hang has lost stays open.
                await wait_until(
                    lambda: not any(b.open_replies for b in backends), CANARY_TIMEOUT_S + 5
                )
            counted, upstream = (
                await rig.metric("requests_total"),
                sum(b.open_replies for b in backends),
            )
            await rig.close()
    finally:
        await asyncio.to_thread(started.__exit__, None, None, None)
    log = (folder / "log").read_text()
    print(f"{endings.total():,} calls: {dict(endings)}; the gateway counted {counted:,.0f}")
    print(
        f"retried or continued: {log.count('retrying'):,}; crashes logged: {log.count('exception')}"
    )
    print(f"at the end: 0 running, 0 queued, {upstream} open upstream")
    print("memory by fifths:", ", ".join(f"{s >> 20} MB ({s / sizes[0]:.2f}x)" for s in sizes))
    if endings["WRONG"] or upstream or "exception" in log:
        raise SystemExit("failed")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        uvloop.run(main(float(sys.argv[1]) if len(sys.argv) > 1 else 600, Path(scratch)))
