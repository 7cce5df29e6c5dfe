"""Registers each method so that its call is let in on its metadata, before a message is read."""

import asyncio
import inspect
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from dataclasses import dataclass
from time import monotonic
from typing import Any

import grpc
from google.protobuf.descriptor import MethodDescriptor, ServiceDescriptor
from google.protobuf.message import Message
from google.protobuf.message_factory import GetMessageClass

from laneway.core.errors import GatewayError, GatewayFull, InvalidRequest, Saturated, SlowReader
from laneway.policy.tenants import NOBODY, Credential, authorization_in
from laneway.servers.grpc.parsing import parse
from laneway.servers.grpc.receiving import Context, Receiver, turns_for
from laneway.servers.grpc.statuses import abort
from laneway.servers.tls import grpc_identity
from laneway.serving.caller import request_id, stall_timeout_s
from laneway.serving.dispatcher import Dispatcher
from laneway.serving.permits import Permit

GENERATING = ("Generate", "GenerateUnary", "Embed", "Rerank")
# For each method of health and reflection, which ask for no key.
MAX_KEYLESS_CALLS = 1000
# The time that a message has to arrive while its tenant's other calls are waiting to send theirs.
OWN_TIMEOUT_S = 5.0
# The same for a health check, whose message comes with its headers.
PROBE_TIMEOUT_S = 0.1

#: Takes a call's `authorization` and its method's name, and raises if it may not come in.
LetIn = Callable[[str, str], Permit]


@dataclass(slots=True)
class Rpc:
    """A call that has been let in."""

    context: Context
    metadata: dict[str, str]
    request_id: str
    arrived_at: float
    permit: Permit
    #: Receives and parses its next message. None if there are no more.
    read: Callable[[], Awaitable[Any]]

    async def write(self, response: Message) -> None:
        """Sends a message, whose memory counts until it is taken, or raises `SlowReader`."""
        self.permit.hold("unread output", 2 * (size_bytes := response.ByteSize()), must=True)
        try:
            async with asyncio.timeout(stall_timeout_s(size_bytes)):
                await self.context.write(response)
        except TimeoutError:
            raise SlowReader("the caller has not read its reply") from None


