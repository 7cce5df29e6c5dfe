"""Plays the simulator's coding agents in real time."""

import asyncio
from collections import defaultdict
from collections.abc import Awaitable, Callable
from dataclasses import replace

from laneway.tools.fleet_demo.prompts import Conversation
from laneway.tools.simulation.traffic import AGENTS_A_CHAT_PER_S, Arrival, coding_agents

Send = Callable[[Arrival, list[dict[str, str]]], Awaitable[object]]


async def run_agents(count: int, seconds: float, seed: int, send: Send) -> None:
    """Has each agent send a turn, wait for the whole reply, run a tool, and send the next."""
    sessions: defaultdict[int, list[Arrival]] = defaultdict(list)
    for turn in coding_agents(count / AGENTS_A_CHAT_PER_S, seconds, seed):
        sessions[turn.session].append(replace(turn, latency_class="agent"))
    async with asyncio.TaskGroup() as group:
        for turns in sessions.values():
            group.create_task(_converse(turns, send))


async def _converse(turns: list[Arrival], send: Send) -> None:
    conversation = Conversation()
    for turn in turns:
        await asyncio.sleep(turn.at if turn.pause_s is None else turn.pause_s)
        await send(turn, conversation.messages_for(turn))
