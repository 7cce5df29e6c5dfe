"""Has an engine tokenize a prompt, or else estimates how many tokens it has."""

import asyncio

from msgspec.structs import replace

from laneway.core.errors import GatewayError, GatewayFull, Unavailable, Unsupported
from laneway.core.events import Tokens
from laneway.core.request import Request
from laneway.core.shares import FairShares
from laneway.fleet.registry import Fleet
from laneway.scheduling.ticket import Ticket

# Engines tokenize on the core that also streams their replies.
MAX_AT_ENGINES = 256
TIMEOUT_S = 10.0


class Tokenizing:
    def __init__(self) -> None:
        self._at_engines = FairShares(MAX_AT_ENGINES)

    async def tokenize(self, request: Request, ticket: Ticket, fleet: Fleet) -> Tokens:
        owned = [each for each in ticket.lane.deployments if "owned" in each.tags]
        sound = [each for each in owned if fleet.backends[each.backend.name].is_sound]
        if owned and not sound:
            raise Unavailable("no engine of the model is up", retry_after_s=2)
        if not self._at_engines.fits(ticket.tenant, 1):
            raise GatewayFull("too many prompts are being tokenized", retry_after_s=1)
        tokens = None
        if engine := min(sound, key=lambda each: each.backend.occupancy.sequences, default=None):
            self._at_engines.add(ticket.tenant, 1)
            try:
                async with asyncio.timeout(TIMEOUT_S):
                    backend = fleet.backends[engine.backend.name]
                    tokens = await backend.tokenize(replace(request, model=engine.own_name))
            except TimeoutError:
                raise Unavailable(
                    "the engine did not tokenize it in time", retry_after_s=2
                ) from None
            finally:
                self._at_engines.add(ticket.tenant, -1)
        if not tokens:
            raise Unsupported("no backend of the model has a tokenizer to offer", field="model")
        return tokens

    async def count(self, request: Request, ticket: Ticket, fleet: Fleet) -> Tokens:
        """Tokenizes if it can. Otherwise the count is an estimate, and there are no ids."""
        try:
            return await self.tokenize(request, ticket, fleet)
        except GatewayError:
            return Tokens(ticket.lane.deployments[0].tokens.in_prompt(ticket.prompt_bytes))
