"""What callers see when a backend fails, through both servers."""

import asyncio

import pytest

from laneway.client import GenerateRequest
from laneway.serving.retry import HEDGES_IN_RESERVE, RetryPolicy
from tests.support.backend import DONE, DROP, HANG, delta, ending, event, failure, tool_piece, words
from tests.support.rig import HI, until
from tests.support.spying import calls_of, until_called

BEGUN = [delta(content="one"), delta(content=" two")]
REST = [delta(content=" three"), *ending(prompt=9, completion=1)]
PATIENT = {"ttft": "20s", "tpot": "5s"}


@pytest.fixture
def pair(serve, fake):
    """Chat prefers `first`. Both can continue a reply, unless a test says otherwise."""

    async def start(second_keys=None, interactive=None, **keys):
        first, second = await fake(), await fake()
        second.default = REST
        rig = await serve(
            {"name": "first", "url": first.url, "hardware": "tpu"},
            {"name": "second", "url": second.url, "supports": "continue"} | (second_keys or {}),
            classes={"interactive": PATIENT | (interactive or {}), "batch": {"prefer": "owned"}},
            **keys,
        )
        return rig, first, second

    return start


@pytest.mark.parametrize("end", [DROP, DONE, event(error={"message": "engine dead"})])
async def test_a_stream_goes_on_elsewhere_with_nothing_lost_or_repeated(pair, protocol, end):
    rig, first, second = await pair()
    first.default = [*BEGUN, end]
    result = await rig.ask(protocol, max_tokens=10)
    assert (result.text, result.error) == ("one two three", "")
    assert second.seen[0].body["max_tokens"] == 8
    await rig.until_idle()
    assert await rig.metric("time_to_first_token_seconds_count") == 1
    assert await rig.metric("requests_total", outcome="on_target") == 1


async def test_the_change_shows_in_route_and_the_usage_adds_up(pair):
    rig, first, _ = await pair()
    first.default = [*BEGUN, DROP]
    replies = [r async for r in rig.grpc.generate(GenerateRequest(model="m", messages=HI))]
    routes = [reply.route for reply in replies if reply.HasField("route")]
    assert [route.backend for route in routes] == ["first", "second"]
    assert "continued here after first failed" in routes[1].reason
    usage = replies[-1].finish.usage
    assert (usage.prompt_tokens, usage.completion_tokens) == (7, 3)


async def test_the_sdk_reads_a_continued_stream_as_one(pair):
    rig, first, _ = await pair()
    first.default = [*BEGUN, DROP]
    async with rig.openai.chat.completions.stream(model="m", messages=HI) as events:
        reply = await events.get_final_completion()
    assert reply.choices[0].message.model_dump(include={"role", "content"}) == {
        "role": "assistant",
        "content": "one two three",
    }


async def test_a_raw_prompt_grows_and_white_space_at_the_seam_is_not_doubled(pair):
    def text(piece, reason=None):
        return event(choices=[{"text": piece, "finish_reason": reason}])

    rig, first, second = await pair({"supports": []})
    first.default, second.default = [text(" a.\n\n"), DROP], [text("\n"), text("\nb", "stop")]
    replies = rig.grpc.generate(GenerateRequest(model="m", prompt="Say"))
    assert "".join([reply.delta.text async for reply in replies]) == " a.\n\nb"
    assert second.seen[0].body["prompt"] == "Say a."


async def test_a_reply_that_had_reached_max_tokens_just_ends(pair, protocol):
    rig, first, second = await pair()
    first.default = [*BEGUN, DROP]
    result = await rig.ask(protocol, max_tokens=2)
    assert (result.text, result.error, second.seen) == ("one two", "", [])


