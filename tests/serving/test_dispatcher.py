"""A request's life, through both servers."""

import asyncio
import errno
import logging
import socket

import pytest

from laneway.telemetry.logs import Formatter
from tests.support.backend import DONE, DROP, HANG, delta, ending, event, failure, words
from tests.support.rig import Result, free_port, until


@pytest.fixture
async def fleet(serve, fake, monkeypatch):
    monkeypatch.setenv("GROQ_API_KEY", "provider-key")
    gpu, lpu = await fake("big/m"), await fake("their-m")
    rig = await serve(
        {"name": "gpu", "url": gpu.url, "models": {"m": "big/m"}},
        {"name": "lpu", "adapter": "groq", "url": lpu.url, "models": {"m": "their-m"}},
        rules=[{"when": {"user": "private"}, "require": ["owned"]}],
    )
    return rig, gpu, lpu


async def test_each_class_goes_to_its_hardware_under_that_backends_model_name(fleet, protocol):
    rig, gpu, lpu = fleet
    chat, bulk = (
        await rig.ask(protocol),
        await rig.ask(protocol, stream=False, latency_class="batch"),
    )
    assert (chat.text, chat.latency_class, chat.backend) == ("one two three", "interactive", "lpu")
    assert (bulk.text, bulk.latency_class, bulk.backend) == ("one two three", "batch", "gpu")
    assert [lpu.seen[0].body["model"], gpu.seen[0].body["model"]] == ["their-m", "big/m"]
    assert gpu.seen[0].body["stream"] is True


async def test_require_is_not_crossed_even_when_the_only_allowed_backend_fails(fleet, protocol):
    rig, gpu, lpu = fleet
    gpu.default = failure(500, "out of memory")
    result = await rig.ask(protocol, user="private")
    assert (result.error, lpu.seen) == ("backend_failed", [])
    assert "backend gpu failed" in result.message
    assert "out of memory" in result.message


async def test_a_meaningful_parameter_limits_the_backends_and_a_neutral_one_does_not(
    fleet, protocol
):
    rig, _, lpu = fleet
    assert (await rig.ask(protocol, frequency_penalty=0.5)).backend == "gpu"
    assert (await rig.ask(protocol, frequency_penalty=0, n=1, top_k=0)).backend == "lpu"
    assert not {"frequency_penalty", "n", "top_k"} & lpu.seen[0].body.keys()


async def test_a_feature_that_no_backend_has_is_named(serve, backend, protocol):
    rig = await serve({"name": "tpu", "url": backend.url, "hardware": "tpu"})
    result = await rig.ask(protocol, seed=1)
    assert result.error == "unsupported"
    assert "'seed'" in result.message


async def test_policy_that_leaves_no_backend_says_so(serve, backend, protocol):
    rig = await serve({"name": "a", "url": backend.url}, rules=[{"require": ["eu"]}])
    result = await rig.ask(protocol)
    assert result.error == "forbidden_by_policy"
    assert "eu" in result.message


async def test_an_unknown_model_is_refused_with_the_known_ones(serve, fake, protocol):
    rig = await serve({"name": "a", "url": (await fake("alpha", "beta")).url})
    result = await rig.ask(protocol, model="gamma")
    assert result.error == "model_not_found"
    assert "alpha, beta" in result.message


@pytest.mark.parametrize("models", [[], ["m"]])
async def test_an_unreachable_backend_is_named_with_the_cause(serve, protocol, models):
    rig = await serve({"name": "gone", "url": f"127.0.0.1:{free_port()}", "models": models})
    result = await rig.ask(protocol)
    assert result.error == "unavailable"
    words = "this interactive request is up: gone" if models else "backend gone is down"
    assert f"{words} (cannot connect: connection refused)" in result.message
    assert result.retry_after_s


async def test_batch_waits_for_its_gpus_and_never_drifts_to_a_paid_api(
    quick_probes, fleet, protocol
):
    rig, gpu, lpu = fleet
    gpu.healthy = False
    await rig.until_metric("backend_up", 0, backend="gpu")
    bulk = asyncio.create_task(rig.ask(protocol, latency_class="batch"))
    await rig.until_metric("queued_requests", 1, class_="batch")
    gpu.healthy = True
    assert ((await bulk).backend, lpu.seen) == ("gpu", [])


@pytest.mark.parametrize(
    "answer",
    [
        failure(503),
        failure(429, headers={"retry-after": "9"}),
        [delta(role="assistant"), event(error={"message": "engine dead", "code": 500}), DONE],
        [delta(role="assistant"), DROP],
    ],
)
async def test_a_failure_before_any_token_is_absorbed_by_another_backend(fleet, protocol, answer):
    rig, _, lpu = fleet
    lpu.default = answer
    result = await rig.ask(protocol)
    assert (result.text, result.backend, result.error) == ("one two three", "gpu", "")


async def test_a_call_that_is_not_streamed_starts_again_after_some_text(fleet, protocol):
    rig, _, lpu = fleet
    lpu.default = [delta(content="lost"), DROP]
    result = await rig.ask(protocol, stream=False, latency_class="interactive")
    assert (result.text, result.backend) == ("one two three", "gpu")


@pytest.mark.parametrize("end", [DROP, DONE])
async def test_a_stream_cut_short_ends_in_an_error_and_never_an_invented_stop(
    rig, backend, protocol, end
):
    backend.default = [delta(content="one"), end]
    result = await rig.ask(protocol)
    assert (result.text, result.error) == ("one", "backend_failed")


