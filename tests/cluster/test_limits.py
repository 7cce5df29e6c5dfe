"""A limit holds when replicas decide at the same moment, and none of it goes unused."""

import asyncio

import pytest

from laneway.cluster.member import EXPIRY_S, MISSED_S, SETTLE_S, Member
from laneway.cluster.queries import Queries
from laneway.cluster.update import ReplicaUpdate
from laneway.config.tenants import Tenant
from laneway.core.errors import OverBudget
from laneway.core.events import Usage
from laneway.scheduling.state.queued import Lease
from laneway.serving.tenant_budgets import TenantBudgets, TokenHold
from laneway.telemetry.record import RequestRecord
from tests.cluster.test_member import Replica, talk

LIMITS = [
    {"requests_per_minute": 30},
    {"requests_per_minute": 1},
    {"tokens_per_minute": 30_500},
    {"tokens_per_day": 30_500},
    {"tokens_per_day": 1500},
    {"dollars_per_hour": 0.0305},
]


class Gateway(Replica):
    """Makes the reservations that a request does, and keeps them."""

    def __init__(self, monkeypatch, limits, whose="backend", family="", assumed=1):
        super().__init__(100.0, "lpu", {"lpu": {"limits": limits if whose == "backend" else {}}})
        monkeypatch.setattr("laneway.serving.tenant_budgets.monotonic", lambda: self.now)
        self.budgets, self.queries = TenantBudgets(), Queries()
        if whose == "tenant":
            self.budgets.configure([Tenant(name="t", api_key_env="KEY", limits=limits)])
        self.member = Member(
            self.scheduler, self.budgets, assumed, lambda *_: None, self.queries, family
        )
        self.member.confirmations._clock = lambda: self.now
        self.member.joined(self.now)
        self.budgets.confirm = self.member.confirmations.confirm

    async def send(self):
        """Returns whether a request was sent."""
        queued = self.queued("standard", max_tokens=900)
        queued.tenant = queued.account = "t"
        try:
            await TokenHold(self.budgets, RequestRecord("", self.now)).take(queued)
            self.budgets.affordable(queued)
        except OverBudget:
            return False
        hold = self.budgets.hold(queued)
        self.scheduler.submit(queued, self.now)
        leases = [each for each in self.decide() if isinstance(each, Lease)]
        self.scheduler.withdraw(queued)
        if leases:
            hold.narrow(leases[0])
            if await hold.confirm(leases[0]):
                return True
            self.finish(leases[0], Usage(0, 0))
        hold.settle()
        return False

    def spend(self, prompt_tokens):
        self.finish(self.answer(self.lease()), Usage(prompt_tokens, 0))


async def burst(gateways, counts):
    """Returns how many are sent, of requests that all arrive between two broadcasts."""
    talk(*gateways)
    sends = asyncio.gather(
        *(each.send() for each, count in zip(gateways, counts, strict=True) for _ in range(count))
    )
    for _ in range(50):
        await asyncio.sleep(0)
        talk(*gateways)
        if sends.done():
            break
    return sum(sends.result())


@pytest.mark.parametrize("counts", [(19, 18), (37, 0), (37, 37, 37), (1, 36, 2)], ids=str)
@pytest.mark.parametrize("whose", ["backend", "tenant"])
@pytest.mark.parametrize("limits", LIMITS, ids=str)
async def test_replicas_send_at_once_just_what_one_would(monkeypatch, limits, whose, counts):
    alone = await burst([Gateway(monkeypatch, limits, whose)], [sum(counts)])
    assert 0 < alone < sum(counts)
    assert await burst([Gateway(monkeypatch, limits, whose) for _ in counts], counts) == alone


async def test_a_request_within_its_replicas_share_waits_for_nobody(monkeypatch):
    a, b = [Gateway(monkeypatch, LIMITS[0]) for _ in "ab"]
    talk(a, b)
    sends = [asyncio.create_task(a.send()) for _ in range(16)]
    await asyncio.sleep(0)
    assert [each.done() for each in sends] == [True] * 15 + [False]
    sends[-1].cancel()
    await asyncio.wait(sends)
    assert [each.pending for each in a.backend("lpu").budget.buckets.values()] == [0]


async def test_a_request_waits_for_a_silent_peer_only_until_it_is_taken_for_dead(monkeypatch):
    a, b = [Gateway(monkeypatch, LIMITS[1]) for _ in "ab"]
    talk(a, b)
    send = asyncio.create_task(a.send())
    await asyncio.sleep(0)
    talk(a, after_s=1)
    await asyncio.sleep(0)
    assert not send.done()
    talk(a, after_s=EXPIRY_S)
    assert await send


async def test_a_replica_that_was_paused_first_hears_what_the_others_took(monkeypatch):
    a, paused = [Gateway(monkeypatch, {"tokens_per_day": 30_500}) for _ in "ab"]
    talk(a, paused)
    talk(a, after_s=EXPIRY_S + 1)
    assert await burst([a], [37]) == 30
    paused.now = a.now
    paused.member.next_update(*paused.times)
    send = asyncio.create_task(paused.send())
    await asyncio.sleep(0)
    talk(a, paused, after_s=0.3)
    talk(a, paused, after_s=0.3)
    assert not await send


async def test_a_peer_that_gives_no_receipts_is_not_waited_for(monkeypatch):
    a = Gateway(monkeypatch, LIMITS[1])
    a.member.receive(ReplicaUpdate("other", 1, whole=True), *a.times)
    assert await a.send()


def test_without_the_store_siblings_use_their_hosts_share_between_them(monkeypatch):
    limits = {"dollars_per_day": 1}
    a, b = [Gateway(monkeypatch, limits, family="host-", assumed=4) for _ in "ab"]
    talk(a, b)
    for each in (a, b):
        each.member.cut_off(*each.times)
    a.spend(250_000)
    talk(a, b)
    assert [each.backend("lpu").budget.least_left(each.now) for each in (a, b)] == [0.5, 0.5]


def test_replicas_are_unheard_while_the_store_is_lost_and_until_they_return(monkeypatch):
    a, b = [Gateway(monkeypatch, {}) for _ in "ab"]
    talk(a, b)
    assert a.queries.unheard == 0
    a.member.cut_off(*a.times)
    talk(a, after_s=10 * MISSED_S)
    assert a.queries.unheard == 1
    a.member.joined(a.now)
    talk(a, after_s=SETTLE_S + 1)
    assert a.queries.unheard == 1
    talk(a, b, after_s=1)
    assert a.queries.unheard == 0


@pytest.mark.parametrize(("family", "later"), [("", 0), ("host-", 1)])
def test_a_silent_replica_is_unheard_for_a_while_and_a_sibling_until_it_has_died(
    monkeypatch, family, later
):
    a, b = [Gateway(monkeypatch, {}, family=family) for _ in "ab"]
    talk(a, b)
    for _ in range(2):
        talk(a, after_s=EXPIRY_S + 1)
    assert (a.member.peers, a.queries.unheard) == ({}, 1)
    talk(a, after_s=MISSED_S)
    assert a.queries.unheard == later
    a.member.receive(ReplicaUpdate(b.member.name, 0, leaving=True), *a.times)
    assert a.queries.unheard == 0
