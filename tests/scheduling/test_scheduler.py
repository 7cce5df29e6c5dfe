"""Single decisions, with the scheduler driven by hand."""

import pytest

from laneway.core.errors import Overloaded, Unavailable
from laneway.core.events import Load, RateLimit, Usage
from laneway.scheduling import tuning
from laneway.scheduling.policy.cost import Pricing
from laneway.scheduling.policy.words import spell_out
from laneway.scheduling.state.prefixes import hash_prefixes
from laneway.scheduling.state.queued import Lease, Preemption, Refusal
from tests.support.fleets import Bench

DOCUMENT = bytes(range(256)) * 40


def test_a_free_preferred_backend_beats_a_paid_one_and_a_spill():
    assert Bench("gpu tpu lpu").lease().backend == "tpu"


def test_the_cheaper_of_two_providers_wins_unless_the_class_picks_the_fastest():
    keys = {"lpu-a": {"price": {"input_per_mtok": 5}}}
    for pick, expected in (("cheapest", "lpu-b"), ("fastest", "lpu-a")):
        bench = Bench("lpu-a lpu-b", keys, classes={"interactive": {"pick": pick}})
        bench.lease(tokens=2000, only="lpu-b")
        assert bench.lease().backend == expected


def test_a_decision_prices_a_shortlist_however_large_the_fleet(monkeypatch):
    priced, price = [], Pricing.candidate
    monkeypatch.setattr(Pricing, "candidate", lambda *given: priced.append(1) or price(*given))
    lease = Bench(" ".join(f"gpu-{n}" for n in range(256))).lease()
    assert len(priced) == tuning.SHORTLIST
    assert lease.candidate in lease.queued.candidates


def test_the_cheapest_candidate_is_chosen_and_its_terms_are_spelled_out():
    bench = Bench("tpu gpu lpu")
    choice = bench.scheduler.explain(bench.queued(), bench.now)
    costs = {each.deployment.backend.name: spell_out(each.cost) for each in choice.candidates}
    assert choice.chosen.total == min(each.cost.total() for each in choice.candidates)
    assert choice.chosen.total < choice.wait.total()
    assert ("spill 0.030" in costs["gpu"], "dollars 0.010" in costs["lpu"]) == (True, True)


def test_a_late_request_is_sent_at_once_if_waiting_would_help_nobody():
    bench = Bench("gpu")
    bench.answer(bench.lease(), tokens=500)
    assert bench.lease(tokens=30_000).reason.endswith("late, and waiting would not help")


def test_a_request_waits_a_moment_for_a_stream_to_get_ahead_and_both_keep_their_targets():
    bench = Bench("gpu")
    stream = bench.answer(bench.lease())
    bench.now = stream.queued.due_at - 0.2
    assert bench.submit(tokens=4000) == []
    stream.arrivals.extend([bench.now] * 3)
    (lease,) = bench.decide(after_s=0.045)
    assert lease.candidate.cost.miss + lease.candidate.cost.harm < 0.3


@pytest.mark.parametrize("size", [17, 32, 34])
def test_every_backend_of_a_large_tier_is_used(size):
    bench = Bench(" ".join(f"gpu-{n}" for n in range(size)))
    assert len({bench.lease(tokens=50).backend for _ in range(4 * size)}) == size


def test_the_one_provider_of_many_that_is_not_rate_limited_is_found():
    bench = Bench(" ".join(f"lpu-{n}" for n in range(40)))
    for n in range(39):
        bench.deployment(f"lpu-{n}").budget.provider.pause(100)
    assert {bench.lease(tokens=10).backend for _ in range(20)} == {"lpu-39"}


def test_slots_are_learned_from_several_scrapes_and_doubted_after_a_while():
    bench = Bench("gpu")
    bench.answer(bench.lease(), tokens=1000)
    bench.lease()

    def slots_after(seconds, waiting):
        bench.now += seconds
        bench.scheduler.scraped("gpu", Load(running=1, waiting=waiting), bench.now)
        return bench.endpoint("gpu").slots

    assert [slots_after(1, waiting) for waiting in (1, 0, 1, 1, 1, 0)] == [1024] * 4 + [1, 1]
    assert [slots_after(tuning.RECENT_S + 1, 0) for _ in range(2)] == [2, 4]


