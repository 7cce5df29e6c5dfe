"""The cache index: its host tier, and its correction by an engine's events."""

import math

import pytest

from laneway.core.events import CacheEvent, Load, PromptTokens
from laneway.scheduling import tuning
from laneway.scheduling.state.prefixes import hash_prefixes
from laneway.scheduling.state.queued import Lease
from tests.support.sessions import Agents, text


class Engine(Agents):
    """One engine. Its hash for a conversation's block is a million times that, plus its place."""

    def __init__(self, kv_tokens=1_000_000, host_tokens=0):
        super().__init__("gpu", kv_tokens=kv_tokens)
        self.memory = self.endpoint("gpu").memory
        self.scrape(host_tokens)
        self.report()

    def scrape(self, host_tokens, counts=None):
        self.scheduler.scraped("gpu", Load(0, 0, None, None, host_tokens, counts), self.now)

    def report(self, *events):
        self.scheduler.cache_changed("gpu", 0, events, self.now)

    def store(self, conversation, start, end, tag="own"):
        if tag == "own":
            tag = prefixes(conversation, end)[-1][1]
        for at in range(start, end, 2048):
            names = hashes(conversation, at, min(end, at + 2048))
            self.report(CacheEvent("stored", names, False, 16, not at, tag))

    def remove(self, conversation, start, end, on_host=False):
        self.report(CacheEvent("removed", hashes(conversation, start, end)[::-1], on_host))

    def found(self, conversation, tokens):
        """The thousands of tokens that are cached, and those of them that are only on the host."""
        return tuple(round(n / 4000) for n in self.memory.match(prefixes(conversation, tokens)))


def prefixes(conversation, tokens):
    return hash_prefixes(text(conversation, tokens), ("", "m"))


