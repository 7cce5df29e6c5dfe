import pytest
from aiohttp import web
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from laneway.client import GenerateRequest
from laneway.v1.inference_pb2_grpc import InferenceServiceStub
from tests.support.backend import DONE, delta, event, failure, whole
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


def plain(value):
    held = getattr(value, kind := value.WhichOneof("value"))
    return [*map(plain, held.values)] if kind == "array_value" else held


def attributes(span):
    return {each.key: plain(each.value) for each in span.attributes}


def conventional(span):
    return {k: v for k, v in attributes(span).items() if not k.startswith("laneway.")}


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
    bad.answer(failure(500, "a secret prompt is bad"))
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
    failed, _, overall = map(attributes, spans)
    assert (overall["gen_ai.request.model"], overall["laneway.backend"]) == ("m", "good")
    assert failed["error.type"] == "backend_failed"
    assert failed["gen_ai.response.finish_reasons"] == ["error"]
    assert ["gen_ai.usage.input_tokens" in attributes(s) for s in spans] == [False, True, False]
    assert "secret" not in str(spans)


async def test_a_split_has_a_span_for_each_part_of_its_first_token(collector, serve, fake):
    (endpoint, spans), p, d = collector, await fake(), await fake()
    p.default = prefilled()
    rig = await serve(
        {"name": "p", "url": p.url, "role": "prefill", "transfer_group": "cpu"},
        {"name": "d", "url": d.url, "role": "decode", "hardware": "cpu"},
        classes={"interactive": {"prefer": "owned", "ttft": "60s"}},
        tracing={"endpoint": endpoint},
    )
    await rig.ask("http", messages=[{"role": "user", "content": "word " * 1000}])
    await until(lambda: len(spans) == 5)
    (attempt,) = (span for span in spans if span.name == "chat m")
    parts = [span for span in spans if span.parent_span_id == attempt.span_id]
    assert [span.name for span in parts] == ["prefill", "transfer", "first_step"]
    assert parts[0].end_time_unix_nano == parts[1].start_time_unix_nano
    assert p.seen[0].headers["traceparent"] == d.seen[0].headers["traceparent"]


async def test_an_attempt_follows_the_gen_ai_conventions(collector, serve, fake):
    (endpoint, spans), backend = collector, await fake("org/own")
    details = {
        "prompt_tokens_details": {"cached_tokens": 4},
        "completion_tokens_details": {"reasoning_tokens": 2},
    }
    usage = event(choices=[], usage={"prompt_tokens": 7, "completion_tokens": 3} | details)
    backend.answer([delta(content="a secret reply"), delta("length"), usage, DONE])
    rig = await serve(
        {"name": "gpu", "url": backend.url, "models": {"m": "org/own"}},
        models={"smart": "m"},
        tracing={"endpoint": endpoint},
    )
    given = {"temperature": 1, "top_p": 0.5, "seed": 3, "max_tokens": 3, "reasoning_effort": "low"}
    given |= {"stop": ["secret"], "user": "secret", "response_format": {"type": "json_object"}}
    await rig.ask("http", model="smart", messages=SECRET, session_id="talk-1", **given)
    await until(lambda: len(spans) == 2)
    attempt, request = spans
    assert (attempt.name, attempt.kind) == ("chat org/own", attempt.SPAN_KIND_CLIENT)
    found = conventional(attempt)
    assert found.pop("gen_ai.response.time_to_first_chunk") > 0
    assert isinstance(found["gen_ai.request.temperature"], float)
    assert found == {
        "gen_ai.operation.name": "chat",
        "gen_ai.provider.name": "vllm",
        "gen_ai.conversation.id": "talk-1",
        "gen_ai.output.type": "json",
        "gen_ai.request.model": "org/own",
        "gen_ai.request.stream": True,
        "gen_ai.request.temperature": 1,
        "gen_ai.request.top_p": 0.5,
        "gen_ai.request.seed": 3,
        "gen_ai.request.max_tokens": 3,
        "gen_ai.request.reasoning.level": "low",
        "gen_ai.response.model": "org/own",
        "gen_ai.response.finish_reasons": ["length"],
        "gen_ai.usage.input_tokens": 7,
        "gen_ai.usage.output_tokens": 3,
        "gen_ai.usage.cache_read.input_tokens": 4,
        "gen_ai.usage.reasoning.output_tokens": 2,
        "server.address": "127.0.0.1",
        "server.port": backend.port,
    }
    assert conventional(request) == {"gen_ai.request.model": "smart", "gen_ai.response.model": "m"}
    assert attributes(request)["laneway.prompt_tokens"] == 7
    assert "secret" not in str(spans)


async def test_embeddings_and_completions_have_their_own_operations(collector, serve, backend):
    endpoint, spans = collector
    vectors = [{"index": 0, "embedding": [1.0]}]
    backend.answer(
        whole(data=vectors, usage={"prompt_tokens": 2}),
        [event(choices=[{"index": 0, "text": "a", "finish_reason": "stop"}]), DONE],
    )
    rig = await serve({"name": "gpu", "url": backend.url}, tracing={"endpoint": endpoint})
    await rig.openai.embeddings.create(model="m", input="secret")
    await rig.openai.completions.create(model="m", prompt="secret")
    await until(lambda: len(spans) == 4)
    embedding, _, completion, _ = spans
    assert (embedding.name, completion.name) == ("embeddings m", "text_completion m")
    assert conventional(embedding)["gen_ai.usage.input_tokens"] == 2
    assert "gen_ai.response.finish_reasons" not in conventional(embedding)
    assert "gen_ai.request.stream" not in conventional(completion)
    assert "secret" not in str(spans)


async def test_a_callers_odd_values_are_left_out_or_cut(collector, serve, backend):
    endpoint, spans = collector
    rig = await serve({"name": "gpu", "url": backend.url}, tracing={"endpoint": endpoint})
    await rig.ask("http", seed=2**63, reasoning_effort="secret", session_id="s" * 200)
    await until(lambda: len(spans) == 2)
    assert "gen_ai.request.seed" not in (found := conventional(spans[0]))
    assert len(found["gen_ai.conversation.id"]) == 128
    assert "secret" not in str(spans)
