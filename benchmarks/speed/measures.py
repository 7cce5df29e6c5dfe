"""Each measure takes a running gateway, and returns its figures by name."""

import asyncio
import contextlib
import random
import resource
import statistics
from collections.abc import AsyncIterator, Awaitable, Callable
from time import monotonic

from benchmarks.speed.agents import agent_turn
from benchmarks.speed.clients import Client, HttpClient, Tally, messages
from benchmarks.speed.gateways import Stand
from benchmarks.speed.overload import overload
from laneway.serving.permits import CALLS_DESCRIPTOR_SHARE

Figures = dict[str, float]
Measure = Callable[[Stand], Awaitable[Figures]]

ENDLESS = 10**9
WARM_UP_S = 9  # Laneway takes 8 s to trust a backend that has just come up.


async def ask(client: Client, prompt_tokens: int = 64, latency_class: str = "interactive") -> Tally:
    await client.call(tally := Tally(), messages(1, 1, prompt_tokens), latency_class)
    return tally


async def warm_up(stand: Stand) -> None:
    until = monotonic() + WARM_UP_S
    while monotonic() < until:
        await asyncio.gather(*(ask(stand.client) for _ in range(8)), asyncio.sleep(0.1))


async def added_ms(stand: Stand, pairs: int, gap_s: float = 0, prompt_tokens: int = 64) -> list:
    """Each is a call through the gateway, less the next one straight to an engine."""
    added = []
    for _ in range(pairs):
        through = await ask(stand.client, prompt_tokens)
        if not through.tokens:
            raise SystemExit("the gateway refused a call")
        added.append((through.ttft_s - (await ask(stand.direct, prompt_tokens)).ttft_s) * 1e3)
        await asyncio.sleep(gap_s * random.uniform(0, 2))
    return added


def p99(values: list[float]) -> float:
    return statistics.quantiles(values, n=100, method="inclusive")[98]


@contextlib.asynccontextmanager
async def streams(client: Client, count: int, rate: float) -> AsyncIterator[list[Tally]]:
    """All are open before any flows, since a saturated gateway may refuse new ones."""
    tallies, calls = [Tally() for _ in range(count)], []
    flow_at = monotonic() + 3 + count / 400

    async def begin(some: list[Tally]) -> None:
        for tally in some:
            order = messages(ENDLESS, rate, 64, flow_at + random.random() / rate)
            calls.append(asyncio.create_task(client.call(tally, order, "interactive")))
            calls[-1].add_done_callback(lambda _, begun=tally.begun: begun.set())
            await tally.begun.wait()

    try:
        async with asyncio.timeout(60):
            await asyncio.gather(*(begin(tallies[n::16]) for n in range(16)))
        await asyncio.sleep(flow_at + 1 - monotonic())
        yield tallies
        if ended := sum(call.done() for call in calls):
            raise SystemExit(f"{ended} of {count} streams were refused or cut")
    finally:
        for call in calls:
            call.cancel()
        await asyncio.wait(calls)
        await asyncio.sleep(1 + count / 4000)


async def flow(stand: Stand, count: int, rate: float) -> tuple[float, float]:
    """Tokens delivered a second, and the gateway's CPU microseconds for each."""
    async with streams(stand.client, count, rate) as tallies:
        before = monotonic(), stand.cpu_s(), sum(tally.tokens for tally in tallies)
        await asyncio.sleep(5)
        tokens = sum(tally.tokens for tally in tallies) - before[2]
        seconds, cpu_s = monotonic() - before[0], stand.cpu_s() - before[1]
        return tokens / seconds, cpu_s / max(1, tokens) * 1e6


async def idle(stand: Stand) -> Figures:
    await asyncio.sleep(2)
    return {"start-up, s": stand.start_up_s, "idle memory, MB": stand.rss_bytes() / 1e6}


async def cost(stand: Stand) -> Figures:
    await warm_up(stand)
    before = stand.cpu_s()
    added = await added_ms(stand, 2000)
    return {
        "added to TTFT, median, ms": statistics.median(added),
        "added to TTFT, p99, ms": p99(added),
        "CPU a request, us": (stand.cpu_s() - before) / len(added) * 1e6,
        "CPU a token, 64 streams of 100/s, us": (await flow(stand, 64, 100))[1],
    }


