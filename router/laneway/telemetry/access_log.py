"""Logs one line for each request, and one for each retry."""

import logging
from typing import Any

from laneway.core.attempt import AttemptOutcome
from laneway.core.errors import GatewayError, InternalError
from laneway.scheduling.state.queued import Lease
from laneway.telemetry.logs import describe_crash
from laneway.telemetry.observers import Observer
from laneway.telemetry.record import RequestRecord

log = logging.getLogger(__name__)


class AccessLog(Observer):
    def retrying(self, record: RequestRecord, lease: Lease, error: GatewayError) -> None:
        fields = {"request_id": record.request_id, "backend": lease.backend, "cause": error.cause}
        log.warning("retrying", extra=fields)

    def request_ended(self, record: RequestRecord) -> None:
        level = logging.WARNING if record.outcome == "failed" else logging.INFO
        if log.isEnabledFor(level) and (record.logs_success or record.outcome != "on_target"):
            log.log(level, "request", extra=request_fields(record))


def request_fields(record: RequestRecord) -> dict[str, Any]:
    """Describes a request that has ended, with none of its caller's text."""
    ttft_s, lease, usage, error = record.ttft_s, record.lease, record.usage, record.error
    results = (each.result for each in record.leases if each.result)
    fields = {
        "request_id": record.request_id,
        "outcome": record.outcome,
        "count": record.count if record.count > 1 else None,
        "miss": record.miss or None,
        "tenant": record.tenant or None,
        "key": record.key_id or None,
        "requested_model": record.requested_model or None,
        "model": record.model or None,
        "class": record.route.latency_class or None,
        "backend": record.route.backend or None,
        "prefill_backend": lease and lease.prefill and lease.prefill.backend,
        "reason": record.route.reason or None,
        "queue_ms": round(record.queue_s * 1e3, 1),
        "ttft_ms": ttft_s and round(ttft_s * 1e3, 1),
        "predicted_ttft_ms": lease and round((record.queue_s + lease.predicted_ttft_s) * 1e3, 1),
        "preemptions": sum(each.outcome is AttemptOutcome.PREEMPTED for each in results) or None,
        "total_ms": round((record.ended_at - record.arrived_at) * 1e3, 1),
        "prompt_tokens": usage and usage.prompt_tokens,
        "completion_tokens": usage and usage.completion_tokens,
        "error": error and error.code,
    }
    if isinstance(error, InternalError):
        fields |= describe_crash(error.__cause__ or error)
    elif error:
        fields["cause"] = error.safe_cause
    return {name: value for name, value in fields.items() if value is not None}
