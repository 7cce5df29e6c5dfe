"""A fault in what only observes, or runs in the background, ends no request and no gateway."""

import pytest

from laneway.fleet.backend import Backend
from laneway.fleet.thermal import ThermalMonitor
from laneway.jobs.tuning.loader import Loader
from laneway.jobs.worker import Worker
from laneway.servers.api.callers import CodecCaller
from laneway.servers.grpc.caller import GrpcCaller
from laneway.serving.watchdog import Watchdog
from laneway.telemetry.metrics import Metrics
from laneway.telemetry.observers import Observer
from tests.support.backend import delta, ending, failure
from tests.support.rig import until


def crash(*_):
    raise KeyError("a prompt")


async def test_an_observer_that_crashes_at_every_event_changes_nothing(
    serve, fake, protocol, caplog
):
    events = [name for name in vars(Observer) if not name.startswith("_")]
    broken, sound = await fake(), await fake()
    broken.default = failure(500)
    rig = await serve(
        {"name": "a", "url": broken.url, "hardware": "tpu"}, {"name": "b", "url": sound.url}
    )
    rig.gateway.observers.add([type("Broken", (Observer,), dict.fromkeys(events, crash))()])
    assert (await rig.ask(protocol)).text == "one two three"
    assert await rig.metric("requests_total", outcome="on_target") == 1
    assert caplog.text.count("an observer crashed") >= len(events)


async def test_a_backend_comes_up_though_the_metrics_crash(serve, backend, monkeypatch):
    monkeypatch.setattr(Metrics, "note_models", crash)
    assert (await (await serve({"name": "a", "url": backend.url})).ask("http")).error == ""


@pytest.mark.parametrize(
    ("owner", "method"),
    [
        (Worker, "run"),
        (Loader, "run"),
        (ThermalMonitor, "run"),
        (Watchdog, "run"),
        (Backend, "probe"),
    ],
)
async def test_a_background_task_that_crashes_is_started_again(
    serve, backend, monkeypatch, caplog, owner, method
):
    sound, calls = getattr(owner, method), []

    async def crash_once(self):
        calls.append(self)
        await (crash() if len(calls) == 1 else sound(self))

    monkeypatch.setattr("laneway.core.supervise.FIRST_BACKOFF_S", 0.01)
    monkeypatch.setattr(owner, method, crash_once)
    rig = await serve({"name": "a", "url": backend.url})
    await until(lambda: len(calls) > 1)
    assert (await rig.ask("http")).text == "one two three"
    assert "a background task crashed" in caplog.text


@pytest.mark.parametrize("method", ["route", "deltas", "text"])
async def test_a_crash_in_a_servers_writer_is_the_gateways_fault(
    rig, backend, protocol, monkeypatch, method
):
    monkeypatch.setattr(GrpcCaller if protocol == "grpc" else CodecCaller, method, crash)
    backend.default, canaries = [*[delta(content="a"), 0.01] * 4, *ending()], backend.canaries
    result = await rig.ask(protocol)
    assert (result.error, len(backend.seen), backend.canaries) == ("internal", 1, canaries)
    assert "a prompt" not in result.message
    await rig.until_idle()


async def test_observers_hear_of_every_request_unasked_and_in_order(rig):
    heard = []
    events = ("request_started", "first_token", "attempt_ended", "request_ended")
    handlers = {name: lambda *_, name=name: heard.append(name) for name in events}
    rig.gateway.observers.add([type("Listener", (Observer,), handlers)()])
    for _ in range(20):
        await rig.ask("http")
    await until(lambda: len(heard) == 20 * len(events))
    assert heard == [*events] * 20
