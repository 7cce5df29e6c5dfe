"""What requests, attempts and jobs add to the counters."""

import asyncio

import pytest

from tests.support.backend import DONE, DROP, HANG, Answer, delta, ending, event, failure, words
from tests.support.jobs import batch_line, ended, numbered, submit
from tests.support.rig import until

PATIENT = {"ttft": "20s", "tpot": "5s"}
# A dollar a prompt token and ten a completion token. A fake's usual reply has 7 and 3.
PRICE = {"input_per_mtok": 1e6, "output_per_mtok": 1e7}
BEGUN = [delta(content="one"), delta(content=" two")]


@pytest.fixture
def pair(serve, fake, monkeypatch):
    """Chat prefers `first`, and spills to `second`. The key of the tenant `acme` is "key"."""
    monkeypatch.setenv("ACME_KEY", "key")

    async def start(interactive=None, limits=None, **keys):
        first, second = await fake(), await fake()
        rig = await serve(
            {"name": "first", "url": first.url, "hardware": "tpu", "price": PRICE},
            {"name": "second", "url": second.url, "supports": "continue", "price": PRICE},
            classes={"interactive": PATIENT | (interactive or {})},
            tenants=[{"name": "acme", "api_key_env": "ACME_KEY", "limits": limits or {}}],
            **keys,
        )
        return rig, first, second

    return start


async def ask(rig, **fields):
    return await rig.ask("http", key="key", **fields)


async def test_tokens_and_dollars_follow_the_usage_and_cached_tokens_are_not_counted_twice(pair):
    rig, first, _ = await pair()
    usage = {"prompt_tokens": 7, "completion_tokens": 2}
    usage["prompt_tokens_details"] = {"cached_tokens": 4}
    first.default = [*BEGUN, delta("stop"), event(choices=[], usage=usage), DONE]
    await ask(rig)
    route = {"class_": "interactive", "backend": "first", "hardware": "tpu", "model": "m"}
    assert await rig.metric("tokens_total", kind="prompt", **route) == 7
    assert await rig.metric("tokens_total") == 9
    assert await rig.metric("cached_tokens_total", **route) == 4
    assert await rig.metric("spend_dollars_total", **route) == 27
    assert await rig.metric("tenant_spend_dollars_total", tenant="acme") == 27
    assert await rig.metric("tenant_tokens_total", tenant="acme", kind="completion") == 2
    assert await rig.metric("tenant_requests_total", tenant="acme", outcome="on_target") == 1
    for name in ("spills", "hedges", "failovers", "preemptions", "target_misses"):
        assert await rig.metric(f"{name}_total") == 0


async def test_a_backend_paid_by_the_hour_has_a_price_and_no_spend(serve, backend):
    rig = await serve({"name": "a", "url": backend.url, "price": {"per_hour": 12}})
    await rig.ask("grpc")
    assert await rig.metric("backend_hourly_price_dollars", backend="a") == 12
    assert await rig.metric("spend_dollars_total") == 0


async def test_a_cancelled_stream_counts_what_it_had_used(pair):
    rig, first, _ = await pair()
    first.default = [*BEGUN, HANG]
    call = asyncio.create_task(ask(rig))
    await rig.until_metric("time_to_first_token_seconds_count", 1)
    call.cancel()
    await rig.until_metric("tenant_requests_total", 1, outcome="cancelled")
    assert await rig.metric("tenant_tokens_total") == await rig.metric("tokens_total") > 0
    assert await rig.metric("target_misses_total") == 0


@pytest.mark.parametrize(
    ("answer", "kind"),
    [
        (failure(500), "retry"),
        ([*BEGUN, DROP], "continuation"),
        (failure(429, headers={"retry-after": "100"}), "throttled"),
    ],
)
async def test_a_failover_counts_against_the_backend_that_was_left(pair, answer, kind):
    rig, first, _ = await pair()
    first.answer(answer)
    assert not (await ask(rig)).error
    assert await rig.metric("failovers_total", backend="first", kind=kind) == 1
    assert await rig.metric("failovers_total") == await rig.metric("requests_total") == 1


