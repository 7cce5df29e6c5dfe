"""Typed clients for the gRPC server, blocking and async.

    with Client("127.0.0.1:50051") as client:
        request = GenerateRequest(model="smol", messages=[Message(role="user", content="Hi")])
        for response in client.generate(request):
            print(response.delta.text, end="")

Requests and responses are the messages of `laneway.v1`. Only the names in `__all__` are public.
"""

from laneway.client.asynchronous import AsyncClient
from laneway.client.blocking import Client
from laneway.client.errors import LanewayError
from laneway.v1.inference_pb2 import (
    EmbedRequest,
    EmbedResponse,
    ExplainResponse,
    GenerateRequest,
    GenerateResponse,
    GenerateUnaryResponse,
    Image,
    Message,
    Part,
    RerankRequest,
    RerankResponse,
    ResponseFormat,
    SpeakRequest,
    SpeakResponse,
    Tool,
    ToolCall,
    ToolChoice,
    TranscribeRequest,
    TranscribeResponse,
    TranscribeUnaryResponse,
)
from laneway.v1.jobs_pb2 import BatchResult, BatchSpec, Job, JobSpec, JobState, TuningSpec

__all__ = [
    "AsyncClient",
    "BatchResult",
    "BatchSpec",
    "Client",
    "EmbedRequest",
    "EmbedResponse",
    "ExplainResponse",
    "GenerateRequest",
    "GenerateResponse",
    "GenerateUnaryResponse",
    "Image",
    "Job",
    "JobSpec",
    "JobState",
    "LanewayError",
    "Message",
    "Part",
    "RerankRequest",
    "RerankResponse",
    "ResponseFormat",
    "SpeakRequest",
    "SpeakResponse",
    "Tool",
    "ToolCall",
    "ToolChoice",
    "TranscribeRequest",
    "TranscribeResponse",
    "TranscribeUnaryResponse",
    "TuningSpec",
]
