"""Replicas on a virtual clock, with their updates carried by hand."""

import random
from types import SimpleNamespace

import msgspec
import pytest

from laneway.cluster.member import EXPIRY_S, SETTLE_S, Member
from laneway.cluster.update import ReplicaUpdate
from laneway.core.errors import Overloaded
from laneway.core.events import RateLimit, Usage
from laneway.core.limits import Limits
from laneway.scheduling.state.backend import Listing
from laneway.scheduling.state.prefixes import hash_prefixes
from laneway.scheduling.state.queued import Lease, Refusal
from laneway.serving.tenant_budgets import TenantBudgets
from tests.support.fleets import Bench
from tests.support.sessions import PATIENT, text

UNIX = 1.8e9


class Replica(Bench):
    def __init__(self, clock_s, *arguments, **sections):
        super().__init__(*arguments, **sections)
        self.now = self._started_at = clock_s
        self.member = Member(self.scheduler, TenantBudgets(), 1, lambda *_: None)
        self.member.joined(self.now)

    @property
    def times(self):
        return self.now, UNIX + self.now - self._started_at

    def backend(self, name):
        return self.scheduler.backends[name]


def pair(*arguments, **sections):
    """Their clocks are far apart, as two machines' are."""
    replicas = [Replica(clock_s, *arguments, **sections) for clock_s in (100.0, 987_654.0)]
    talk(*replicas)
    return replicas


def talk(*replicas, after_s=0.0):
    for each in replicas:
        each.now += after_s
    carry_updates(*replicas)
    for each in replicas:
        each.member.review(*each.times)


def carry_updates(*replicas):
    for speaker in replicas * 2:
        if replica_update := speaker.member.next_update(*speaker.times):
            carried = msgspec.msgpack.decode(
                msgspec.msgpack.encode(replica_update), type=ReplicaUpdate
            )
            for each in replicas:
                each.member.receive(carried, *each.times)


def test_a_peers_prompts_are_waited_for_just_as_ones_own():
    (a, b), alone = pair("tpu gpu"), Bench("tpu gpu")
    went = []
    for replica in (a, b, a, b):
        went.append(replica.lease(tokens=1500))
        talk(a, b)
    expected = [alone.lease(tokens=1500) for _ in went]
    assert [lease.backend for lease in went] == [lease.backend for lease in expected]
    predicted = [lease.predicted_ttft_s for lease in expected]
    assert [lease.predicted_ttft_s for lease in went] == pytest.approx(predicted, rel=0.05)


def test_bulk_work_waits_until_a_peers_stream_is_far_enough_ahead():
    chat, bulk = pair("gpu")
    stream = chat.answer(chat.lease(tokens=4000))
    talk(chat, bulk)
    assert bulk.submit("batch", tokens=8000) == []
    stream.arrivals.extend([chat.now] * 100)
    talk(chat, bulk, after_s=0.2)
    assert [type(decision) for decision in bulk.decide()] == [Lease]


def test_bulk_work_keeps_a_backend_ready_for_chat_that_enters_elsewhere():
    def sent_at_once(chat_came):
        chat, bulk = pair("gpu tpu")
        if chat_came:
            chat.finish(chat.lease())
        talk(chat, bulk)
        return sum(len(bulk.submit("batch", tokens=1500)) for _ in range(9))

    assert sent_at_once(True) < sent_at_once(False)


def test_a_dead_peers_load_expires_but_not_what_it_spent():
    a, b = pair("lpu", {"lpu": {"limits": {"dollars_per_day": 1}}})
    a.finish(a.answer(a.lease()), Usage(400_000, 100_000))
    a.lease()
    talk(a, b)
    assert (b.endpoint("lpu").sequences, len(b.endpoint("lpu").prefills.pending)) == (1, 1)
    talk(b, after_s=EXPIRY_S + 0.1)
    assert (
        b.endpoint("lpu").sequences,
        b.endpoint("lpu").prefills.pending,
        b.member.peers,
    ) == (0, {}, {})
    (cap,) = b.backend("lpu").budget.caps.values()
    assert (cap.reserved_by_peers, cap.share_left(b.now)) == (0, 0.5)
    assert cap.share_left(b.now + 1.02 * 86_400) == 1


def test_what_one_replica_hears_from_a_provider_holds_for_all():
    a, b = pair("lpu")
    a.scheduler.rate_limits(lease := a.lease(), [RateLimit("tokens", 60, 6000, 600)], a.now)
    a.fail(lease, Overloaded("no room", retry_after_s=30))
    talk(a, b)
    assert b.deployment("lpu").budget.rate_limit_left(b.now) == pytest.approx(0.1)
    (refusal,) = b.submit()
    assert isinstance(refusal, Refusal)
    assert refusal.error.retry_after_s == pytest.approx(30)


