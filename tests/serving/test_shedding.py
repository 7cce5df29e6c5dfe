"""What the gateway refuses when it is itself the bottleneck."""

import asyncio
import errno
import time

import pytest

from laneway.config.schema import Config
from laneway.core.errors import GatewayFull
from laneway.policy.tenants import Tenants
from laneway.serving.gate import Gate
from laneway.serving.shedding import LoadShedder
from laneway.serving.tenant_budgets import TenantBudgets
from laneway_backends.wire.endpoint import Endpoint
from tests.support.backend import HANG, delta
from tests.support.rig import Result, until

CLASSES = Config.model_validate({"backends": [{"name": "a", "adapter": "local"}]}).classes


def gate_of():
    return Gate(Tenants([]), TenantBudgets(), 1 << 30, 1000)


async def admitted(lags):
    """The classes let in after the loop has run this late, tick by tick, up to now."""
    shedder, now = LoadShedder(CLASSES, gate_of()), time.monotonic() - sum(lags) - 0.05 * len(lags)
    shedder.note(0, now)
    for lag_s in lags:
        shedder.note(lag_s, now := now + 0.05 + lag_s)
    names = []
    for name in ("interactive", "standard", "batch"):
        try:
            await shedder.admit(CLASSES[name], "")
            names.append(name)
        except GatewayFull:
            continue
    return names


@pytest.mark.parametrize(
    ("lags", "expected"),
    [
        ([0.001] * 40, ["interactive", "standard", "batch"]),
        ([0, 0, 0, 3.0], ["interactive", "standard", "batch"]),
        ([0.1] * 5, ["interactive", "standard", "batch"]),
        ([0.03] * 20, ["interactive", "standard"]),
        ([0.1] * 20, ["interactive"]),
        ([0.3] * 20, []),
        ([0.3] * 20 + [0], ["interactive", "standard", "batch"]),
        ([0.3] * 20 + [0, 0.3], ["interactive", "standard"]),
        ([0.3] * 20 + [0] * 120 + [0.3], ["interactive", "standard", "batch"]),
    ],
    ids=["idle", "pause", "burst", "behind", "busy", "swamped", "lull", "relapse", "recovered"],
)
async def test_a_loop_that_stays_behind_refuses_the_least_urgent_first(lags, expected):
    assert await admitted(lags) == expected


async def test_only_the_tenant_that_saturates_it_is_refused():
    shedder = LoadShedder(CLASSES, gate := gate_of())
    gate.slots.add("heavy", 100)
    gate.slots.add("light", 1)
    for ago_s in range(9, -1, -1):
        shedder.note(0.3, time.monotonic() + 9 - ago_s)
    await shedder.admit(CLASSES["batch"], "light")
    with pytest.raises(GatewayFull):
        await shedder.admit(CLASSES["interactive"], "heavy")


async def test_a_process_that_is_only_stopped_refuses_nothing(serve, backend, monkeypatch):
    monkeypatch.setattr("laneway.serving.shedding.BEHIND_S", 0.1)
    rig = await serve({"name": "only", "url": backend.url})
    for _ in range(12):
        time.sleep(0.1)
        assert not (await rig.ask("http", latency_class="batch")).error


async def test_a_full_gateway_refuses_bulk_work_first(serve, backend, door, monkeypatch):
    monkeypatch.setattr("laneway.serving.gate.MAX_OPEN_CALLS", 2)
    rig = await serve({"name": "only", "url": backend.url})
    backend.answer([delta(content="a"), HANG])
    held = asyncio.create_task(rig.ask(door, result=(result := Result())))
    await until(lambda: result.pieces)
    refused = await rig.ask(door, latency_class="batch")
    assert (refused.error, refused.retry_after_s) == ("overloaded", 2)
    assert (await rig.ask(door)).error == ""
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
    await asyncio.sleep(0.06)
    time.sleep(0.2)
    await asyncio.sleep(0.06)
    assert await rig.metric("event_loop_lag_seconds_sum") >= 0.1
