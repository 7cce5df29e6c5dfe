"""The client for asyncio."""

from collections.abc import AsyncGenerator, Awaitable, Callable
from pathlib import Path
from typing import TYPE_CHECKING, Self, TypeVar

import grpc

from laneway.client.calls import Stubs, explain_request, upload_messages
from laneway.client.errors import typed_errors
from laneway.v1 import jobs_pb2 as jobs
from laneway.v1.inference_pb2 import (
    CountTokensRequest,
    EmbedRequest,
    EmbedResponse,
    ExplainResponse,
    GenerateRequest,
    GenerateResponse,
    GenerateUnaryResponse,
    ListModelsRequest,
    Model,
    RerankRequest,
    RerankResponse,
    SpeakRequest,
    SpeakResponse,
    TranscribeRequest,
    TranscribeResponse,
    TranscribeUnaryResponse,
)
from laneway.v1.jobs_pb2 import JobSpec

if TYPE_CHECKING:
    from laneway.v1.inference_pb2_grpc import InferenceServiceAsyncStub
    from laneway.v1.jobs_pb2_grpc import JobServiceAsyncStub

T = TypeVar("T")


class AsyncClient(Stubs):
    """`Client` for asyncio. Create it on the loop that will use it."""

    _API = grpc.aio
    _inference: "InferenceServiceAsyncStub"
    _jobs: "JobServiceAsyncStub"

    async def generate(
        self, request: GenerateRequest, *, timeout_s: float | None = None, request_id: str = ""
    ) -> AsyncGenerator[GenerateResponse, None]:
        """Streams a reply. Closing or dropping the generator cancels the call."""
        with self._stream(self._inference.Generate, request, timeout_s, request_id) as call:
            async for response in call:
                yield response

    async def generate_unary(
        self, request: GenerateRequest, *, timeout_s: float | None = None, request_id: str = ""
    ) -> GenerateUnaryResponse:
        return await self._unary(self._inference.GenerateUnary, request, timeout_s, request_id)

    async def embed(
        self, request: EmbedRequest, *, timeout_s: float | None = None, request_id: str = ""
    ) -> EmbedResponse:
        return await self._unary(self._inference.Embed, request, timeout_s, request_id)

    async def rerank(
        self, request: RerankRequest, *, timeout_s: float | None = None, request_id: str = ""
    ) -> RerankResponse:
        return await self._unary(self._inference.Rerank, request, timeout_s, request_id)

    async def transcribe(
        self, request: TranscribeRequest, *, timeout_s: float | None = None, request_id: str = ""
    ) -> AsyncGenerator[TranscribeResponse, None]:
        """Streams a recording's text. Closing or dropping the generator cancels the call."""
        with self._stream(self._inference.Transcribe, request, timeout_s, request_id) as call:
            async for response in call:
                yield response

    async def transcribe_unary(
        self, request: TranscribeRequest, *, timeout_s: float | None = None, request_id: str = ""
    ) -> TranscribeUnaryResponse:
        return await self._unary(self._inference.TranscribeUnary, request, timeout_s, request_id)

    async def speak(
        self, request: SpeakRequest, *, timeout_s: float | None = None, request_id: str = ""
    ) -> AsyncGenerator[SpeakResponse, None]:
        """Streams speech. Join each response's `audio` to get the file."""
        with self._stream(self._inference.Speak, request, timeout_s, request_id) as call:
            async for response in call:
                yield response

    async def explain(
        self,
        request: GenerateRequest,
        *,
        unary: bool = False,
        request_timeout_s: float | None = None,
        timeout_s: float | None = None,
    ) -> ExplainResponse:
        """Explains where a request would go, if its timeout were `request_timeout_s`."""
        asked = explain_request(request, unary, request_timeout_s)
        return await self._unary(self._inference.Explain, asked, timeout_s)

    async def count_tokens(
        self, request: GenerateRequest, *, timeout_s: float | None = None
    ) -> int:
        """Returns the length of a request's prompt, or an estimate if no engine can count it."""
        asked = CountTokensRequest(request=request)
        return (await self._unary(self._inference.CountTokens, asked, timeout_s)).prompt_tokens

    async def list_models(self, *, timeout_s: float | None = None) -> list[Model]:
        response = await self._unary(self._inference.ListModels, ListModelsRequest(), timeout_s)
        return list(response.models)

    async def create_job(
        self, path: str | Path, spec: JobSpec | None = None, *, timeout_s: float | None = None
    ) -> jobs.Job:
        """Uploads a file. The spec's `file_name` and `file_bytes` are filled in."""
        with Path(path).open("rb") as file, typed_errors():
            response: jobs.CreateJobResponse = await self._jobs.CreateJob(
                upload_messages(file, spec), timeout=timeout_s, metadata=self._metadata
            )
        return response.job

    async def get_job(self, job_id: str, *, timeout_s: float | None = None) -> jobs.Job:
        request = jobs.GetJobRequest(id=job_id)
        return (await self._unary(self._jobs.GetJob, request, timeout_s)).job

    async def list_jobs(self, *, timeout_s: float | None = None) -> AsyncGenerator[jobs.Job, None]:
        """Yields all of the tenant's jobs, newest first. The timeout is for each page."""
        request = jobs.ListJobsRequest(page_size=100)
        while True:
            response = await self._unary(self._jobs.ListJobs, request, timeout_s)
            for job in response.jobs:
                yield job
            if not response.next_page_token:
                return
            request.page_token = response.next_page_token

    async def watch_job(
        self, job_id: str, *, timeout_s: float | None = None
    ) -> AsyncGenerator[jobs.Job, None]:
        """Yields the job now and after each change, until it has ended."""
        with self._stream(self._jobs.WatchJob, jobs.WatchJobRequest(id=job_id), timeout_s) as call:
            async for response in call:
                yield response.job

    async def cancel_job(self, job_id: str, *, timeout_s: float | None = None) -> jobs.Job:
        request = jobs.CancelJobRequest(id=job_id)
        return (await self._unary(self._jobs.CancelJob, request, timeout_s)).job

    async def delete_job(self, job_id: str, *, timeout_s: float | None = None) -> None:
        await self._unary(self._jobs.DeleteJob, jobs.DeleteJobRequest(id=job_id), timeout_s)

    async def read_results(
        self,
        job_id: str,
        *,
        skip: int = 0,
        as_completed: bool = False,
        timeout_s: float | None = None,
    ) -> AsyncGenerator[jobs.BatchResult, None]:
        """Yields results until the job ends. To resume, set `skip` to the number received."""
        request = jobs.ReadResultsRequest(id=job_id, skip=skip, as_completed=as_completed)
        with self._stream(self._jobs.ReadResults, request, timeout_s) as call:
            async for response in call:
                for result in response.results:
                    yield result

    async def close(self) -> None:
        await self._channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _unary(
        self,
        method: Callable[..., Awaitable[T]],
        request: object,
        timeout_s: float | None,
        request_id: str = "",
    ) -> T:
        with typed_errors():
            return await method(
                request, timeout=timeout_s, metadata=self._metadata_for(request, request_id)
            )
