"""Chat beside a flood, on the fleets that people have, with the default classes."""

from dataclasses import replace

import pytest

from laneway.tools.simulation.gateway import Laneway
from laneway.tools.simulation.routers import LeastBusy, RoundRobin, StaticSplit
from laneway.tools.simulation.summary import summarize
from laneway.tools.simulation.traffic import (
    Arrival,
    agent_sessions,
    bulk_work,
    bursty_chat,
    coding_agents,
    steady_chat,
)
from tests.support.fleets import AGENTS, TENANTS, burst_of_sessions, configure, played, simulation


@pytest.mark.parametrize(
    ("fleet", "chats_per_s", "least_bulk"),
    [("gpu", 1.5, 3000), ("gpu-a gpu-b lpu", 5, 10_000), ("lpu", 2, 1000)],
)
def test_chat_keeps_its_target_and_bulk_still_moves(fleet, chats_per_s, least_bulk):
    summary = summarize(played(configure(fleet), steady_chat(chats_per_s, 120, seed=4), bulk=300))
    assert summary.classes["interactive"].on_target >= 0.95
    assert summary.classes["interactive"].finished == 1
    assert summary.bulk_tokens_per_s > least_bulk


def test_in_bursts_it_beats_a_static_split_and_keeps_bulk_on_the_gpus():
    config, trace = configure("gpu-a gpu-b tpu lpu"), bursty_chat(5, 90, seed=0)
    run = played(config, trace, bulk=400)
    ours, split = summarize(run), summarize(played(config, trace, bulk=400, policy=StaticSplit))
    assert ours.classes["interactive"].on_target > 0.97 > split.classes["interactive"].on_target
    assert ours.bulk_tokens_per_s > 0.6 * split.bulk_tokens_per_s
    assert {t.backend[:3] for t in run.requests if not t.verdict.target.ttft_s and t.backend} == {
        "gpu"
    }


def test_agents_turns_land_on_their_cache():
    config, trace = configure("gpu-a gpu-b gpu-c"), agent_sessions(5, 90, seed=5)
    ours, spread = (played(config, trace, policy=policy) for policy in (Laneway, RoundRobin))
    prefilled = [
        sum(device.prefilled_tokens for device in run.devices.values()) for run in (ours, spread)
    ]
    assert prefilled[0] < 0.7 * prefilled[1]


def test_an_unlabelled_flood_becomes_batch_and_chat_does_not():
    flood = (replace(call, latency_class="", streaming=True) for call in bulk_work(0))
    chat = [replace(a, user=f"u{n}") for n, a in enumerate(steady_chat(4, 60, seed=6))]
    run = simulation(
        configure("gpu-a gpu-b tpu lpu"), chat, warm_up_s=20, bulk=400, bulk_source=flood
    )
    run.play()
    late_on = [each for each in run.requests if each.arrived_at > 1]
    assert all(
        (t.verdict.latency_class == "batch") == (t.arrival.user == "script") for t in late_on
    )
    assert summarize(run).classes["interactive"].on_target > 0.97


def test_a_very_long_bulk_prompt_is_not_starved_by_chat():
    long = Arrival(5, 60_000, 10, "batch", streaming=False)
    run = played(configure("gpu"), [long, *steady_chat(3, 90, seed=7)])
    (each,) = (each for each in run.requests if each.arrival.prompt_tokens == 60_000)
    assert each.outcome == "finished"
    assert each.arrivals[0] < 80


@pytest.mark.parametrize(("min_share", "low", "high"), [(0, 0, 0.05), (0.2, 0.12, 0.3)])
def test_min_share_is_what_batch_gets_when_chat_alone_is_too_much(min_share, low, high):
    config = configure("gpu", classes={"batch": {"min_share": min_share}})
    run = played(config, steady_chat(9, 90, seed=8), bulk=200)
    begun = [each for each in run.requests if each.arrivals and 10 < each.arrivals[0] < 90]
    bulk = sum(each.arrival.prompt_tokens for each in begun if not each.verdict.target.ttft_s)
    assert low <= bulk / sum(each.arrival.prompt_tokens for each in begun) <= high


@pytest.mark.parametrize(("latency", "spread"), [("250ms", 0.5), ("100ms", 1.5), ("700ms", 0)])
def test_a_noisy_provider_alone_does_as_well_as_with_no_gateway(latency, spread):
    provider = {
        "device_per_request": True,
        "latency": latency,
        "latency_spread": spread,
        "tokens_per_minute": None,
    }
    ours, direct = (
        summarize(
            played(
                configure("lpu"),
                steady_chat(5, 60, seed=9),
                devices={"lpu": provider},
                policy=policy,
            )
        )
        for policy in (Laneway, RoundRobin)
    )
    assert (
        ours.classes["interactive"].ttft_ms["p90"]
        < 1.2 * direct.classes["interactive"].ttft_ms["p90"]
    )


