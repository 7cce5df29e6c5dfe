"""Counts a prompt's tokens: by an engine's tokenizer where there is one, or else by estimate."""

import asyncio

from msgspec.structs import replace

from laneway.core.request import Request
from laneway.fleet.registry import Fleet
from laneway.scheduling.ticket import Ticket

# Engines tokenize on the core that also streams their replies, so further counts are estimated.
MAX_AT_ENGINES = 32
TIMEOUT_S = 5.0


class TokenCounter:
    def __init__(self) -> None:
        self._at_engines = 0

    async def count(self, request: Request, ticket: Ticket, fleet: Fleet) -> int:
        owned = [d for d in ticket.lane.deployments if "owned" in d.tags]
        up = [each for each in owned if not each.backend.down_reason]
        if not up or not request.messages or self._at_engines >= MAX_AT_ENGINES:
            return ticket.lane.deployments[0].tokens.in_prompt(ticket.prompt_bytes)
        engine = min(up, key=lambda each: each.backend.occupancy.sequences)
        self._at_engines += 1
        try:
            async with asyncio.timeout(TIMEOUT_S):
                backend = fleet.backends[engine.backend.name]
                counted = await backend.count_tokens(replace(request, model=engine.own_name))
        except TimeoutError:
            counted = None
        finally:
            self._at_engines -= 1
        return counted or engine.tokens.in_prompt(ticket.prompt_bytes)
