"""OpenTelemetry spans: one for a request, and one for each of its attempts. It needs the extra."""

import asyncio
import time
from collections.abc import Mapping
from importlib.metadata import version
from typing import Any

from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.sdk.trace.sampling import ParentBasedTraceIdRatio
from opentelemetry.trace import Span, SpanKind, StatusCode, set_span_in_context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from laneway.config.sections import Tracing
from laneway.core.attempt import AttemptOutcome, AttemptResult
from laneway.scheduling.state.queued import Lease
from laneway.telemetry.access_log import request_fields
from laneway.telemetry.observers import Observer
from laneway.telemetry.record import RequestRecord

# The log's fields, by their names in the GenAI conventions. The rest are under `laneway.`.
_NAMES = {
    "model": "gen_ai.request.model",
    "prompt_tokens": "gen_ai.usage.input_tokens",
    "completion_tokens": "gen_ai.usage.output_tokens",
    "error": "error.type",
}
_PROPAGATOR = TraceContextTextMapPropagator()


class Tracer(Observer):
    is_immediate = True

    def __init__(self, settings: Tracing) -> None:
        endpoint = settings.endpoint
        if endpoint and not endpoint.rstrip("/").endswith("/traces"):
            endpoint = f"{endpoint.rstrip('/')}/v1/traces"
        own = Resource.create({"service.name": "laneway", "service.version": version("laneway")})
        self._provider = TracerProvider(
            ParentBasedTraceIdRatio(settings.sample),
            own.merge(OTELResourceDetector().detect()),
            shutdown_on_exit=False,
        )
        self._provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(endpoint, timeout=3)))
        self._tracer = self._provider.get_tracer("laneway")
        self._spans: dict[RequestRecord | Lease, Span] = {}

    def request_started(self, record: RequestRecord) -> None:
        parent = _PROPAGATOR.extract({"traceparent": record.traceparent})
        self._spans[record] = self._tracer.start_span("request", parent, SpanKind.SERVER)

    def attempt_started(self, record: RequestRecord, lease: Lease) -> str | None:
        parent = set_span_in_context(self._spans[record])
        self._spans[lease] = span = self._tracer.start_span("attempt", parent, SpanKind.CLIENT)
        headers: dict[str, str] = {}
        _PROPAGATOR.inject(headers, set_span_in_context(span))
        return headers.get("traceparent")

    def attempt_ended(self, record: RequestRecord, lease: Lease, result: AttemptResult) -> None:
        if span := self._spans.pop(lease, None):
            fields = {
                "backend": lease.backend,
                "reason": record.route.reason if lease is record.lease else lease.reason,
                "hedge": lease.queued.hedge,
                "preempted": result.outcome is AttemptOutcome.PREEMPTED,
            }
            if lease.prefill:
                fields["prefill_backend"] = lease.prefill.backend
                self._add_phases(span, lease)
            _end(span, fields, failed=bool(result.error))

    def _add_phases(self, attempt: Span, lease: Lease) -> None:
        """Gives a split's attempt a span for each part of its time to the first token."""
        if attempt.is_recording() and (times := lease.split_times):
            parent = set_span_in_context(attempt)
            at_ns = time.time_ns() - round((time.monotonic() - lease.started_at) * 1e9)
            for name, seconds in times._asdict().items():
                span = self._tracer.start_span(name, parent, start_time=at_ns)
                span.end(at_ns := at_ns + round(seconds * 1e9))

    def request_ended(self, record: RequestRecord) -> None:
        _end(self._spans.pop(record), request_fields(record), failed=record.outcome == "failed")

    async def close(self) -> None:
        await asyncio.to_thread(self._provider.shutdown)


def _end(span: Span, fields: Mapping[str, Any], failed: bool) -> None:
    if span.is_recording():
        span.set_attributes({_NAMES.get(k) or f"laneway.{k}": v for k, v in fields.items()})
        if failed:
            span.set_status(StatusCode.ERROR)
    span.end()
