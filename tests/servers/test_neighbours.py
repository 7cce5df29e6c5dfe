"""What one caller does must not reach another."""

import asyncio

import grpc
import pytest

from laneway.client import GenerateRequest
from laneway.core.errors import GatewayFull
from laneway.core.request import parsed_size
from laneway.serving.pacing import ParsePacer
from tests.support.backend import HANG, delta, ending, failure, words
from tests.support.rig import HI, until

GENERATE = "/laneway.v1.InferenceService/Generate"
HEALTH = "/grpc.health.v1.Health/Check"
MIB = 1 << 20


@pytest.fixture
async def shared(serve, backend, monkeypatch):
    """Starts a gateway for the tenants `loud` and `quiet`, whose keys are their names."""
    started = []

    async def start(*more, memory_bytes=1536 * MIB, descriptors=10_000, **limits):
        monkeypatch.setattr("laneway.gateway.assembly.memory_limit_bytes", lambda: memory_bytes)
        monkeypatch.setattr("laneway.gateway.assembly.open_file_limit", lambda: descriptors)
        for name in ("loud", "quiet"):
            monkeypatch.setenv(name, name)
        tenants = [{"name": name, "api_key_env": name} for name in ("loud", "quiet")]
        tenants[0]["limits"] = limits
        entry = {"name": "first", "url": backend.url, "hardware": "tpu"}
        started.append(await serve(entry, *more, tenants=tenants))
        return started[-1]

    yield start
    for rig in started:
        await until(
            lambda permits=rig.gateway.permits: permits.slots.used == permits.memory.used == 0
        )


async def send_head(rig, key, size_bytes, path="/v1/chat/completions"):
    reader, writer = await asyncio.open_connection(*rig.gateway.addresses["http"])
    head = f"POST {path} HTTP/1.1\r\nhost: x\r\nx-api-key: {key}\r\n"
    head += f"content-length: {size_bytes}\r\n\r\n"
    writer.write(head.encode())
    return reader, writer


async def status_before_body(rig, key, size_bytes=5 * MIB, **options):
    reader, writer = await send_head(rig, key, size_bytes, **options)
    status = int((await reader.readline()).split()[1])
    writer.close()
    return status


async def silent_call(rig, key, path=GENERATE):
    """Returns the status of a gRPC call that sends no message."""
    async with grpc.aio.insecure_channel(rig.address) as channel:
        return await channel.stream_stream(path)(metadata=[("x-api-key", key)]).code()


@pytest.mark.parametrize(
    "path", ["/v1/chat/completions", "/v1/messages", "/v1/files", "/v1/batches"]
)
async def test_a_wrong_key_is_refused_on_its_headers(shared, path):
    assert await status_before_body(await shared(), "wrong", path=path) == 401


async def test_a_key_and_a_spent_limit_are_checked_before_a_message_is_read(shared):
    rig = await shared(requests_per_minute=1)
    assert await silent_call(rig, "wrong") == grpc.StatusCode.UNAUTHENTICATED
    assert not (await rig.ask("grpc", key="loud")).error
    assert await silent_call(rig, "loud") == grpc.StatusCode.RESOURCE_EXHAUSTED
    assert await status_before_body(rig, "loud") == 429
    assert await rig.metric("tenant_requests_total", tenant="loud", outcome="refused") == 2
    assert await rig.metric("requests_total", outcome="invalid") == 1


async def test_a_refused_caller_may_finish_sending_and_then_read_why(shared):
    reader, writer = await send_head(await shared(), "wrong", 20 * MIB)
    writer.write(b"x" * 20 * MIB)
    await writer.drain()
    assert b"not valid" in await reader.readuntil(b"}}")
    writer.close()


async def test_unfinished_bodies_take_only_their_tenants_share_of_memory(shared, protocol):
    rig = await shared()
    held = [await send_head(rig, "loud", 31 * MIB) for _ in range(4)]
    await until(lambda: rig.gateway.permits.slots.used == 4)
    assert await status_before_body(rig, "loud", 31 * MIB) == 429
    assert not (
        await rig.ask(protocol, key="quiet", messages=[{"role": "user", "content": "x" * MIB}])
    ).error
    assert 0.7 < await rig.metric("request_memory_ratio") <= 0.8
    for _, writer in held:
        writer.close()


