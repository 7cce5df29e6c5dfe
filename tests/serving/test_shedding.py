"""What the gateway refuses when it is itself the bottleneck."""

import asyncio
import errno
import logging
import statistics
import time
from functools import partial

import pytest

from laneway.config.schema import Config
from laneway.core.errors import Saturated
from laneway.policy.classify import Verdict
from laneway.policy.tenants import Tenants
from laneway.serving import shedding
from laneway.serving.permits import Permits
from laneway.serving.shedding import LoadShedder
from laneway.serving.tenant_budgets import TenantBudgets
from laneway_backends.wire.endpoint import Endpoint
from tests.support.backend import HANG, delta
from tests.support.rig import Result, until

CLASSES = Config.model_validate({"backends": [{"name": "a", "adapter": "local"}]}).classes


def permits_of():
    return Permits(Tenants([]), TenantBudgets(), 1 << 30, 1000)


class Flood:
    """Requests that wait to start. `started` and `refused` have their tenants and classes."""

    def __init__(self):
        self.now = 0.0
        self.shedder = LoadShedder(permits_of())
        self.started, self.refused, self.tasks = [], [], []

    async def send(self, count, name, tenant="", is_job=False):
        verdict = Verdict(name, CLASSES[name], "", frozenset())

        async def ask():
            try:
                if turn := self.shedder.admit(verdict, tenant, is_job):
                    await turn
                self.started.append((tenant, name))
            except Saturated:
                self.refused.append((tenant, name))

        self.tasks += [asyncio.create_task(ask()) for _ in range(count)]
        await asyncio.sleep(0)

    def stand_still(self, seconds=shedding.INTERVAL_S):
        for _ in range(round(seconds / shedding.TICK_S)):
            self.shedder.tick(self.now + 2 * shedding.TARGET_S)

    def refuses(self, likely_class="interactive", tenant=""):
        verdict = self.shedder.refuses_unread(tenant, likely_class)
        return verdict and verdict.latency_class

    async def end(self):
        await asyncio.gather(*self.tasks, return_exceptions=True)


@pytest.fixture
async def flood(monkeypatch):
    """The shedder's clock stands still, unless a test moves `now`."""
    made = Flood()
    monkeypatch.setattr(shedding, "monotonic", lambda: made.now)
    yield made
    await made.end()


async def test_requests_start_a_few_at_a_time_and_the_most_urgent_first(flood):
    for name in ("batch", "standard", "interactive"):
        await flood.send(20, name)
    assert len(flood.started) < 10
    await flood.end()
    order = [name for _, name in flood.started[10:]]
    assert order == sorted(order, key=["interactive", "standard", "batch"].index)
    assert (len(flood.started), flood.refused) == (60, [])


async def test_a_quiet_tenant_does_not_wait_behind_a_flood_and_is_never_refused(flood):
    await flood.send(200, "interactive", "loud")
    flood.stand_still()
    assert (flood.refuses(tenant="loud"), flood.refuses(tenant="quiet")) == ("interactive", None)
    await flood.send(1, "batch", "quiet")
    await flood.end()
    assert flood.started.index(("quiet", "batch")) < 10


async def test_a_queue_that_stands_for_an_interval_refuses_only_its_own_class(flood):
    await flood.send(200, "batch")
    flood.stand_still(shedding.INTERVAL_S / 2)
    assert not flood.refuses("batch")
    flood.stand_still(shedding.INTERVAL_S / 2)
    assert [flood.refuses(name) for name in ("batch", "interactive", "")] == ["batch", None, None]
    await flood.send(1, "batch")
    await flood.send(1, "interactive")
    await flood.end()
    assert flood.refused == [("", "batch")]
    assert not flood.refuses("batch")


async def test_calls_whose_class_is_misjudged_are_read_only_as_far_as_there_is_time(flood):
    await flood.send(200, "batch")
    flood.stand_still()
    assert not any(flood.refuses("interactive") for _ in range(100))
    await flood.send(1, "batch")
    refused = [flood.refuses("interactive") for _ in range(100)]
    assert refused.count(None) == shedding.READS_PER_PASS


async def test_a_burst_is_not_refused_for_as_long_as_it_is_draining(flood, monkeypatch):
    monkeypatch.setattr(shedding, "MOST_BATCH", 2.0)
    await flood.send(300, "batch")
    while len(flood.started) < 200:
        flood.stand_still(shedding.TICK_S)
        assert not flood.refuses("batch")
        for _ in range(4):
            await asyncio.sleep(0)
    flood.stand_still(2 * shedding.INTERVAL_S)
    assert flood.refuses("batch")


async def test_the_lines_of_a_job_wait_and_cause_no_refusal(flood):
    await flood.send(200, "batch", is_job=True)
    flood.stand_still()
    flood.now += 2 * shedding.INTERVAL_S
    await flood.send(1, "batch")
    assert not flood.refuses("batch")
    await flood.end()
    assert (len(flood.started), flood.refused) == (201, [])


async def test_a_long_stop_with_requests_waiting_is_not_overload(flood):
    await flood.send(200, "interactive")
    flood.shedder.tick(flood.now + 60)
    assert not flood.shedder.is_overloaded


