"""The methods of `laneway.v1.JobService`."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager
from time import monotonic

from laneway.core.errors import GatewayError, InvalidRequest
from laneway.doors.grpc.caller import Context, read_metadata
from laneway.doors.grpc.job_messages import job_message, read_order, result_message
from laneway.doors.grpc.statuses import abort
from laneway.jobs.order import printable
from laneway.jobs.service import Account, Jobs
from laneway.v1 import jobs_pb2 as pb

UPLOAD_STALL_S = 60.0


class JobService:
    def __init__(self, jobs: Jobs) -> None:
        self.called_at = 0.0
        self._jobs = jobs

    async def CreateJob(self, _: object, context: Context) -> pb.CreateJobResponse:
        async with self._account(context) as account:
            message = await _next_message(context)
            if not (message and message.HasField("spec")):
                raise InvalidRequest("the first message needs a spec", field="spec")
            order, name = read_order(message.spec), printable(message.spec.file_name, "file_name")
            size_bytes = message.spec.file_bytes
            if job := await account.submitted(order):
                return pb.CreateJobResponse(job=job_message(job, account))
            order = account.check(order)
            async with account.upload(size_bytes) as upload:
                while message:
                    await upload.write(message.data)
                    message = await _next_message(context)
                # grpcio shows a caller that has died as one that has finished.
                if upload.size_bytes != size_bytes:
                    cause = f"file_bytes is {size_bytes}, but {upload.size_bytes} bytes came"
                    raise InvalidRequest(cause, field="file_bytes")
                job = await account.submit(order, await upload.finish(name), takes_file=True)
            return pb.CreateJobResponse(job=job_message(job, account))

    async def GetJob(self, request: pb.GetJobRequest, context: Context) -> pb.GetJobResponse:
        async with self._account(context) as account:
            return pb.GetJobResponse(job=job_message(await account.job(request.id), account))

    async def ListJobs(self, request: pb.ListJobsRequest, context: Context) -> pb.ListJobsResponse:
        async with self._account(context) as account:
            size = min(request.page_size, 100) if request.page_size > 0 else 20
            jobs = await account.jobs(request.page_token, size + 1)
            token = jobs[size - 1].id if len(jobs) > size else ""
            return pb.ListJobsResponse(
                jobs=[job_message(job, account) for job in jobs[:size]], next_page_token=token
            )

    async def WatchJob(self, request: pb.WatchJobRequest, context: Context) -> None:
        async with self._account(context) as account, aclosing(account.watch(request.id)) as jobs:
            async for job in jobs:
                await context.write(pb.WatchJobResponse(job=job_message(job, account)))

    async def CancelJob(
        self, request: pb.CancelJobRequest, context: Context
    ) -> pb.CancelJobResponse:
        async with self._account(context) as account:
            return pb.CancelJobResponse(job=job_message(await account.cancel(request.id), account))

    async def DeleteJob(
        self, request: pb.DeleteJobRequest, context: Context
    ) -> pb.DeleteJobResponse:
        async with self._account(context) as account:
            await account.delete(request.id)
            return pb.DeleteJobResponse()

    async def ReadResults(self, request: pb.ReadResultsRequest, context: Context) -> None:
        async with self._account(context) as account:
            pages = account.results(request.id, request.skip, request.as_completed)
            async with aclosing(pages):
                async for page in pages:
                    await context.write(pb.ReadResultsResponse(results=map(result_message, page)))

    @asynccontextmanager
    async def _account(self, context: Context) -> AsyncIterator[Account]:
        self.called_at = monotonic()
        authorization, request_id, _ = read_metadata(context)
        try:
            yield self._jobs.of(authorization)
        except GatewayError as error:
            await abort(context, error, request_id)


async def _next_message(context: Context) -> pb.CreateJobRequest | None:
    try:
        async with asyncio.timeout(UPLOAD_STALL_S):
            message = await context.read()
    except TimeoutError:
        raise InvalidRequest(f"the upload stood still for {UPLOAD_STALL_S:g} s") from None
    return message if isinstance(message, pb.CreateJobRequest) else None
