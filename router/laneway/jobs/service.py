"""A tenant's operations on jobs and files, shared by the gRPC and HTTP servers."""

import asyncio
import contextlib
import os
import re
import time
from collections import Counter, defaultdict
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from dataclasses import dataclass

from msgspec.structs import replace

from laneway.config.storage import JobSettings
from laneway.core.errors import (
    Conflict,
    Forbidden,
    GatewayError,
    InvalidRequest,
    NotFound,
    Overloaded,
    Unavailable,
    UnknownModel,
    quote,
)
from laneway.core.request import ONLY_MODEL
from laneway.core.tuned import PUBLIC_PREFIX
from laneway.jobs.job import BATCH_PREFIX, TUNING_PREFIX, File, Job, Result, State, TuningSpec
from laneway.jobs.order import Order
from laneway.jobs.readers.requests import MAX_LINES
from laneway.jobs.store import files, jobs, results
from laneway.jobs.store.lines import PAGE_MEMORY_BYTES
from laneway.jobs.store.quota import Quota, check_room
from laneway.jobs.upload import Upload, check_size
from laneway.jobs.worker import Worker
from laneway.serving.dispatcher import Dispatcher
from laneway.serving.permits import Permit
from laneway.state.database import Database, TenantDatabase
from laneway.telemetry.metrics import Metrics

MAX_STREAMS = 256
MAX_UPLOADS = 32
WATCH_EVERY_S = 0.25

_ID = re.compile(r"[\w-]{1,100}", re.ASCII)


class Jobs:
    def __init__(
        self, settings: JobSettings, database: Database, dispatcher: Dispatcher, metrics: Metrics
    ) -> None:
        self.settings = settings
        self.database = database
        self.dispatcher = dispatcher
        self.worker = Worker(database, dispatcher, metrics)
        self.loader = self.worker.tuner.loader
        self._open: dict[str, Counter[str]] = defaultdict(Counter)

    def of(self, permit: Permit) -> "Account":
        tenant, settings = permit.tenant, self.settings
        size = settings.storage if tenant is None or tenant.storage is None else tenant.storage
        return Account(
            self,
            permit,
            Quota(tenant.name if tenant else "", size, settings.max_active),
            tenant.models if tenant else None,
        )

    @contextlib.contextmanager
    def counted(self, kind: str, most: int, tenant: str) -> Iterator[None]:
        """Counts an open upload or stream. A tenant may not hold more than remain free."""
        by_tenant = self._open[kind]
        if most - by_tenant.total() <= (by_tenant[tenant] if tenant else 0):
            raise Overloaded(f"too many {kind} of jobs are open already", retry_after_s=5)
        by_tenant[tenant] += 1
        try:
            yield
        finally:
            by_tenant[tenant] -= 1


