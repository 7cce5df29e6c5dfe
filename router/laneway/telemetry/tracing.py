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
from laneway.core.request import Call, Request
from laneway.scheduling.state.queued import Lease
from laneway.telemetry.access_log import request_fields
from laneway.telemetry.gen_ai import Sent, request_attributes, response_attributes
from laneway.telemetry.observers import Observer
from laneway.telemetry.record import RequestRecord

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
        self._tracer = self._provider.get_tracer("laneway", version("laneway"))
        self._requests: dict[RequestRecord, Span] = {}
        self._attempts: dict[Lease, tuple[Span, Sent]] = {}

    def request_started(self, record: RequestRecord) -> None:
        parent = _PROPAGATOR.extract({"traceparent": record.traceparent})
        self._requests[record] = self._tracer.start_span("request", parent, SpanKind.SERVER)

    def attempt_started(
        self, record: RequestRecord, lease: Lease, call: Call, request: Request
    ) -> str | None:
        model = call.tuned.engine_name if call.tuned else lease.deployment.own_name
        sent, parent = Sent(request.operation, model), set_span_in_context(self._requests[record])
        span = self._tracer.start_span(f"{sent.operation_name} {model}", parent, SpanKind.CLIENT)
        self._attempts[lease] = span, sent
        if span.is_recording():
            span.set_attributes(request_attributes(lease, sent, request, call.session))
        headers: dict[str, str] = {}
        _PROPAGATOR.inject(headers, set_span_in_context(span))
        return headers.get("traceparent")

    def attempt_ended(self, record: RequestRecord, lease: Lease, result: AttemptResult) -> None:
        if lease not in self._attempts:  # It was never sent.
            return
        span, sent = self._attempts.pop(lease)
        if span.is_recording():
            fields = {
                "backend": lease.backend,
                "reason": record.route.reason if lease is record.lease else lease.reason,
                "hedge": lease.queued.hedge,
                "preempted": result.outcome is AttemptOutcome.PREEMPTED,
            }
            if lease.prefill:
                fields["prefill_backend"] = lease.prefill.backend
                self._add_phases(span, lease)
            span.set_attributes(_as_own(fields) | response_attributes(lease, result, sent))
            if result.error:
                span.set_status(StatusCode.ERROR)
        span.end()

    def _add_phases(self, attempt: Span, lease: Lease) -> None:
        """Gives a split's attempt a span for each part of its time to the first token."""
        if times := lease.split_times:
            parent = set_span_in_context(attempt)
            at_ns = time.time_ns() - round((time.monotonic() - lease.started_at) * 1e9)
            for name, seconds in times._asdict().items():
                span = self._tracer.start_span(name, parent, start_time=at_ns)
                span.end(at_ns := at_ns + round(seconds * 1e9))

    def request_ended(self, record: RequestRecord) -> None:
        """Its tokens are under `laneway.`, or a sum over the trace would count them twice."""
        if (span := self._requests.pop(record)).is_recording():
            fields = request_fields(record)
            named = {
                "gen_ai.request.model": record.requested_model or record.model,
                "gen_ai.response.model": record.outcome in ("on_target", "late") and record.model,
                "error.type": fields.pop("error", None),
            }
            span.set_attributes(_as_own(fields) | {k: v for k, v in named.items() if v})
            if record.outcome == "failed":
                span.set_status(StatusCode.ERROR)
        span.end()

    async def close(self) -> None:
        await asyncio.to_thread(self._provider.shutdown)


def _as_own(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {f"laneway.{name}": value for name, value in fields.items()}