async def test_a_body_of_tiny_values_is_weighed_before_it_is_parsed(shared, protocol):
    rig = await shared(memory_bytes=64 * MIB)
    tiny = {"stop": ["a"] * 300_000}
    assert (
        "too large for this gateway's memory"
        in (await rig.ask(protocol, key="loud", **tiny)).message
    )


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b"\x12\x00" * 16_000_000, "at most 10000 messages"),
        (b"\x12\xc0\x9a\x0c" + b"\x1a\x00" * 100_000, "at most 100,000 values"),
        (b"\x12\xff" * 20_000, "not a GenerateRequest"),
        (b"\xff", "not a GenerateRequest"),
    ],
    ids=["messages", "images", "long nonsense", "short nonsense"],
)
async def test_grpcs_shape_is_checked_before_it_is_parsed(shared, monkeypatch, data, words):
    monkeypatch.setattr("laneway.servers.grpc.parsing.MAX_VALUES", 100_000)
    rig = await shared()
    async with grpc.aio.insecure_channel(rig.address, compression=grpc.Compression.Gzip) as channel:
        call = channel.unary_stream(GENERATE)(data, metadata=[("x-api-key", "loud")])
        assert await call.code() == grpc.StatusCode.INVALID_ARGUMENT
        assert words in await call.details()


@pytest.mark.parametrize("path", [GENERATE, HEALTH])
async def test_grpc_calls_that_never_send_give_way(shared, monkeypatch, path):
    monkeypatch.setattr("laneway.servers.grpc.stream.SEND_TIMEOUT_S", 0.05)
    rig = await shared()
    calls = [asyncio.create_task(silent_call(rig, "loud", path)) for _ in range(12)]
    assert await next(asyncio.as_completed(calls)) == grpc.StatusCode.RESOURCE_EXHAUSTED
    for key in ("quiet", "loud"):
        assert not (await rig.ask("grpc", key=key)).error
    for call in calls:
        call.cancel()


async def test_a_health_check_does_not_wait_behind_silent_ones(shared, monkeypatch):
    monkeypatch.setattr("laneway.servers.grpc.handler.MAX_KEYLESS_CALLS", 150)
    rig = await shared()
    async with grpc.aio.insecure_channel(rig.address) as channel:
        silent = [channel.stream_stream(HEALTH)() for _ in range(200)]
        await until(lambda: any(call.done() for call in silent))
        assert await channel.unary_unary(HEALTH)(b"") == b"\x08\x01"
        assert sum(call.done() for call in silent) < 100


async def test_slow_senders_within_their_share_are_not_hurried(shared):
    rig = await shared()
    async with grpc.aio.insecure_channel(rig.address) as channel:
        start = channel.stream_stream("/laneway.v1.InferenceService/ListModels")
        calls = [start(metadata=[("x-api-key", key)]) for key in ["quiet"] * 5 + ["loud"] * 12]
        await until(lambda: rig.gateway.permits.slots.used == len(calls))
        for call in calls[:5]:
            await call.write(b"")
        assert all([await call.read() for call in calls[:5]])


async def test_a_whole_grpc_reply_that_is_never_read_is_cut_off(shared, backend, monkeypatch):
    monkeypatch.setattr("laneway.serving.caller.stall_timeout_s", lambda _: 0.1)
    rig = await shared()
    backend.answer(words(*["x" * MIB] * 3))
    request = GenerateRequest(model="m", messages=HI).SerializeToString()
    options = [("grpc.http2.bdp_probe", 0)]
    async with grpc.aio.insecure_channel(rig.address, options) as channel:
        call = channel.unary_stream(GENERATE + "Unary")(request, metadata=[("x-api-key", "loud")])
        await call.initial_metadata()
        await until(lambda: backend.seen and not rig.gateway.permits.slots.used)
        assert not rig.gateway.permits.memory.used


@pytest.mark.parametrize(("key", "answers"), [("wrong", 2), ("loud", 4)])
async def test_only_a_tenant_can_pipeline_large_headers(shared, key, answers):
    rig = await shared()
    reader, writer = await asyncio.open_connection(*rig.gateway.addresses["http"])
    head = f"GET /v1/models HTTP/1.1\r\nhost: x\r\nx-api-key: {key}\r\nx: {'x' * 9000}\r\n"
    writer.write((f"{head}\r\n" * 3 + f"{head}connection: close\r\n\r\n").encode())
    assert (await reader.read()).count(b"HTTP/1.1 ") == answers
    writer.close()


