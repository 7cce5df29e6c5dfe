"""Laneway serves when it is installed outside the checkout, with no extras and with the extras."""

import asyncio
import contextlib
import sys
from pathlib import Path

import aiohttp
import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from tests.support.audio import transcript, wav
from tests.support.issuer import Issuer
from tests.support.process import LAUNCHED, run, serving, write_config
from tests.support.rig import Rig
from tests.support.tiny_model import write_tiny_model

pytestmark = [pytest.mark.services, pytest.mark.timeout(600)]

EXTRAS = "azure,bedrock,kubernetes,local,otel,plot,postgres,vertex"
#: These need a cloud or a cluster to do more than load.
CLOUD_MODULES = (
    "laneway_backends.credentials.aws",
    "laneway_backends.credentials.entra",
    "laneway_backends.credentials.google",
    "laneway.fleet.kubernetes.watch",
)


def succeed(program, *arguments, **options):
    result = run(*arguments, program=program, timeout=500, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.fixture(scope="module", params=["wheel", "git"])
def source(request, tmp_path_factory):
    """The URL of a wheel built from the source distribution, or of the checkout's last commit."""
    if request.param == "git":
        return f"git+file://localhost{Path.cwd()}"  # An older pip refuses a URL with no host.
    folder = tmp_path_factory.mktemp("dist")
    succeed(sys.executable, "-m", "build", "--outdir", folder)
    (wheel,) = folder.glob("*.whl")
    return wheel.as_uri()


@pytest.fixture
def install(source, tmp_path, monkeypatch):
    """Installs Laneway in a new virtual environment, and returns the path of its command."""
    monkeypatch.delenv("PYTHONPATH", raising=False)
    monkeypatch.chdir(tmp_path)

    def install(name):
        venv = tmp_path / "venv"
        succeed(sys.executable, "-m", "venv", "--without-pip", venv)
        pip = sys.executable, "-m", "pip", "--python", venv
        succeed(*pip, "install", "--no-compile", f"{name} @ {source}")
        return venv / "bin/laneway"

    return install


@contextlib.asynccontextmanager
async def gateway(laneway, folder, *backends, **keys):
    with contextlib.ExitStack() as stack:
        running = serving(folder, *backends, program=laneway, ready_s=120, **keys)
        _, listen = await asyncio.to_thread(stack.enter_context, running)
        async with aiohttp.ClientSession() as session:
            rig = Rig.at(listen, session)
            yield rig
            await rig.close()
        await asyncio.to_thread(stack.close)  # The scripted servers must answer as it stops.


async def test_with_no_extras_it_serves_and_names_an_extra_that_it_lacks(
    install, fake, tmp_path, monkeypatch
):
    laneway, whisper = install("laneway"), await fake("whisper")
    whisper.default = transcript
    audio = {"name": "audio", "adapter": "openai", "url": whisper.url, "models": "whisper"}
    async with Issuer() as issuer:
        keys = {"jwt": issuer.settings, "tenants": [{"name": "t", "claims": {"groups": "a"}}]}
        async with gateway(laneway, tmp_path, LAUNCHED, audio, **keys) as rig:
            await rig.until_metric("backend_up", 2)
            monkeypatch.setenv("LANEWAY_API_KEY", token := issuer.token())
            reply = succeed(laneway, "chat", "--address", rig.address, "--model", "m", "hi")
            assert reply.strip().isdecimal()
            transcribe = rig.openai.with_options(api_key=token).audio.transcriptions.create
            assert (await transcribe(model="whisper", file=("a.wav", wav(1)))).text == " Hi you"
            refused = await rig.ask("http", key=issuer.token(aud="another"))
            assert refused.error == "invalid_api_key"

    # With a key of its own, AWS's library would ask no other host for one even if it were there.
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.setenv(name, "unused")
    monkeypatch.delenv("AWS_BEARER_TOKEN_BEDROCK", raising=False)
    lacking = {
        "local": {"models": {"m": str(tmp_path)}},
        "bedrock": {"region": "us-east-1", "url": whisper.url, "models": "m"},
    }
    for extra, entry in lacking.items():
        path, _ = write_config(tmp_path, {"name": "a", "adapter": extra} | entry)
        result = run("serve", "--config", path, program=laneway)
        (line,) = result.stderr.splitlines()
        assert (result.returncode, f"`{extra}`" in line, "pip install" in line) == (1, True, True)


async def test_with_the_extras_it_runs_a_model_stores_in_postgresql_traces_and_plots(
    install, postgres, tmp_path, monkeypatch
):
    laneway, spans = install(f"laneway[{EXTRAS}]"), bytearray()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    (model := tmp_path / "model").mkdir()
    entry = {"name": "cpu", "adapter": "local", "models": {"m": str(write_tiny_model(model))}}

    async def collect(request):
        spans.extend(await request.read())
        return web.Response()

    async with RawTestServer(collect) as collector:
        keys = {"state": postgres.new_database()}
        keys["tracing"] = {"endpoint": str(collector.make_url("/v1/traces"))}
        async with gateway(laneway, tmp_path, entry, **keys) as rig:
            reply = await rig.openai.responses.create(model="m", input="x")
            assert (await rig.openai.responses.retrieve(reply.id)).output_text == "yz"
    assert b"laneway" in spans

    succeed(laneway.with_name("python"), "-c", f"import {', '.join(CLOUD_MODULES)}")
    path, _ = write_config(tmp_path, LAUNCHED)
    succeed(laneway, "simulate", "--config", path, "--seconds", 5, "--plot", "plot.png")
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