def test_a_large_prompt_is_not_starved_of_memory_by_small_ones():
    bench = Bench("gpu", classes={"interactive": {"tpot": "10s"}})
    bench.scheduler.scraped("gpu", Load(0, 0, None, 50_000), bench.now)
    running = [bench.answer(bench.lease(tokens=2000)) for _ in range(6)]
    bench.scheduler.submit(large := bench.queued(tokens=40_000), bench.now)
    for _ in range(15):
        bench.finish(running.pop(0))
        running += map(bench.answer, bench.submit(tokens=2000) + bench.drain(1))
        if large not in bench.scheduler.queue:
            break
    assert large in [lease.queued for lease in running]


def test_work_with_a_target_leaves_a_hot_backend_for_a_paid_spill():
    bench = Bench("gpu lpu", classes={"interactive": {"prefer": ["gpu"], "spill": ["lpu"]}})
    assert bench.answer(bench.lease()).backend == "gpu"
    bench.scheduler.set_heat("gpu", 0.5)
    assert bench.lease().backend == "lpu"


def test_a_prompt_is_at_least_one_token_however_few_a_backend_reports():
    bench = Bench("gpu")
    for _ in range(200):
        bench.finish(bench.answer(bench.lease(tokens=500)), Usage(1, 1))
    leases = [bench.lease(tokens=size) for size in (1, 1, 1)]
    assert [lease.prompt_tokens for lease in leases] == [1, 1, 1]


def test_a_burst_between_two_scrapes_does_not_land_on_one_backend():
    bench = Bench("gpu-a gpu-b gpu-c")
    backends = [bench.lease(tokens=50).backend for _ in range(51)]
    assert max(map(backends.count, backends)) <= 20


def test_chat_spills_only_once_the_preferred_backend_would_be_late():
    bench = Bench("gpu tpu")
    leases = [bench.lease(tokens=1500) for _ in range(4)]
    assert [lease.backend for lease in leases[:2]] == ["tpu", "tpu"]
    assert leases[-1].backend == "gpu"
    assert "not a preferred one" in leases[-1].reason


def test_a_prefill_avoids_a_stream_that_has_no_slack_but_not_one_that_is_ahead():
    for tokens_so_far, expected in ((1, "lpu"), (30, "tpu")):
        bench = Bench("tpu lpu")
        bench.answer(bench.lease(tokens=4000, only="tpu"), tokens_so_far)
        bench.now += 0.1
        assert bench.lease(tokens=4000).backend == expected


def test_a_tighter_target_from_the_caller_picks_a_quicker_backend_and_never_fails_it():
    bench = Bench("tpu gpu")
    bench.lease(tokens=2000)
    assert bench.lease(wanted_ttft_s=0.08).backend == "gpu"
    assert bench.lease(wanted_ttft_s=0.0).queued.late is False
    assert bench.lease(wanted_ttft_s=60).backend == "tpu"


def test_a_long_prompt_gets_its_allowance():
    assert Bench("gpu").lease(tokens=20_000).queued.late
    patient = Bench("gpu", classes={"interactive": {"ttft_per_1k_tokens": "100ms"}})
    assert not patient.lease(tokens=20_000).queued.late


def test_standard_work_waits_for_its_own_hardware_while_it_has_time_and_then_pays():
    bench = Bench("gpu lpu")
    bench.scheduler.set_health("gpu", "", slots=1)
    bench.answer(bench.lease("standard"), tokens=1000)
    assert bench.submit("standard") == bench.decide(after_s=2.5) == []
    assert [lease.backend for lease in bench.decide(after_s=1)] == ["lpu"]


def test_a_hopeless_prompt_is_held_for_the_streams_but_only_up_to_max_wait():
    bench = Bench("gpu", classes={"interactive": {"max_wait": "200ms"}})
    bench.answer(bench.lease())
    assert bench.submit(tokens=30_000) == bench.decide(after_s=0.1) == []
    assert [lease.reason for lease in bench.decide(after_s=0.15)] == [
        "the request could wait no longer"
    ]


def test_chat_preempts_bulk_work_but_each_request_only_a_few_times():
    bench = Bench("cpu", classes={"interactive": {"ttft": "2s", "tpot": "1s"}})
    bench.scheduler.set_health("cpu", "", slots=1)
    bulk = bench.answer(bench.lease("batch"))
    for _ in range(tuning.MAX_PREEMPTIONS):
        preemption, chat = bench.submit()
        assert preemption == Preemption(bulk)
        bench.finish(bench.answer(chat))
        bench.scheduler.submit(bulk.queued, bench.now)
        bulk = bench.answer(*bench.decide())
    assert bench.submit() == []


