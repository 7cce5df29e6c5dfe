"""Requests whose prefill and reply are on separate engines, through a whole gateway."""

import asyncio
import random

import pytest

from laneway.client import GenerateRequest
from laneway.serving.retry import RetryPolicy
from laneway_backends.vllm import VllmSettings
from tests.support.admin import ADMIN, TENANTS, Commands
from tests.support.backend import DROP, HANG, Answer, delta, ending, event, failure, whole, words
from tests.support.engine import TRANSFER, page, prefilled, rank_of, vllm_pages
from tests.support.rig import until

TARGET = {"ttft": "200s", "tpot": "5s", "prefer": "owned"}
CLASSES = {"interactive": TARGET, "standard": TARGET, "batch": {"prefer": "owned"}}


def prompt(seed=0, tokens=1000):
    return [{"role": "user", "content": random.Random(seed).randbytes(2 * tokens).hex()}]


def after(gate, answer):
    return Answer([gate, *answer.steps], answer.status, answer.headers)


@pytest.fixture
def vllms(serve, fake):
    """The decode engine is on a CPU, so it is expected to be far slower at prefills."""

    async def start(*others, p=None, d=None, classes=CLASSES, **keys):
        prefiller, decoder = await fake(), await fake()
        prefiller.default = prefilled()
        entries = [
            {"name": "p", "url": prefiller.url, "role": "prefill"} | (p or {}),
            {"name": "d", "url": decoder.url, "role": "decode", "hardware": "cpu"} | (d or {}),
        ]
        grouped = [{"transfer_group": "g"} | each for each in entries]
        return await serve(*grouped, *others, classes=classes, **keys), prefiller, decoder

    return start


@pytest.fixture
def sglangs(serve, new_engine):
    async def start(ranks=1, roles=("prefill", "decode")):
        engines = [await new_engine(ranks=ranks) for _ in roles]
        for engine, role in zip(engines, roles, strict=True):
            info = {"disaggregation_mode": role, "disaggregation_bootstrap_port": 9001}
            engine.pages["/server_info"] = page(info | {"dp_size": ranks})
        entries = (
            {"name": f"{role[0]}{n}", "adapter": "sglang", "url": engine.url, "role": role}
            for n, (engine, role) in enumerate(zip(engines, roles, strict=True))
        )
        return await serve(*entries, classes=CLASSES), *engines

    return start


@pytest.mark.parametrize("stream", [True, False])
async def test_vllm_is_asked_for_one_token_and_its_answer_goes_to_the_decode_engine(vllms, stream):
    rig, p, d = await vllms()
    result = await rig.ask("http", stream, messages=prompt(), max_tokens=50, min_tokens=5)
    assert (result.text, result.backend) == ("one two three", "d")
    (first,), (second,) = ([each.body for each in engine.seen] for engine in (p, d))
    assert (first["max_tokens"], first["stream"]) == (1, False)
    assert first.keys().isdisjoint({"stream_options", "min_tokens"})
    asked = first["kv_transfer_params"]
    assert (asked["do_remote_decode"], asked["do_remote_prefill"]) == (True, False)
    assert (second["max_tokens"], second["min_tokens"]) == (50, 5)
    assert second["kv_transfer_params"] == TRANSFER
    assert first["messages"] == second["messages"] == prompt()
    await rig.until_idle()


@pytest.mark.parametrize("role", ["prefill", "both"])
@pytest.mark.parametrize("fields", [{"n": 2}, {"prompt_logprobs": 1}, {"return_token_ids": True}])
async def test_what_an_engine_cannot_split_is_served_whole(vllms, role, fields):
    rig, p, d = await vllms(p={"role": role})
    await rig.ask("http", messages=prompt(), **fields)
    assert p.seen + d.seen
    assert all("kv_transfer_params" not in each.body for each in p.seen + d.seen)
    assert role == "both" or not p.seen


@pytest.mark.parametrize("name", ["kv_transfer_params", "vllm_xargs", "bootstrap_host"])
async def test_a_caller_cannot_set_transfer_parameters(vllms, name):
    rig, p, d = await vllms()
    result = await rig.ask("http", messages=prompt(), **{name: {"remote_host": "x"}})
    assert (result.error, p.seen, d.seen) == ("unsupported", [], [])


