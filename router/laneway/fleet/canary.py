"""The tiny requests by which the gateway tests a backend for itself."""

import io
import wave
from collections.abc import Awaitable, Callable, Mapping, Sequence
from functools import cache

from msgspec.structs import replace

from laneway.adapter import Adapter, Receiver
from laneway.adapter.interface import corrected
from laneway.core.audio_requests import build_speech_request, build_transcription_request
from laneway.core.errors import BackendError, GatewayError, InvalidRequest, NoRoute
from laneway.core.events import Delta, RateLimit
from laneway.core.request import (
    Operation,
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
            replace(_transcription(), model=own_name),
            build_speech_request(own_name, "ping", {"voice": "alloy"}),
        )
        requests += [each for each in others if not own.missing(each.features)]
    return [replace(each, rank=rank) for each in requests]


async def first_fault(
    requests: Sequence[Request], answer: Callable[[Request, Receiver], Awaitable[object]]
) -> BackendError | None:
    """Sends requests until one is answered. If none is, returns the first fault of the backend's.

    A refusal is no fault, since the engine may be there for another task.
    """
    fault: BackendError | None = None
    was_refused = False
    for request in requests:
        if request.audio and fault and not isinstance(fault, NoRoute):
            continue
        try:
            await answer(request, Discard())
        except BackendError as error:
            is_rare_route = request.operation is Operation.RERANK or (
                request.audio and isinstance(error, NoRoute)
            )
            if not (was_refused and is_rare_route):
                fault = fault or error
        except InvalidRequest as error:
            if request.operation is Operation.SPEECH and error.field != "model":
                return None  # It speaks, and only lacks that voice.
            was_refused = True
        except GatewayError:
            return None
        else:
            return None
    return fault


@cache
def _transcription() -> Request:
    """Returns a request for a fifth of a second of silence."""
    with wave.open(file := io.BytesIO(), "wb") as writer:
        writer.setparams((1, 2, 16_000, 0, "NONE", ""))
        writer.writeframes(bytes(6400))
    return build_transcription_request("-", Operation.TRANSCRIPTION, file.getvalue(), "", {})