@pytest.mark.parametrize(
    ("steps", "fields", "setup", "cause"),
    [
        ([delta(reasoning="hm")], {}, {}, "it has reasoning"),
        ([tool_piece(0, "{", "f")], {}, {}, "it has a tool call"),
        (BEGUN, {"n": 2}, {}, "it uses 'n'"),
        (BEGUN, {}, {"second_keys": {"lacks": "continue"}}, "no other backend"),
        (BEGUN, {}, {"failover": {"continue_replies": False}}, "is off"),
        (BEGUN, {}, {"rules": [{"require": "tpu"}]}, "no other backend"),
    ],
)
async def test_where_continuing_is_unsound_the_error_says_why(
    pair, protocol, steps, fields, setup, cause
):
    rig, first, second = await pair(**setup)
    first.default = [*steps, DROP]
    result = await rig.ask(protocol, **fields)
    assert (result.error, second.seen) == ("backend_failed", [])
    assert cause in result.message


async def test_constrained_json_is_not_continued(pair):
    rig, first, _ = await pair()
    first.default = [*BEGUN, DROP]
    result = await rig.ask("http", response_format={"type": "json_object"})
    assert "it uses 'response_format'" in result.message


async def test_a_backend_that_will_not_continue_is_not_the_callers_fault(pair, protocol):
    rig, first, second = await pair()
    first.answer([*BEGUN, DROP])
    first.default = second.default = failure(400, "no prefill here")
    result = await rig.ask(protocol)
    assert (result.text, result.error) == ("one two", "backend_failed")


async def test_an_overdue_first_token_is_hedged_and_the_loser_is_cancelled(pair, protocol, hedging):
    rig, first, second = await pair()
    first.default, second.default = [HANG], words("quick")
    result = await rig.ask(protocol)
    assert (result.text, result.backend) == ("quick", "second")
    await until(lambda: first.open_replies == 0)
    await rig.until_idle()
    assert await rig.metric("requests_total", backend="second") == 1


async def test_a_hedge_that_loses_is_cancelled_and_adds_nothing(pair, protocol, hedging):
    rig, first, second = await pair()
    go_on = asyncio.Event()
    first.default, second.default = [go_on, *words("slow")], [HANG]
    call = asyncio.create_task(rig.ask(protocol))
    await until(lambda: second.open_replies)
    go_on.set()
    assert ((await call).text, (await call).backend) == ("slow", "first")
    await until(lambda: second.open_replies == 0)
    await rig.until_idle()


async def test_hedges_are_capped(pair, monkeypatch, hedging):
    due = calls_of(monkeypatch, RetryPolicy, "hedge")
    rig, first, second = await pair(interactive={"prefer": "owned"})
    go_on = asyncio.Event()
    first.default = second.default = [go_on, *words("slow")]
    calls = asyncio.gather(*(rig.ask("grpc") for _ in range(60)))
    await until(lambda: len(first.seen) + len(second.seen) >= 60 + HEDGES_IN_RESERVE)
    await until(lambda: len(due) >= 60)
    go_on.set()
    assert {result.text for result in await calls} == {"slow"}
    assert len(first.seen) + len(second.seen) <= 60 + 12


async def test_a_backend_that_hangs_while_healthy_loses_its_streams_until_it_recovers(
    quick_watchdog, pair, protocol
):
    rig, first, _ = await pair()
    first.default, first.canary = [*BEGUN, HANG], [wake := asyncio.Event(), *words("pong")]
    assert (await rig.ask(protocol)).text == "one two three"
    assert await rig.metric("backend_up", backend="first") == 0
    wake.set()
    await rig.until_metric("backend_up", 1, backend="first")


async def test_a_silent_request_on_a_backend_that_answers_canaries_is_left_alone(
    quick_watchdog, pair, protocol
):
    rig, first, second = await pair()
    first.default = [go_on := asyncio.Event(), *words("thought")]
    call = asyncio.create_task(rig.ask(protocol))
    await until(lambda: first.canaries >= 2)
    go_on.set()
    assert ((await call).text, second.seen) == ("thought", [])


@pytest.mark.parametrize(
    ("steps", "key", "text"),
    [([*BEGUN, HANG], "stall_timeout", "one two three"), ([HANG], "first_token_timeout", " three")],
)
async def test_one_stalled_request_is_moved_at_its_timeout(
    quick_watchdog, pair, protocol, steps, key, text
):
    rig, first, _ = await pair(failover={key: "300ms"})
    first.default = steps
    assert (await rig.ask(protocol)).text == text