@pytest.mark.parametrize("is_overloaded", [False, True])
async def test_a_request_that_has_waited_long_is_refused_only_under_overload(flood, is_overloaded):
    await flood.send(200, "interactive")
    flood.stand_still(shedding.INTERVAL_S * is_overloaded)
    flood.now += 2 * shedding.INTERVAL_S
    await flood.send(1, "standard")
    await flood.end()
    assert set(flood.refused) == ({("", "interactive")} if is_overloaded else set())


async def test_bulk_work_does_not_start_while_passes_are_long(flood):
    await flood.send(20, "batch")
    for _ in range(30):
        flood.now += 2 * shedding.BULK_PASS_S
        await asyncio.sleep(0)
    assert len(flood.started) <= shedding.FIRST_BATCH


async def test_a_caller_that_has_left_takes_no_turn(flood):
    await flood.send(500, "interactive")
    for task in flood.tasks[:-1]:
        task.cancel()
    for _ in range(4):
        await asyncio.sleep(0)
    assert flood.tasks[-1].done()


@pytest.mark.parametrize("each_s", [0.0001, 0.001])
async def test_deferred_work_runs_in_order_and_takes_about_a_slice_of_each_pass(flood, each_s):
    done, by_pass = [], []

    def work(number):
        flood.now += each_s
        done.append(number)

    for number in range(500):
        flood.shedder.defer(partial(work, number))
    while len(done) < 500:
        by_pass.append(len(done) - sum(by_pass))
        await asyncio.sleep(0)
    assert done == list(range(500))
    assert 0.5 < statistics.median(by_pass) * each_s / shedding.SLICE_S < 2


@pytest.mark.parametrize(
    ("fields", "is_shed"),
    [
        ({"latency_class": "batch"}, True),
        ({"service_tier": "flex"}, True),
        ({"stream": False}, False),
        ({}, False),
    ],
)
async def test_a_glance_at_a_body_tells_whether_its_class_is_shed(
    rig, protocol, monkeypatch, fields, is_shed
):
    batch, shedder = Verdict("batch", CLASSES["batch"], "", frozenset()), rig.gateway.shedder
    monkeypatch.setattr(shedder, "refuses_unread", lambda _, name: name == "batch" and batch)
    monkeypatch.setattr(shedder, "tick", lambda _: 0.0)
    shedder.is_overloaded = True
    assert (await rig.ask(protocol, **fields)).error == ("overloaded" if is_shed else "")


async def test_calls_that_are_shed_unread_are_all_counted(
    rig, backend, protocol, monkeypatch, caplog
):
    caplog.set_level(logging.INFO, "laneway")
    verdict = Verdict("interactive", CLASSES["interactive"], "", frozenset())
    monkeypatch.setattr(LoadShedder, "refuses_unread", lambda *_: verdict)
    monkeypatch.setattr(LoadShedder, "tick", lambda *_: 0.0)
    rig.gateway.shedder.is_overloaded = True
    results = await asyncio.gather(*(rig.ask(protocol) for _ in range(150)))
    assert {(each.error, each.retry_after_s) for each in results} == {("overloaded", 2)}
    assert await rig.metric("requests_total", class_="interactive", outcome="refused") == 150
    lines = [vars(each) for each in caplog.records if each.message == "request"]
    assert sum(each.get("count", 1) for each in lines) == 150 > len(lines)
    assert (backend.seen, rig.gateway.permits.slots.used) == ([], 0)
    await rig.stop()  # It would hang if a refused call were still open.


async def test_a_process_that_is_only_stopped_refuses_nothing(serve, backend, monkeypatch):
    monkeypatch.setattr(shedding, "INTERVAL_S", 0.1)
    rig = await serve({"name": "only", "url": backend.url})
    for _ in range(12):
        time.sleep(0.1)
        assert not (await rig.ask("http", latency_class="batch")).error


async def test_a_full_gateway_refuses_bulk_work_first(serve, backend, protocol, monkeypatch):
    monkeypatch.setattr("laneway.serving.permits.MAX_OPEN_CALLS", 2)
    rig = await serve({"name": "only", "url": backend.url})
    backend.answer([delta(content="a"), HANG])
    held = asyncio.create_task(rig.ask(protocol, result=(result := Result())))
    await until(lambda: result.pieces)
    refused = await rig.ask(protocol, latency_class="batch")
    assert (refused.error, refused.retry_after_s) == ("overloaded", 2)
    assert (await rig.ask(protocol)).error == ""
    held.cancel()


async def test_running_out_of_descriptors_is_not_the_backends_fault(rig, backend, monkeypatch):
    async def no_descriptors(_):
        raise OSError(errno.EMFILE, "")

    monkeypatch.setattr(Endpoint, "_open", no_descriptors)
    backend.close_connections()
    for _ in range(6):
        assert "file descriptors" in (await rig.ask("grpc")).message
    assert await rig.metric("backend_up") == 1


async def test_the_loops_lag_is_exported(rig):
    async def lag(part):
        return await rig.metric(f"event_loop_lag_seconds_{part}")

    async def shows_the_stop():
        return await lag("sum") >= before + 0.1

    await until(lambda: lag("count"))
    before = await lag("sum")
    time.sleep(0.2)
    await until(shows_the_stop)
