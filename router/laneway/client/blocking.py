"""The blocking client."""

from collections.abc import Callable, Generator
from pathlib import Path
from typing import Self, TypeVar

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
from laneway.v1.inference_pb2_grpc import InferenceServiceStub
from laneway.v1.jobs_pb2 import JobSpec
from laneway.v1.jobs_pb2_grpc import JobServiceStub

T = TypeVar("T")


class Client(Stubs):
    """A blocking client for the gRPC server.

    The address defaults to `LANEWAY_ADDRESS` or 127.0.0.1:50051, the key to `LANEWAY_API_KEY`.
    Without `credentials`, it uses TLS if the address begins with `https://`, or if `LANEWAY_TLS_CA`
    or `LANEWAY_TLS_CERT` and `LANEWAY_TLS_KEY` name files. Without TLS, a key goes to another
    machine only if the address begins with `http://`.
    """

    _API = grpc
    _inference: InferenceServiceStub
    _jobs: JobServiceStub

    def generate(
        self, request: GenerateRequest, *, timeout_s: float | None = None, request_id: str = ""
    ) -> Generator[GenerateResponse, None, None]:
        """Streams a reply. Closing or dropping the generator cancels the call."""
        with self._stream(self._inference.Generate, request, timeout_s, request_id) as call:
            yield from call

    def generate_unary(
        self, request: GenerateRequest, *, timeout_s: float | None = None, request_id: str = ""
    ) -> GenerateUnaryResponse:
        return self._unary(self._inference.GenerateUnary, request, timeout_s, request_id)

    def embed(
        self, request: EmbedRequest, *, timeout_s: float | None = None, request_id: str = ""
    ) -> EmbedResponse:
        return self._unary(self._inference.Embed, request, timeout_s, request_id)

    def rerank(
        self, request: RerankRequest, *, timeout_s: float | None = None, request_id: str = ""
    ) -> RerankResponse:
        return self._unary(self._inference.Rerank, request, timeout_s, request_id)

    def transcribe(
        self, request: TranscribeRequest, *, timeout_s: float | None = None, request_id: str = ""
    ) -> Generator[TranscribeResponse, None, None]:
        """Streams a recording's text. Closing or dropping the generator cancels the call."""
        with self._stream(self._inference.Transcribe, request, timeout_s, request_id) as call:
            yield from call

    def transcribe_unary(
        self, request: TranscribeRequest, *, timeout_s: float | None = None, request_id: str = ""
    ) -> TranscribeUnaryResponse:
        return self._unary(self._inference.TranscribeUnary, request, timeout_s, request_id)

    def speak(
        self, request: SpeakRequest, *, timeout_s: float | None = None, request_id: str = ""
    ) -> Generator[SpeakResponse, None, None]:
        """Streams speech. Join each response's `audio` to get the file."""
        with self._stream(self._inference.Speak, request, timeout_s, request_id) as call:
            yield from call

    def explain(
        self,
        request: GenerateRequest,
        *,
        unary: bool = False,
        request_timeout_s: float | None = None,
        timeout_s: float | None = None,
    ) -> ExplainResponse:
        """Explains where a request would go, if its timeout were `request_timeout_s`."""
        asked = explain_request(request, unary, request_timeout_s)
        return self._unary(self._inference.Explain, asked, timeout_s)

    def count_tokens(self, request: GenerateRequest, *, timeout_s: float | None = None) -> int:
        """Returns the length of a request's prompt, or an estimate if no engine can count it."""
        asked = CountTokensRequest(request=request)
        return self._unary(self._inference.CountTokens, asked, timeout_s).prompt_tokens

    def list_models(self, *, timeout_s: float | None = None) -> list[Model]:
        response = self._unary(self._inference.ListModels, ListModelsRequest(), timeout_s)
        return list(response.models)

    def create_job(
        self, path: str | Path, spec: JobSpec | None = None, *, timeout_s: float | None = None
    ) -> jobs.Job:
        """Uploads a file. The spec's `file_name` and `file_bytes` are filled in."""
        with Path(path).open("rb") as file, typed_errors():
            response: jobs.CreateJobResponse = self._jobs.CreateJob(
                upload_messages(file, spec), timeout=timeout_s, metadata=self._metadata
            )
        return response.job

    def get_job(self, job_id: str, *, timeout_s: float | None = None) -> jobs.Job:
        request = jobs.GetJobRequest(id=job_id)
        return (self._unary(self._jobs.GetJob, request, timeout_s)).job

    def list_jobs(self, *, timeout_s: float | None = None) -> Generator[jobs.Job, None, None]:
        """Yields all of the tenant's jobs, newest first. The timeout is for each page."""
        request = jobs.ListJobsRequest(page_size=100)
        while True:
            response = self._unary(self._jobs.ListJobs, request, timeout_s)
            yield from response.jobs
            if not response.next_page_token:
                return
            request.page_token = response.next_page_token

    def watch_job(
        self, job_id: str, *, timeout_s: float | None = None
    ) -> Generator[jobs.Job, None, None]:
        """Yields the job now and after each change, until it has ended."""
        with self._stream(self._jobs.WatchJob, jobs.WatchJobRequest(id=job_id), timeout_s) as call:
            for response in call:
                yield response.job

    def cancel_job(self, job_id: str, *, timeout_s: float | None = None) -> jobs.Job:
        request = jobs.CancelJobRequest(id=job_id)
        return (self._unary(self._jobs.CancelJob, request, timeout_s)).job

    def delete_job(self, job_id: str, *, timeout_s: float | None = None) -> None:
        self._unary(self._jobs.DeleteJob, jobs.DeleteJobRequest(id=job_id), timeout_s)

    def read_results(
        self,
        job_id: str,
        *,
        skip: int = 0,
        as_completed: bool = False,
        timeout_s: float | None = None,
    ) -> Generator[jobs.BatchResult, None, None]:
        """Yields results until the job ends. To resume, set `skip` to the number received."""
        request = jobs.ReadResultsRequest(id=job_id, skip=skip, as_completed=as_completed)
        with self._stream(self._jobs.ReadResults, request, timeout_s) as call:
            for response in call:
                yield from response.results

    def close(self) -> None:
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _unary(
        self,
        method: Callable[..., T],
        request: object,
        timeout_s: float | None,
        request_id: str = "",
    ) -> T:
        with typed_errors():
            return method(
                request, timeout=timeout_s, metadata=self._metadata_for(request, request_id)
            )