async def test_a_stream_on_a_crawling_backend_moves_to_one_that_keeps_its_pace(
    quick_watchdog, pair
):
    rig, first, _ = await pair(interactive={"tpot": "25ms"})
    first.default = [*[delta(content="."), 0.06] * 300, *ending()]
    result = await rig.ask("grpc")
    assert (result.backend, result.text.strip(".")) == ("second", " three")


async def test_a_dead_backend_is_taken_out_by_its_first_failure_and_batch_waits_for_it(
    quick_probes, quick_watchdog, rig, backend, protocol
):
    backend.stop()
    bulk = asyncio.create_task(rig.ask(protocol, stream=False, latency_class="batch"))
    await rig.until_metric("queued_requests", 1)
    canaries = backend.canaries
    await backend.start(backend.port)
    assert (await bulk).text == "one two three"
    assert backend.canaries > canaries


async def test_a_request_that_breaks_backends_ends_without_taking_them_out(
    rig, backend, protocol, monkeypatch
):
    monkeypatch.setattr("laneway.serving.retry.BACKOFF_S", 0.001)
    monkeypatch.setattr("laneway.fleet.breaker.MIN_CANARY_GAP_S", 0)
    backend.default = failure(500)
    result = await rig.ask(protocol, latency_class="batch")
    assert (result.error, len(backend.seen), await rig.metric("backend_up")) == (
        "backend_failed",
        4,
        1,
    )


async def test_a_backend_that_fails_every_request_opens_its_breaker_though_canaries_pass(pair):
    rig, first, _ = await pair()
    first.default = failure(500)
    results = [await rig.ask("grpc") for _ in range(12)]
    assert ({result.text for result in results}, len(first.seen)) == ({" three"}, 10)


async def test_with_no_retry_budget_a_stream_fails_but_a_whole_reply_only_waits(pair, monkeypatch):
    monkeypatch.setattr("laneway.serving.retry.BACKOFF_S", 0.001)
    monkeypatch.setattr("laneway.fleet.breaker.MIN_CANARY_GAP_S", 0)
    rig, first, _ = await pair(failover={"retry_share": 0})
    first.default = failure(500)
    assert (await rig.ask("grpc")).error == "backend_failed"
    assert (await rig.ask("grpc", stream=False, latency_class="interactive")).text == " three"
    first.stop()
    assert (await rig.ask("grpc")).text == " three"


async def test_a_cold_backend_gets_no_traffic_until_it_has_answered_once(serve, backend):
    backend.canary = [warm := asyncio.Event(), *words("pong")]
    starting = asyncio.create_task(serve({"name": "only", "url": backend.url}))
    await until(lambda: backend.canaries)
    assert not starting.done()
    warm.set()
    assert await (await starting).metric("backend_up") == 1


async def test_a_long_prompt_goes_to_the_backend_whose_context_holds_it(serve, fake, protocol):
    small, large = await fake(), await fake()
    small.context_tokens, small.default = 1000, failure(400, "too long")
    rig = await serve(
        {"name": "small", "url": small.url, "hardware": "tpu"},
        {"name": "large", "url": large.url},
        classes={"interactive": PATIENT},
    )
    for size, tried_small in ((8000, 0), (3000, 1)):
        result = await rig.ask(protocol, messages=[{"role": "user", "content": "x" * size}])
        assert (result.backend, len(small.seen)) == ("large", tried_small)
    assert (await rig.ask(protocol)).error == "invalid_request"


async def test_a_failure_while_closing_upstream_leaks_no_count(rig, protocol, monkeypatch):
    async def generate(request, receiver):
        try:
            await asyncio.Event().wait()
        finally:
            raise OSError("closing failed")

    monkeypatch.setattr(rig.gateway.fleet.backends["only"].adapter, "generate", generate)
    call = asyncio.create_task(rig.ask(protocol, latency_class="batch"))
    await rig.until_metric("inflight_requests", 1)
    call.cancel()
    await rig.until_idle()
    await rig.until_metric("requests_total", 1, outcome="cancelled")


