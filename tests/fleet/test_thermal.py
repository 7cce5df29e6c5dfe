import asyncio

import pytest

from laneway.core.settings import Dcgm
from laneway.fleet import thermal
from laneway.fleet.thermal import COOLING_S, ThermalState
from laneway.telemetry.dcgm import read_exporter
from tests.support.backend import HANG, Answer
from tests.support.rig import free_port, until
from tests.support.spying import until_called


def exposition(gpu=0, **fields):
    labels = f'gpu="{gpu}",UUID="GPU-{gpu}",modelName="NVIDIA H100 80GB HBM3"'
    return "".join(
        f"# TYPE DCGM_FI_DEV_{name} gauge\nDCGM_FI_DEV_{name}{{{labels}}} {value}\n"
        for name, value in fields.items()
    )


def noted(*readings):
    """A state that has seen these, a second and a thousand tokens apart."""
    state = ThermalState(Dcgm(url="gpu:9400"))
    for second, fields in enumerate(readings):
        state.note(read_exporter(exposition(**fields), ()), 1000 * second, second)
    return state


@pytest.mark.parametrize(
    ("fields", "heat"),
    [
        ({"GPU_TEMP": 77}, 0),
        ({"GPU_TEMP": 81}, 0.5),
        ({"GPU_TEMP": 90}, 1),
        ({"GPU_TEMP_CELSIUS": 81}, 0.5),
        ({"GPU_TEMP_CELSIUS": 60, "MEMORY_TEMP_CELSIUS": 95}, 1),
        ({"GPU_TEMP_CELSIUS": 60, "MEMORY_TEMP_CELSIUS": 2147483634}, 0),
        ({"GPU_TEMP": 60, "MEMORY_TEMP": 95}, 1),
        ({"GPU_TEMP": 60, "MEMORY_TEMP": 2147483634}, 0),  # DCGM's "not supported"
        ({"GPU_TEMP": 60, "CLOCKS_EVENT_REASONS": 0x20}, 1),
        ({"GPU_TEMP": 60, "CLOCKS_EVENT_REASONS": 0x4}, 0),  # At its power cap, as is usual
        ({"GPU_TEMP": 60, "THERMAL_VIOLATION": 5e9}, 0),  # It was throttled at some time
    ],
)
def test_heat_rises_before_the_limit_and_with_throttling(fields, heat):
    assert noted(fields).heat == heat


@pytest.mark.parametrize("field", ["THERMAL_VIOLATION", "GPU_THERMAL_THROTTLE_SECONDS_TOTAL"])
def test_throttling_between_two_looks_counts_and_then_fades(field):
    state = noted(*({"GPU_TEMP": 60, field: count} for count in (0, 1)))
    assert state.heat == 1
    state.note(None, 0, 1 + COOLING_S / 2)
    assert state.heat == 0.5


@pytest.mark.parametrize(
    ("field", "per_joule"), [("TOTAL_ENERGY_CONSUMPTION", 1000), ("GPU_ENERGY_JOULES_TOTAL", 1)]
)
def test_energy_is_in_joules_and_survives_a_reset_of_the_driver(field, per_joule):
    counts = 9e6, 9e6 + 500, 9e6 + 1000, 1
    state = noted(*({"GPU_TEMP": 60, field: joules * per_joule} for joules in counts))
    assert (state.energy_joules, state.joules_per_token) == (1000, 0.5)


@pytest.mark.parametrize(("gpus", "celsius"), [((), 90), (("0",), 50), (("GPU-1",), 90)])
def test_only_the_backends_own_gpus_are_read(gpus, celsius):
    both = exposition(0, GPU_TEMP=50) + exposition(1, GPU_TEMP=90)
    assert read_exporter(both, gpus).celsius == celsius


@pytest.fixture
async def exporter(fake, monkeypatch):
    monkeypatch.setattr("laneway.fleet.thermal.POLL_S", 0.02)
    monkeypatch.setattr("laneway.fleet.thermal.COOLING_S", 0.1)
    server = await fake()
    server.show = lambda celsius: server.pages.update(
        {"/metrics": Answer([exposition(GPU_TEMP=celsius).encode()], headers={})}
    )
    return server


async def test_load_leaves_a_hot_backend_and_returns(serve, fake, exporter):
    watched = {"name": "watched", "url": (await fake()).url, "dcgm": exporter.url}
    classes = {"interactive": {"prefer": "watched", "spill": "other"}}
    exporter.show(88)
    rig = await serve(watched, {"name": "other", "url": (await fake()).url}, classes=classes)
    await rig.until_metric("backend_heat_ratio", 1)
    for name in ("interactive", "batch"):
        assert (await rig.ask("http", latency_class=name)).backend == "other"
    exporter.show(60)
    await rig.until_metric("backend_heat_ratio", 0)
    assert (await rig.ask("http")).backend == "watched"


async def test_a_hot_backend_that_is_alone_serves_chat_and_rests_from_bulk(
    serve, backend, exporter
):
    exporter.show(88)
    rig = await serve({"name": "a", "url": backend.url, "dcgm": exporter.url})
    await rig.until_metric("backend_heat_ratio", 1)
    bulk = asyncio.create_task(rig.ask("http", latency_class="batch"))
    await rig.until_metric("queued_requests", 1)
    assert (await rig.ask("http")).text == "one two three"
    exporter.show(60)
    assert (await bulk).text == "one two three"


async def test_a_missing_exporter_changes_nothing(serve, backend, caplog):
    rig = await serve({"name": "a", "url": backend.url, "dcgm": f"127.0.0.1:{free_port()}"})
    await until(lambda: "no GPU telemetry" in caplog.text)
    assert (await rig.ask("http", latency_class="batch")).text == "one two three"
    assert "laneway_backend_heat_ratio{" not in await rig.scrape()


async def test_exporters_that_hang_do_not_delay_the_others(serve, fake, exporter, monkeypatch):
    monkeypatch.setattr("laneway.fleet.thermal.TIMEOUT_S", 60)
    url, hung = (await fake()).url, await fake()
    hung.pages["/metrics"] = Answer([HANG])
    exporter.show(60)
    silent = ({"name": f"b{n}", "url": url, "dcgm": hung.url} for n in range(10))
    rig = await serve(*silent, {"name": "a", "url": url, "dcgm": exporter.url})
    await rig.until_metric("backend_temperature_celsius", 60)
    exporter.show(88)
    await rig.until_metric("backend_heat_ratio", 1)


async def test_a_reload_stops_the_reading_of_an_exporter(serve, backend, exporter):
    entry = {"name": "a", "url": backend.url}
    still_read = {"name": "b", "url": backend.url, "dcgm": exporter.url}
    exporter.show(88)
    rig = await serve(entry | {"dcgm": exporter.url}, still_read)
    await rig.until_metric("backend_heat_ratio", 1, backend="a")
    await rig.reload(entry, still_read)
    await rig.until_metric("backend_heat_ratio", 0, backend="a")
    await until_called(thermal, "try_reading", 4)
    assert rig.gateway.scheduler.backends["a"].heat == 0
