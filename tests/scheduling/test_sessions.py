"""Sessions, KV memory and admission, with the scheduler driven by hand."""

import random

import pytest

from laneway.core.events import Load, Usage
from laneway.scheduling import tuning
from laneway.scheduling.state.backend import Listing
from laneway.scheduling.state.prefixes import hash_prefixes
from tests.support.sessions import PATIENT, Agents, text


def test_a_long_session_waits_for_its_cache_rather_than_move():
    bench = Agents("gpu-a gpu-b")
    bench.turn(1, 50_000, only="gpu-b")
    bench.lease(tokens=6000, only="gpu-b")
    lease = bench.turn(1, 51_000)
    assert (lease.backend, lease.moved, lease.new_tokens < 1500) == ("gpu-b", False, True)


def test_it_moves_when_its_backend_is_down():
    bench = Agents("gpu-a gpu-b")
    bench.turn(1, 50_000, only="gpu-b")
    bench.scheduler.set_health("gpu-b", "it crashed")
    lease = bench.turn(1, 51_000)
    assert (lease.backend, lease.moved, lease.new_tokens) == ("gpu-a", True, lease.prompt_tokens)
    assert [len(bench.endpoint(name).working_set) for name in ("gpu-a", "gpu-b")] == [1, 0]


def test_a_conversation_with_no_name_is_known_by_its_prefix_even_with_its_end_rewritten():
    bench = Agents("gpu")
    first = bench.turn(1, 20_000, session=0)
    rewritten = bench.turn(1, 21_000, session=0, prompt=text(1, 16_000) + text(9, 5000))
    other = bench.turn(2, 20_000, session=0)
    assert first.session == rewritten.session != other.session


def test_conversations_that_share_only_a_system_prompt_are_apart_and_it_counts_once():
    bench = Agents("gpu")
    for n in (1, 2, 3):
        bench.turn(n, 20_000, prompt=text(0, 10_000) + text(n, 10_000))
    assert bench.endpoint("gpu").working_set.tokens == pytest.approx(40_000, rel=0.05)