def test_a_gpu_too_slow_for_the_target_serves_chat_at_once_and_still_does_bulk_work():
    run = played(configure("gpu"), steady_chat(0.3, 120, seed=10), 100, {"gpu": {"step": "55ms"}})
    summary = summarize(run)
    assert summary.bulk_tokens_per_s > 2000
    assert summary.classes["interactive"].ttft_ms["p50"] < 500


def test_batch_gets_its_share_when_slots_are_what_is_short():
    config = configure("gpu", classes={"batch": {"min_share": 0.3}})
    trace = [replace(a, latency_class="standard") for a in steady_chat(8, 60, seed=11)]
    run = played(config, trace, 50, {"gpu": {"slots": 16}})
    begun = [each for each in run.requests if each.arrivals and 20 < each.arrivals[0] < 60]
    assert sum(not each.verdict.target.ttft_s for each in begun) > 0.15 * len(begun)


@pytest.mark.parametrize("named", [True, False])
@pytest.mark.parametrize(("per_s", "on_target", "turns"), [(5, 0.95, 1.5), (9, 0.6, 1.8)])
def test_agents_stay_with_their_caches_whether_or_not_all_fit(per_s, on_target, turns, named):
    config = configure("gpu-a gpu-b gpu-c", classes=AGENTS)
    trace = [replace(each, named=named) for each in coding_agents(per_s, 200, seed=2)]
    ours, peer = (
        summarize(played(config, trace, policy=policy, warm_up_s=60)).classes["interactive"]
        for policy in (Laneway, RoundRobin)
    )
    assert (ours.finished, ours.on_target >= on_target, ours.cached > 0.8) == (1, True, True)
    assert ours.requests > turns * peer.requests


def test_one_tenants_burst_of_sessions_leaves_another_its_turns():
    config = configure("gpu-a gpu-b", classes=AGENTS, tenants=TENANTS)
    run = played(config, burst_of_sessions(100, seed=1))
    quiet = [
        each for each in run.requests if each.arrival.tenant == "quiet" and each.arrived_at > 20
    ]
    waits = sorted(each.arrivals[0] - each.arrived_at for each in quiet)
    assert (len(waits) > 20, waits[len(waits) // 2] < 3, waits[-1] < 15) == (True, True, True)


def test_with_predictions_far_out_it_does_no_worse_than_affinity_and_the_shortest_queue():
    class Affinity(LeastBusy):
        homes = {}

        def candidates(self, request):
            backends = sorted(super().candidates(request), key=lambda b: self.open_calls[b.name])
            return [self.homes.setdefault(request.arrival.session, backends[0])]

    erratic = {
        "latency": "150ms",
        "latency_spread": 1.2,
        "jitter": 0.6,
        "prefill_tokens_per_s": 40_000,
    }
    config, devices = (
        configure("gpu-a gpu-b", classes=AGENTS),
        dict.fromkeys(("gpu-a", "gpu-b"), erratic),
    )
    ours, peer = (
        summarize(played(config, coding_agents(3, 200, seed=3), 0, devices, policy)).classes[
            "interactive"
        ]
        for policy in (Laneway, Affinity)
    )
    assert ours.on_target > peer.on_target - 0.02
    assert ours.requests > 0.98 * peer.requests


def test_under_overload_most_chats_keep_their_target_and_the_rest_wait_a_bounded_time():
    config, trace = configure("gpu-a gpu-b"), steady_chat(13, 60, seed=12)
    run = played(config, trace)
    peer = summarize(played(config, trace, policy=RoundRobin)).classes["interactive"]
    assert summarize(run).classes["interactive"].on_target > max(0.5, 1.5 * peer.on_target)
    waits = (each.started_at - each.arrived_at for each in run.requests)
    assert max(waits) < config.classes["interactive"].longest_wait_s + 1


def test_when_holding_requests_saves_no_target_they_are_not_held():
    summary = summarize(played(configure("gpu"), steady_chat(7, 60, seed=12)))
    assert summary.classes["interactive"].ttft_ms["p90"] < 1500


def test_sessions_do_not_wait_for_memory_on_engines_that_cache_nothing():
    engine = {"prefix_cache": False, "prefill_tokens_per_s": 100_000, "chunk_tokens": 8192}
    devices = dict.fromkeys(("gpu-a", "gpu-b"), engine)
    run = played(configure("gpu-a gpu-b", classes=AGENTS), coding_agents(7, 120, 1), 0, devices)
    assert max(each.started_at - each.arrived_at for each in run.requests[-50:]) < 15
