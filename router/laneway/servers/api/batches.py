"""OpenAI's Batches API."""

from typing import Any

import msgspec

from laneway.core.durations import parse_duration
from laneway.core.errors import InvalidRequest, NotFound, quote
from laneway.core.parameters import checked
from laneway.jobs.job import BATCH_PREFIX, CHAT, Job, State
from laneway.jobs.order import batch_spec, build_order
from laneway.jobs.service import Account
from laneway.protocols.body import decode_body
from laneway.servers.api.files import keep_seconds
from laneway.servers.api.pages import listing, read_query
from laneway.servers.api.responder import Responder

_STATUSES = {State.RUNNING: "in_progress", State.EXPIRING: "finalizing"}


class _Expiry(msgspec.Struct):
    seconds: int


class _NewBatch(msgspec.Struct):
    input_file_id: str
    endpoint: str
    completion_window: str = "24h"
    metadata: dict[str, str] | None = None
    output_expires_after: _Expiry | None = None
    # These four are Laneway's own.
    model: str | None = None
    prompt_column: str | None = None
    id_column: str | None = None
    requests_per_second: float | None = None


async def create(account: Account, responder: Responder) -> None:
    exchange = responder.exchange
    new: _NewBatch = checked(decode_body(exchange.body, exchange.headers), _NewBatch, "")
    try:
        window_s = parse_duration(new.completion_window)
    except ValueError:
        cause = "completion_window needs a number and a unit, as in 24h"
        raise InvalidRequest(cause, field="completion_window") from None
    parameters = {"model": new.model} if new.model else {}
    expiry = new.output_expires_after
    order = build_order(
        batch_spec(
            new.endpoint,
            parameters,
            new.prompt_column or "",
            new.id_column or "",
            new.requests_per_second,
        ),
        window_s,
        new.metadata or {},
        exchange.headers.get("idempotency-key", ""),
        keep_seconds(expiry.seconds, "output_expires_after") if expiry else None,
    )
    job = await account.submitted(order) or await account.submit(
        account.check(order), await account.file(new.input_file_id), takes_file=False
    )
    responder.ok(_batch_object(job))


async def list_batches(account: Account, responder: Responder) -> None:
    query, limit = read_query(responder.exchange, usual=20, most=100)
    jobs = await account.jobs(query.get("after", ""), limit + 1, BATCH_PREFIX)
    responder.ok(listing([_batch_object(job) for job in jobs], limit))


async def retrieve(account: Account, responder: Responder, job_id: str) -> None:
    responder.ok(_batch_object(await account.job(_of_batch(job_id))))


async def cancel(account: Account, responder: Responder, job_id: str) -> None:
    responder.ok(_batch_object(await account.cancel(_of_batch(job_id))))


def _of_batch(job_id: str) -> str:
    if not job_id.startswith(BATCH_PREFIX):
        raise NotFound(f"there is no batch {quote(job_id)}")
    return job_id


def _batch_object(job: Job) -> dict[str, Any]:
    cancelled = job.state in (State.CANCELLING, State.CANCELLED)
    ends = State.COMPLETED, State.FAILED, State.EXPIRED, State.CANCELLED
    times = {
        "created_at": job.created_at,
        "expires_at": job.deadline,
        "in_progress_at": job.started_at,
        "cancelling_at": job.stopping_at if cancelled else None,
        "finalizing_at": job.ended_at if job.state is State.COMPLETED else None,
    } | {f"{end}_at": job.ended_at if job.state is end else None for end in ends}
    window_s = round(job.deadline - job.created_at)
    error = {"code": "invalid_file", "message": job.problem, "line": job.problem_line or None}
    return {
        "id": job.id,
        "object": "batch",
        "status": _STATUSES.get(job.state, job.state),
        "endpoint": job.batch.endpoint or CHAT,
        "model": job.batch.parameters.get("model"),
        "completion_window": f"{window_s}s" if window_s % 3600 else f"{window_s // 3600}h",
        "input_file_id": job.file_id,
        "output_file_id": job.result_file_id(True) if job.ended_at and job.succeeded else None,
        "error_file_id": job.result_file_id(False) if job.ended_at and job.failed else None,
        "errors": {"object": "list", "data": [error | {"param": None}]} if job.problem else None,
        "request_counts": {"total": job.total, "completed": job.succeeded, "failed": job.failed},
        "usage": {
            "input_tokens": job.prompt_tokens,
            "output_tokens": job.completion_tokens,
            "total_tokens": job.prompt_tokens + job.completion_tokens,
            "input_tokens_details": {"cached_tokens": job.cached_tokens},
            "output_tokens_details": {"reasoning_tokens": job.reasoning_tokens},
        },
        "metadata": job.metadata or None,
    } | {name: at and int(at) for name, at in times.items()}
