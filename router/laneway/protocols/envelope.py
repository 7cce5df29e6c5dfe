"""The fields and headers of an HTTP request that are for the gateway, on every API."""

from operator import attrgetter
from typing import Annotated, Any

import msgspec
from msgspec.structs import replace

from laneway.core.durations import parse_duration
from laneway.core.errors import InvalidRequest
from laneway.core.parameters import GATEWAY_FIELDS
from laneway.core.request import Call, Request
from laneway.core.session_headers import session_in

MAX_ECHOED_CHARS = 512
_HINTS = ("user", "safety_identifier", "prompt_cache_key", "service_tier")
_hints_of = attrgetter(*_HINTS)

#: A name that every chunk of a stream repeats.
Echoed = Annotated[str, msgspec.Meta(max_length=MAX_ECHOED_CHARS)]


class Envelope(msgspec.Struct):
    """The fields that are for the gateway. All others are parameters for the backend."""

    model: Echoed = ""
    latency_class: str | None = None
    service_tier: str | None = None
    user: str | None = None
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None
    session_id: str | None = None
    ttft_target: str | None = None
    metadata: dict[str, str] | None = None
    agent_mode: bool | None = None

    def parameters(self, fields: dict[str, Any]) -> dict[str, Any]:
        """Returns the fields of a body that neither the gateway nor this envelope reads."""
        own = GATEWAY_FIELDS.union(self.__struct_fields__)
        return {name: value for name, value in fields.items() if name not in own}

    def call(self, request: Request, streaming: bool, headers: dict[str, str]) -> Call:
        if any(given := _hints_of(self)):
            hints = {name: value for name, value in zip(_HINTS, given, strict=True) if value}
            request = replace(request, hints=hints)
        ttft_target = headers.get("x-laneway-ttft-target", self.ttft_target)
        return Call(
            request=request,
            streaming=streaming,
            declared_class=headers.get("x-laneway-class") or self.latency_class or "",
            service_tier=self.service_tier or "",
            user=self.user or self.safety_identifier or "",
            metadata=self.metadata or {},
            session=self.session_id or session_in(headers) or self.prompt_cache_key or "",
            wanted_ttft_s=None if ttft_target is None else _wanted_ttft_s(ttft_target),
            agent_mode=bool(self.agent_mode),
            agent_task=headers.get("x-claude-code-request-class", "").lower(),
        )


def _wanted_ttft_s(given: str) -> float:
    try:
        return parse_duration(given)
    except ValueError:
        cause = "a TTFT target needs a number and a unit, as in 200ms"
        raise InvalidRequest(cause, field="ttft_target") from None
