"""Connects a command to a running gateway, with a plain error if no gateway answers."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import grpc
from google.protobuf.message import Message

from laneway.cli.options import plain_errors
from laneway.client import Client, GenerateRequest, LanewayError
from laneway.client.calls import key_metadata, open_channel
from laneway.client.errors import typed_errors
from laneway.core.errors import SetupError
from laneway.core.tuned import PUBLIC_PREFIX
from laneway.v1.admin_pb2_grpc import AdminServiceStub
from laneway.v1.inference_pb2 import ListModelsRequest, ListModelsResponse
from laneway.v1.inference_pb2_grpc import InferenceServiceStub

ADMIN_TIMEOUT_S = 60


@contextmanager
def connected(address: str, request: GenerateRequest | None = None) -> Iterator[Client]:
    """Yields a client, and gives `request` the gateway's only model if it names none."""
    with plain_errors(LanewayError), Client(address) as client:
        try:
            listing = _call(address, InferenceServiceStub, "ListModels", ListModelsRequest(), 10)
        except LanewayError as error:
            if error.code not in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.DEADLINE_EXCEEDED):
                raise
            raise _no_answer(address) from None
        if request is not None and not request.model:
            request.model = _only_model(listing)
        yield client


def call_admin(address: str, method: str, request: Message) -> Any:
    """Calls a method of `AdminService`, with the key in `LANEWAY_API_KEY`."""
    try:
        return _call(address, AdminServiceStub, method, request, ADMIN_TIMEOUT_S)
    except LanewayError as error:
        if error.code is grpc.StatusCode.UNAVAILABLE and not error.reason:
            raise _no_answer(address) from None
        hint = (
            " Put it in LANEWAY_API_KEY." if error.code is grpc.StatusCode.UNAUTHENTICATED else ""
        )
        raise SetupError(f"{error.message}.{hint}" if hint else error.message) from None


def _call(address: str, stub: type[Any], method: str, request: Message, timeout_s: float) -> Any:
    metadata = key_metadata(None)
    with open_channel(grpc, address, None, bool(metadata)) as channel, typed_errors():
        return getattr(stub(channel), method)(request, timeout=timeout_s, metadata=metadata)


def _only_model(listing: ListModelsResponse) -> str:
    names = [model.name for model in listing.models]
    bases = [name for name in names if not name.startswith(PUBLIC_PREFIX)]
    if len(bases) == 1 and not listing.only_hosted_so_far:
        return bases[0]
    cause = "an engine has not listed its models yet, so " if listing.only_hosted_so_far else ""
    raise SetupError(f"{cause}choose a model with --model: {', '.join(names) or 'none is up'}")


def _no_answer(address: str) -> SetupError:
    return SetupError(
        f"no gRPC server answers at {address}; is `laneway serve` running, with matching TLS?"
    )