def spend_all(*replicas, heard):
    """How many requests they get through in two minutes."""
    sent = 0
    for _ in range(600):
        for each in replicas:
            queued = each.queued("batch", max_tokens=900)
            each.scheduler.submit(queued, each.now)
            for lease in each.decide(0.2):
                each.finish(each.answer(lease), Usage(100, 900))
                sent += 1
            each.scheduler.withdraw(queued)
            if heard:
                talk(*replicas)
    return sent


@pytest.mark.parametrize("heard", [True, False])
@pytest.mark.parametrize("limits", [{"requests_per_minute": 60}, {"dollars_per_hour": 0.1}])
def test_two_replicas_use_no_more_of_a_limit_than_one_with_or_without_the_store(limits, heard):
    keys = {"lpu": {"limits": limits}}
    replicas, alone = pair("lpu", keys), Replica(0.0, "lpu", keys)
    alone.answer = lambda lease: lease  # So that its clock moves as theirs do.
    for each in replicas:
        each.answer = alone.answer
        if not heard:
            each.member.cut_off(*each.times)
    expected = spend_all(alone, heard=False)
    assert spend_all(*replicas, heard=heard) == pytest.approx(expected, rel=0.03)


def test_when_the_store_returns_true_spending_replaces_what_was_assumed():
    a, b = pair("lpu", {"lpu": {"limits": {"dollars_per_day": 1}}})
    for each in (a, b):
        each.member.cut_off(*each.times)
    a.finish(a.answer(a.lease()), Usage(250_000, 0))
    assert a.backend("lpu").budget.least_left(a.now) == 0.5
    for each in (a, b):
        each.member.joined(each.now)
    talk(a, b)
    assert [each.backend("lpu").budget.least_left(each.now) for each in (a, b)] == [0.75] * 2


def test_a_safe_share_is_kept_until_missing_peers_have_had_time_to_return():
    a, _ = pair("gpu")
    a.member.cut_off(*a.times)
    a.member.joined(a.now)
    talk(a)
    assert a.endpoint("gpu").sharers == 2
    talk(a, after_s=SETTLE_S + 0.1)
    assert a.endpoint("gpu").sharers == 1


def test_a_safe_share_ends_as_soon_as_the_last_peer_is_heard():
    a, b = pair("gpu")
    for each in (a, b):
        each.member.cut_off(*each.times)
        each.member.joined(each.now)
    carry_updates(a, b)
    assert [each.endpoint("gpu").sharers for each in (a, b)] == [1, 1]


def test_a_newcomer_starts_with_what_its_peers_have_learned():
    old, new = Replica(0.0, "gpu"), Replica(50.0, "gpu")
    for _ in range(25):
        lease = old.lease("standard", tokens=2000)
        old.now += 1.0
        old.finish(old.answer(lease))
    talk(old, new)
    assert new.lease("standard", tokens=2000).predicted_ttft_s == pytest.approx(1.0, rel=0.1)


@pytest.mark.parametrize("seed", range(5))
def test_whatever_happens_and_whatever_is_lost_the_counts_end_at_zero(seed):
    dice, replicas = random.Random(seed), pair("gpu tpu lpu")
    leases = {each: [] for each in replicas}
    for _ in range(400):
        each, act = dice.choice(replicas), dice.random()
        if act < 0.35:
            queued = each.queued(dice.choice(["interactive", "standard"]), dice.randint(1, 3000))
            each.scheduler.submit(queued, each.now)
            if not (granted := [d for d in each.decide() if isinstance(d, Lease)]):
                each.scheduler.withdraw(queued)
            leases[each] += granted
        elif act < 0.6 and (waiting := [lease for lease in leases[each] if not lease.arrivals]):
            each.answer(dice.choice(waiting))
        elif act < 0.8 and leases[each]:
            each.finish(leases[each].pop(dice.randrange(len(leases[each]))))
        elif act < 0.85:
            each.member.next_update(*each.times)
        else:
            talk(*replicas, after_s=0.05)
    for each in replicas:
        for lease in leases[each]:
            each.finish(lease)
    talk(*replicas, after_s=0.3)
    for backend in (backend for each in replicas for backend in each.scheduler.backends.values()):
        (endpoint,) = backend.endpoints
        assert not any([endpoint.sequences, endpoint.context_tokens, *endpoint.peers])
        assert (endpoint.prefills.pending, endpoint.deadlines.of_peers) == ({}, {})


