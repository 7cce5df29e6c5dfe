"""A gateway that cannot learn what was spent or drained before it started does not listen."""

import asyncio
import socket
import urllib.error

import pytest

from tests.support.admin import ADMIN
from tests.support.postgres import running_postgres
from tests.support.process import LANEWAY, get, started, wait_for, write_config
from tests.support.rig import until

ENTRY = {"name": "a", "adapter": "vllm", "url": "http://127.0.0.1:1"}
CAPPED = {"limits": {"tokens_per_day": 1000}}


def why_unready(listen):
    try:
        get(f"http://{listen['admin']}/readyz")
    except urllib.error.HTTPError as error:
        with error:
            return error.read().decode()
    return ""


@pytest.mark.parametrize(
    ("away", "entry", "keys", "cause"),
    [
        ("state", CAPPED, {}, "what has been spent of each cap is unknown"),
        ("state", {}, {"admin": ADMIN, "workers": 2}, "drains and issued keys are unknown"),
        ("coordination", CAPPED, {}, "what other replicas have spent is unknown"),
    ],
    ids=["spending", "drains", "store"],
)
def test_it_says_why_it_waits_and_stops_when_told(tmp_path, monkeypatch, away, entry, keys, cause):
    monkeypatch.setenv("admin", "admin")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        at = f"127.0.0.1:{closed.getsockname()[1]}"
        urls = {"state": f"postgresql://laneway@{at}/laneway", "coordination": f"redis://{at}"}
        path, listen = write_config(tmp_path, ENTRY | entry, **keys, **{away: urls[away]})
        with started(LANEWAY, "serve", "--config", path, cwd=tmp_path) as process:
            wait_for(lambda: cause in why_unready(listen), 60)
            with pytest.raises(urllib.error.URLError, match="refused"):
                get(f"http://{listen['http']}/v1/models")
            process.terminate()
            assert process.wait(30) == 0


@pytest.mark.services
async def test_it_listens_once_the_state_is_back(serve, backend, caplog):
    entry = {"name": "a", "url": backend.url, "limits": {"tokens_per_day": 20}}
    with running_postgres() as postgres:
        state = postgres.new_database()
        first = await serve(entry, state=state)
        while not (await first.ask("http", max_tokens=9)).error:
            pass
        await first.stop()
        postgres.crash()
        starting = asyncio.create_task(serve(entry, state=state))
        await until(lambda: "not listening yet" in caplog.text)
        await asyncio.to_thread(postgres.start)
        second = await starting
        assert (await second.ask("http", max_tokens=9)).error == "overloaded"
        await second.stop()
