"""Sessions, KV memory and admission, with the scheduler driven by hand."""

import random

import pytest

from laneway.core.events import Load, Usage
from laneway.scheduling import tuning
from laneway.scheduling.deployment import Listing
from laneway.scheduling.placement import Objection
from laneway.scheduling.prefixes import hash_prefixes
from tests.support.sessions import PATIENT, Agents, text


def test_a_long_session_waits_for_its_cache_rather_than_move():
    bench = Agents("gpu-a gpu-b")
    bench.turn(1, 50_000, only="gpu-b")
    bench.lease(tokens=6000, only="gpu-b")
    _, offers, _ = bench.scheduler.explain(bench.next_turn(1, 51_000), bench.now)
    (other,) = (offer for offer in offers if offer.deployment.backend.name == "gpu-a")
    assert (other.objection, other.move_s > 3) == (Objection.MOVE, True)
    lease = bench.turn(1, 51_000)
    assert (lease.backend, lease.moved, lease.new_tokens < 1500) == ("gpu-b", False, True)


def test_it_moves_when_its_backend_is_down():
    bench = Agents("gpu-a gpu-b")
    bench.turn(1, 50_000, only="gpu-b")
    bench.scheduler.set_health("gpu-b", "it crashed")
    lease = bench.turn(1, 51_000)
    assert (lease.backend, lease.moved, lease.new_tokens) == ("gpu-a", True, lease.prompt_tokens)
    assert [len(bench.backend(name).residents) for name in ("gpu-a", "gpu-b")] == [1, 0]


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
    assert bench.backend("gpu").residents.blocks.tokens == pytest.approx(40_000, rel=0.05)


