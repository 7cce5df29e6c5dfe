"""What a backend says reaches the caller, also where Laneway does not know it."""

import asyncio
import json

import pytest

from laneway.client import GenerateRequest, RerankRequest
from tests.support.backend import DONE, Answer, delta, ending, event, failure, whole, words
from tests.support.jobs import batch_line, ended, results_of, submit
from tests.support.rig import HI

SIGNED = {"extra_content": {"google": {"thought_signature": "abc"}}}
CITED = {
    "type": "url_citation",
    "url_citation": {"url": "u", "title": "t", "start_index": 0, "end_index": 1},
}
CALL = {"index": 0, "id": "c", "type": "function", "function": {"name": "f", "arguments": "{}"}}
UNUSUAL = [
    event(
        system_fingerprint="fp",
        choices=[{"delta": {"content": "a", "annotations": [CITED | {"index": 0}]}}],
    ),
    delta(content="b", annotations=[CITED | {"index": 1}], audio={"id": "x", "data": "AA"}),
    delta(tool_calls=[CALL | SIGNED], audio={"id": "x", "data": "BB"}),
    event(choices=[{"delta": {}, "finish_reason": "stop", "stop_reason": 7}]),
    event(usage={"prompt_tokens": 1, "cost": 2, "prompt_tokens_details": {"audio_tokens": 3}}),
    DONE,
]


def assert_whole(body):
    (choice,) = body["choices"]
    message, usage = choice["message"], body["usage"]
    assert (body["system_fingerprint"], choice["stop_reason"]) == ("fp", 7)
    assert (message["annotations"], message["audio"]) == (
        [CITED | {"index": n} for n in (0, 1)],
        {"id": "x", "data": "AABB"},
    )
    assert message["tool_calls"][0].items() >= SIGNED.items()
    assert (usage["cost"], usage["prompt_tokens_details"]["audio_tokens"]) == (2, 3)


async def test_unknown_fields_reach_a_whole_reply_and_a_jobs_result(rig, backend, tmp_path):
    backend.default = UNUSUAL
    async with rig.post() as reply:
        assert_whole(await reply.json())
    job = await ended(rig.grpc, await submit(rig.grpc, tmp_path, batch_line("a")))
    (result,) = await results_of(rig.grpc, job)
    assert_whole(json.loads(result.output_json)["response"]["body"])


async def test_unknown_fields_reach_a_stream(rig, backend):
    backend.default = UNUSUAL
    options = {"model": "m", "messages": HI, "stream_options": {"include_usage": True}}
    async with rig.openai.chat.completions.stream(**options) as stream:
        final = await stream.get_final_completion()
    assert (final.system_fingerprint, final.usage.cost) == ("fp", 2)
    assert final.choices[0].message.tool_calls[0].extra_content == SIGNED["extra_content"]


async def test_a_signed_tool_call_comes_back_over_grpc(rig, backend):
    backend.answer(UNUSUAL)
    request = GenerateRequest(model="m", messages=HI)
    (choice,) = (await rig.grpc.generate_unary(request)).choices
    assert json.loads(choice.extras_json)["choice"] == {"stop_reason": 7}
    request.messages.add(role="assistant", tool_calls=choice.tool_calls)
    await rig.grpc.generate_unary(request)
    assert backend.seen[1].body["messages"][1]["tool_calls"][0].items() >= SIGNED.items()


async def test_a_signed_tool_call_comes_back_on_the_messages_api(rig, backend):
    backend.answer([delta(tool_calls=[CALL | SIGNED]), *ending("tool_calls")])
    async with rig.post("/v1/messages", max_tokens=9) as reply:
        (use,) = (await reply.json())["content"]
    result = {"type": "tool_result", "tool_use_id": use["id"], "content": "ok"}
    history = [*HI, {"role": "assistant", "content": [use]}, {"role": "user", "content": [result]}]
    async with rig.post("/v1/messages", max_tokens=9, messages=history) as reply:
        assert reply.status == 200
    _, asked, answered = backend.seen[1].body["messages"]
    assert asked["tool_calls"][0].items() >= (SIGNED | {"id": answered["tool_call_id"]}).items()


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({"refusal": "no"}, {"content": None, "refusal": "no"}),
        ({"reasoning_content": "hm"}, {"reasoning": "hm", "reasoning_content": "hm"}),
        (
            {"content": [{"thinking": [{"text": "hm"}]}, {"type": "text", "text": "a"}]},
            {"reasoning": "hm", "content": "a"},
        ),
        (
            {"tool_calls": [{"id": "c", "type": "custom", "custom": {"name": "f", "input": "x"}}]},
            {"tool_calls": [{"id": "c", "type": "custom", "custom": {"name": "f", "input": "x"}}]},
        ),
    ],
)
async def test_a_message_keeps_its_shape(rig, backend, given, expected):
    backend.answer([delta(**given), *ending()])
    async with rig.post() as reply:
        assert (await reply.json())["choices"][0]["message"].items() >= expected.items()