async def test_a_reader_that_stalls_is_cut_off_and_slows_nobody_else(
    rig, backend, protocol, monkeypatch
):
    monkeypatch.setattr("laneway.serving.caller.STALL_TIMEOUT_S", 0.5)
    backend.answer([delta(content="x" * 100_000)] * 600)
    if protocol == "http":
        stalled = await rig.post(stream=True)
    else:
        await anext(stalled := rig.grpc.generate(GenerateRequest(model="m", messages=HI)))
    await rig.until_metric("requests_total", 1, outcome="cancelled")
    assert (await rig.ask(protocol)).text == "one two three"
    await until(lambda: backend.open_replies == 0)
    assert stalled


async def test_a_request_goes_back_to_a_backend_that_failed_it_when_the_rest_cannot_serve(pair):
    rig, first, second = await pair()
    first.answer(failure(500))
    second.default = failure(429, headers={"retry-after": "107"})
    result = await rig.ask("grpc", stream=False, latency_class="interactive")
    assert (result.text, result.backend) == ("one two three", "first")


async def test_a_stream_whose_hedge_wins_and_dies_goes_on_where_it_began(pair, protocol, hedging):
    rig, first, second = await pair()
    first.answer([HANG], REST)
    second.default = [*BEGUN, DROP]
    assert (await rig.ask(protocol)).text == "one two three"


async def test_a_hedges_rate_limit_is_honoured(pair, hedging):
    rig, first, second = await pair()
    go_on, again = asyncio.Event(), asyncio.Event()
    first.answer([go_on, *words("slow")], [again, *words("slow")])
    second.default = failure(429, headers={"retry-after": "60"})
    call = asyncio.create_task(rig.ask("grpc"))
    await rig.until_metric("hedges_total", 1)
    go_on.set()
    assert (await call).text == "slow"
    call = asyncio.create_task(rig.ask("grpc"))
    await until_called(RetryPolicy, "hedge")
    again.set()
    assert (await call).text == "slow"
    assert len(second.seen) == 1


async def test_many_dead_backends_do_not_use_up_a_requests_attempts(serve, fake):
    servers = [await fake() for _ in range(6)]
    rig = await serve(*({"name": f"b{n}", "url": server.url} for n, server in enumerate(servers)))
    for server in servers[:-1]:
        server.stop()
    assert (await rig.ask("grpc", stream=False)).backend == "b5"


async def test_malformed_generations_do_not_take_a_backend_out(rig, backend):
    backend.default = failure(400, failed_generation="{")
    assert {(await rig.ask("grpc")).error for _ in range(12)} == {"backend_failed"}
    assert (len(backend.seen), backend.canaries) == (12, 1)


async def test_stalls_count_against_a_backend(quick_watchdog, pair):
    rig, first, _ = await pair(failover={"stall_timeout": "100ms"})
    first.default = [*BEGUN, HANG]
    await rig.ask("grpc")
    assert rig.gateway.fleet.backends["first"].breakers[0]._failures.total() == 1


async def test_a_reply_that_has_finished_is_not_continued_when_its_usage_never_comes(
    pair, protocol
):
    rig, first, second = await pair()
    first.default = [*BEGUN, delta("stop"), HANG]
    result = await rig.ask(protocol)
    assert (result.text, result.error, second.seen) == ("one two", "", [])


async def test_an_engine_that_only_embeds_is_warmed_by_embedding(serve, backend):
    backend.canary = failure(400)
    rig = await serve({"name": "only", "url": backend.url})
    assert (backend.canaries, await rig.metric("backend_up")) == (4, 1)


async def test_a_reply_cut_at_max_tokens_still_has_usage(pair):
    rig, first, _ = await pair()
    first.default = [*BEGUN, DROP]
    replies = [
        r async for r in rig.grpc.generate(GenerateRequest(model="m", messages=HI, max_tokens=2))
    ]
    assert (replies[-1].finish.reason, replies[-1].finish.usage.completion_tokens) == ("length", 2)
