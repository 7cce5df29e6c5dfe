"""The methods of `laneway.v1.InferenceService`."""

import asyncio
from collections.abc import Awaitable

import grpc

from laneway.core.errors import GatewayError, SlowReader
from laneway.core.events import Reply
from laneway.doors.grpc.caller import Context, GrpcCaller, read_metadata
from laneway.doors.grpc.outbox import Outbox
from laneway.doors.grpc.replies import (
    embed_response,
    explain_response,
    unary_response,
)
from laneway.doors.grpc.requests import seconds_of
from laneway.doors.grpc.statuses import abort
from laneway.serving.dispatcher import Dispatcher
from laneway.v1 import inference_pb2 as pb


class InferenceService:
    """grpcio cancels a method's task when its deadline passes or its caller leaves."""

    def __init__(self, dispatcher: Dispatcher) -> None:
        self.called_at = 0.0
        self._dispatcher = dispatcher

    async def Generate(self, request: pb.GenerateRequest, context: Context) -> None:
        caller = GrpcCaller(request, context, streaming=True)
        writer = asyncio.create_task(_write_all(caller.outbox, context))
        try:
            caller.finish(await self._serve(caller))
            await writer
        except GatewayError as error:
            if not isinstance(error, SlowReader):
                caller.outbox.close(None)
                await writer
            await abort(context, error, caller.request_id)
        finally:
            writer.cancel()

    async def GenerateUnary(
        self, request: pb.GenerateRequest, context: Context
    ) -> pb.GenerateUnaryResponse:
        caller = GrpcCaller(request, context, streaming=False)
        try:
            return unary_response(await self._serve(caller), caller.request_id)
        except GatewayError as error:
            await abort(context, error, caller.request_id)

    async def Embed(self, request: pb.EmbedRequest, context: Context) -> pb.EmbedResponse:
        caller = GrpcCaller(request, context, streaming=False)
        try:
            return embed_response(await self._serve(caller), caller.request_id)
        except GatewayError as error:
            await abort(context, error, caller.request_id)

    async def Explain(self, request: pb.ExplainRequest, context: Context) -> pb.ExplainResponse:
        caller = GrpcCaller(request.request, context, streaming=not request.unary)
        # This call's own deadline says nothing about the request's.
        caller.timeout_s = seconds_of(request.timeout) if request.HasField("timeout") else None
        try:
            return explain_response(await self._dispatcher.explain(caller))
        except GatewayError as error:
            await abort(context, error, caller.request_id)

    async def CountTokens(
        self, request: pb.CountTokensRequest, context: Context
    ) -> pb.CountTokensResponse:
        caller = GrpcCaller(request.request, context, streaming=False)
        try:
            return pb.CountTokensResponse(prompt_tokens=await self._dispatcher.count_tokens(caller))
        except GatewayError as error:
            await abort(context, error, caller.request_id)

    async def ListModels(self, _: pb.ListModelsRequest, context: Context) -> pb.ListModelsResponse:
        authorization, request_id, _metadata = read_metadata(context)
        try:
            models = self._dispatcher.list_models(authorization)
        except GatewayError as error:
            await abort(context, error, request_id)
        return pb.ListModelsResponse(
            models=[pb.Model(name=name, context_tokens=size) for name, size in models.items()]
        )

    def _serve(self, caller: GrpcCaller) -> Awaitable[Reply]:
        self._dispatcher.shedder.count_grpc_call()
        self.called_at = caller.arrived_at
        return self._dispatcher.serve(caller)


async def _write_all(outbox: Outbox, context: Context) -> None:
    try:
        await outbox.write_all(context.write)
    except (grpc.aio.BaseError, asyncio.InvalidStateError):
        return  # The caller has left, and grpcio is about to cancel the method.