def test_the_least_recently_used_prefix_is_taken_to_be_evicted():
    bench = Agents("gpu", kv_tokens=100_000)
    for n in (1, 2, 1, 3):
        bench.turn(n, 45_000)
        bench.now += 60
    kv = bench.backend("gpu").kv
    cached = [kv.cached_bytes(bench.next_turn(n, 45_000).prefixes) // 4 for n in (1, 2, 3)]
    assert cached == pytest.approx([45_000, 10_000, 45_000], abs=1500)


def test_a_size_that_is_not_stated_is_learned_from_misses():
    bench = Agents("gpu", kv_tokens=None)
    for cached in (0, 19_000):
        bench.turn(0, 20_000, usage=Usage(20_000, 1, cached_tokens=cached))
    for n in [*range(1, 9)] * 3:  # Of eight in turn, the engine can never keep one.
        bench.turn(n, 20_000, usage=Usage(20_000, 1))
        bench.now += 60
    assert 40_000 < bench.backend("gpu").kv.size < 160_000


def test_an_engine_that_caches_nothing_is_found_out_by_its_ttft():
    bench = Agents("gpu")
    for n in range(1, 9):
        bench.turn(n, 20_000)
    for _ in range(5):
        lease = bench.start(8, 20_000)
        bench.now += bench.deployment("gpu").latency.prefill_s(20_000, 0)
        bench.finish(bench.answer(lease))
    assert bench.start(8, 20_000).new_tokens >= 20_000


def test_bulk_work_does_not_evict_a_resident_session_but_does_an_idle_one():
    bench = Agents("gpu", kv_tokens=100_000)
    bench.turn(1, 80_000)
    assert bench.submit("batch", tokens=30_000) == []
    (lease,) = bench.decide(after_s=tuning.PRIOR_IDLE_LIMIT_S + 1)
    assert lease.ticket.class_name == "batch"


def crowded(**target):
    """An engine that is full of sessions which keep it busy, with one more that has to wait."""
    bench = Agents("gpu", kv_tokens=100_000, classes={"interactive": PATIENT | target})
    running = [bench.answer(bench.start(n, 30_000), tokens=100) for n in (1, 2, 3)]
    bench.scheduler.submit(waiting := bench.next_turn(4, 30_000), bench.now)
    assert (bench.decide(), bench.scheduler.queue.paused["interactive"]) == ([], 1)
    return bench, running, waiting


def test_a_short_chat_does_not_wait_behind_a_paused_session():
    bench, _, _ = crowded()
    assert bench.lease(tokens=500).reason == "expected to keep its target"


def test_a_paused_session_is_admitted_when_room_opens():
    bench, running, waiting = crowded()
    bench.finish(running[0])
    assert bench.decide(after_s=5) == []
    assert [lease.ticket for lease in bench.drain(tuning.PRIOR_IDLE_LIMIT_S)] == [waiting]


@pytest.mark.parametrize(("target", "wait_s"), [({"max_wait": "3s"}, 3), ({}, tuning.MAX_PAUSE_S)])
def test_a_pause_is_bounded_by_max_wait_if_one_is_written(target, wait_s, monkeypatch):
    monkeypatch.setattr(tuning, "IDLE_PREFILL_SHARE", 0)
    bench, running, waiting = crowded(**target)
    for lease in running:
        bench.finish(lease)
    monkeypatch.setattr(bench.scheduler.sessions, "idle_limit_s", 100)
    (lease,) = bench.drain(60)
    assert lease.started_at - waiting.arrived_at == pytest.approx(wait_s, abs=0.3)


def test_the_session_that_was_admitted_first_makes_room_for_one_that_has_waited():
    bench, running, _ = crowded(max_wait="3s")
    for lease in running:
        bench.finish(lease)
    bench.finish(bench.answer(*bench.drain(4)))
    bench.scheduler.submit(turn := bench.next_turn(1, 31_000), bench.now)
    assert turn.paused
    assert bench.turn(4, 31_000).new_tokens < 1500


def test_a_caller_that_leaves_while_paused_leaves_nothing():
    bench, _, waiting = crowded()
    bench.scheduler.withdraw(waiting)
    assert (bench.drain(60), bench.scheduler.queue.paused["interactive"]) == ([], 0)


def test_a_paused_session_goes_to_an_engine_with_room_before_a_provider():
    bench = Agents("gpu-a gpu-b lpu", kv_tokens=100_000)
    for n in (1, 2, 3, 4):
        bench.finish(bench.answer(bench.start(n, 24_000, only="gpu-a")))
    bench.turn(4, 35_000, only="gpu-a")
    lease = bench.turn(1, 25_000, class_name="standard")
    assert (lease.ticket.was_paused, lease.backend) == (True, "gpu-b")


def test_a_paused_turn_that_wants_to_be_sooner_does_not_hide_an_earlier_one(monkeypatch):
    monkeypatch.setattr(tuning, "IDLE_PREFILL_SHARE", 0)
    bench, _, waiting = crowded(max_wait="6s")
    bench.drain(4)
    bench.scheduler.submit(later := bench.next_turn(5, 30_000, wanted_ttft_s=0.1), bench.now)
    bench.drain(2.5)
    assert (waiting.paused, later.paused) == (False, True)


def with_its_home_full(**target):
    bench = Agents("gpu-a gpu-b", classes={"interactive": PATIENT | target})
    for n in range(1, 11):
        bench.turn(n, 90_000, only="gpu-a")
    bench.scheduler.set_health("gpu-a", "", slots=1)
    bench.answer(bench.lease(only="gpu-a"), tokens=1000)
    return bench


def test_a_turn_leaves_a_home_that_is_still_full_at_max_wait():
    bench = with_its_home_full(ttft="1s", max_wait="2s")
    bench.scheduler.submit(turn := bench.next_turn(10, 91_000), bench.now)
    (lease,) = bench.drain(3)
    assert (lease.backend, lease.started_at - turn.arrived_at > 2) == ("gpu-b", True)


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
    bench.turn(1, 50_000, only="gpu-a")
    assert not bench.turn(1, 300, only="gpu-b").moved
    for _ in range(50):
        bench.turn(2, 50)
    assert bench.backend("gpu-a").residents.blocks.tokens > 45_000
    assert bench.scheduler.sessions.idle_limit_s == tuning.PRIOR_IDLE_LIMIT_S


def test_a_providers_cached_tokens_are_priced_as_such():
    price = {"input_per_mtok": 10, "cached_input_per_mtok": 1}
    bench = Agents("lpu", {"lpu": {"price": price}}, kv_tokens=None)
    bench.turn(1, 20_000, usage=Usage(20_000, 0))
    lease = bench.turn(1, 20_000, usage=Usage(20_000, 0, cached_tokens=20_000))
    _, (offer,), _ = bench.scheduler.explain(bench.next_turn(1, 20_000), bench.now)
    assert (lease.result.dollars, offer.dollars) == pytest.approx((0.02, 0.02), rel=0.05)


def test_sessions_and_blocks_are_bounded_and_expire(monkeypatch):
    monkeypatch.setattr(tuning, "MAX_SESSIONS", 50)
    monkeypatch.setattr(tuning, "MAX_BLOCKS", 100)
    bench = Agents("gpu", kv_tokens=None)
    for n in range(1, 201):
        bench.turn(n, 1500)
    kv = bench.backend("gpu").kv
    remembered = sum(bool(kv.cached_bytes(bench.next_turn(n, 1500).prefixes)) for n in range(201))
    assert (len(bench.scheduler.sessions), 5 < remembered < 15) == (50, True)
    bench.now += tuning.SESSION_KEPT_S
    bench.turn(1, 1500)
    assert len(bench.scheduler.sessions) == len(bench.backend("gpu").residents) == 1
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
    bench.scheduler.expire_sessions(bench.now + tuning.MAX_IDLE_LIMIT_S)
    assert (waiting, running) == (0, [])
    for backend in bench.scheduler.backends.values():
        assert (backend.residents.blocks.tokens, backend.kv.running_tokens) == (0, 0)