async def test_a_cap_holds_though_the_backend_ignores_max_tokens(shared, backend):
    rig = await shared(tokens_per_day=500)
    backend.answer([*[delta(content="a")] * 50, 0.002] * 160 + ending(completion=8000))
    assert 400 < len((await rig.ask("http", key="loud", max_tokens=16)).text) < 600


def test_a_body_with_an_emoji_weighs_more():
    assert parsed_size(b"a" * 2 * MIB + "🙂".encode(), 1) > 1.9 * parsed_size(b"a" * 2 * MIB, 1)


@pytest.mark.parametrize("status", [400, 403])
async def test_a_backends_key_and_private_names_reach_no_caller(
    serve, backend, monkeypatch, status
):
    monkeypatch.setenv("KEY", "AbCdEfGh-IjKl")
    rig = await serve({"name": "only", "url": backend.url, "api_key_env": "KEY"})
    private = "AbCdEfGh-IjKl /srv/x/chat.jinja fd00::12 vllm-0.prod.svc.cluster.local"
    backend.default = failure(status, f"messages.0 {private}")
    assert (await rig.ask("http")).message.endswith("messages.0" + " [hidden]" * 4)


async def test_one_tenant_cannot_take_every_slot(shared, backend, protocol):
    rig = await shared(descriptors=150)
    backend.answer(*[[delta(content="a"), HANG]] * 16)
    calls = [asyncio.create_task(rig.ask(protocol, key="loud")) for _ in range(20)]
    await until(lambda: sum(call.done() for call in calls) == 4 and len(backend.seen) == 16)
    assert {call.result().error for call in calls if call.done()} == {"overloaded"}
    assert not (await rig.ask(protocol, key="quiet")).error
    for call in calls:
        call.cancel()


async def test_idle_connections_make_way_for_others(shared):
    rig = await shared(descriptors=140)
    assert not (await rig.ask("http", key="quiet")).error
    idle = [await asyncio.open_connection(*rig.gateway.addresses["http"]) for _ in range(100)]
    assert await idle[0][0].read() == b""
    results = await asyncio.gather(*(rig.ask("http", key="quiet") for _ in range(5)))
    assert [result.error for result in results] == [""] * 5
    for _, writer in idle:
        writer.close()


def test_large_bodies_wait_their_turn_and_then_are_refused():
    pacer = ParsePacer()
    waits_s = [(pacer.wait_s("loud", 0), pacer.charge("loud", 64 * MIB, 0))[0] for _ in range(3)]
    assert waits_s == [0, 1.5, 3.5]
    with pytest.raises(GatewayFull):
        pacer.wait_s("loud", 0)
    assert pacer.wait_s("loud", 6) == pacer.wait_s("quiet", 0) == 0


@pytest.mark.parametrize("status", [500, 403])
async def test_a_request_that_a_backend_fails_opens_no_breaker(shared, backend, status):
    rig, good = await shared(), backend.default
    refusal = failure(status, "no vision at http://10.0.0.7:8000/x for org_01abcdefgh")
    backend.default = lambda body: good if body["messages"] == HI else refusal
    for n in range(30):
        result = await rig.ask("http", key="loud", messages=[{"role": "user", "content": str(n)}])
        assert result.message.endswith("no vision at [hidden] for [hidden]")
    assert await rig.metric("backend_up") == 1
    assert not (await rig.ask("http", key="quiet")).error


async def test_a_tenant_avoids_a_backend_that_fails_only_its_requests(shared, backend, fake):
    rig, good = await shared({"name": "second", "url": (await fake()).url}), backend.default
    backend.default = lambda body: good if body["messages"] == HI else failure(500)
    poison = [{"role": "user", "content": "poison"}]
    assert {(await rig.ask("http", key="loud", messages=poison)).backend for _ in range(15)} == {
        "second"
    }
    assert len(backend.seen) == 10
    assert (await rig.ask("http", key="quiet")).backend == "first"