async def test_a_callers_error_keeps_its_cause_and_is_not_retried(fleet, protocol):
    rig, gpu, lpu = fleet
    lpu.default = failure(400, "the prompt is absurd. " + "é" * 20_000)
    for _ in range(10):
        result = await rig.ask(protocol)
        assert (result.error, gpu.seen) == ("invalid_request", [])
    assert "the prompt is absurd" in result.message
    assert len(result.message) < 1000
    assert await rig.metric("backend_up", backend="lpu") == 1


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize(
    "steps", [[HANG], [delta(role="assistant"), HANG], [delta(content="a"), HANG]]
)
async def test_a_caller_that_leaves_stops_the_engine_in_any_phase(
    rig, backend, protocol, stream, steps
):
    backend.default = steps
    call = asyncio.create_task(rig.ask(protocol, stream))
    await until(lambda: backend.open_replies == 1)
    call.cancel()
    await until(lambda: backend.open_replies == 0)
    await rig.until_idle()
    assert await rig.metric("requests_total", outcome="cancelled") == 1


async def test_a_caller_that_leaves_while_queued_is_forgotten(serve, protocol):
    rig = await serve({"name": "gone", "url": f"127.0.0.1:{free_port()}", "models": ["m"]})
    call = asyncio.create_task(rig.ask(protocol, latency_class="batch"))
    await rig.until_metric("queued_requests", 1)
    call.cancel()
    await rig.until_idle()
    assert await rig.metric("requests_total", outcome="cancelled", class_="batch") == 1


async def test_keys_pick_the_tenant_its_ceiling_and_its_own_cache(
    serve, backend, protocol, monkeypatch
):
    monkeypatch.setenv("A_KEY", "key-a\n")
    monkeypatch.setenv("B_KEY", "key-b")
    tenants = [
        {"name": "a", "api_key_env": "A_KEY"},
        {"name": "b", "api_key_env": "B_KEY", "max_class": "batch"},
    ]
    rig = await serve({"name": "only", "url": backend.url}, tenants=tenants)
    assert (await rig.ask(protocol)).error == "invalid_api_key"
    assert (await rig.ask(protocol, key="key-c")).error == "invalid_api_key"
    assert (await rig.ask(protocol, key="key-a")).latency_class == "interactive"
    assert (await rig.ask(protocol, key="key-b")).latency_class == "batch"
    assert len({seen.body["cache_salt"] for seen in backend.seen}) == 2
    assert all("authorization" not in seen.headers for seen in backend.seen)
    async with rig.session.get(f"{rig.url}/v1/models") as reply:
        assert reply.status == 401


async def test_keys_and_prompts_stay_out_of_the_log(fleet, protocol, caplog):
    rig, gpu, lpu = fleet
    caplog.set_level(logging.INFO, "laneway")
    secret = [{"role": "user", "content": "SECRET"}]
    lpu.answer(
        failure(500, "choked on SECRET"), failure(400, "SECRET"), failure(401, "provider-key")
    )
    gpu.default = failure(500, "choked on SECRET")
    for _ in range(3):
        result = await rig.ask(protocol, key="SECRET", messages=secret, user="SECRET")
        assert "provider-key" not in result.message
    await rig.ask(protocol, model="SECRET")
    lines = "\n".join(map(Formatter(as_json=True).format, caplog.records))
    assert lines.count('"message":"request"') == 4
    assert "SECRET" not in lines
    assert "provider-key" not in lines


async def test_an_adapter_that_crashes_is_a_backend_failure(rig, protocol, monkeypatch):
    async def crash(request, receiver):
        raise KeyError("a prompt")

    monkeypatch.setattr(rig.gateway.fleet.backends["only"].adapter, "generate", crash)
    result = await rig.ask(protocol)
    assert result.error == "backend_failed"
    assert "KeyError" in result.message
    await rig.until_idle()


async def test_a_drain_turns_unready_at_once_and_lets_streams_finish(rig, backend, protocol):
    go_on, result = asyncio.Event(), Result()
    backend.answer([delta(content="one"), go_on, delta(content=" two"), *ending()])
    call = asyncio.create_task(rig.ask(protocol, result=result))
    await until(lambda: result.pieces)
    drain = asyncio.create_task(rig.gateway.drain())
    async with rig.session.get(f"{rig.admin}/readyz") as reply:
        assert reply.status == 503

    def is_refused():
        with socket.socket() as probe:
            return probe.connect_ex(tuple(rig.gateway.addresses[protocol])) == errno.ECONNREFUSED

    await until(is_refused)
    go_on.set()
    await asyncio.gather(call, drain)
    assert (result.text, result.error) == ("one two", "")


async def test_a_stream_that_outlasts_the_grace_time_gets_an_explicit_error(
    serve, backend, protocol
):
    rig = await serve({"name": "only", "url": backend.url}, shutdown_grace="50ms")
    backend.default, result = [delta(content="one"), HANG], Result()
    call = asyncio.create_task(rig.ask(protocol, result=result))
    await until(lambda: result.pieces)
    await asyncio.gather(call, rig.gateway.drain())
    assert (result.text, result.error) == ("one", "unavailable")


async def test_a_six_megabyte_request_is_served(rig, backend, protocol):
    backend.default = words("ok")
    result = await rig.ask(protocol, messages=[{"role": "user", "content": "x" * 6_000_000}])
    assert result.text == "ok"
    assert len(backend.seen[0].body["messages"][0]["content"]) == 6_000_000


@pytest.mark.parametrize(
    "fields",
    [
        {"message": "This model's maximum context length is 2048 tokens."},
        {"message": "request (3031 tokens) exceeds the available context size (2048 tokens)"},
        {"message": "Please reduce the length.", "code": "context_length_exceeded"},
    ],
)
async def test_a_prompt_that_does_not_fit_has_a_code_of_its_own(rig, backend, protocol, fields):
    backend.answer(failure(400, **fields))
    assert (await rig.ask(protocol)).error == "context_length_exceeded"