@dataclass(slots=True)
class Account:
    """One tenant's access to its jobs and files. Other tenants' are reported as not found."""

    _jobs: Jobs
    _permit: Permit
    _quota: Quota
    _models: frozenset[str] | None

    @contextlib.asynccontextmanager
    async def upload(self, announced_bytes: int) -> AsyncIterator[Upload]:
        """Opens a new file for writing. If the block raises, the file is dropped."""
        check_size(announced_bytes)
        self._permit.hold("upload", PAGE_MEMORY_BYTES)
        await self._db.read(check_room, self._quota, announced_bytes, time.time())
        with self._jobs.counted("uploads", MAX_UPLOADS, self._tenant):
            upload = Upload(self._db, self._quota, self._jobs.settings.retention_s)
            try:
                yield upload
            except BaseException:
                with contextlib.suppress(GatewayError):  # Then it expires by itself.
                    await asyncio.shield(self._db.write(files.abandon, upload.file.id))
                self._jobs.worker.purge_soon()
                raise

    async def file(self, file_id: str) -> File:
        return await self._db.read(files.get, self._tenant, _checked(file_id), time.time())

    async def files(self, purpose: str, after: str, newest: bool, limit: int) -> list[File]:
        purpose, after = purpose and _checked(purpose), after and _checked(after)
        now = time.time()
        return await self._db.read(files.page, self._tenant, purpose, after, newest, limit, now)

    async def delete_file(self, file_id: str) -> None:
        await self._db.write(files.delete, self._tenant, _checked(file_id), time.time())
        self._jobs.worker.purge_soon()

    async def content(self, file: File) -> AsyncGenerator[bytes, None]:
        with self._jobs.counted("streams", MAX_STREAMS, self._tenant):
            self._permit.hold("reply", PAGE_MEMORY_BYTES)
            sent = place = 0
            while sent < file.bytes:
                if file.job_key is None:
                    data, read = await self._db.read(files.chunk, file.id, place), 1
                else:
                    page = await self._db.read(results.page, file.job_key, place, False)
                    shown = [r.json for r in page if r.succeeded != file.shows_errors]
                    data, read = b"\n".join([*shown, b""]), len(page)
                if not (data or (file.job_key and read)):
                    raise NotFound(f"file {file.id} was deleted while it was being read")
                sent, place = sent + len(data), place + read
                if data:
                    yield data

    async def submitted(self, order: Order) -> Job | None:
        """Returns the job that an earlier call with the same idempotency key made."""
        if not order.idempotency_key:
            return None
        job = await self._db.read(
            jobs.by_idempotency_key, self._tenant, order.idempotency_key, time.time()
        )
        if job and type(job.spec) is not type(order.spec):
            raise Conflict(f"the idempotency key is that of {job.id}, a job of another kind")
        return job

    def check(self, order: Order) -> Order:
        """Refuses an unknown model before any upload, and supplies the only one if there is one."""
        if isinstance(order.spec, TuningSpec):
            return replace(order, spec=self._check_tuning(order.spec))
        fleet = self._jobs.dispatcher.fleet
        if model := str(order.spec.parameters.get("model") or ""):
            tuned, dispatcher = fleet.find_tuned(self._tenant, model), self._jobs.dispatcher
            tenant = dispatcher.tenants.get(self._tenant)
            dispatcher.resolver.check_model(tuned.base if tuned else model, tenant)
        try:
            only = fleet.only_model(self._models)
        except Unavailable:
            only = ONLY_MODEL  # Each line finds it when it runs.
        except InvalidRequest:
            only = ""
        return replace(order, spec=replace(order.spec, default_model=only))

    async def submit(self, order: Order, file: File, takes_file: bool) -> Job:
        """Stores a new job, which then runs to its end whatever becomes of this process."""
        if file.job_key is not None:
            raise InvalidRequest(f"{file.id} holds results, not requests", field="input_file_id")
        now, keep_s = time.time(), self._jobs.settings.retention_s
        spec, unique, prefix, tuned_model = order.spec, os.urandom(12).hex(), BATCH_PREFIX, None
        if isinstance(spec, TuningSpec):
            prefix, name = TUNING_PREFIX, spec.name or unique[:8]
            tuned_model = f"{PUBLIC_PREFIX}{spec.model}:{name}"
        else:
            spec = replace(spec, account=self._permit.credential.account)
        job = Job(
            id=prefix + unique,
            tuned_model=tuned_model,
            tenant=self._tenant,
            spec=spec,
            metadata=order.metadata,
            idempotency_key=order.idempotency_key or None,
            file_id=file.id,
            file_name=file.name,
            file_bytes=file.bytes,
            created_at=now,
            deadline=now + order.window_s,
            keep_s=keep_s,
            keep_results_s=min(keep_s, order.keep_results_s or keep_s),
        )
        job = await self._db.write(jobs.create, job, self._quota, takes_file)
        self._jobs.worker.wake()
        return job

    async def job(self, job_id: str) -> Job:
        return await self._db.read(jobs.get, self._tenant, _checked(job_id), time.time())

    async def jobs(self, after: str, limit: int, prefix: str = "") -> list[Job]:
        after = after and _checked(after)
        return await self._db.read(jobs.page, self._tenant, after, limit, prefix, time.time())

    async def cancel(self, job_id: str) -> Job:
        job = await self._db.write(jobs.cancel, self._tenant, _checked(job_id), time.time())
        self._jobs.worker.wake()
        return job

    async def delete(self, job_id: str) -> None:
        await self._db.write(jobs.delete, self._tenant, _checked(job_id), time.time())
        self._jobs.worker.wake()

    def serving(self, job: Job) -> tuple[list[str], str]:
        """Returns the backends that serve a fine-tuning job's model, and why others do not."""
        tuned = self._jobs.dispatcher.fleet.tuned.get((job.tenant, job.tuned_model or ""))
        if tuned and job.state is State.COMPLETED:
            return self._jobs.loader.serving_status(tuned)
        return [], ""

    async def watch(self, job_id: str) -> AsyncGenerator[Job, None]:
        """Yields the job now, and after each change until it ends."""
        with self._jobs.counted("streams", MAX_STREAMS, self._tenant):
            yield (seen := await self.job(job_id))
            while seen.ended_at is None:
                await asyncio.sleep(WATCH_EVERY_S)
                if (job := await self.job(job_id)) != seen:
                    yield (seen := job)

    async def results(
        self, job_id: str, skip: int, by_arrival: bool
    ) -> AsyncGenerator[list[Result], None]:
        """Follows the job until it has ended and all of its results have been given."""
        if not 0 <= skip <= MAX_LINES:
            raise InvalidRequest(f"skip must be from 0 to {MAX_LINES:,}", field="skip")
        if not (await self.job(job_id)).is_batch:
            raise InvalidRequest("a fine-tuning job has a model, not results", field="id")
        self._permit.hold("reply", PAGE_MEMORY_BYTES)
        with self._jobs.counted("streams", MAX_STREAMS, self._tenant):
            while (job := await self.job(job_id)).ended_at is None or skip < job.answered:
                if not results.are_kept(job, time.time()):
                    raise NotFound(f"the results of job {job.id} have expired or been deleted")
                if page := await self._db.read(results.page, job.key, skip, by_arrival):
                    skip += len(page)
                    yield page
                else:
                    await asyncio.sleep(WATCH_EVERY_S)
        if job.state is State.FAILED:
            raise Conflict(f"job {job.id} has failed", detail=job.problem)

    def _check_tuning(self, spec: TuningSpec) -> TuningSpec:
        tuner = self._jobs.worker.tuner
        known = {model for trainer in tuner.trainers.by_name.values() for model in trainer.models}
        known = known if self._models is None else known & self._models
        model = spec.model or (min(known) if len(known) == 1 else "")
        if model not in known:
            choice = (
                f"choose from {', '.join(sorted(known))}" if known else "no trainer offers a model"
            )
            asked = f"{quote(model)} cannot be fine-tuned" if model else "name a model to fine-tune"
            raise UnknownModel(f"{asked}; {choice}", field="model")
        if not tuner.trainers.open_to(self._tenant, model):
            raise Forbidden(f"no trainer of {model} has all the labels that policy requires")
        return replace(spec, model=model)

    @property
    def _db(self) -> TenantDatabase:
        return self._jobs.database.of(self._tenant)

    @property
    def _tenant(self) -> str:
        return self._quota.tenant


def _checked(word: str) -> str:
    """Refuses a malformed id as not found. PostgreSQL would give its own error for a NUL."""
    if not _ID.fullmatch(word):
        raise NotFound(f"there is no {quote(word)}")
    return word