def test_the_least_recently_used_prefix_is_taken_to_be_evicted():
    bench = Agents("gpu", kv_tokens=100_000)
    for n in (1, 2, 1, 3):
        bench.turn(n, 45_000)
        bench.now += 60
    index = bench.endpoint("gpu").memory
    cached = [index.match(bench.next_turn(n, 45_000).prefixes).prompt_bytes // 4 for n in (1, 2, 3)]
    assert cached == pytest.approx([45_000, 10_000, 45_000], abs=1500)


def test_bulk_work_does_not_evict_a_session_in_use_but_does_an_idle_one():
    bench = Agents("gpu", kv_tokens=100_000)
    bench.turn(1, 80_000)
    assert bench.submit("batch", tokens=30_000) == []
    (lease,) = bench.decide(after_s=bench.scheduler.sessions.idle_limit_s + 1)
    assert lease.queued.class_name == "batch"


def crowded(**target):
    """An engine that is full of sessions which keep it busy, with one more that has to wait."""
    bench = Agents("gpu", kv_tokens=100_000, classes={"interactive": PATIENT | target})
    running = [bench.answer(bench.start(n, 30_000), tokens=100) for n in (1, 2, 3)]
    bench.scheduler.submit(waiting := bench.next_turn(4, 30_000), bench.now)
    assert (bench.decide(), bench.scheduler.queue.waiting_for_memory["interactive"]) == ([], 1)
    return bench, running, waiting


def test_a_short_chat_does_not_wait_behind_a_waiting_session():
    bench, _, _ = crowded()
    assert bench.lease(tokens=500).reason == "this is the best backend that should meet the target"


def test_a_waiting_session_is_admitted_when_room_opens():
    bench, running, waiting = crowded()
    bench.finish(running[0])
    assert bench.decide(after_s=5) == []
    assert [lease.queued for lease in bench.drain(bench.scheduler.sessions.idle_limit_s)] == [
        waiting
    ]


@pytest.mark.parametrize(
    ("target", "wait_s"), [({"max_wait": "3s"}, 3), ({}, tuning.MAX_MEMORY_WAIT_S)]
)
def test_a_wait_for_memory_is_bounded_by_max_wait_if_one_is_written(target, wait_s, monkeypatch):
    monkeypatch.setattr(tuning, "EVICTION_PRICE", 1e6)
    bench, running, waiting = crowded(**target)
    for lease in running:
        bench.finish(lease)
    monkeypatch.setattr(bench.scheduler.sessions, "idle_limit_s", 100)
    (lease,) = bench.drain(60)
    assert lease.started_at - waiting.arrived_at == pytest.approx(wait_s, abs=0.3)


def test_a_caller_that_leaves_while_waiting_leaves_nothing():
    bench, _, waiting = crowded()
    bench.scheduler.withdraw(waiting)
    assert (bench.drain(60), bench.scheduler.queue.waiting_for_memory["interactive"]) == ([], 0)


def test_a_new_session_goes_to_an_engine_with_room_before_a_provider():
    bench = Agents("gpu-a gpu-b lpu", kv_tokens=100_000)
    for n in (1, 2, 3, 4):
        bench.turn(n, 24_000, only="gpu-a")
    assert bench.turn(5, 25_000, class_name="standard").backend == "gpu-b"


def test_a_waiting_turn_that_wants_to_be_sooner_does_not_hide_an_earlier_one(monkeypatch):
    monkeypatch.setattr(tuning, "EVICTION_PRICE", 1e6)
    bench, running, waiting = crowded(max_wait="6s")
    for lease in running:
        bench.finish(lease)
    bench.drain(4)
    bench.scheduler.submit(later := bench.next_turn(5, 30_000, wanted_ttft_s=0.1), bench.now)
    bench.drain(2.5)
    assert [each in bench.scheduler.queue for each in (waiting, later)] == [False, True]


def with_its_home_full(**target):
    bench = Agents("gpu-a gpu-b", classes={"interactive": PATIENT | target})
    for n in range(1, 11):
        bench.turn(n, 90_000, only="gpu-a")
    bench.scheduler.set_health("gpu-a", "", slots=1)
    bench.answer(bench.lease(only="gpu-a"), tokens=1000)
    return bench


def test_a_turn_leaves_a_home_that_is_full_if_waiting_would_not_keep_its_target():
    bench = with_its_home_full(ttft="1s", max_wait="2s")
    bench.scheduler.submit(bench.next_turn(10, 91_000), bench.now)
    assert [lease.backend for lease in bench.drain(2.1)] == ["gpu-b"]


def test_a_short_chat_does_not_wait_behind_turns_that_wait_for_their_home():
    bench = with_its_home_full()
    for n in range(1, 11):
        bench.scheduler.submit(bench.next_turn(n, 90_500), bench.now)
    assert (bench.decide(), bench.lease().backend) == ([], "gpu-b")


def test_a_session_whose_model_was_delisted_and_listed_again_is_served():
    bench = Agents("gpu-a gpu-b")
    bench.turn(1, 50_000, only="gpu-a")
    for model in ("other", "m"):
        bench.scheduler.deploy("gpu-a", {model: Listing()})
    assert bench.turn(1, 51_000).deployment is bench.deployment("gpu-a")


def test_short_requests_change_neither_their_session_nor_the_idle_limit():
    bench = Agents("gpu-a gpu-b")
    idle_limit_s = bench.scheduler.sessions.idle_limit_s
    bench.turn(1, 50_000, only="gpu-a")
    assert not bench.turn(1, 300, only="gpu-b").moved
    for _ in range(50):
        bench.turn(2, 50)
    assert bench.endpoint("gpu-a").working_set.tokens > 45_000
    assert bench.scheduler.sessions.idle_limit_s == idle_limit_s


def test_a_providers_cached_tokens_are_priced_as_such():
    price = {"input_per_mtok": 10, "cached_input_per_mtok": 1}
    bench = Agents("lpu", {"lpu": {"price": price}}, kv_tokens=None)
    bench.turn(1, 20_000, usage=Usage(20_000, 0))
    lease = bench.turn(1, 20_000, usage=Usage(20_000, 0, cached_tokens=20_000))
    (candidate,) = bench.scheduler.explain(bench.next_turn(1, 20_000), bench.now).candidates
    assert (lease.result.dollars, candidate.dollars) == pytest.approx((0.02, 0.02), rel=0.05)


def test_sessions_and_blocks_are_bounded_and_expire(monkeypatch):
    monkeypatch.setattr(tuning, "MAX_SESSIONS", 50)
    monkeypatch.setattr(tuning, "MAX_BLOCKS", 2000)
    bench = Agents("gpu", kv_tokens=None)
    for n in range(1, 201):
        bench.turn(n, 1500)
    index = bench.endpoint("gpu").memory
    remembered = sum(
        bool(index.match(bench.next_turn(n, 1500).prefixes).prompt_bytes) for n in range(201)
    )
    assert (len(bench.scheduler.sessions), 5 < remembered < 15) == (50, True)
    bench.now += tuning.SESSION_KEPT_S
    bench.turn(1, 1500)
    assert len(bench.scheduler.sessions) == len(bench.endpoint("gpu").working_set) == 1
    assert len(hash_prefixes(b"x" * 4_000_000, ("", "m"))) < 500


@pytest.mark.parametrize("seed", range(5))
def test_every_turn_is_served_and_nothing_is_left_however_they_interleave(seed):
    dice, bench, running, waiting = (
        random.Random(seed),
        Agents("gpu-a gpu-b", kv_tokens=60_000),
        [],
        0,
    )
    for step in range(2000):
        if step < 300 and dice.random() < 0.4:
            n = dice.randrange(1, 12)
            turn = bench.next_turn(n, dice.randrange(500, 30_000), session=dice.choice([0, n]))
            bench.scheduler.submit(turn, bench.now)
            waiting += 1
        elif running:
            bench.finish(bench.answer(running.pop(dice.randrange(len(running)))))
        if step % 50 == 0:
            bench.scheduler.scraped("gpu-a", Load(len(running), 0, None, 60_000), bench.now)
        running += (leases := bench.decide(after_s=dice.random()))
        waiting -= len(leases)
    bench.scheduler.tidy_all(bench.now + tuning.RECENT_S)
    assert (waiting, running) == (0, [])
    for endpoint in map(bench.endpoint, bench.scheduler.backends):
        assert (endpoint.working_set.tokens, endpoint.memory.running.held) == (0, {})