async def test_a_request_that_finds_its_preferred_backend_full_is_a_spill(pair):
    rig, first, _ = await pair({"ttft": "1s"})
    rig.gateway.scheduler.set_health("first", "", slots=1)
    first.default = [delta(content="a"), go_on := asyncio.Event(), *ending()]
    holder = asyncio.create_task(ask(rig))
    await until(lambda: first.open_replies)
    assert (await ask(rig)).backend == "second"
    go_on.set()
    await holder
    assert await rig.metric("spills_total", class_="interactive", backend="second") == 1
    assert await rig.metric("spills_total") == 1


async def test_a_tenant_pays_for_a_failed_attempt_but_its_tokens_count_once(pair):
    rig, first, second = await pair()
    first.default = [*BEGUN, DROP]
    second.default = [delta(content=" three"), *ending(prompt=9, completion=1)]
    await ask(rig)
    assert await rig.metric("tokens_total", backend="first", kind="completion") == 2
    assert await rig.metric("tenant_tokens_total", kind="prompt") == 7
    assert await rig.metric("tenant_tokens_total", kind="completion") == 3
    spent = await rig.metric("spend_dollars_total")
    assert await rig.metric("tenant_spend_dollars_total") == pytest.approx(spent)
    assert spent > 9 + 10 + 20


async def test_a_fleet_with_no_preferred_backend_does_not_spill(rig):
    await rig.ask("grpc")
    assert await rig.metric("spills_total") == 0


async def test_a_hedge_that_gives_the_first_token_has_won(pair, hedging):
    rig, first, _ = await pair()
    first.default = [HANG]
    await ask(rig)
    assert await rig.metric("hedges_total", class_="interactive", outcome="won") == 1
    assert (await rig.metric("hedges_total"), await rig.metric("failovers_total")) == (1, 0)
    assert await rig.metric("tenant_tokens_total") == 10


@pytest.mark.parametrize("is_cancelled", [False, True])
async def test_a_hedge_that_loses_is_still_paid_for_by_its_tenant(pair, is_cancelled, hedging):
    rig, first, second = await pair()
    first.default, second.default = [go_on := asyncio.Event(), *words("slow")], [HANG]
    call = asyncio.create_task(ask(rig))
    await until(lambda: second.open_replies)
    call.cancel() if is_cancelled else go_on.set()
    await rig.until_metric("hedges_total", 1, outcome="lost")
    await rig.until_metric("requests_total", 1)
    assert await rig.metric("spend_dollars_total", backend="second") > 0
    spent = await rig.metric("spend_dollars_total")
    assert await rig.metric("tenant_spend_dollars_total") == pytest.approx(spent)
    await asyncio.wait([call])


async def test_a_preemption_counts_under_its_victims_class_and_is_no_failover(rig, backend):
    rig.gateway.scheduler.set_health("only", "", slots=1)
    backend.answer([HANG])
    bulk = asyncio.create_task(rig.ask("grpc", stream=False, latency_class="batch"))
    await until(lambda: backend.open_replies)
    await rig.ask("grpc")
    await bulk
    assert await rig.metric("preemptions_total", class_="batch", backend="only") == 1
    assert (await rig.metric("preemptions_total"), await rig.metric("failovers_total")) == (1, 0)
    assert await rig.metric("queue_wait_seconds_count", class_="batch") == 1


async def test_a_tenant_past_its_own_budget_is_refused_but_is_no_miss(pair, protocol):
    rig, _, _ = await pair(limits={"requests_per_minute": 1})
    assert await rig.metric("tenant_budget_left_ratio", tenant="acme") == 1
    assert [(await rig.ask(protocol, key="key")).error for _ in range(2)] == [
        "",
        "rate_limit_exceeded",
    ]
    assert await rig.metric("tenant_budget_left_ratio", tenant="acme") < 0.5
    assert await rig.metric("tenant_requests_total", outcome="refused") == 1
    assert await rig.metric("target_misses_total") == 0
    assert await rig.metric("queue_wait_seconds_count") == 1