async def test_it_is_billed_once_and_both_engines_get_the_tenants_salt(vllms, monkeypatch):
    for name in ("a", "b", "admin"):
        monkeypatch.setenv(name, name)
    price = {"price": {"input_per_mtok": 1e6, "output_per_mtok": 1e6}, "labels": "owned"}
    rig, p, d = await vllms(p=price, d=price, tenants=TENANTS, admin=ADMIN)
    headers = {"x-request-id": "r", "x-api-key": "a"}
    async with rig.post(headers=headers, messages=prompt(), stream=True) as reply:
        await reply.read()
    await rig.until_metric(
        "disaggregated_attempts_total", 1, prefill_backend="p", backend="d", outcome="transferred"
    )
    assert p.seen[0].body["cache_salt"] == d.seen[0].body["cache_salt"]
    for name in ("tokens_total", "spend_dollars_total", "tenant_tokens_total"):
        assert await rig.metric(name) == 7 + 3
    parts = [
        await rig.metric("disaggregated_phase_seconds_sum", phase=phase, backend=backend)
        for phase, backend in (("prefill", "p"), ("transfer", "d"), ("first_step", "d"))
    ]
    assert 0 < sum(parts) <= await rig.metric("time_to_first_token_seconds_sum")
    printed = await Commands(rig.address)("why", "r")
    lines = "Attempt 1, on d", ", on p\n  KV cache transfer", "First decode step"
    assert all(each in printed for each in lines)


async def test_explain_names_both_engines(vllms):
    rig, _, _ = await vllms()
    found = await rig.grpc.explain(GenerateRequest(model="m", messages=prompt()))
    assert (found.backend, found.reason.endswith("after a prefill on p")) == ("d", True)
    assert found.candidates[0].reason == "It is chosen for the prefill. Its role is prefill."
    assert "Its role is decode." in found.candidates[1].reason


@pytest.mark.parametrize(
    "answer",
    [
        [DROP],
        failure(500),
        failure(400),
        failure(429),
        whole(choices=[]),
        prefilled(remote_host=None),
        Answer([b"<html>"]),
    ],
    ids=["dies", "500", "400", "429", "no connector", "a key is missing", "not JSON"],
)
async def test_a_failed_prefill_is_done_by_the_decode_engine(vllms, protocol, answer):
    rig, p, d = await vllms()
    p.default = answer
    assert (await rig.ask(protocol, messages=prompt())).text == "one two three"
    assert (bool(p.seen), ["kv_transfer_params" in each.body for each in d.seen]) == (True, [False])
    assert await rig.metric("failovers_total", backend="d") == 0
    await rig.until_idle()


async def test_a_prefill_engine_that_hangs_loses_its_requests(vllms, quick_watchdog):
    rig, p, _ = await vllms()
    p.default = p.canary = [HANG]
    assert (await rig.ask("http", messages=prompt())).text == "one two three"
    assert (await rig.metric("backend_up", backend="p"), await rig.metric("backend_up")) == (0, 1)


@pytest.mark.parametrize("answer", [failure(500), [event(error={"message": "x", "code": 500})]])
async def test_a_failed_transfer_is_served_whole_even_with_no_budget_for_retries(vllms, answer):
    rig, p, d = await vllms(failover={"retry_share": 0})
    d.answer(answer)
    assert (await rig.ask("grpc", messages=prompt())).text == "one two three"
    assert ["kv_transfer_params" in each.body for each in p.seen + d.seen] == [True, True, False]
    await rig.until_metric("disaggregated_attempts_total", 1, outcome="failed")


async def test_a_decode_engine_that_dies_in_mid_stream_is_continued_elsewhere(vllms, fake):
    other = await fake()
    other.default = [delta(content=" two"), *ending()]
    spare = {"name": "other", "url": other.url, "hardware": "cpu"}
    rig, p, d = await vllms(spare)
    d.default = [delta(content="one"), DROP]
    assert (await rig.ask("http", messages=prompt())).text == "one two"
    assert (len(p.seen), len(d.seen), "kv_transfer_params" in other.seen[0].body) == (1, 1, False)


async def test_the_decode_slot_is_held_during_the_prefill_and_a_removal_waits_for_it(vllms, fake):
    rig, p, d = await vllms()
    p.default = after(go_on := asyncio.Event(), prefilled())
    call = asyncio.create_task(rig.ask("http", messages=prompt()))
    await until(lambda: p.seen)
    assert (rig.gateway.scheduler.backends["d"].sequences, d.seen) == (1, [])
    assert not rig.gateway.fleet.backends["d"].is_idle
    await rig.reload({"name": "new", "url": (await fake()).url})
    go_on.set()
    assert ((await call).text, (await call).backend) == ("one two three", "d")


async def leave_once(rig, condition, **fields):
    async def read():
        async with rig.post(stream=True, **fields) as reply:
            await reply.read()

    call = asyncio.create_task(read())
    await until(condition)
    call.cancel()
    await rig.until_metric("requests_total", 1, outcome="cancelled")
    await rig.until_idle()


