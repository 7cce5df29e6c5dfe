"""The tiny requests by which the gateway tests a backend for itself."""

from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from laneway.adapter import Adapter, Receiver
from laneway.adapter.interface import corrected
from laneway.core.events import Delta, RateLimit
from laneway.core.request import (
    Request,
    build_embedding_request,
    build_request,
    build_rerank_request,
)
from laneway.core.settings import BackendSettings, model_settings

CANARY_MODELS = 3


class Discard(Receiver):
    def deltas(self, deltas: Sequence[Delta]) -> None:
        pass

    def rate_limits(self, limits: Sequence[RateLimit]) -> None:
        pass


def canary_requests(
    adapter: Adapter, settings: BackendSettings, models: Mapping[str, str], rank: int | None
) -> list[Request]:
    """Returns a request of each kind that the backend may serve, for its first few models."""
    requests = []
    for model, own_name in list(models.items())[:CANARY_MODELS]:
        requests.append(build_request(own_name, [{"role": "user", "content": "ping"}], None, 1, {}))
        own = corrected(adapter.capabilities(own_name), model_settings(settings, model))
        others = (
            build_embedding_request(own_name, "ping", {}),
            build_rerank_request(own_name, "ping", ["ping"], {}),
        )
        requests += [each for each in others if not own.missing(each.features)]
    return [replace(each, rank=rank) for each in requests]