async def test_what_policy_forbids_or_a_caller_gets_wrong_is_no_miss(pair):
    rig, _, _ = await pair(rules=[{"require": "lpu"}])
    assert (await ask(rig)).error == "forbidden_by_policy"
    assert (await ask(rig, model="other")).error == "model_not_found"
    assert await rig.metric("target_misses_total") == 0


async def test_a_failure_is_a_miss_only_in_a_class_with_a_target(rig, backend, monkeypatch):
    monkeypatch.setattr("laneway.serving.retry.MAX_FAILURES", 1)
    backend.default = failure(500)
    for name in ("interactive", "batch"):
        assert (await rig.ask("grpc", latency_class=name)).error == "backend_failed"
    assert await rig.metric("target_misses_total", class_="interactive", cause="failed") == 1
    assert (await rig.metric("target_misses_total"), await rig.metric("failovers_total")) == (1, 0)


async def test_a_providers_headers_set_its_budget_and_running_out_is_a_miss(
    serve, backend, monkeypatch
):
    monkeypatch.setenv("GROQ_API_KEY", "key")
    rig = await serve({"name": "groq", "adapter": "groq", "url": backend.url, "models": ["m"]})
    assert "laneway_backend_budget_left_ratio{" not in await rig.scrape()
    headers = {"x-ratelimit-limit-tokens": "6000", "x-ratelimit-remaining-tokens": "600"}
    backend.answer(Answer(words("a"), headers=headers))
    await rig.ask("grpc")
    assert 0.09 < await rig.metric("backend_budget_left_ratio", backend="groq") < 0.5
    assert (await rig.ask("grpc", max_tokens=5000)).error == "overloaded"
    assert await rig.metric("target_misses_total", model="m", cause="refused") == 1


async def test_a_spending_cap_shows_what_is_left_of_it(serve, backend):
    limits = {"dollars_per_day": 370}
    rig = await serve({"name": "a", "url": backend.url, "price": PRICE, "limits": limits})
    await rig.ask("grpc", max_tokens=3)
    assert await rig.metric("backend_budget_left_ratio") == pytest.approx(0.9)


async def test_the_prediction_error_rises_when_a_backend_is_slower_than_predicted(rig, backend):
    before = await rig.metric("backend_prediction_error_ratio", backend="only")
    backend.default = [0.2, *words("slow")]
    await rig.ask("grpc")
    assert before < await rig.metric("backend_prediction_error_ratio", backend="only") <= 1


async def test_a_jobs_lines_are_left_until_they_succeed_or_fail(rig, backend, tmp_path):
    backend.default = [go_on := asyncio.Event(), *words("a")]
    job = await submit(rig.grpc, tmp_path, numbered(3) + batch_line("bad", max_tokens=-1))
    await rig.until_metric("job_lines_left", 3)
    assert await rig.metric("active_jobs", state="running") == await rig.metric("active_jobs") == 1
    go_on.set()
    await ended(rig.grpc, job)
    await rig.until_metric("active_jobs", 0)
    assert await rig.metric("job_lines_total", outcome="succeeded") == 3
    assert await rig.metric("job_lines_total", outcome="failed") == 1
    assert (await rig.metric("job_lines_left"), await rig.metric("job_storage_up")) == (0, 1)


async def test_no_counter_is_born_above_zero(pair, hedging):
    async def counters():
        names = (line.rpartition(" ")[0] for line in (await rig.scrape()).splitlines())
        return {name for name in names if name.partition("{")[0].endswith("_total")}

    rig, first, second = await pair()
    at_start = await counters()
    first.answer([HANG], failure(500), [*BEGUN, DROP], failure(400), failure(500))
    for fields in ({}, {}, {}, {}, {"model": "other"}, {"latency_class": "batch"}):
        await ask(rig, **fields)
    second.default = failure(500)
    await ask(rig)
    await rig.ask("http", key="wrong")
    assert await counters() == at_start
