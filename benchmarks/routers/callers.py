"""Sends a scenario's seeded traffic over HTTP, and notes what comes back."""

import asyncio
import contextlib
from collections.abc import Iterator
from time import monotonic
from typing import Any

import aiohttp
import msgspec

from benchmarks.routers.scenarios import MODEL, Scenario
from benchmarks.routers.score import Call
from laneway.cli.fleet_demo.agents import run_agents
from laneway.cli.fleet_demo.prompts import TOKEN, write_prompt
from laneway.simulation.traffic import Arrival, bulk_work, bursty_chat

BULK_RAMP_S = 4.0
RETRY_AFTER_S = 1.0


class Callers:
    def __init__(self, http: aiohttp.ClientSession, stream_url: str, bulk_url: str) -> None:
        self.calls: list[Call] = []
        self._http, self._stream_url, self._bulk_url = http, stream_url, bulk_url

    async def until_answered(self) -> None:
        for streaming in (True, False):
            while (await self._ask(Arrival(0, 8, 1, streaming=streaming))).outcome != "whole":
                await asyncio.sleep(0.2)

    async def run(self, scenario: Scenario, seconds: float, seed: int) -> None:
        """Sends traffic until cancelled. Chats come on time however slow the replies are."""
        bulk, began_at = bulk_work(seed), monotonic()
        chats = bursty_chat(scenario.chats_per_s, seconds, seed) if scenario.chats_per_s else []
        async with asyncio.TaskGroup() as group:
            group.create_task(run_agents(scenario.agents, seconds, seed, self._send))
            for number in range(scenario.bulk_calls):
                group.create_task(self._flood(bulk, BULK_RAMP_S * number / scenario.bulk_calls))
            for chat in chats:
                await asyncio.sleep(began_at + chat.at - monotonic())
                group.create_task(self._ask(chat))

    async def _flood(self, bulk: Iterator[Arrival], after_s: float) -> None:
        await asyncio.sleep(after_s)
        for arrival in bulk:
            if (await self._ask(arrival)).outcome == "failed":
                await asyncio.sleep(RETRY_AFTER_S)

    async def _ask(self, arrival: Arrival) -> Call:
        return await self._send(arrival, [{"role": "user", "content": write_prompt(arrival)}])

    async def _send(self, arrival: Arrival, messages: list[dict[str, str]]) -> Call:
        self.calls.append(call := Call(arrival, monotonic()))
        try:
            with contextlib.suppress(aiohttp.ClientError):
                await self._exchange(call, messages)
            call.outcome = "whole" if len(call.token_times) == arrival.reply_tokens else "failed"
        finally:
            call.ended_at = monotonic()
        return call

    async def _exchange(self, call: Call, messages: list[dict[str, str]]) -> None:
        streaming = call.arrival.streaming
        body = {"model": MODEL, "messages": messages, "stream": streaming}
        if streaming:
            body["stream_options"] = {"include_usage": True}
        async with self._http.post(
            f"{self._stream_url if streaming else self._bulk_url}/v1/chat/completions",
            data=msgspec.json.encode(body),
            headers=_headers(call.arrival),
            raise_for_status=True,
        ) as reply:
            if not streaming:
                _note(call, await reply.json(), "message")
                return
            async for line in reply.content:
                if line.startswith(b"data: {"):
                    _note(call, msgspec.json.decode(line.removeprefix(b"data: ")), "delta")


def _headers(arrival: Arrival) -> dict[str, str]:
    """Every gateway gets the same headers, and reads those that it knows."""
    headers = {"content-type": "application/json"}
    if arrival.latency_class:
        headers["x-laneway-class"] = arrival.latency_class
    if arrival.session:
        headers |= dict.fromkeys(("x-session-id", "x-smg-routing-key"), str(arrival.session))
    return headers


def _note(call: Call, chunk: dict[str, Any], part: str) -> None:
    for choice in chunk.get("choices", ()):
        call.token_times += [monotonic()] * (choice[part].get("content") or "").count(TOKEN)
    if details := (chunk.get("usage") or {}).get("prompt_tokens_details"):
        call.cached_tokens = details["cached_tokens"]