async def test_what_an_engine_cannot_stream_is_sent_whole_and_teaches_no_ttft(rig, backend):
    ranked = [None, {"5": {"logprob": -1.5, "rank": 2, "decoded_token": "hi"}}]
    message = {"message": {"content": "a"}, "finish_reason": "stop"}
    backend.default = Answer(
        [0.3, *whole(choices=[message], prompt_logprobs=ranked).steps],
        200,
        {"content-type": "application/json"},
    )
    ask = GenerateRequest(model="m", messages=HI, prompt_logprobs=1)
    before = (await rig.grpc.explain(ask)).candidates[0].predicted_ttft
    async with rig.post(prompt_logprobs=1) as reply:
        assert (await reply.json())["prompt_logprobs"] == ranked
    streamed = [each.delta async for each in rig.grpc.generate(ask)]
    _, entry = [entry for each in streamed for entry in each.prompt_logprobs]
    assert (entry.token_id, entry.logprob, entry.rank) == (5, -1.5, 2)
    assert [seen.body["stream"] for seen in backend.seen] == [False, False]
    after = (await rig.grpc.explain(ask)).candidates[0].predicted_ttft
    assert after.ToMilliseconds() == pytest.approx(before.ToMilliseconds(), abs=5)


async def test_a_raw_prompt_with_no_limit_may_fill_the_context(rig, backend):
    await rig.grpc.generate_unary(GenerateRequest(model="m", prompt="Once"))
    assert backend.context_tokens - 20 < backend.seen[0].body["max_tokens"] < backend.context_tokens


async def test_a_history_is_made_fit_to_send(rig, backend):
    history = [{"role": "developer", "content": "x"}, {"role": "user", "content": "cut \ud83c"}]
    assert not (await rig.ask("http", messages=history)).error
    sent = [tuple(message.values()) for message in backend.seen[0].body["messages"]]
    assert sent == [("system", "x"), ("user", "cut \ufffd")]


async def test_a_long_silence_is_pinged_and_a_quick_failure_keeps_its_status(
    rig, backend, monkeypatch
):
    monkeypatch.setattr("laneway.serving.caller.PING_EVERY_S", 0.02)
    monkeypatch.setattr("laneway.serving.caller.FIRST_PING_AFTER_S", 2)
    backend.answer(failure(400), [go_on := asyncio.Event(), *words("a")])
    async with rig.post(stream=True) as reply:
        assert reply.status == 400
    async with rig.post(stream=True) as reply:
        go_on.set()
        assert (await reply.read()).startswith(b":")


async def test_a_backend_that_pings_while_it_holds_a_call_has_not_stalled(serve, backend, protocol):
    rig = await serve({"name": "a", "url": backend.url}, failover={"stall_timeout": "2s"})
    backend.answer([delta(content="a"), *[0.05, b": ping\n\n"] * 60, delta(content="b"), *ending()])
    assert (await rig.ask(protocol)).text == "ab"


async def test_a_route_that_does_not_exist_is_counted(rig):
    async with rig.post("/v1/nowhere") as reply:
        assert reply.status == 404
    assert await rig.metric("requests_total", outcome="invalid") == 1


async def test_documents_are_ranked_and_billed_at_both_servers(serve, backend):
    rig = await serve({"name": "a", "url": backend.url, "price": {"input_per_mtok": 1e6}})
    scores = [{"index": n, "relevance_score": s} for n, s in [(1, 0.75), (2, 0.5), (0, 0.25)]]
    backend.default = whole(results=scores, usage={"total_tokens": 9})
    asked = {"model": "m", "query": "q", "documents": ["a", "b", "c"], "top_n": 2}
    async with rig.session.post(f"{rig.url}/v1/rerank", json=asked) as reply:
        results = (await reply.json())["results"]
    assert [(each["index"], each["document"]["text"]) for each in results] == [(1, "b"), (2, "c")]
    ranked = await rig.grpc.rerank(RerankRequest(**asked))
    assert [(each.index, each.relevance_score) for each in ranked.results] == [(1, 0.75), (2, 0.5)]
    assert (ranked.finish.cost_dollars, backend.seen[0].path) == (9, "/v1/rerank")