def test_bulk_work_that_has_streamed_to_its_caller_is_not_preempted():
    bench = Bench("gpu")
    bench.scheduler.set_health("gpu", "", slots=1)
    bench.answer(bench.lease("batch", streaming=True))
    assert bench.submit() == []


def test_other_clients_load_is_noticed():
    for busy, expected in (("gpu-a", "gpu-b"), ("gpu-b", "gpu-a")):
        bench = Bench("gpu-a gpu-b")
        bench.scheduler.scraped(busy, Load(running=100, waiting=0), bench.now)
        assert bench.lease().backend == expected


def test_a_backend_that_is_down_refuses_chat_and_holds_batch():
    bench = Bench("gpu")
    bench.scheduler.set_health("gpu", "it is on fire")
    (refusal,) = bench.submit()
    assert isinstance(refusal.error, Unavailable)
    assert "it is on fire" in str(refusal.error)
    assert bench.submit("batch") == bench.decide(after_s=1000) == []


def test_a_conversation_returns_to_its_cache_unless_waiting_there_costs_more():
    def turn(bench, tenant="a", **fields):
        prefixes = hash_prefixes(DOCUMENT, (tenant, "m"))
        return bench.lease(tokens=len(DOCUMENT) // 4, prefixes=prefixes, **fields)

    bench = Bench("gpu-a gpu-b")
    bench.finish(bench.answer(turn(bench, only="gpu-b")))
    again = bench.answer(turn(bench))
    assert (again.backend, again.new_tokens < again.prompt_tokens / 3) == ("gpu-b", True)
    bench.finish(again)
    stranger = bench.answer(turn(bench, tenant="b", only="gpu-b"))
    assert stranger.new_tokens == stranger.prompt_tokens
    bench.finish(stranger)
    bench.lease(tokens=6000, only="gpu-b")
    assert turn(bench).backend == "gpu-a"


def test_a_session_returns_to_its_last_backend():
    bench = Bench("gpu-a gpu-b")
    bench.finish(bench.answer(bench.lease(only="gpu-b", session=7)))
    assert bench.lease(session=7).backend == "gpu-b"


def test_the_providers_headers_are_believed_down_and_up():
    bench = Bench("lpu")
    first = bench.lease()
    bench.scheduler.rate_limits(first, [RateLimit("tokens", 60, 60_000, 2000)], bench.now)
    assert bench.submit(max_tokens=2048) == []
    bench.scheduler.rate_limits(first, [RateLimit("tokens", 60, 60_000, 50_000)], bench.now)
    assert [type(decision) for decision in bench.decide()] == [Lease]


def test_a_draining_rate_limit_is_saved_for_what_cannot_go_elsewhere():
    bench = Bench("gpu lpu")
    first = bench.answer(bench.lease(), tokens=100)
    assert first.backend == "lpu"
    bench.scheduler.rate_limits(first, [RateLimit("tokens", 60, 100_000, 30_000)], bench.now)
    assert bench.lease(tokens=3000).backend == "gpu"
    assert bench.lease(tokens=3000).backend == "lpu"


def test_batch_leaves_half_of_a_rate_limit_to_chat():
    bench = Bench("lpu", {"lpu": {"limits": {"tokens_per_minute": 10_000}}})
    bench.finish(bench.answer(bench.lease("batch", tokens=4000)))
    assert bench.submit("batch", tokens=1500) == []
    assert bench.lease(tokens=1500).backend == "lpu"


def test_the_latest_retry_after_is_honoured_and_passed_on():
    bench = Bench("lpu")
    for lease, seconds in ((bench.lease(), 9), (bench.lease(), 107)):
        bench.fail(lease, Overloaded("no room", retry_after_s=seconds))
    (refusal,) = bench.submit()
    assert (type(refusal.error), refusal.error.retry_after_s) == (Overloaded, 107)


def test_a_spent_cap_refuses_until_the_window_has_passed():
    bench = Bench("lpu", {"lpu": {"limits": {"dollars_per_hour": 0.01}}})
    bench.finish(bench.answer(bench.lease(max_tokens=9000)), Usage(100, 9000))
    (refusal,) = bench.submit(max_tokens=1000)
    assert refusal.error.retry_after_s == pytest.approx(3600, rel=0.02)
    bench.now += refusal.error.retry_after_s
    assert bench.lease(max_tokens=1000).backend == "lpu"


def test_a_request_that_no_limit_could_ever_admit_is_refused_even_as_batch():
    bench = Bench("lpu", {"lpu": {"limits": {"tokens_per_minute": 1000}}})
    (refusal,) = bench.submit("batch", tokens=2000)
    assert "larger than" in str(refusal.error)


def test_tenants_are_served_equal_tokens_whatever_the_size_and_order_of_their_requests():
    bench = Bench("gpu")
    bench.scheduler.set_health("gpu", "", slots=1)
    served = {"big": 0, "small": 0}
    for tenant, tokens in (("big", 4000), ("small", 1000)):
        for _ in range(100):
            bench.scheduler.submit(bench.queued("batch", tokens, tenant=tenant), bench.now)
    for _ in range(80):
        (lease,) = bench.decide()
        served[lease.queued.tenant] += lease.prompt_tokens + tuning.USUAL_REPLY_TOKENS
        bench.finish(bench.answer(lease))
    assert served["big"] == pytest.approx(served["small"], rel=0.2)


def test_a_full_queue_refuses_the_tenant_that_fills_it_with_a_hint(monkeypatch):
    monkeypatch.setattr(tuning, "MAX_QUEUED", 5)
    bench = Bench("gpu")
    bench.scheduler.set_health("gpu", "down")
    decisions = [d for tenant in "aaaaaab" for d in bench.submit("batch", tenant=tenant)]
    assert [(type(d), d.queued.tenant) for d in decisions] == [(Refusal, "a")] * 2
    assert all(refusal.error.retry_after_s for refusal in decisions)
    assert bench.scheduler.queue.count["batch"] == 5


def test_a_large_fleet_is_used_whole_and_its_last_healthy_backend_is_found():
    bench = Bench(" ".join(f"gpu-{n}" for n in range(100)))
    leases = [bench.lease(tokens=3000) for _ in range(100)]
    assert len({lease.backend for lease in leases}) >= 95
    for lease in leases:
        bench.finish(bench.answer(lease))
    for n in range(99):
        bench.scheduler.set_health(f"gpu-{n}", "down")
    bench.scheduler.set_health("gpu-99", "")
    bench.now += 0.3
    assert [bench.lease(tokens=10).backend for _ in range(5)] == ["gpu-99"] * 5


def test_a_cap_sets_aside_enough_for_every_choice():
    bench = Bench("lpu", {"lpu": {"limits": {"dollars_per_hour": 0.01}}})
    assert [type(decision) for decision in bench.submit(choice_count=8)] == [Refusal]


def test_a_providers_header_does_not_lift_the_operators_limit():
    bench = Bench("lpu", {"lpu": {"limits": {"tokens_per_minute": 5000}}})
    first = bench.answer(bench.lease(tokens=3000))
    bench.scheduler.rate_limits(first, [RateLimit("tokens", 60, 250_000, 240_000)], bench.now)
    assert [type(decision) for decision in bench.submit(tokens=3000)] == [Refusal]


def test_other_clients_do_not_make_the_cache_look_small():
    bench = Bench("gpu")
    bench.answer(bench.lease(), tokens=50)
    bench.scheduler.scraped("gpu", Load(running=60, waiting=0, kv_usage=0.6), bench.now)
    assert bench.lease().backend == "gpu"


def test_standard_work_does_not_wait_for_a_backend_that_could_never_keep_its_pace():
    bench = Bench("cpu lpu", classes={"standard": {"tpot": "20ms"}})
    assert bench.lease("standard").backend == "lpu"


def test_a_cold_backend_is_given_bulk_work_gradually():
    bench = Bench("gpu")
    bench.scheduler.slow_start("gpu", bench.now)
    assert sum(len(bench.submit("batch", tokens=5)) for _ in range(50)) == 4
    assert len(bench.decide(after_s=0.35)) == 1


@pytest.mark.parametrize(("class_name", "within_s"), [("interactive", 0), ("batch", 21)])
def test_a_prompt_that_is_never_answered_does_not_close_its_backend(class_name, within_s):
    bench = Bench("gpu")
    bench.lease("standard")
    bench.now += 10
    (lease,) = bench.submit(class_name) + bench.drain(within_s)
    bench.now += 1.1
    bench.finish(bench.answer(lease))
    assert not bench.endpoint("gpu").prefills.pending