async def test_a_caller_that_leaves_early_in_a_long_prefill_stops_it(vllms):
    rig, p, d = await vllms()
    p.default = [HANG]
    await leave_once(rig, lambda: p.seen, messages=prompt(tokens=150_000))
    await until(lambda: not p.open_replies, 5)
    assert not d.seen


async def test_a_prefill_that_may_have_finished_when_its_caller_left_is_still_collected(vllms):
    rig, p, d = await vllms()
    p.default = after(go_on := asyncio.Event(), prefilled())
    await leave_once(rig, lambda: p.seen, messages=prompt())
    go_on.set()
    await until(lambda: d.seen)
    assert (d.seen[0].body["kv_transfer_params"], d.seen[0].body["max_tokens"]) == (TRANSFER, 1)


async def test_a_transfer_whose_caller_left_goes_on_only_until_its_first_token(vllms):
    rig, _, d = await vllms()
    d.default = [go_on := asyncio.Event(), delta(content="one"), HANG]
    await leave_once(rig, lambda: d.seen, messages=prompt())
    assert d.open_replies == 1
    go_on.set()
    await until(lambda: not d.open_replies, 5)


async def test_a_split_that_was_given_up_ends_within_its_limit(vllms, monkeypatch):
    monkeypatch.setattr("laneway.serving.split.MAX_WINDING_DOWN_S", 0.05)
    rig, _, d = await vllms()
    d.default = [HANG]
    await leave_once(rig, lambda: d.seen, messages=prompt())
    await until(lambda: not d.open_replies and rig.gateway.fleet.backends["d"].is_idle, 5)


async def test_a_slow_prefill_is_hedged_by_a_whole_request(vllms, hedging):
    rig, p, d = await vllms()
    p.default = [HANG]
    assert (await rig.ask("http", messages=prompt())).text == "one two three"
    assert "kv_transfer_params" not in d.seen[0].body


async def test_engines_are_paired_only_while_their_versions_agree(serve, fake, quick_probes):
    p, d = await fake(), await fake()
    p.pages, d.pages, p.default = vllm_pages("0.32.0"), vllm_pages("0.33.0"), prefilled()
    rig = await serve(
        {"name": "p", "url": p.url, "role": "prefill", "transfer_group": "cpu"},
        {"name": "d", "url": d.url, "role": "decode", "hardware": "cpu"},
        classes=CLASSES,
    )
    request = GenerateRequest(model="m", messages=prompt())
    assert "prefill" not in (await rig.grpc.explain(request)).reason
    d.healthy = False
    await rig.until_metric("backend_up", 0, backend="d")
    d.pages, d.healthy = vllm_pages("0.32.0"), True
    await rig.until_metric("backend_up", 1, backend="d")
    assert "after a prefill on p" in (await rig.grpc.explain(request)).reason


async def test_a_prefill_engine_alone_serves_nothing_and_says_why(serve, backend):
    rig = await serve({"name": "p", "url": backend.url, "role": "prefill"})
    result = await rig.ask("http")
    assert (result.error, backend.seen) == ("unavailable", [])
    assert "no prefill engine and decode engine among p" in result.message


async def test_sglangs_engines_are_called_at_once_with_one_room(sglangs, protocol):
    rig, p, d = await sglangs(ranks=2)
    p.default = after(transferred := asyncio.Event(), whole(choices=[]))
    d.default = [transferred, *words("a")]
    calls = asyncio.gather(*(rig.ask(protocol) for _ in range(2)))
    await until(lambda: len(p.seen) == len(d.seen) == 2)
    transferred.set()
    assert [each.text for each in await calls] == ["a", "a"]
    by_room = {each.body["bootstrap_room"]: each for each in p.seen}
    assert len(by_room) == 2
    for second in d.seen:
        first = by_room[second.body["bootstrap_room"]]
        for body in (first.body, second.body):
            assert (body["bootstrap_host"], body["bootstrap_port"]) == ("127.0.0.1", 9001)
            assert body["disagg_prefill_dp_rank"] == rank_of(first)
    await rig.until_idle()


async def test_when_sglangs_prefill_fails_its_decode_call_is_closed_and_another_pair_serves(
    sglangs,
):
    rig, *prefillers, d = await sglangs(roles=("prefill", "prefill", "decode"))
    answers = iter([after(both_called := asyncio.Event(), failure(500)), whole(choices=[])])
    for each in prefillers:
        each.default = lambda _: next(answers)
    d.answer([HANG])
    call = asyncio.create_task(rig.ask("http"))
    await until(lambda: d.seen)
    both_called.set()
    assert (await call).text == "one two three"
    await until(lambda: not d.open_replies and all(len(each.seen) == 1 for each in prefillers), 5)


