"""The methods of `laneway.v1.JobService`."""

from contextlib import aclosing

from laneway.core.errors import InvalidRequest
from laneway.jobs.order import printable
from laneway.jobs.service import Jobs
from laneway.servers.grpc.job_messages import job_message, read_order, result_message
from laneway.servers.grpc.rpc import Rpc
from laneway.v1 import jobs_pb2 as pb


class JobService:
    def __init__(self, jobs: Jobs) -> None:
        self._jobs = jobs

    async def CreateJob(self, message: pb.CreateJobRequest, rpc: Rpc) -> pb.CreateJobResponse:
        account = self._jobs.of(rpc.permit)
        if not message.HasField("spec"):
            raise InvalidRequest("the first message needs a spec", field="spec")
        order, name = read_order(message.spec), printable(message.spec.file_name, "file_name")
        size_bytes = message.spec.file_bytes
        if job := await account.submitted(order):
            return pb.CreateJobResponse(job=job_message(job, account))
        order = account.check(order)
        async with account.upload(size_bytes) as upload:
            while message:
                await upload.write(message.data)
                message = await rpc.read()
            if upload.size_bytes != size_bytes:
                cause = f"file_bytes is {size_bytes}, but {upload.size_bytes} bytes came"
                raise InvalidRequest(cause, field="file_bytes")
            job = await account.submit(order, await upload.finish(name), takes_file=True)
        return pb.CreateJobResponse(job=job_message(job, account))

    async def GetJob(self, request: pb.GetJobRequest, rpc: Rpc) -> pb.GetJobResponse:
        account = self._jobs.of(rpc.permit)
        return pb.GetJobResponse(job=job_message(await account.job(request.id), account))

    async def ListJobs(self, request: pb.ListJobsRequest, rpc: Rpc) -> pb.ListJobsResponse:
        account = self._jobs.of(rpc.permit)
        size = min(request.page_size, 100) if request.page_size > 0 else 20
        jobs = await account.jobs(request.page_token, size + 1)
        token = jobs[size - 1].id if len(jobs) > size else ""
        return pb.ListJobsResponse(
            jobs=[job_message(job, account) for job in jobs[:size]], next_page_token=token
        )

    async def WatchJob(self, request: pb.WatchJobRequest, rpc: Rpc) -> None:
        account = self._jobs.of(rpc.permit)
        async with aclosing(account.watch(request.id)) as jobs:
            async for job in jobs:
                await rpc.write(pb.WatchJobResponse(job=job_message(job, account)))

    async def CancelJob(self, request: pb.CancelJobRequest, rpc: Rpc) -> pb.CancelJobResponse:
        account = self._jobs.of(rpc.permit)
        return pb.CancelJobResponse(job=job_message(await account.cancel(request.id), account))

    async def DeleteJob(self, request: pb.DeleteJobRequest, rpc: Rpc) -> pb.DeleteJobResponse:
        await self._jobs.of(rpc.permit).delete(request.id)
        return pb.DeleteJobResponse()

    async def ReadResults(self, request: pb.ReadResultsRequest, rpc: Rpc) -> None:
        pages = self._jobs.of(rpc.permit).results(request.id, request.skip, request.as_completed)
        async with aclosing(pages):
            async for page in pages:
                await rpc.write(pb.ReadResultsResponse(results=map(result_message, page)))
