"""When a request is split between a prefill engine and a decode engine."""

import pytest

from laneway.core.errors import BackendError
from laneway.scheduling import tuning
from laneway.scheduling.state.backend import Role
from laneway.scheduling.state.prefixes import hash_prefixes
from laneway.scheduling.state.queued import Preemption
from laneway.tools.simulation.summary import summarize
from laneway.tools.simulation.traffic import coding_agents, steady_chat
from tests.support.fleets import (
    AGENTS,
    SPLIT_CLASSES,
    SPLIT_DEVICES,
    SPLIT_ROLES,
    Bench,
    configure,
    played,
)

PAIR = "gpu-p gpu-d"
BOTH = SPLIT_ROLES | {"gpu-p": {"role": "both"}}
#: Its decode engine is expected to be far slower at prefills.
UNLIKE = {"gpu-p": {"role": "prefill", "transfer_group": "cpu"}, "cpu-d": {"role": "decode"}}
PATIENT = {"interactive": {"ttft": "20s", "prefer": "owned"}, "batch": {"prefer": "owned"}}


def chat(roles, per_s, bulk=0, devices=SPLIT_DEVICES):
    config = configure(PAIR, roles, classes=SPLIT_CLASSES)
    run = played(config, steady_chat(per_s, 70, 1), bulk, devices)
    return run, summarize(run)


def share_prefilled_on(run, name):
    return run.devices[name].prefilled_tokens / sum(
        e.prefilled_tokens for e in run.devices.values()
    )


def test_under_load_a_split_keeps_targets_that_whole_requests_miss():
    (run, split), (_, whole) = chat(SPLIT_ROLES, 14), chat({}, 14)
    assert (
        split.classes["interactive"].on_target
        > 0.97
        > 0.85
        > whole.classes["interactive"].on_target
    )
    assert share_prefilled_on(run, "gpu-p") > 0.6
    assert {each.backend for each in run.requests} == {"gpu-d"}


def test_under_light_load_requests_are_served_whole_for_their_earlier_first_token():
    (_, both), (_, whole) = chat(BOTH, 4), chat({}, 4)
    medians = [each.classes["interactive"].ttft_ms["p50"] for each in (both, whole)]
    assert medians[0] < 1.1 * medians[1]


def test_a_slow_link_is_learned_and_avoided():
    slow = SPLIT_DEVICES | {"gpu-d": SPLIT_DEVICES["gpu-d"] | {"transfer_tokens_per_s": 1000}}
    (fast_run, _), (slow_run, summary) = chat(SPLIT_ROLES, 2), chat(SPLIT_ROLES, 2, devices=slow)
    assert share_prefilled_on(slow_run, "gpu-p") < 0.3 < 0.5 < share_prefilled_on(fast_run, "gpu-p")
    assert summary.classes["interactive"].on_target > 0.9


def test_the_speed_of_an_engine_that_only_prefills_is_learned():
    run, _ = chat(SPLIT_ROLES, 12)
    speed = run.router.scheduler.endpoints["gpu-p"].speeds["m"]
    assert 1 / speed.token_s == pytest.approx(
        SPLIT_DEVICES["gpu-p"]["prefill_tokens_per_s"], rel=0.2
    )


def test_bulk_work_uses_a_prefill_engines_idle_time():
    (alone, _), (beside, summary) = chat(SPLIT_ROLES, 2), chat(SPLIT_ROLES, 2, bulk=200)
    assert beside.devices["gpu-p"].prefilled_tokens > 3 * alone.devices["gpu-p"].prefilled_tokens
    assert summary.classes["interactive"].on_target > 0.97


def test_an_agents_turns_keep_to_their_caches_on_both_kinds_of_engine():
    roles = {f"gpu-p{n}": {"role": "prefill"} for n in range(2)}
    roles |= {f"gpu-d{n}": {"role": "decode"} for n in range(2)}
    run = played(configure(" ".join(roles), roles, classes=AGENTS), coding_agents(2, 90, 1))
    prompts = sum(each.arrival.prompt_tokens for each in run.requests)
    assert sum(each.prefilled_tokens for each in run.devices.values()) < 0.3 * prompts


