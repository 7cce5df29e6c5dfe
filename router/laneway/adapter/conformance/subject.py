"""Calls an adapter as the gateway would, and holds every reply to the rules that all must keep."""

import asyncio
import copy
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from laneway.adapter.interface import Adapter, Receiver
from laneway.core.choices import whole_choices
from laneway.core.events import Delta, Finish, RateLimit
from laneway.core.request import Request, build_embedding_request, build_request
from laneway.core.settings import BackendSettings

QUESTION = "Count from one to ten in words"


def require(condition: object, complaint: str) -> None:
    """Unlike `assert`, it holds under `python -O`."""
    if not condition:
        raise AssertionError(complaint)


class Witness(Receiver):
    """A `Receiver` that keeps its complaints for later, since an adapter might swallow them."""

    def __init__(self) -> None:
        self.received: list[Delta] = []
        self.began = asyncio.Event()
        self._complaints: set[str] = set()
        self._thread = threading.get_ident()

    def deltas(self, deltas: Sequence[Delta], /) -> None:
        if threading.get_ident() != self._thread:
            self._complaints.add("it called the receiver off the event loop")
        if not deltas or not all(
            d.text or d.reasoning or d.tool_calls or d.logprobs or (d.extras and d.extras.message)
            for d in deltas
        ):
            self._complaints.add("it sent an empty delta, which would pass for a first token")
        self.received += deltas
        self.began.set()

    def rate_limits(self, limits: Sequence[RateLimit], /) -> None:
        if not all(each.window_s > 0 and 0 <= each.remaining <= each.limit for each in limits):
            self._complaints.add("it reported an impossible rate limit")

    async def close(self) -> None:
        count = len(self.received)
        await asyncio.sleep(0.02)
        require(len(self.received) == count, "it sent deltas after the call had ended")
        require(not self._complaints, "; ".join(sorted(self._complaints)))


@dataclass
class Subject:
    adapter: Adapter
    settings: BackendSettings
    model: str
    chat: bool

    def honours(self, *features: str) -> bool:
        """`chat` stands for generating at all."""
        if "chat" in features and not self.chat:
            return False
        asked = frozenset(features) - {"chat"}
        missing = self.adapter.capabilities(self.model).missing(asked)
        return missing.issubset(self.settings.supports) and asked.isdisjoint(self.settings.lacks)

    def request(
        self,
        max_tokens: int = 256,
        prompt: str | None = None,
        reply_so_far: str = "",
        **parameters: Any,
    ) -> Request:
        """Greedy if it can be, so that one reply tells what the next will be."""
        if self.honours("temperature"):
            parameters.setdefault("temperature", 0)
        messages = None if prompt else [{"role": "user", "content": QUESTION}]
        request = build_request(self.model, messages, prompt, max_tokens, parameters)
        if not reply_so_far:
            return request
        return replace(request, reply_so_far=reply_so_far, features=request.features | {"continue"})

    async def generate(self, **fields: Any) -> tuple[list[Delta], Finish]:
        """Returns each whole choice."""
        request, witness = self.request(**fields), Witness()
        original, count = copy.deepcopy(request), request.choice_count
        finish = await self.adapter.generate(request, witness)
        await witness.close()
        require(request == original, "it changed the request, which a retry sends elsewhere")
        require(isinstance(finish, Finish), "generate must return a Finish")
        require(
            len(finish.reasons) == count and all(finish.reasons),
            "each choice needs a finish reason",
        )
        require(all(0 <= d.index < count for d in witness.received), "it sent an unasked choice")
        return whole_choices(witness.received, count), finish

    async def choice(self, **fields: Any) -> Delta:
        return (await self.generate(**fields))[0][0]

    async def embed(self, inputs: Sequence[Any], **parameters: Any) -> Sequence[bytes]:
        witness = Witness()
        request = build_embedding_request(self.model, inputs, parameters)
        vectors = (await self.adapter.embed(request, witness)).vectors
        await witness.close()
        require(not witness.received, "embed must send no deltas")
        require(len(vectors) == len(inputs), "each input needs one vector")
        require(
            all(v and len(v) % 4 == 0 and len(v) == len(vectors[0]) for v in vectors),
            "vectors must be 32-bit floats, all of one length",
        )
        return vectors
