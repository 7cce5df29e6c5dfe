"""Has an engine tokenize a prompt, or else estimates how many tokens it has."""

import asyncio

from msgspec.structs import replace

from laneway.core.errors import GatewayError, GatewayFull, Unavailable, Unsupported
from laneway.core.events import Tokens
from laneway.core.request import Request
from laneway.core.shares import FairShares
from laneway.fleet.registry import Fleet
from laneway.scheduling.state.queued import QueuedRequest

# Engines tokenize on the core that also streams their replies.
MAX_AT_ENGINES = 256
TIMEOUT_S = 10.0


class Tokenizing:
    def __init__(self) -> None:
        self._at_engines = FairShares(MAX_AT_ENGINES)

    async def tokenize(self, request: Request, queued: QueuedRequest, fleet: Fleet) -> Tokens:
        owned = [each for each in queued.eligible.deployments if "owned" in each.tags]
        sound = [each for each in owned if fleet.backends[each.backend.name].is_sound]
        if owned and not sound:
            raise Unavailable("no engine of the model is up", retry_after_s=2)
        if not self._at_engines.take(queued.tenant, 1):
            raise GatewayFull("too many prompts are being tokenized", retry_after_s=1)
        sound.sort(key=lambda each: -each.backend.sequences)
        # The least busy of each kind, since only some kinds have a tokenizer.
        kinds = {each.backend.settings.adapter: each for each in sound}
        try:
            async with asyncio.timeout(TIMEOUT_S):
                for engine in kinds.values():
                    backend = fleet.backends[engine.backend.name]
                    if tokens := await backend.tokenize(replace(request, model=engine.own_name)):
                        return tokens
        except TimeoutError:
            raise Unavailable("the engine took too long to tokenize", retry_after_s=2) from None
        finally:
            self._at_engines.add(queued.tenant, -1)
        raise Unsupported("no backend that serves the model has a tokenizer", field="model")

    async def count(self, request: Request, queued: QueuedRequest, fleet: Fleet) -> Tokens:
        """Tokenizes if it can. Otherwise the count is an estimate, and there are no ids."""
        try:
            return await self.tokenize(request, queued, fleet)
        except GatewayError:
            counts = queued.eligible.deployments[0].tokens
            return Tokens(counts.in_prompt(queued.prompt_bytes, queued.media))