def offering(tokens_per_s: int) -> Measure:
    async def measure(stand: Stand) -> Figures:
        await warm_up(stand)
        delivered, cpu_us = await flow(stand, 500, tokens_per_s / 500)
        return {
            f"{tokens_per_s:,} tokens/s offered: delivered": delivered,
            f"{tokens_per_s:,} tokens/s offered: CPU a token, us": cpu_us,
        }

    return measure


async def crowd(stand: Stand) -> Figures:
    """Laneway's limit on open calls follows that on open files, which may lower the count."""
    await warm_up(stand)
    descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    most = min(10_000, int(descriptors * CALLS_DESCRIPTOR_SHARE) - 200)
    figures, empty = {}, stand.rss_bytes()
    for count in (1000, most):
        async with streams(stand.client, count, 0.5):
            added = await added_ms(stand, 1000, gap_s=0.01)
            figures[f"{count:,} streams: KB each"] = (stand.rss_bytes() - empty) / count / 1e3
            figures[f"{count:,} streams: added to TTFT, p99, ms"] = p99(added)
    return figures


async def prompts(stand: Stand) -> Figures:
    """The bystander gets a token every 2 ms, so that is its gap when nothing holds it up."""
    await warm_up(stand)
    figures = {}
    async with streams(stand.client, 1, 500) as (bystander,):
        for size in (1000, 100_000, 1_000_000):
            added, gaps = [], []
            for _ in range(15):
                conversation, through, direct = messages(1, 1, size), Tally(), Tally()
                await stand.direct.call(direct, conversation, "batch")
                call = asyncio.create_task(stand.client.call(through, conversation, "interactive"))
                await asyncio.sleep(0)  # The client has now encoded it, which held up its own loop.
                bystander.longest_gap_s, bystander.last_at = 0, monotonic()
                await call
                await asyncio.sleep(0.02)
                added.append((through.ttft_s - direct.ttft_s) * 1e3)
                gaps.append(bystander.longest_gap_s * 1e3)
            figures[f"{size:,}-token prompt: added to TTFT, ms"] = statistics.median(added)
            figures[f"{size:,}-token prompt: a bystander's gap, ms"] = statistics.median(gaps)
    return figures


async def agent(stand: Stand) -> Figures:
    """Each turn repeats its conversation's last, but for a new end. gRPC is left out."""
    if not isinstance(stand.client, HttpClient):
        return {}
    await warm_up(stand)
    added = []
    for number in range(400):
        through, direct, last = Tally(), Tally(), messages(1, 1, 64)[0]["content"]
        for client, tally in ((stand.client, through), (stand.direct, direct)):
            history, tools = agent_turn(client.api, number % 8, last)
            await client.call(tally, history, "interactive", tools=tools)
        if not through.tokens:
            raise SystemExit("the gateway refused a turn")
        added.append((through.ttft_s - direct.ttft_s) * 1e3)
    return {"an agent's turn of 250 KB: added to TTFT, ms": statistics.median(added)}


async def flood(stand: Stand) -> Figures:
    """Bulk callers ask again once they are answered, or after the wait that a refusal asks for."""
    await warm_up(stand)
    ended: list[Tally] = []

    async def bulk() -> None:
        while True:
            ended.append(tally := await ask(stand.client, latency_class="batch"))
            if tally.refused:
                await asyncio.sleep(random.uniform(2, 3))

    callers = [asyncio.create_task(bulk()) for _ in range(2000)]
    await asyncio.sleep(6)
    ended.clear()
    chats, began = [], monotonic()
    while monotonic() < began + 10:
        chats.append(await ask(stand.client))
        await asyncio.sleep(0.02)
    seconds = monotonic() - began
    for caller in callers:
        caller.cancel()
    ttfts = [chat.ttft_s * 1e3 for chat in chats if chat.tokens]
    return {
        "2,000 bulk callers: answered a second": sum(t.tokens for t in ended) / seconds,
        "2,000 bulk callers: refused a second": sum(t.refused for t in ended) / seconds,
        "2,000 bulk callers: chats answered, %": 100 * len(ttfts) / len(chats),
        "2,000 bulk callers: chat TTFT, median, ms": statistics.median(ttfts),
        "2,000 bulk callers: chat TTFT, p99, ms": p99(ttfts),
    }


MEASURES: dict[str, Measure] = {
    "idle": idle,
    "cost": cost,
    "busy": offering(25_000),
    "heavy": offering(100_000),
    "saturated": offering(2_000_000),
    "crowd": crowd,
    "prompts": prompts,
    "agent": agent,
    "flood": flood,
    "overload": overload,
}
