"""Two replicas around a Redis, before emulated engines. Usage: python -m benchmarks.replicas

It measures how closely they keep one quota, and what a fleet of 1,000 backends costs each of them.
The peer is the same gateway with 16 backends.
"""

import asyncio
import contextlib
import itertools
import os
import resource
import statistics
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from pathlib import Path

import aiohttp
import msgspec
import psutil
import uvloop
from redis.asyncio import Redis

from benchmarks.speed.clients import HttpClient, Tally, messages
from laneway.cluster.member import Member
from laneway.cluster.update import ReplicaUpdate
from laneway.config.classes import DEFAULT_CLASSES
from laneway.core.attempt import AttemptOutcome
from laneway.core.latency_class import LatencyClass
from laneway.core.settings import BackendSettings
from laneway.scheduling.scheduler import Scheduler
from laneway.scheduling.state.backend import Listing
from laneway.scheduling.state.eligible import Eligible
from laneway.scheduling.state.queued import QueuedRequest
from laneway.serving.tenant_budgets import TenantBudgets
from tests.support.process import serving, started
from tests.support.redis import Store
from tests.support.rig import Rig

QUOTA_A_MINUTE = 1200
FIRST_PORT = 21_000
REPLY_TOKENS, TOKENS_PER_S, REQUESTS_PER_S = 250, 40, 20
SECONDS = 20

decode = msgspec.msgpack.Decoder(ReplicaUpdate).decode
SCRAPES = 9


@contextlib.contextmanager
def replicas(backends: int, **keys: object) -> Iterator[tuple[Store, list]]:
    ports = range(FIRST_PORT, FIRST_PORT + backends)
    entries = [{"name": f"e{p}", "adapter": "vllm", "url": f"127.0.0.1:{p}"} for p in ports]
    with contextlib.ExitStack() as stack:
        store, pair = stack.enter_context(Store()), []
        stack.enter_context(started(sys.executable, "-m", "benchmarks.speed.engine", *ports))
        for _ in range(2):
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            running = serving(folder, *entries, coordination=store.url, ready_s=90, **keys)
            process, listen = stack.enter_context(running)
            pair.append((psutil.Process(process.pid), listen))
        time.sleep(15 + backends / 25)  # Until every backend is up and warm.
        yield store, pair


async def share_of_quota(pair: list) -> float:
    """Eight callers on each replica ask without pause. The allowance is full at the start."""

    async def greedy(rig: Rig) -> int:
        served = 0
        while time.monotonic() < began + SECONDS:
            served += not (await rig.ask("http", key="t")).error
            await asyncio.sleep(0.01)
        return served

    async with aiohttp.ClientSession() as session:
        rigs, began = [Rig.at(listen, session) for _, listen in pair], time.monotonic()
        served = sum(await asyncio.gather(*map(greedy, rigs * 8)))
        for rig in rigs:
            await rig.close()
    return served / (QUOTA_A_MINUTE * (1 + SECONDS / 60))


async def cpu_shares(pair: list) -> list[float]:
    before = [sum(process.cpu_times()[:2]) for process, _ in pair]
    await asyncio.sleep(SECONDS)
    return [(sum(p.cpu_times()[:2]) - b) / SECONDS for (p, _), b in zip(pair, before, strict=True)]


def hearing() -> tuple[float, float, float]:
    """Shares told for each request, their bytes, and the microseconds to enter one.

    It runs on a virtual clock. Each stream has a backend to itself, so no two are told as one.
    """
    backends = [BackendSettings(name=f"e{n}", adapter="vllm") for n in range(1000)]
    target = LatencyClass.model_validate(DEFAULT_CLASSES["interactive"])
    scheduler, other = Scheduler(), Scheduler()
    for each, backend in itertools.product((scheduler, other), backends):
        each.configure(backend)
        each.deploy(backend.name, {"m": Listing()})
    speaker, listener = (
        Member(each, TenantBudgets(), 1, lambda *_: None) for each in (scheduler, other)
    )
    listener.joined(0.0)
    speaker.receive(listener.next_update(0.0, 0.0), 0.0, 0.0)
    speaker.next_update(0.0, 0.0)
    unused, leases, shares, size, spent_s = [b.name for b in backends], [], 0, 0, 0.0
    for step in itertools.count():
        now = step / TOKENS_PER_S
        for lease in list(leases):
            lease.arrivals.append(now)
            if len(lease.arrivals) == 1:
                scheduler.first_token(lease, now)
            elif len(lease.arrivals) == REPLY_TOKENS:
                scheduler.release(lease, AttemptOutcome.FINISHED, now)
                leases.remove(lease)
        if unused:
            scheduler.set_health(name := unused.pop(), "")
            queued = QueuedRequest(
                class_name="",
                latency_class=target,
                eligible=Eligible((scheduler.backends[name].deployments["m"],)),
                arrived_at=now,
                prompt_bytes=2000,
            )
            scheduler.submit(queued, now)
            scheduler.demand.own.clear()  # Real requests share a few sets of backends.
            leases += scheduler.decide(now)
        if update := speaker.next_update(now, now):
            data, began = msgspec.msgpack.encode(update), time.process_time()
            listener.receive(decode(data), now, now)
            spent_s += time.process_time() - began
            shares, size = shares + len(update.shares), size + len(data)
        if not leases:
            break
    return shares / len(backends), size / shares, spent_s / shares * 1e6


