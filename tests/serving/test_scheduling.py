"""The scheduler's decisions, as they reach real callers and backends."""

import asyncio

import pytest

from laneway.client import GenerateRequest
from laneway.core.events import Load
from tests.support.backend import HANG, Answer, delta, failure, words
from tests.support.rig import HI, until

PRICE = {"input_per_mtok": 1, "output_per_mtok": 1}


@pytest.fixture
def groq(backend, monkeypatch):
    monkeypatch.setenv("GROQ_API_KEY", "key")
    return {"name": "groq", "adapter": "groq", "url": backend.url, "models": ["m"], "price": PRICE}


@pytest.mark.parametrize(("stream", "begun"), [(False, [delta(content="lost")]), (True, [])])
async def test_preempted_bulk_work_starts_again_and_its_caller_never_knows(
    rig, backend, protocol, stream, begun
):
    rig.gateway.scheduler.set_health("only", "", slots=1)
    backend.answer([*begun, HANG], words("chat"), words("bulk"))
    bulk = asyncio.create_task(rig.ask(protocol, stream, latency_class="batch"))
    await until(lambda: backend.open_replies)
    assert (await rig.ask(protocol)).text == "chat"
    assert ((await bulk).text, backend.open_replies) == ("bulk", 0)
    await rig.until_idle()
    assert await rig.metric("requests_total") == 2


async def test_a_short_rate_limit_is_waited_out(serve, groq, backend, protocol):
    backend.answer(failure(429, headers={"retry-after": "0.05"}))
    assert (await (await serve(groq)).ask(protocol)).text == "one two three"


async def test_a_providers_headers_stop_requests_that_it_would_refuse(
    serve, groq, backend, protocol
):
    rig = await serve(groq)
    headers = {"x-ratelimit-limit-tokens": "6000", "x-ratelimit-remaining-tokens": "0"}
    backend.answer(Answer(words("a"), headers=headers))
    assert (await rig.ask(protocol)).text == "a"
    refused = await rig.ask(protocol, max_tokens=3000)
    assert (refused.error, len(backend.seen)) == ("overloaded", 1)
    assert refused.retry_after_s == pytest.approx(30, abs=3)


async def test_an_engines_metrics_reveal_its_load(serve, backend):
    text = b"""vllm:num_requests_running{engine="0"} 3.0
vllm:num_requests_running{engine="1"} 4.0
vllm:num_requests_waiting{engine="0"} 2.0
vllm:num_requests_waiting_by_reason{reason="capacity"} 2.0
vllm:kv_cache_usage_perc{engine="0"} 0.5
"""
    backend.pages["/metrics"] = Answer([text])
    rig = await serve({"name": "a", "url": backend.url})
    assert rig.gateway.fleet.backends["a"].status.ranks == [Load(3, 2, 0.5), Load(4, 0)]
    assert [e.foreign_running for e in rig.gateway.scheduler.backends["a"].endpoints] == [3, 4]


async def test_explain_judges_every_backend_and_sends_nothing(serve, groq, backend):
    rig = await serve(
        groq,
        {"name": "tpu", "url": backend.url, "hardware": "tpu"},
        {"name": "gpu", "url": backend.url},
    )

    async def verdicts(**fields):
        answer = await rig.grpc.explain(GenerateRequest(model="m", messages=HI, **fields))
        return answer, [each.reason.partition(" Its cost ")[0] for each in answer.candidates]

    answer, reasons = await verdicts()
    assert (answer.latency_class, answer.backend) == ("interactive", "tpu")
    assert reasons == [
        "It charges more per token.",
        "It is chosen.",
        "It takes this class only when the preferred backends cannot.",
    ]
    assert "= dollars 0.010 + time" in answer.candidates[0].reason
    assert answer.candidates[0].cost_dollars > answer.candidates[1].cost_dollars
    assert all(candidate.predicted_ttft.ToNanoseconds() for candidate in answer.candidates)
    assert (await verdicts(n=2, seed=1))[1] == [
        "It does not support 'n'.",
        "It does not support 'seed'.",
        "It is chosen.",
    ]
    assert "neither `prefer` nor `spill`" in (await verdicts(latency_class="batch"))[1][0]
    assert (backend.seen, await rig.metric("requests_total")) == ([], 0)


async def test_a_malformed_ttft_header_is_refused(rig):
    for header, status in (("200ms", 200), ("soon", 400)):
        async with rig.post(headers={"x-laneway-ttft-target": header}) as reply:
            assert reply.status == status


async def test_bulk_tokens_are_asked_for_in_groups_once_a_few_streams_show_the_pace(rig, backend):
    tools = [{"type": "function", "function": {"name": "f"}}]
    bulk, calls = {"x-laneway-class": "batch"}, []

    async def sent(headers=bulk, **fields):
        backend.answer([delta(content="a"), HANG])
        calls.append(asyncio.create_task(rig.post(headers=headers, **fields).__aenter__()))
        await until(lambda: len(backend.seen) == len(calls))
        return backend.seen[-1].body.get("stream_interval")

    assert [await sent() for _ in range(4)] == [None, None, None, 32]
    assert [await sent(stream=True), await sent(tools=tools), await sent({})] == [None] * 3
    for call in calls:
        call.cancel()
