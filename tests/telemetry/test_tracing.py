import pytest
from aiohttp import web
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from laneway.client import GenerateRequest
from laneway.v1.inference_pb2_grpc import InferenceServiceStub
from tests.support.backend import failure
from tests.support.engine import prefilled
from tests.support.rig import free_port, until

TRACE, CALLER = "ab" * 16, "cd" * 8
CONTEXT = f"00-{TRACE}-{CALLER}-01"
SECRET = [{"role": "user", "content": "a secret prompt"}]


@pytest.fixture
async def collector(monkeypatch):
    """An OTLP collector's address, and the spans that it has been sent."""
    monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "20")
    spans, app, port = [], web.Application(), free_port()

    async def take(request):
        for resource in ExportTraceServiceRequest.FromString(await request.read()).resource_spans:
            spans.extend(span for scope in resource.scope_spans for span in scope.spans)
        return web.Response()

    app.router.add_post("/v1/traces", take)
    await (runner := web.AppRunner(app)).setup()
    await web.TCPSite(runner, "127.0.0.1", port).start()
    yield f"http://127.0.0.1:{port}", spans
    await runner.cleanup()


async def ask(rig, protocol, traceparent):
    if protocol == "grpc":
        request, stub = GenerateRequest(model="m", messages=SECRET), rig.grpc._channel
        await InferenceServiceStub(stub).GenerateUnary(
            request, metadata=[("traceparent", traceparent)]
        )
    else:
        async with rig.post(headers={"traceparent": traceparent}, messages=SECRET) as reply:
            assert reply.status == 200


@pytest.mark.parametrize(("given", "passed"), [(CONTEXT, CONTEXT), (f"{CONTEXT}; x", None)])
async def test_without_tracing_a_sound_context_is_passed_on(rig, backend, protocol, given, passed):
    await ask(rig, protocol, given)
    assert backend.seen[0].headers.get("traceparent") == passed


async def test_each_attempt_is_a_span_that_its_backend_is_told(collector, serve, fake, protocol):
    (endpoint, spans), bad, good = collector, await fake(), await fake()
    bad.answer(failure(500))
    rig = await serve(
        {"name": "bad", "url": bad.url},
        {"name": "good", "url": good.url},
        classes={"standard": {"prefer": "bad", "spill": "good"}},
        tracing={"endpoint": endpoint},
    )
    await ask(rig, protocol, CONTEXT)
    await until(lambda: len(spans) == 3)
    *attempts, request = spans
    assert (request.trace_id.hex(), request.parent_span_id.hex()) == (TRACE, CALLER)
    for span, backend in zip(attempts, (bad, good), strict=True):
        assert span.parent_span_id == request.span_id
        assert backend.seen[0].headers["traceparent"] == f"00-{TRACE}-{span.span_id.hex()}-01"
    assert [bool(span.status.code) for span in spans] == [True, False, False]
    attributes = {each.key: each.value.string_value for each in request.attributes}
    assert (attributes["gen_ai.request.model"], attributes["laneway.backend"]) == ("m", "good")
    assert "secret" not in str(spans)


async def test_a_split_has_a_span_for_each_part_of_its_first_token(collector, serve, fake):
    (endpoint, spans), p, d = collector, await fake(), await fake()
    p.default = prefilled()
    rig = await serve(
        {"name": "p", "url": p.url, "role": "prefill", "transfer_group": "cpu"},
        {"name": "d", "url": d.url, "role": "decode", "hardware": "cpu"},
        classes={"interactive": {"prefer": "owned", "ttft": "60s", "hedge": False}},
        tracing={"endpoint": endpoint},
    )
    await rig.ask("http", messages=[{"role": "user", "content": "word " * 1000}])
    await until(lambda: len(spans) == 5)
    (attempt,) = (span for span in spans if span.name == "attempt")
    parts = [span for span in spans if span.parent_span_id == attempt.span_id]
    assert [span.name for span in parts] == ["prefill", "transfer", "first_step"]
    assert parts[0].end_time_unix_nano == parts[1].start_time_unix_nano
    assert p.seen[0].headers["traceparent"] == d.seen[0].headers["traceparent"]
