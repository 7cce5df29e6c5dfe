"""The methods of `laneway.v1.InferenceService`."""

from laneway.servers.grpc.audio import SpeakCaller, TranscribeCaller
from laneway.servers.grpc.caller import GrpcCaller
from laneway.servers.grpc.replies import (
    embed_response,
    explain_response,
    rerank_response,
    unary_response,
)
from laneway.servers.grpc.requests import seconds_of
from laneway.servers.grpc.rpc import Rpc
from laneway.serving.dispatcher import Dispatcher
from laneway.v1 import inference_pb2 as pb


class InferenceService:
    """A method's task is cancelled when its deadline passes or its caller leaves."""

    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher

    async def Generate(self, request: pb.GenerateRequest, rpc: Rpc) -> None:
        await self._stream(GrpcCaller(request, rpc, streaming=True))

    async def GenerateUnary(
        self, request: pb.GenerateRequest, rpc: Rpc
    ) -> pb.GenerateUnaryResponse:
        reply = await self._dispatcher.serve(GrpcCaller(request, rpc, streaming=False))
        return unary_response(reply, rpc.request_id)

    async def Embed(self, request: pb.EmbedRequest, rpc: Rpc) -> pb.EmbedResponse:
        reply = await self._dispatcher.serve(GrpcCaller(request, rpc, streaming=False))
        return embed_response(reply, rpc.request_id)

    async def Rerank(self, request: pb.RerankRequest, rpc: Rpc) -> pb.RerankResponse:
        reply = await self._dispatcher.serve(GrpcCaller(request, rpc, streaming=False))
        return rerank_response(reply, rpc.request_id, request.top_n)

    async def Transcribe(self, request: pb.TranscribeRequest, rpc: Rpc) -> None:
        await self._stream(TranscribeCaller(request, rpc, streaming=True))

    async def TranscribeUnary(
        self, request: pb.TranscribeRequest, rpc: Rpc
    ) -> pb.TranscribeUnaryResponse:
        caller = TranscribeCaller(request, rpc, streaming=False)
        return caller.whole(await self._dispatcher.serve(caller))

    async def Speak(self, request: pb.SpeakRequest, rpc: Rpc) -> None:
        await self._stream(SpeakCaller(request, rpc, streaming=True))

    async def Explain(self, request: pb.ExplainRequest, rpc: Rpc) -> pb.ExplainResponse:
        caller = GrpcCaller(request.request, rpc, streaming=not request.unary)
        # This call's own deadline says nothing about the request's.
        caller.timeout_s = seconds_of(request.timeout) if request.HasField("timeout") else None
        return explain_response(await self._dispatcher.explain(caller))

    async def CountTokens(self, request: pb.CountTokensRequest, rpc: Rpc) -> pb.CountTokensResponse:
        caller = GrpcCaller(request.request, rpc, streaming=False)
        tokens = await self._dispatcher.tokenize(caller, may_estimate=True)
        return pb.CountTokensResponse(prompt_tokens=tokens.count, token_ids=tokens.ids)

    async def ListModels(self, _: pb.ListModelsRequest, rpc: Rpc) -> pb.ListModelsResponse:
        models = self._dispatcher.list_models(tenant := rpc.permit.tenant)
        return pb.ListModelsResponse(
            models=[pb.Model(name=name, context_tokens=size) for name, size in models.items()],
            only_hosted_so_far=self._dispatcher.resolver.lists_only_hosted(tenant),
        )

    async def _stream(self, caller: GrpcCaller) -> None:
        caller.start_pinging()
        try:
            caller.finish(await self._dispatcher.serve(caller))
        finally:
            caller.stop_pinging()