class Screening:
    def __init__(self, dispatcher: Dispatcher, has_tls: bool) -> None:
        self.called_at = 0.0
        self._dispatcher, self._has_tls = dispatcher, has_tls
        turns = turns_for(dispatcher.permits.memory_limit_bytes)
        self._receiver = Receiver(turns, (turns + 1) // 2, OWN_TIMEOUT_S)
        self._open_streams = max(2, turns // 4)

    def with_keys(
        self, service: ServiceDescriptor, servicer: object, let_in: LetIn | None = None
    ) -> dict[str, Any]:
        """Returns the handlers of a servicer whose methods take a first message and an `Rpc`.

        With no `let_in`, a call needs a tenant's key.
        """
        return {
            method.name: _handler(
                method, self._screened(method, getattr(servicer, method.name), let_in)
            )
            for method in service.methods
        }

    def without_keys(self, service: ServiceDescriptor, servicer: object) -> dict[str, Any]:
        """Returns the handlers of one of grpcio's own servicers, whose messages are all small."""
        return {
            method.name: _handler(method, self._keyless(method, getattr(servicer, method.name)))
            for method in service.methods
        }

    def refusal(self, context: Context) -> Coroutine[None, None, None] | None:
        """Returns what refuses a call that generates, if it is to be shed on its metadata."""
        if not self._dispatcher.shedder.is_overloaded:
            return None
        name = request_id((metadata := _metadata(context)).get("x-request-id", ""))
        try:
            credential = self._authenticate(context, metadata)
        except GatewayError:
            return None  # Its handler will say why.
        if not self._dispatcher.sheds(name, credential, metadata.get("x-laneway-class", "")):
            return None
        return self._refuse(context, credential, Saturated(), name)

    def _authenticate(self, context: Context, metadata: dict[str, str]) -> Credential:
        identity = grpc_identity(context) if self._has_tls else ""
        return self._dispatcher.tenants.authenticate(authorization_in(metadata), identity)

    async def _refuse(
        self, context: Context, credential: Credential, error: GatewayError, name: str
    ) -> None:
        await self._dispatcher.before_refusal(credential, error)
        await abort(context, error, name)

    def _screened(
        self, method: MethodDescriptor, answer: Callable[..., Any], let_in: LetIn | None
    ) -> Callable[..., Any]:
        kind, generates = GetMessageClass(method.input_type), method.name in GENERATING
        dispatcher, permits = self._dispatcher, self._dispatcher.permits

        async def serve(_: object, context: Context) -> Any:
            async def read() -> Any:
                # Receiving a message holds the loop too, and its size is not known beforehand.
                if wait_s := permit.parsing_wait_s():
                    await asyncio.sleep(wait_s)
                data = await self._receiver.read(context, permit.name)
                return None if data is None else await parse(data, kind, permit)

            self.called_at = arrived_at = monotonic()
            if context.time_remaining() == 0:
                return  # grpcio has already told the caller.
            metadata = _metadata(context)
            name, credential, rpc = request_id(metadata.get("x-request-id", "")), NOBODY, None
            try:
                if let_in:
                    permit = let_in(authorization_in(metadata), method.name)
                else:
                    credential = self._authenticate(context, metadata)
                    permit = permits.enter(credential, 0, generates)
                with permit:
                    if (request := await read()) is None:
                        raise InvalidRequest("the call has no request")
                    if generates and dispatcher.shedder.is_overloaded:
                        declared = metadata.get("x-laneway-class") or request.latency_class
                        if dispatcher.sheds(name, credential, declared, is_read=True):
                            raise Saturated
                    rpc = Rpc(context, metadata, name, arrived_at, permit, read)
                    if (response := await answer(request, rpc)) is not None:
                        await rpc.write(response)
                    return
            except GatewayError as error:
                if generates and not rpc:
                    dispatcher.refused(name, credential, error)
                failure = error.with_traceback(None)
            request = rpc = None
            await self._refuse(context, credential, failure, name)

        return serve

    def _keyless(self, method: MethodDescriptor, answer: Callable[..., Any]) -> Callable[..., Any]:
        kind, open_calls = GetMessageClass(method.input_type), 0
        if method.client_streaming:  # Reflection, whose clients keep their streams open.
            receiver = Receiver(self._open_streams, self._open_streams, OWN_TIMEOUT_S)
        else:
            receiver = Receiver(1, 1, PROBE_TIMEOUT_S)

        async def serve(_: object, context: Context) -> None:
            async def requests() -> AsyncIterator[Message]:
                while (data := await receiver.read(context, "")) is not None:
                    yield await parse(data, kind, None)

            nonlocal open_calls
            open_calls += 1
            try:
                if open_calls > MAX_KEYLESS_CALLS:
                    raise GatewayFull("too many calls of this method are open")
                given = requests() if method.client_streaming else await anext(requests(), kind())
                if inspect.isasyncgen(answered := answer(given, context)):
                    async for response in answered:
                        await context.write(response)
                elif (response := await answered) is not None:
                    await context.write(response)
                return
            except GatewayError as error:
                failure = error.with_traceback(None)
            finally:
                open_calls -= 1
            await self._refuse(context, NOBODY, failure, "")

        return serve


def _metadata(context: Context) -> dict[str, str]:
    return {key: str(value) for key, value in context.invocation_metadata() or ()}


def _handler(method: MethodDescriptor, serve: Callable[..., Any]) -> Any:
    """On the wire any call is a stream each way, and grpcio reads ahead only for other kinds."""
    serialize = GetMessageClass(method.output_type).SerializeToString
    return grpc.stream_stream_rpc_method_handler(serve, response_serializer=serialize)
