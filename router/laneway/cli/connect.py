"""Reaches a running gateway for a command, with a plain error if there is none."""

from collections.abc import Iterator
from contextlib import contextmanager

import grpc

from laneway.client import Client, GenerateRequest, LanewayError
from laneway.core.errors import SetupError
from laneway.core.tuned import PUBLIC_PREFIX


@contextmanager
def connected(address: str, request: GenerateRequest | None = None) -> Iterator[Client]:
    """Yields a client, and gives `request` the gateway's only model if it names none."""
    with Client(address) as client:
        try:
            models = [model.name for model in client.list_models(timeout_s=10)]
        except LanewayError as error:
            if error.code not in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.DEADLINE_EXCEEDED):
                raise
            cause = (
                f"no gRPC door answers at {address}; is `laneway serve` running, with the same TLS?"
            )
            raise SetupError(cause) from None
        if request is not None and not request.model:
            if len(bases := [name for name in models if not name.startswith(PUBLIC_PREFIX)]) != 1:
                raise SetupError(
                    f"choose a model with --model: {', '.join(models) or 'none is up'}"
                )
            request.model = bases[0]
        yield client
