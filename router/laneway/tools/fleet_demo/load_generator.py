"""The demo's callers, who all come through the gRPC server."""

import asyncio
import contextlib
import time
from collections.abc import Iterator
from dataclasses import replace

from laneway.client import AsyncClient, GenerateRequest, LanewayError, Message
from laneway.tools.fleet_demo.agents import run_agents
from laneway.tools.fleet_demo.prompts import write_prompt
from laneway.tools.simulation.traffic import Arrival, bulk_work, bursty_chat, steady_chat

CHATS_PER_S = 5.0
CALLS_PER_S = 1.0
AGENTS = 4
BULK_CALLS = 300
BULK_RAMP_S = 4.0
SEED = 1


class LoadGenerator:
    def __init__(self, client: AsyncClient, model: str) -> None:
        self._client = client
        self._model = model

    async def run(self, seconds: float) -> None:
        """Sends bursts of chat, plain calls, agents' turns and bulk work, until cancelled."""
        plain = (replace(a, streaming=False) for a in steady_chat(CALLS_PER_S, seconds, SEED + 9))
        trace = sorted([*bursty_chat(CHATS_PER_S, seconds, SEED), *plain], key=lambda a: a.at)
        bulk, began_at = bulk_work(SEED), time.monotonic()
        async with asyncio.TaskGroup() as group:
            group.create_task(run_agents(AGENTS, seconds, SEED, self._send))
            for number in range(BULK_CALLS):
                group.create_task(self._flood(bulk, BULK_RAMP_S * number / BULK_CALLS))
            for arrival in trace:
                await asyncio.sleep(began_at + arrival.at - time.monotonic())
                group.create_task(self._ask(arrival))

    async def _flood(self, bulk: Iterator[Arrival], after_s: float) -> None:
        await asyncio.sleep(after_s)
        for arrival in bulk:
            await self._ask(arrival)
            await asyncio.sleep(0.2)  # This keeps a refused call from being retried at once.

    async def _ask(self, arrival: Arrival) -> None:
        await self._send(arrival, [{"role": "user", "content": write_prompt(arrival)}])

    async def _send(self, arrival: Arrival, messages: list[dict[str, str]]) -> None:
        request = GenerateRequest(
            model=self._model,
            messages=[Message(role=each["role"], content=each["content"]) for each in messages],
            session_id=str(arrival.session or ""),
            latency_class=arrival.latency_class,
        )
        with contextlib.suppress(LanewayError):  # The gateway counts it, and the summary shows it.
            if arrival.streaming:
                async for _ in self._client.generate(request):
                    pass
            else:
                await self._client.generate_unary(request)
