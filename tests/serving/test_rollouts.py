"""A trainer's requests: token ids in and out, and engines that pause for new weights."""

import asyncio
import json

import pytest

from laneway.client import GenerateRequest
from tests.support.backend import DONE, DROP, delta, ending, event, whole
from tests.support.jobs import ended, results_of, submit
from tests.support.rig import HI, until
from tests.support.spying import watchdog_sweeps

GENERATE = "/inference/v1/generate"
ASKED = {"token_ids": [1, 2], "sampling_params": {"max_tokens": 2, "logprobs": 1}}
LOGPROBS = {"content": [{"token_id": 7, "logprob": -0.5}, {"token_id": 8, "logprob": -1.0}]}
CHOICE = {"index": 0, "token_ids": [7, 8], "logprobs": LOGPROBS, "finish_reason": "abort"}


def with_ids(text, *ids, **fields):
    return event(choices=[{"delta": {"content": text}, "token_ids": ids}], **fields)


@pytest.fixture
async def pair(serve, fake, quick_probes):
    backends = {"a": await fake(), "b": await fake()}
    for each in backends.values():
        each.pages["/is_paused"] = whole(is_paused=False)
    return await serve(*({"name": k, "url": v.url} for k, v in backends.items())), backends


async def test_token_ids_go_in_and_out_over_http_and_in_a_job(rig, backend, tmp_path):
    backend.default = whole(choices=[CHOICE])
    async with rig.session.post(rig.url + GENERATE, json=ASKED) as reply:
        assert (await reply.json())["choices"] == [CHOICE]
    assert (backend.seen[0].path, backend.seen[0].body.items() >= ASKED.items()) == (GENERATE, True)
    job = await ended(
        rig.grpc, await submit(rig.grpc, tmp_path, json.dumps(ASKED | {"model": "m"}))
    )
    (result,) = await results_of(rig.grpc, job)
    assert json.loads(result.output_json)["response"]["body"]["choices"] == [CHOICE]


async def test_grpc_has_typed_token_ids(rig, backend):
    backend.default = [with_ids("a", 7, prompt_token_ids=[1, 2]), with_ids("", 8), *ending()]
    request = GenerateRequest(
        model="m", prompt_token_ids=[1, 2], return_token_ids=True, max_tokens=2
    )
    (choice,) = (await rig.grpc.generate_unary(request)).choices
    assert (choice.token_ids, choice.prompt_token_ids, choice.extras_json) == ([7, 8], [1, 2], "")
    assert [i async for each in rig.grpc.generate(request) for i in each.delta.token_ids] == [7, 8]
    assert backend.seen[0].body["prompt"] == [1, 2]


async def test_sampling_params_cannot_aim_an_engine_elsewhere(rig, backend):
    asked = ASKED | {
        "sampling_params": {"extra_args": {"kv_transfer_params": {"remote_host": "x"}}}
    }
    async with rig.session.post(rig.url + GENERATE, json=asked) as reply:
        assert (reply.status, backend.seen) == (400, [])


async def test_tokenize_is_the_engines(rig, backend):
    backend.pages["/tokenize"] = whole(count=2, tokens=[1, 2], max_model_len=9)
    async with rig.session.post(f"{rig.url}/tokenize", json={"prompt": "hi"}) as reply:
        assert await reply.json() == {"count": 2, "tokens": [1, 2], "max_model_len": 9}


async def test_a_reply_with_token_ids_is_never_joined_from_two_attempts(pair):
    rig, backends = pair
    for each in backends.values():
        each.default = [with_ids("a", 7), DROP]
    result = await rig.ask("http", return_token_ids=True)
    assert (result.text, result.error) == ("a", "backend_failed")
    assert sum(len(each.seen) for each in backends.values()) == 1


async def test_a_rollouts_short_turns_stay_on_their_engine(pair):
    rig, backends = pair
    hold = asyncio.Event()
    for each in backends.values():
        each.default = [with_ids("a", 7), hold, *ending()]
    turns = [
        asyncio.create_task(rig.ask("http", return_token_ids=True, session_id="r"))
        for _ in range(6)
    ]
    await until(lambda: sum(len(each.seen) for each in backends.values()) == 6)
    hold.set()
    assert len({result.backend for result in await asyncio.gather(*turns)}) == 1


async def test_a_paused_engine_keeps_its_open_requests_and_new_ones_wait(
    serve, backend, quick_probes
):
    backend.pages["/is_paused"] = whole(is_paused=False)
    rig = await serve({"name": "a", "url": backend.url}, failover={"stall_timeout": "2s"})
    backend.answer(
        [delta(content="a"), resumed := asyncio.Event(), delta("stop", content="b"), DONE]
    )
    held = asyncio.create_task(rig.ask("grpc"))
    await until(lambda: backend.seen)
    backend.pages["/is_paused"] = whole(is_paused=True)
    await rig.until_metric("backend_up", 0)
    new = asyncio.create_task(rig.ask("http"))
    await rig.until_metric("queued_requests", 1)
    await watchdog_sweeps(after_s=10)
    await rig.until_metric("inflight_requests", 1)
    assert (held.done(), new.done(), len(backend.seen)) == (False, False, 1)
    backend.pages["/is_paused"] = whole(is_paused=False)
    resumed.set()
    assert [(await held).text, (await new).text] == ["ab", "one two three"]


async def test_new_requests_go_round_a_paused_engine(pair):
    rig, backends = pair
    backends["a"].pages["/is_paused"] = whole(is_paused=True)
    await rig.until_metric("backend_up", 1)
    assert {(await rig.ask("http", messages=HI * n)).backend for n in range(1, 6)} == {"b"}


async def test_a_trainers_salt_divides_the_cache_and_is_never_sent_as_given(rig, backend):
    backend.default = whole(choices=[CHOICE])
    for salt in ("step 1", "step 1", "step 2"):
        async with rig.session.post(rig.url + GENERATE, json=ASKED | {"cache_salt": salt}) as reply:
            assert reply.status == 200
    first, again, second = (seen.body["cache_salt"] for seen in backend.seen)
    assert (first == again, first == second, "step" in first) == (True, False, False)


@pytest.mark.parametrize(
    ("fields", "status"),
    [
        ({"n": 2}, 200),
        ({"content_parts": [{"type": "image_url", "url": "x"}]}, 400),
        ({"features": {"mm_hashes": {}}}, 400),
    ],
)
async def test_fields_beside_the_ids_get_round_no_limit(serve, backend, fields, status):
    rig = await serve({"name": "a", "url": backend.url, "lacks": ["images"]})
    backend.default = whole(choices=[CHOICE])
    async with rig.session.post(rig.url + GENERATE, json=ASKED | fields) as reply:
        assert reply.status == status
    await rig.until_idle()


async def test_tokenize_finds_the_engine_that_can(serve, backend):
    plain = {"name": "b", "adapter": "openai", "url": backend.url}
    rig = await serve(plain, {"name": "a", "url": backend.url})
    backend.pages["/tokenize"] = whole(count=1, tokens=[1])
    async with rig.session.post(f"{rig.url}/tokenize", json={"prompt": "hi"}) as reply:
        assert reply.status == 200