def test_a_replica_that_paused_is_told_what_changed_while_it_was_taken_for_dead():
    a, paused = pair("gpu")
    lease = a.answer(a.lease())
    talk(a, paused)

    def only_a_speaks(after_s):
        a.now += after_s
        replica_update = a.member.next_update(*a.times)
        for each in (a, paused):  # Its socket keeps them all, so it sees no gap.
            each.member.receive(replica_update, *each.times)
        a.member.review(*a.times)

    only_a_speaks(EXPIRY_S + 0.1)
    a.finish(lease)
    only_a_speaks(0.3)
    talk(a, paused, after_s=0.3)
    talk(a, paused, after_s=0.3)
    assert paused.endpoint("gpu").sequences == 0


def test_a_limit_that_a_peer_drops_and_sets_again_is_not_refilled_here():
    a, b = pair("lpu", {"lpu": {"limits": {"requests_per_minute": 10}}})
    for _ in range(8):
        a.finish(a.lease())
    talk(a, b)
    for limits in (Limits(), Limits(requests_per_minute=10)):
        a.scheduler.configure(a.config.backends[0].model_copy(update={"limits": limits}))
        a.scheduler.deploy("lpu", {"m": Listing()})
    a.finish(a.lease())
    talk(a, b)
    assert b.backend("lpu").budget.rate_limit_left(b.now) <= 0.2


def test_a_pool_that_keeps_changing_is_not_told_once_for_each_of_its_pasts():
    a, b = pair("gpu")
    for first in range(50):
        queued = a.queued()
        queued.eligible = SimpleNamespace(
            backend_names=frozenset(f"p@{n}" for n in range(first, first + 100))
        )
        a.scheduler.demand.note(queued, a.now + first / 100)
    replica_update = a.member.next_update(*a.times)
    assert sum(len(want.backends) for want in replica_update.wants) == 149
    b.member.receive(replica_update, *b.times)
    assert b.scheduler.demand.headrooms(0, b.now) == a.scheduler.demand.headrooms(0, a.now)


def test_a_pause_and_a_cap_of_one_model_reach_that_model_alone():
    models = {"m": {"limits": {"dollars_per_day": 1}}, "other": "other"}
    a, b = pair("lpu", {"lpu": {"models": models}})
    a.finish(a.answer(a.lease()), Usage(500_000, 0))
    a.fail(a.lease(), Overloaded("no room", retry_after_s=30))
    talk(a, b)
    assert b.deployment("lpu").budget.least_left(b.now) == 0.5
    assert [type(decision) for decision in b.submit() + b.submit(model="other")] == [Refusal, Lease]


def take_turn(replica, others, tokens, **fields):
    prefixes = hash_prefixes(text(1, tokens), ("", "m"))
    lease = replica.lease(tokens=tokens, prefixes=prefixes, **fields)
    talk(replica, *others)
    replica.finish(replica.answer(lease))
    talk(replica, *others)
    return lease


@pytest.mark.parametrize("session", [7, 0])
def test_a_sessions_next_turn_may_enter_at_any_replica(session):
    a, b = pair("gpu-a gpu-b", classes={"interactive": PATIENT})
    take_turn(a, [b], 40_000, session=session, only="gpu-b")
    lease = take_turn(b, [a], 41_000, session=session)
    assert (lease.backend, lease.new_tokens < 2500) == ("gpu-b", True)
    assert [len(each.endpoint("gpu-b").working_set) for each in (a, b)] == [1, 1]


def test_a_replica_that_joins_is_told_of_the_resident_sessions():
    a = Replica(100.0, "gpu-a gpu-b", classes={"interactive": PATIENT})
    take_turn(a, [], 40_000, session=7, only="gpu-b")
    b = Replica(5.0, "gpu-a gpu-b", classes={"interactive": PATIENT})
    talk(a, b)
    assert take_turn(b, [a], 41_000, session=7).backend == "gpu-b"


def test_a_peers_turn_ends_here_when_its_backend_is_removed_here_first():
    a, b = pair("gpu-a gpu-b", classes={"interactive": PATIENT})
    lease = a.lease(tokens=30_000, session=7, only="gpu-a")
    talk(a, b)
    b.scheduler.forget("gpu-a")
    a.finish(a.answer(lease))
    talk(a, b)
    assert b.scheduler.sessions.find(7).running == 0


def test_sessions_expire_on_a_replica_that_only_listens():
    a, b = pair("gpu", classes={"interactive": PATIENT})
    for session in range(1, 200):
        take_turn(a, [b], 2000, session=session)
        talk(a, b, after_s=0.5)
    assert 0 < len(b.endpoint("gpu").working_set) < 40
