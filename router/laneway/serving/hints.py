"""Fits to each attempt the parts of an agent's request that no backend is bound to honour.

An agent asks every model for a `reasoning_effort` and for far more `max_tokens` than it will use.
"""

import math

from msgspec.structs import replace

from laneway.core.errors import ContextTooLong, GatewayError, InvalidRequest, Overloaded
from laneway.core.request import Request
from laneway.scheduling.deployment import Deployment
from laneway.scheduling.ticket import Lease
from laneway.scheduling.tuning import ASSUMED_MAX_TOKENS

_EFFORT, _LIMIT = "reasoning_effort", "max_tokens"


class Hints:
    """The hints of one request: an effort that is not among its features, and a `max_tokens` that
    its ticket did not reserve."""

    def __init__(self) -> None:
        self._sent: set[str] = set()
        self._refused: dict[Deployment, set[str]] = {}

    def fit(self, request: Request, lease: Lease, spare_tokens: float) -> Request:
        """Returns the request for one attempt. `spare_tokens` is the reply that budgets allow."""
        self._sent.clear()
        refused = self._refused.get(lease.deployment, ())
        if _EFFORT in request.parameters and _EFFORT not in request.features:
            if _EFFORT in refused:
                others = {k: v for k, v in request.parameters.items() if k != _EFFORT}
                request = replace(request, parameters=others)
            else:
                self._sent.add(_EFFORT)
        if not request.max_tokens or lease.ticket.max_tokens:
            return request
        limit = int(min(request.max_tokens, max(ASSUMED_MAX_TOKENS, spare_tokens)))
        context_left = (lease.deployment.context_tokens or math.inf) - lease.prompt_tokens
        if limit > context_left or _LIMIT in refused:
            return replace(request, max_tokens=None)  # The backend knows exactly what is left.
        self._sent.add(_LIMIT)
        return replace(request, max_tokens=limit)

    def withdraw(self, lease: Lease, error: GatewayError) -> bool:
        """Keeps from a deployment the hints that its refusal may be about. True if any are."""
        blamed, words = set(), f"{error.field} {error.detail}".lower()
        is_too_large = isinstance(error, Overloaded) and not error.retry_after_s
        if isinstance(error, InvalidRequest) and ("reasoning" in words or "effort" in words):
            blamed.add(_EFFORT)
        if isinstance(error, InvalidRequest) and "max_" in words:
            blamed.add(_LIMIT)
        if is_too_large or isinstance(error, ContextTooLong):
            blamed.add(_LIMIT)
        self._refused.setdefault(lease.deployment, set()).update(blamed & self._sent)
        return bool(blamed & self._sent)
