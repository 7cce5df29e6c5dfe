import contextlib
import os
import signal

os.environ.setdefault("GRPC_VERBOSITY", "NONE")
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
os.environ["no_proxy"] = "127.0.0.1"
os.environ.pop("LANEWAY_API_KEY", None)
os.environ.pop("LANEWAY_ADDRESS", None)
# Containers often set this, and each `laneway` that a test starts would compile all its source.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)

import aiohttp
import pytest
import uvloop
from hypothesis import settings

from laneway.config.schema import Config
from laneway.gateway import Gateway
from laneway.serving.retry import HEDGE_GRACE_S
from tests.support.backend import FakeBackend
from tests.support.engine import Engine
from tests.support.postgres import running_postgres
from tests.support.redis import Store
from tests.support.rig import ANY_PORTS, Rig

# A shell's background job ignores Ctrl-C, and the commands that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_asyncio_loop_factories(config, item):
    return {"uvloop": uvloop.new_event_loop}


@pytest.fixture(params=["grpc", "http"])
def protocol(request):
    return request.param


@pytest.fixture
async def fake():
    """Starts scripted backends."""
    started = []

    async def start(*models, **options):
        started.append(await FakeBackend(models or ("m",)).start(**options))
        return started[-1]

    yield start
    for server in started:
        server.stop()


@pytest.fixture
async def backend(fake):
    return await fake()


@pytest.fixture
async def new_engine():
    """Starts scripted engines that have ranks, and may publish KV events."""
    started = []

    async def start(**options):
        started.append(await Engine(**options).start())
        return started[-1]

    yield start
    for server in started:
        server.stop()


@pytest.fixture
def quick_watchdog(monkeypatch):
    for name, value in {"TICK_S": 0.05, "MIN_SILENCE_S": 0.2, "UNPROVEN_SILENCE_S": 0.2}.items():
        monkeypatch.setattr(f"laneway.serving.watchdog.{name}", value)
    monkeypatch.setattr("laneway.fleet.breaker.FIRST_PAUSE_S", 0.05)


@pytest.fixture
def quick_events(monkeypatch):
    monkeypatch.setattr("laneway_backends.wire.subscriber.READ_EVERY_S", 0.005)
    monkeypatch.setattr("laneway_backends.wire.subscriber.LOOP_SHARE", 0.5)


@pytest.fixture
async def serve(tmp_path, monkeypatch):
    """Starts a gateway from backends and top-level keys. A backend is a vLLM unless it says.

    It sends no hedge without the fixture `hedging`, because any pause of the host could cause one.
    """
    monkeypatch.setattr("laneway.serving.retry.HEDGE_GRACE_S", 3600)
    async with contextlib.AsyncExitStack() as stack:
        connector = aiohttp.TCPConnector(limit=0)
        session = await stack.enter_async_context(aiohttp.ClientSession(connector=connector))

        def configure(*backends, **keys):
            entries = [{"adapter": "vllm"} | entry for entry in backends]
            usual = {"listen": ANY_PORTS, "backends": entries, "state": str(tmp_path / "state")}
            return Config.model_validate(usual | keys)

        async def start(*backends, **keys):
            gateway = Gateway(configure(*backends, **keys))
            running = await stack.enter_async_context(contextlib.AsyncExitStack())
            await running.enter_async_context(gateway.running())
            await gateway.probed()
            rig = Rig(gateway, session, configure)
            rig.stop = running.aclose
            stack.push_async_callback(rig.close)
            return rig

        yield start


@pytest.fixture
def hedging(serve, monkeypatch):
    monkeypatch.setattr("laneway.serving.retry.HEDGE_GRACE_S", HEDGE_GRACE_S)


@pytest.fixture
async def rig(serve, backend):
    """A gateway in front of `backend` alone."""
    return await serve({"name": "only", "url": backend.url})


@pytest.fixture
def quick_probes(monkeypatch):
    monkeypatch.setattr("laneway.fleet.backend.PROBE_INTERVAL_S", 0.02)


@pytest.fixture(scope="session")
def postgres():
    with running_postgres() as server:
        yield server


@pytest.fixture
def store():
    with Store() as server:
        yield server


@pytest.fixture(params=["sqlite", pytest.param("postgres", marks=pytest.mark.services)])
def state(request, tmp_path):
    """A value for the `state` key, with nothing stored yet."""
    if request.param == "sqlite":
        return str(tmp_path / "state")
    return request.getfixturevalue("postgres").new_database()


@pytest.fixture(params=["responses", "messages"])
def api(request):
    return request.param