def hashes(conversation, start, end):
    return [conversation * 10**6 + n for n in range(start // 16, end // 16)]


@pytest.mark.parametrize("tag", ["own", None])
def test_removals_take_a_session_from_its_end_over_several_turns(tag):
    engine = Engine()
    for start, end in ((0, 20_000), (20_000, 23_000), (23_000, 30_000)):
        engine.turn(1, end)
        engine.store(1, start, end, tag)
    engine.turn(2, 10_000)
    engine.store(2, 0, 10_000, tag)
    for left in (30_000, 21_000, 10_000, 0):
        engine.remove(1, left, 30_000)
        assert engine.found(1, 30_000)[0] == pytest.approx(left / 1000, abs=2)
    assert engine.found(2, 10_000)[0] >= 9


def test_untagged_events_are_not_credited_to_prompts_that_were_prefilled_together():
    engine = Engine()
    leases = engine.start(1, 5000), engine.start(2, 5000)
    engine.store(1, 0, 5000, tag=None)
    for lease in leases:
        engine.finish(engine.answer(lease))
    engine.remove(1, 0, 5000)
    assert engine.found(2, 5000)[0] >= 4


def test_a_removal_leaves_a_prompt_that_is_running():
    engine = Engine()
    lease = engine.answer(engine.start(1, 10_000))
    engine.store(1, 0, 10_000)
    engine.remove(1, 0, 10_000)
    engine.finish(lease)
    assert engine.found(1, 10_000)[0] >= 9


def test_what_other_clients_store_takes_room():
    engine = Engine(kv_tokens=50_000)
    engine.turn(1, 30_000)
    engine.store(1, 0, 30_000)
    engine.store(2, 0, 40_000, tag=None)
    assert engine.found(1, 30_000)[0] == pytest.approx(10, abs=1)


def test_another_gateways_prompt_is_found_until_it_is_removed():
    engine = Engine()
    engine.store(1, 0, 10_000)
    assert engine.found(1, 15_000)[0] >= 9
    assert engine.found(2, 15_000) == (0, 0)
    engine.remove(1, 8000, 10_000)
    assert engine.found(1, 15_000) == (0, 0)


def test_another_gateways_prompts_take_room_and_say_nothing_of_the_hosts_size():
    engine = Engine(kv_tokens=50_000, host_tokens=math.inf)
    engine.turn(1, 30_000)
    engine.store(2, 0, 40_000)
    engine.remove(2, 0, 40_000, on_host=True)
    assert engine.found(1, 30_000) == pytest.approx((30, 20), abs=1)
    assert engine.memory.host.size == math.inf


def test_inference_goes_on_when_events_stop():
    engine = Engine(kv_tokens=50_000)
    engine.turn(1, 30_000)
    engine.store(1, 0, 30_000)
    engine.now += 100
    engine.turn(2, 45_000)
    assert engine.found(1, 30_000)[0] <= 5
    assert engine.found(2, 45_000)[0] >= 44


def test_the_index_is_bounded_whatever_is_reported(monkeypatch):
    monkeypatch.setattr(tuning, "MAX_BLOCKS", 2000)
    engine = Engine(host_tokens=math.inf)
    engine.report(*(CacheEvent("stored", [n, -n], False, 16, True, n) for n in range(1, 5000)))
    sizes = engine.memory.idle, engine.memory.host.idle, engine.endpoint("gpu").events._paired
    assert list(map(len, sizes)) == [100] * 3


def test_a_removal_applies_to_its_own_tier_and_shows_the_size_of_the_host():
    engine = Engine()
    engine.report(CacheEvent("stored", [1], on_host=True))
    for conversation in (1, 2):
        engine.turn(conversation, 20_000)
        engine.store(conversation, 0, 20_000)
    engine.remove(1, 0, 20_000)
    assert engine.found(1, 20_000) == (20, 20)
    assert engine.memory.host.size == math.inf
    engine.remove(1, 10_000, 20_000, on_host=True)
    assert engine.found(1, 20_000) == pytest.approx((10, 10), abs=1)
    assert engine.memory.host.size == pytest.approx(35_000, rel=0.15)


def crowd(engine):
    """Keeps four sessions busy that fill the device, and returns what becomes of a fifth."""
    for tokens in (22_000, 24_000):
        for conversation in range(1, 5):
            engine.turn(conversation, tokens)
    engine.scheduler.submit(engine.next_turn(5, 24_000), engine.now)
    return engine.decide()


@pytest.mark.parametrize(
    ("host_tokens", "is_paused"), [(0, True), (101_000, True), (500_000, False), (math.inf, False)]
)
def test_a_session_is_paused_only_if_those_it_would_evict_could_not_be_reloaded(
    host_tokens, is_paused
):
    decisions = crowd(Engine(kv_tokens=100_000, host_tokens=host_tokens))
    assert [type(each) for each in decisions] == ([] if is_paused else [Lease])


@pytest.mark.parametrize(("host_tokens", "running"), [(0, 9), (math.inf, 11)])
def test_with_a_host_tier_a_few_prompts_may_wait_for_memory_in_the_engine(host_tokens, running):
    engine = Engine(kv_tokens=100_000, host_tokens=host_tokens)
    for _ in range(13):
        for lease in engine.submit(tokens=10_000):
            engine.answer(lease)
    assert engine.endpoint("gpu").requests == running


@pytest.mark.parametrize(("other_is_busy", "moves"), [(False, True), (True, False)])
def test_a_turn_that_is_late_anyway_leaves_its_cache_only_for_an_idle_engine(other_is_busy, moves):
    bench = Agents("gpu-a gpu-b", kv_tokens=100_000)
    bench.scheduler.scraped("gpu-a", Load(0, 0, host_tokens=1e6), bench.now)
    bench.turn(1, 50_000, only="gpu-a")
    for conversation in (2, 3) * other_is_busy:
        bench.finish(bench.answer(bench.start(conversation, 40_000, only="gpu-b", retry=True)))
    bench.answer(bench.start(4, 70_000, only="gpu-a", retry=True))
    bench.scheduler.submit(bench.next_turn(1, 52_000, late=True), bench.now)
    assert [lease.backend for lease in bench.decide()] == ["gpu-b"] * moves


def test_the_time_of_a_reload_is_learned():
    engine = Engine(kv_tokens=50_000, host_tokens=math.inf)
    for turn in range(40):
        lease = engine.start(1 + turn % 2, 40_000)
        engine.now += 0.05 + lease.new_tokens / 15_000 + lease.reloaded_tokens / 100_000
        lease.predicted_ttft_s = 0
        engine.finish(engine.answer(lease))
        engine.decide(after_s=40 * (turn < 1))
    assert lease.reloaded_tokens > 25_000
    assert "from host memory" in lease.reason
    assert engine.start(1, 40_000).predicted_ttft_s == pytest.approx(0.35, rel=0.15)


def test_a_host_whose_size_is_not_given_is_sized_by_the_hits_that_the_engine_counts():
    """Twenty sessions take turns, and the host holds ten."""
    engine, total = Engine(kv_tokens=30_000, host_tokens=math.inf), 0
    for turn in range(200):
        engine.turn(1 + turn % 20, 10_000, retry=True)
        engine.now += 2
        engine.scrape(math.inf, PromptTokens(total := total + 10_000, 0, 0))
    assert engine.memory.host.size < 200_000
    for turn in range(300):  # Now it holds them all.
        lease = engine.turn(1 + turn % 20, 10_000, retry=True)
        engine.now += 2
        engine.scrape(math.inf, PromptTokens(total := total + 10_000, 0, (turn + 1) * 9500))
    assert lease.reloaded_tokens > 9000
