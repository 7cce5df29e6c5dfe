"""An engine's data-parallel ranks and its KV events, through a whole gateway."""

import asyncio
import random

import pytest

from laneway.client import GenerateRequest
from tests.support.backend import DROP, HANG, delta, ending, failure
from tests.support.engine import CLEARED, batch, rank_of, removed, stored
from tests.support.rig import until

PATIENT = {"interactive": {"ttft": "20s", "tpot": "5s"}}


@pytest.fixture
def ranked(serve, new_engine, quick_probes, quick_events):
    async def start(adapter="vllm", **options):
        engine = await new_engine(**options)
        engine.default = lambda body: [
            delta(content="one two"),
            *ending(prompt=len(str(body["messages"])) // 4),
        ]
        rig = await serve({"name": "gpu", "url": engine.url, "adapter": adapter}, classes=PATIENT)
        return rig, engine

    return start


def conversation(name, tokens=4000):
    return [{"role": "user", "content": random.Random(name).randbytes(2 * tokens).hex()}]


async def cached(rig, messages):
    request = GenerateRequest(model="m", messages=messages, latency_class="interactive")
    (candidate,) = (await rig.grpc.explain(request)).candidates
    return candidate.cached_tokens


async def until_cached(rig, messages, least, most):
    async def is_so():
        return least <= await cached(rig, messages) <= most

    await until(is_so)


@pytest.mark.parametrize("adapter", ["vllm", "sglang"])
async def test_sessions_spread_over_the_ranks_and_each_stays_on_its_own(ranked, adapter):
    rig, engine = await ranked(adapter, ranks=3)
    usual, together = engine.default, asyncio.Event()
    engine.default = lambda body: [together, *usual(body)]
    asking = [asyncio.create_task(rig.ask("http", messages=conversation(n))) for n in range(3)]
    await until(lambda: len(engine.seen) == 3)
    together.set()
    await asyncio.gather(*asking)
    homes = {seen.body["messages"][0]["content"][:9]: rank_of(seen) for seen in engine.seen}
    assert sorted(homes.values()) == [0, 1, 2]
    for name in (2, 0, 1):
        await rig.ask("grpc", messages=(turn := conversation(name, 4500)))
        assert rank_of(engine.seen[-1]) == homes[turn[0]["content"][:9]]
    assert await rig.metric("backend_ranks") == 3


@pytest.mark.parametrize("adapter", ["vllm", "sglang"])
async def test_an_engine_with_one_rank_and_no_events_is_sent_neither_rank_nor_tag(ranked, adapter):
    rig, engine = await ranked(adapter, ranks=1)
    await rig.ask("http", messages=conversation(0))
    (seen,) = engine.seen
    assert rank_of(seen) is None
    assert not {"x-session-id", "session_id"} & {*seen.headers, *seen.body}


async def test_a_caller_cannot_name_a_rank(ranked):
    rig, engine = await ranked(ranks=1)
    async with rig.post(headers={"x-data-parallel-rank": "1"}) as reply:
        assert reply.status == 200
    assert rank_of(engine.seen[0]) is None


@pytest.mark.parametrize("fault", [failure(500), [DROP], [HANG]], ids=["fails", "drops", "hangs"])
async def test_a_rank_that_dies_costs_no_request_and_is_used_again_once_it_is_back(
    ranked, quick_watchdog, fault
):
    rig, engine = await ranked()
    engine.faults[0] = fault
    results = await asyncio.gather(*(rig.ask("http") for _ in range(60)))
    assert {(each.text, each.error) for each in results} == {("one two", "")}
    await rig.until_metric("backend_ranks_up", 1)
    assert await rig.metric("backend_up") == 1
    engine.seen.clear()
    await asyncio.gather(*(rig.ask("grpc") for _ in range(8)))
    assert set(map(rank_of, engine.seen)) == {1}
    engine.faults.clear()
    await rig.until_metric("backend_ranks_up", 2)


async def test_a_rank_that_hangs_from_the_start_holds_up_neither_the_others_nor_health_checks(
    serve, new_engine, quick_probes
):
    engine = await new_engine()
    engine.faults[0] = [HANG]
    async with asyncio.timeout(20):
        rig = await serve({"name": "gpu", "url": engine.url}, classes=PATIENT)
    assert (await rig.ask("http")).error == ""
    engine.healthy = False
    await rig.until_metric("backend_up", 0)


async def test_a_stream_goes_on_at_another_rank(ranked):
    rig, engine = await ranked()
    engine.answer([delta(content="zero "), DROP])
    result = await rig.ask("http")
    assert (result.text, result.error) == ("zero one two", "")
    assert sorted(map(rank_of, engine.seen)) == [0, 1]


async def test_a_retry_tries_another_backend_before_another_rank(serve, new_engine):
    dead, alive = await new_engine(ranks=8), await new_engine(ranks=1)
    rig = await serve(
        {"name": "dead", "url": dead.url, "hardware": "tpu"},
        {"name": "alive", "url": alive.url},
        classes=PATIENT,
    )
    dead.default = failure(500)
    assert (await rig.ask("http")).error == ""
    assert (len(dead.seen), len(alive.seen)) == (1, 1)


async def test_the_number_of_ranks_may_change_under_load(ranked):
    rig, engine = await ranked(ranks=6)
    for ranks in (2, 1, 4):
        asking = asyncio.gather(*(rig.ask("http") for _ in range(30)))
        engine.ranks = ranks
        assert {each.error for each in await asking} == {""}
        await rig.until_metric("backend_ranks", ranks)
        await rig.until_metric("backend_ranks_up", ranks)
    await rig.until_idle()


async def test_a_dead_rank_stays_down_when_a_large_fleet_is_indexed_late(ranked):
    rig, _ = await ranked(ranks=2)
    fleet = rig.gateway.fleet
    backend = fleet.backends["gpu"]
    await rig.until_metric("backend_ranks_up", 2)
    backend.breakers[1].down_reason = "it hangs"
    fleet.scheduler.deploy("gpu", {}, ranks=3)  # The scheduler still has the old number of ranks.
    del fleet._deployed[backend]
    fleet._index()
    assert [e.down_reason for e in fleet.scheduler.backends["gpu"].endpoints] == ["", "it hangs"]


async def test_events_correct_the_index_of_the_rank_that_sent_them(ranked):
    rig, engine = await ranked(publishes=True)
    await asyncio.gather(*(each.subscribed() for each in engine.publishers))
    endpoints = rig.gateway.fleet.scheduler.endpoints.values()
    await until(lambda: all(each.events for each in endpoints))
    await rig.ask("http", messages=(prompt := conversation(0)))
    (seen,) = engine.seen
    own, other = engine.publishers[rank_of(seen)], engine.publishers[1 - rank_of(seen)]
    await own.send(batch(stored(range(250), seen.headers["x-session-id"])))
    await other.send(batch(removed(range(250)), CLEARED))
    await rig.until_metric("backend_kv_events_total", 3)
    assert await cached(rig, prompt) > 3500
    await own.send(batch(*(removed([n]) for n in range(249, 124, -1))))
    await until_cached(rig, prompt, 1800, 2400)
    await own.send(batch(CLEARED))
    await until_cached(rig, prompt, 0, 0)


async def test_a_gateway_learns_from_replay_where_another_left_a_session(ranked, serve):
    first, engine = await ranked(publishes=True)
    await first.ask("http", messages=conversation(0))
    await first.stop()
    publisher, tag = engine.publishers[1], engine.seen[0].headers["x-session-id"]
    await publisher.subscribed()
    await publisher.send(batch(stored(range(250), tag)))
    second = await serve({"name": "gpu", "url": engine.url}, classes=PATIENT)
    await publisher.subscribed()
    await publisher.send(batch())
    await until_cached(second, turn := conversation(0, 4500), 3500, 4100)
    await second.ask("http", messages=turn)
    assert rank_of(engine.seen[-1]) == 1


async def test_a_flood_of_events_and_of_garbage_costs_no_request(ranked, caplog):
    rig, engine = await ranked(ranks=1, publishes=True)
    await (publisher := engine.publishers[0]).subscribed()
    dice = random.Random(0)

    async def flood():
        for number in range(400):
            await publisher.send(
                batch(stored(range(500 * number, 500 * number + 500), "laneway-f"))
            )
            await publisher.send(dice.randbytes(200))
            await publisher.send_frames(b"no number")
            await asyncio.sleep(0)

    _, *results = await asyncio.gather(flood(), *(rig.ask("grpc") for _ in range(20)))
    assert {each.text for each in results} == {"one two"}
    await rig.until_metric("backend_kv_events_total", 400)
    assert caplog.messages.count("KV events were skipped") == 1


async def test_metrics_show_the_hits_of_each_tier(ranked):
    rig, engine = await ranked()
    engine.more_metrics = "".join(
        f'vllm:prompt_tokens_total{{engine="{rank}"}} 1000\n'
        f'vllm:prompt_tokens_cached_by_source_total{{engine="{rank}",source="device"}} 600\n'
        f'vllm:prompt_tokens_cached_by_source_total{{engine="{rank}",source="host"}} 300\n'
        for rank in (4, 5)
    )
    await rig.until_metric("backend_prompt_tokens_total", 2000)
    assert await rig.metric("backend_cached_tokens_total", tier="device") == 1200
    assert await rig.metric("backend_cached_tokens_total", tier="host") == 600


async def test_explain_names_the_rank_and_what_it_has_cached(ranked):
    rig, _ = await ranked()
    await rig.ask("grpc", messages=conversation("a"))
    request = GenerateRequest(model="m", messages=conversation("a"), latency_class="interactive")
    (candidate,) = (await rig.grpc.explain(request)).candidates
    assert "is the best of its 2 data-parallel ranks" in candidate.reason
    assert f"{candidate.cached_tokens:,} prompt tokens cached" in candidate.reason