@pytest.fixture
def bench():
    return Bench("gpu-p cpu-d", UNLIKE, classes=PATIENT)


def test_a_short_prompt_and_a_turn_that_is_cached_stay_on_a_busy_decode_engine():
    bench = Bench(PAIR, SPLIT_ROLES, classes=SPLIT_CLASSES)
    for _ in range(20):
        bench.answer(bench.lease(tokens=20, only="gpu-d"), tokens=100)

    def is_split(tokens, session):
        text = bytes([session]) * 4 * tokens
        lease = bench.lease(tokens=tokens, session=session, prefixes=hash_prefixes(text, ("", "m")))
        bench.finish(bench.answer(lease))
        return bool(lease.prefill)

    assert [is_split(8000, 1), is_split(8050, 1), is_split(50, 2)] == [True, False, False]


def test_no_prefill_starts_without_a_decode_slot(bench):
    bench.scheduler.set_health("cpu-d", "", slots=1)
    first = bench.lease(tokens=2000)
    assert (first.leg.role, first.prefill.backend) == (Role.DECODE, "gpu-p")
    bench.scheduler.prefilled(first.prefill, bench.now)
    assert bench.submit(tokens=2000) == []
    bench.finish(bench.answer(first))
    (second,) = bench.decide()
    assert second.prefill


def test_a_pair_whose_splits_keep_failing_is_avoided_for_a_while(bench):
    for _ in range(tuning.OUTLIERS):
        lease = bench.lease(tokens=2000)
        bench.scheduler.prefilled(lease.prefill, bench.now)
        bench.fail(lease, BackendError("no"))
    bench.finish(whole := bench.lease(tokens=2000))
    bench.now += tuning.FAILING_PAIR_S + 1
    assert (whole.prefill, bench.lease(tokens=2000).prefill.backend) == (None, "gpu-p")


def test_one_slow_spell_of_transfers_does_not_end_splitting_for_good(bench):
    while (lease := bench.lease(tokens=2000)).prefill:
        bench.now += lease.prefill.predicted_ttft_s
        bench.scheduler.prefilled(lease.prefill, bench.now)
        bench.now += 15
        bench.finish(bench.answer(lease))
        bench.decide(after_s=1)
    bench.finish(lease)
    bench.now += tuning.RECENT_S
    bench.finish(bench.lease(tokens=2000))
    assert bench.lease(tokens=2000).prefill


def test_an_urgent_prompt_stops_both_legs_of_a_long_bulk_prefill():
    roles = {name: keys | {"adapter": "sglang"} for name, keys in SPLIT_ROLES.items()}
    bench = Bench(PAIR, roles, classes={"interactive": {"ttft": "1s"}})
    bulk = bench.lease("batch", tokens=100_000)
    stopped, urgent = bench.submit(tokens=2000)
    assert (stopped, urgent.prefill.backend) == (Preemption(bulk), "gpu-p")
    assert [each.sequences for each in bench.scheduler.endpoints.values()] == [1, 1]


@pytest.mark.parametrize(
    "keys", [{"transfer_group": "other"}, {"models": {"m": "other"}}, {"adapter": "sglang"}]
)
def test_engines_that_differ_are_not_paired(keys):
    bench = Bench("gpu-p cpu-d", UNLIKE | {"gpu-p": UNLIKE["gpu-p"] | keys}, classes=PATIENT)
    assert bench.lease(tokens=2000).prefill is None


def test_a_prefill_engine_must_be_open_to_the_request_too(bench):
    assert bench.lease(tokens=2000, only="cpu-d").prefill is None


def test_a_prefill_that_is_nearly_done_is_not_preempted(bench):
    bench.scheduler.set_health("gpu-p", "", slots=1)
    bulk = bench.lease("batch", tokens=2000)
    bench.submit(tokens=20_000)
    assert not bulk.result
