"""OpenTelemetry spans: one for a request, and one for each of its attempts. It needs the extra."""

import asyncio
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

from laneway.config.schema import Tracing

# The log's fields, by their names in the GenAI conventions. The rest are under `laneway.`.
_NAMES = {
    "model": "gen_ai.request.model",
    "prompt_tokens": "gen_ai.usage.input_tokens",
    "completion_tokens": "gen_ai.usage.output_tokens",
    "error": "error.type",
}
_PROPAGATOR = TraceContextTextMapPropagator()


class Tracer:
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

    def request(self, traceparent: str) -> Span:
        parent = _PROPAGATOR.extract({"traceparent": traceparent})
        return self._tracer.start_span("request", parent, SpanKind.SERVER)

    def attempt(self, request: Span) -> tuple[Span, str]:
        """The span, and the `traceparent` that names it."""
        span = self._tracer.start_span("attempt", set_span_in_context(request), SpanKind.CLIENT)
        headers: dict[str, str] = {}
        _PROPAGATOR.inject(headers, set_span_in_context(span))
        return span, headers.get("traceparent", "")

    def end(self, span: Span, fields: Mapping[str, Any], failed: bool) -> None:
        if span.is_recording():
            span.set_attributes({_NAMES.get(k) or f"laneway.{k}": v for k, v in fields.items()})
            if failed:
                span.set_status(StatusCode.ERROR)
        span.end()

    async def close(self) -> None:
        await asyncio.to_thread(self._provider.shutdown)