async def costs(store: Store, pair: list) -> dict[str, float]:
    """All the chat enters the first replica, so the second does nothing but hear of it."""
    (process, listen), heard = pair[0], []
    client = HttpClient(int(listen["http"].partition(":")[2]))

    async def chat() -> None:
        async with asyncio.TaskGroup() as calls:
            while True:
                order = messages(REPLY_TOKENS, TOKENS_PER_S, 500)
                calls.create_task(client.call(Tally(), order, "interactive"))
                await asyncio.sleep(1 / REQUESTS_PER_S)

    async def listen_in() -> None:
        async with Redis.from_url(store.url) as redis, redis.pubsub() as channel:
            await channel.psubscribe("*")
            async for message in channel.listen():
                heard.append(message)

    def scrape() -> None:
        urllib.request.urlopen(f"http://{listen['admin']}/metrics").read()

    async def scrape_during_a_stream() -> tuple[float, float]:
        """Returns how long the scrape took, and the longest gap between tokens 5 ms apart."""
        call = client.call(tally := Tally(), messages(200, 200, 0), "interactive")
        stream = asyncio.create_task(call)
        await asyncio.sleep(0.2)
        began = time.monotonic()
        await asyncio.to_thread(scrape)
        scrape_s = time.monotonic() - began
        await stream
        return scrape_s, tally.longest_gap_s

    await asyncio.to_thread(scrape)  # The first makes the series.
    idle, chatting = await cpu_shares(pair), asyncio.create_task(chat())
    await asyncio.sleep(REPLY_TOKENS / TOKENS_PER_S + 2)
    listening, busy = asyncio.create_task(listen_in()), await cpu_shares(pair)
    for task in (chatting, listening):
        task.cancel()
    await asyncio.wait([chatting, listening])
    scrapes_s, gaps_s = zip(*[await scrape_during_a_stream() for _ in range(SCRAPES)], strict=True)
    return {
        "memory, MB": process.memory_info().rss / 1e6,
        "CPU when idle, %": 100 * idle[0],
        "CPU for a whole request, ms": (busy[0] - idle[0]) / REQUESTS_PER_S * 1e3,
        "a scrape, ms": statistics.median(scrapes_s) * 1e3,
        "a stream's longest gap meanwhile, ms": statistics.median(gaps_s) * 1e3,
        "the same, in the worst scrape, ms": max(gaps_s) * 1e3,
        "CPU of the replica that only listens, %": 100 * busy[1],
        "messages a second": len(heard) / SECONDS,
    }


def main() -> None:
    resource.setrlimit(resource.RLIMIT_NOFILE, [resource.getrlimit(resource.RLIMIT_NOFILE)[1]] * 2)
    os.environ["BENCHMARK_KEY"], limits = "t", {"requests_per_minute": QUOTA_A_MINUTE}
    tenant = {"name": "t", "api_key_env": "BENCHMARK_KEY", "limits": limits}
    for has_store in (True, False):
        with replicas(4, tenants=[tenant]) as (store, pair):
            if not has_store:
                store.kill()
            share = uvloop.run(share_of_quota(pair))
        print(f"Served {'with' if has_store else 'without'} the store: {share:.1%} of the quota")
    shares, size, share_us = hearing()
    print(f"A request is {shares:.1f} shares of {size:.0f} bytes, each heard in {share_us:.1f} us")
    figures = []
    for backends in (16, 1000):
        with replicas(backends) as (store, pair):
            figures.append(uvloop.run(costs(store, pair)))
    print("| | 16 backends | 1,000 backends |\n|---|---|---|")
    for name, peer in figures[0].items():
        print(
            f"| {name} | {peer:,.1f} | {figures[1][name]:,.1f} ({figures[1][name] / peer:.1f}x) |"
        )


if __name__ == "__main__":
    main()
