"""Sends a scenario's seeded traffic over HTTP, and checks and notes what comes back."""

import asyncio
import random
from collections import defaultdict
from collections.abc import Iterator
from time import monotonic

import aiohttp
import msgspec

from benchmarks.routers import language
from benchmarks.routers.scenarios import MODEL, Scenario
from benchmarks.routers.score import Call
from laneway.tools.simulation.traffic import (
    AGENTS_A_CHAT_PER_S,
    SYSTEM_TOKENS,
    Arrival,
    bulk_work,
    coding_agents,
    steady_chat,
)

BULK_RAMP_S = 4.0
RETRY_AFTER_S = 1.0

Messages = list[dict[str, str]]


def agent_turns(agents: int, seconds: float, seed: int) -> list[list[Arrival]]:
    sessions: defaultdict[int, list[Arrival]] = defaultdict(list)
    for turn in coding_agents(agents / AGENTS_A_CHAT_PER_S, seconds, seed):
        sessions[turn.session].append(turn)
    return list(sessions.values())


class Callers:
    """Every gateway gets the same headers and fields, and reads those that it knows."""

    def __init__(self, http: aiohttp.ClientSession, url: str, scenario: Scenario, seed: int):
        self.calls: list[Call] = []
        self._http, self._url, self._scenario, self._seed = http, url, scenario, seed
        self._dice = random.Random(seed)

    async def until_answered(self) -> None:
        for streaming in (True, False):
            while (await self._ask(Arrival(0, 8, 2, streaming=streaming))).outcome != "whole":
                await asyncio.sleep(0.2)

    async def run(self, seconds: float, bulk_calls: int) -> None:
        """Sends traffic until cancelled. Chats come on time however slow the replies are."""
        scenario, seed, began_at = self._scenario, self._seed, monotonic()
        chats = steady_chat(scenario.chats_per_s, seconds, seed) if scenario.chats_per_s else []
        bulk, system = bulk_work(seed), language.prose(self._dice, SYSTEM_TOKENS)
        async with asyncio.TaskGroup() as group:
            for turns in agent_turns(scenario.agents, seconds, seed):
                group.create_task(self._converse(system, turns))
            for number in range(bulk_calls):
                group.create_task(self._flood(bulk, BULK_RAMP_S * number / bulk_calls))
            for chat in chats:
                await asyncio.sleep(began_at + chat.at - monotonic())
                group.create_task(self._ask(chat))

    async def _converse(self, system: str, turns: list[Arrival]) -> None:
        """Sends a turn, waits for the whole reply, runs a tool, and sends the next turn."""
        messages, tokens = [{"role": "system", "content": system}], SYSTEM_TOKENS
        for turn in turns:
            await asyncio.sleep(turn.at if turn.pause_s is None else turn.pause_s)
            if turn.prompt_tokens <= tokens:  # The agent has compacted its history.
                messages, tokens = messages[:1], SYSTEM_TOKENS
            added = language.prompt(self._dice, turn.prompt_tokens - tokens, turn.reply_tokens)
            messages.append({"role": "user", "content": added})
            await self._send(turn, messages)
            messages.append({"role": "assistant", "content": language.reply(turn.reply_tokens)})
            tokens = turn.prompt_tokens + turn.reply_tokens

    async def _flood(self, bulk: Iterator[Arrival], after_s: float) -> None:
        await asyncio.sleep(after_s)
        for arrival in bulk:
            if (await self._ask(arrival)).outcome == "failed":
                await asyncio.sleep(RETRY_AFTER_S)

    async def _ask(self, arrival: Arrival) -> Call:
        prompt = language.prompt(self._dice, arrival.prompt_tokens, arrival.reply_tokens)
        return await self._send(arrival, [{"role": "user", "content": prompt}])

    async def _send(self, arrival: Arrival, messages: Messages) -> Call:
        self.calls.append(call := Call(arrival, monotonic()))
        try:
            await self._exchange(call, messages)
            call.end(monotonic())
        except (aiohttp.ClientError, msgspec.DecodeError, LookupError):
            call.outcome, call.ended_at = "failed", monotonic()
        except asyncio.CancelledError:
            call.cut_off(monotonic())
            raise
        return call

    async def _exchange(self, call: Call, messages: Messages) -> None:
        arrival = call.arrival
        body = {
            "model": MODEL,
            "messages": messages,
            "max_tokens": language.LONGEST_REPLY,
            "stream": arrival.streaming,
        }
        if self._scenario.fleet.policy == "priority":
            body["priority"] = int(not arrival.streaming)  # vLLM runs lower numbers first.
        headers = {
            "content-type": "application/json",
            "x-laneway-class": arrival.latency_class or "interactive",
        }
        if arrival.session:
            headers |= dict.fromkeys(("x-session-id", "x-smg-routing-key"), str(arrival.session))
        async with self._http.post(
            f"{self._url}/v1/chat/completions",
            data=msgspec.json.encode(body),
            headers=headers,
            raise_for_status=True,
        ) as reply:
            if not arrival.streaming:
                _note(call, await reply.read(), "message")
                return
            async for line in reply.content:
                if line.startswith(b"data: {"):
                    _note(call, line.removeprefix(b"data: "), "delta")


def _note(call: Call, chunk: bytes, part: str) -> None:
    for choice in msgspec.json.decode(chunk)["choices"]:
        call.receive(choice[part].get("content") or "", monotonic())
