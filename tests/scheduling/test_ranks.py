"""Data-parallel ranks and host memory, in simulation."""

import pytest

from laneway.scheduling import tuning
from laneway.scheduling.peers import PeerLoad, own_share
from laneway.scheduling.state.backend import Listing
from laneway.tools.simulation.routers import LeastBusy
from laneway.tools.simulation.summary import summarize
from laneway.tools.simulation.traffic import coding_agents, steady_chat
from tests.support.fleets import AGENTS, configure, played
from tests.support.sessions import Agents

FAST = {"step": "7ms", "prefill_tokens_per_s": 55_000, "per_sequence": "27us", "kv_tokens": 640_000}


def agents(per_s, devices, fleet="gpu", **options):
    config, trace = configure(fleet, classes=AGENTS), coding_agents(per_s, 90, 0)
    models = {name: FAST | {"per_1k_context": "3us"} | devices for name in fleet.split()}
    return summarize(played(config, trace, devices=models, **options)).classes["interactive"]


def test_two_ranks_at_one_address_do_as_well_as_two_engines():
    ranks, engines = agents(3, {"ranks": 2}), agents(3, {}, "gpu-a gpu-b")
    blind = agents(3, {"ranks": 2}, policy=LeastBusy)
    assert ranks.on_target >= engines.on_target - 0.02
    assert ranks.cached >= engines.cached - 0.02 > blind.cached


def test_host_memory_lets_more_sessions_run():
    plain, offloaded = agents(5, {}), agents(5, {"host_tokens": 4_000_000})
    assert offloaded.reloaded > 0.05 > plain.reloaded
    assert offloaded.ttft_ms["p99"] < plain.ttft_ms["p99"] / 2


def test_sessions_are_paused_all_the_same_if_a_reload_is_no_quicker_than_a_prefill():
    slow = {"host_tokens": 4_000_000, "reload_tokens_per_s": 30_000}
    assert agents(5, slow).on_target > agents(5, slow, policy=LeastBusy).on_target + 0.05


@pytest.mark.parametrize("lockstep", [False, True])
def test_whether_ranks_step_together_is_learned_and_chat_keeps_its_target(lockstep):
    devices = {"gpu": {"ranks": 2, "lockstep": lockstep}}
    run = played(configure("gpu"), steady_chat(2, 60, seed=0), bulk=300, devices=devices)
    endpoints = run.router.scheduler.endpoints.values()
    assert [speed.in_lockstep for each in endpoints for speed in each.speeds.values()] == [
        lockstep
    ] * 2
    summary = summarize(run)
    assert summary.classes["interactive"].on_target >= 0.95
    assert summary.bulk_tokens_per_s > 3000


def with_ranks(count):
    bench = Agents("gpu")
    bench.scheduler.deploy("gpu", {"m": Listing()}, count)
    return bench


def test_a_decision_prices_a_few_of_many_ranks_and_always_the_sessions_own():
    bench = with_ranks(64)
    leases = [bench.start(conversation, 5000) for conversation in range(1, 33)]
    assert len({lease.endpoint for lease in leases}) == 32
    for conversation, lease in enumerate(leases, 1):
        bench.finish(bench.answer(lease))
        assert bench.turn(conversation, 6000).endpoint is lease.endpoint
    assert len(bench.scheduler._choose(bench.queued(), 0, bench.now).candidates) == tuning.SHORTLIST


def test_a_session_whose_rank_is_gone_starts_afresh():
    bench = with_ranks(16)
    running, _ = bench.start(1, 5000), bench.turn(2, 5000)
    bench.scheduler.deploy("gpu", {"m": Listing()}, 12)
    bench.finish(bench.answer(running))
    for conversation in (1, 2):
        lease = bench.turn(conversation, 6000)
        assert lease.endpoint in bench.scheduler.endpoints.values()
        assert not lease.cached_tokens


def test_a_replica_hears_on_which_rank_another_ran_a_session():
    ours, theirs = with_ranks(3), with_ranks(3)
    leases = [theirs.start(conversation, 5000) for conversation in (1, 2, 3)]
    for name, endpoint in theirs.scheduler.endpoints.items():
        share = own_share(theirs.scheduler, endpoint, 0.0, False, ())
        PeerLoad("peer", ours.scheduler.endpoints[name], ours.scheduler).update(share, 0.0)
    assert [each.sequences for each in ours.scheduler.endpoints.values()] == [1, 1, 1]
    assert ours.start(3, 5200).endpoint.rank == leases[2].endpoint.rank