async def test_sglangs_only_pair_is_tried_again_after_a_failed_transfer(sglangs):
    rig, _, d = await sglangs()
    d.answer(failure(500))
    assert (await rig.ask("http")).text == "one two three"
    assert len({each.body["bootstrap_room"] for each in d.seen}) == 2


async def test_sglangs_decode_engine_is_never_sent_a_request_alone(sglangs, quick_probes):
    rig, p, d = await sglangs()
    assert (await rig.ask("http", n=2)).error == "unsupported"
    p.healthy = False
    await rig.until_metric("backend_up", 0, backend="p0")
    await rig.reload(
        *(
            each.settings.model_dump(include={"name", "adapter", "url", "role"})
            for each in rig.gateway.fleet
        )
    )
    result = await rig.ask("http")
    assert (result.error, d.seen) == ("unavailable", [])
    assert "is up: p0 (" in result.message


async def test_an_sglang_whose_mode_is_not_its_role_is_down_with_advice(serve, new_engine):
    engine = await new_engine(ranks=1)
    engine.pages["/server_info"] = page({"dp_size": 1, "disaggregation_mode": "decode"})
    rig = await serve({"name": "s", "adapter": "sglang", "url": engine.url})
    assert "give it `role: decode`" in rig.gateway.fleet.backends["s"].down_reason


async def test_a_decode_engine_is_never_sent_the_same_transfer_twice(vllms):
    rig, _, d = await vllms()
    d.answer(failure(400, "Unknown field stream_options"))
    assert (await rig.ask("http", messages=prompt())).text == "one two three"
    assert ["kv_transfer_params" in each.body for each in d.seen] == [True, False]


async def test_a_transfer_that_may_have_expired_is_not_believed(vllms, monkeypatch):
    brief = VllmSettings.transfer_protocol._replace(expires_in_s=0.05)
    monkeypatch.setattr(VllmSettings, "transfer_protocol", brief)
    rig, _, d = await vllms()
    d.answer([stalled := asyncio.Event(), *words("stale")], [stalled, *words("right")])
    call = asyncio.create_task(rig.ask("http", messages=prompt()))
    await until(lambda: len(d.seen) == 2)
    stalled.set()
    assert (await call).text == "right"


async def test_a_prefill_that_times_out_is_not_billed(vllms, quick_watchdog):
    rig, p, _ = await vllms(d={"price": {"input_per_mtok": 1e6, "output_per_mtok": 1e6}})
    p.default = p.canary = [HANG]
    await rig.ask("http", messages=prompt())
    assert await rig.metric("spend_dollars_total") == 7 + 3


async def test_a_failed_transfer_is_no_reason_to_leave_the_network(vllms, backend):
    paid = {"name": "paid", "url": backend.url, "labels": "hosted", "models": "m"}
    rig, _, d = await vllms(paid, classes={"interactive": TARGET | {"spill": "paid"}})
    d.answer(failure(500))
    assert (await rig.ask("http", messages=prompt())).backend == "d"


@pytest.mark.parametrize("prefer", ["gpu", "cpu"])
async def test_a_class_need_not_name_both_kinds_of_hardware(vllms, prefer):
    rig, p, _ = await vllms(classes={"batch": {"prefer": prefer}})
    assert (await rig.ask("http", messages=prompt(), latency_class="batch")).backend == "d"
    assert p.seen


async def test_a_refusal_by_the_prefill_engine_is_retried_only_once(sglangs, monkeypatch):
    # As when the only other backend is one that the tenant cannot afford.
    monkeypatch.setattr(RetryPolicy, "_can_be_served_whole", lambda _: True)
    rig, p, d = await sglangs()
    p.default, d.default = failure(400), [HANG]
    assert ((await rig.ask("http")).error, len(p.seen)) == ("invalid_request", 2)


async def test_an_sglang_decode_engine_that_hangs_loses_its_requests(sglangs, quick_watchdog):
    rig, p, *decoders = await sglangs(roles=("prefill", "decode", "decode"))
    p.answer([HANG])  # It waits for its decode engine.
    p.default = whole(choices=[])

    def hang_first(engine):
        if sum(len(each.seen) for each in decoders) == 1:
            engine.canary = [HANG]
            return [HANG]
        return words("a")

    for each in decoders:
        each.default = lambda _, each=each: hang_first(each)
    assert (await rig.ask("http")).text == "a"
    assert [len(each.seen) for each in decoders] == [1, 1]
