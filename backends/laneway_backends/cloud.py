"""What Vertex and Bedrock have in common: a region, and no list of the models that it serves."""

import asyncio
import contextlib
import re
from collections.abc import Callable

import msgspec

from laneway.adapter import (
    BackendError,
    InvalidRequest,
    NoRoute,
    Overloaded,
    Request,
    Status,
    Unreachable,
)
from laneway_backends.claude.adapter import MessagesAdapter
from laneway_backends.wire.endpoint import BufferedReply
from laneway_backends.wire.failures import BadCredentials, NotAllowed, http_failure


def named_like(pattern: str, example: str) -> Callable[[str], str]:
    """Returns a check for a name that becomes part of a host name or a path."""

    def check(given: str) -> str:
        if not re.fullmatch(pattern, name := given.strip().lower(), re.ASCII):
            raise ValueError(f"expected a name such as {example}")
        return name

    return check


class CloudAdapter(MessagesAdapter):
    #: A path that costs nothing to get, and the setting that says where the backend is.
    probe_path: str
    place: str

    async def probe(self) -> Status:
        """It is up if it has credentials, answers, and does not refuse them."""
        try:
            reply = await self.endpoint.get(self.probe_path)
        except Unreachable as error:
            if "does not resolve" in error.cause:
                raise Unreachable(f"{error.cause}; check {self.place}") from None
            raise
        if reply.status >= 300:
            refusal = http_failure(reply.status, reply.headers, bytes(reply.content))
            if isinstance(refusal, BadCredentials) or not 400 <= reply.status < 500:
                raise refusal
        return Status(models={})

    async def check_models(self) -> None:
        faults = await asyncio.gather(*map(self._fault_of, self.model_names))
        unserved = [name for name, fault in zip(self.model_names, faults, strict=True) if fault]
        if unserved:
            raise BackendError(
                f"it does not serve {', '.join(unserved)} (status {max(faults)}); check "
                f"{self.place}, the model's name, and that the account may use the model there"
            )

    async def _fault_of(self, model: str) -> int:
        """Sends a model no messages, which it refuses as invalid only if it could have been used.

        Returns the status of any other refusal, or 0.
        """
        request, reply = Request(model=model, max_tokens=1), BufferedReply()
        json = msgspec.json.encode(self.body(request) | {"messages": []})
        await self.endpoint.post(self.route_of(request), json, reply)
        with contextlib.suppress(InvalidRequest, Overloaded):
            if reply.status != 200:
                error = http_failure(reply.status, {}, bytes(reply.content), self.status_overrides)
                if isinstance(error, NoRoute | NotAllowed):
                    return reply.status
                raise error
        return 0
