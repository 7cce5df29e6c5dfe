"""A fault in one key file stops that file's keys, and nothing else."""

import asyncio
import contextlib
import os

import aiohttp
import psutil
import pytest

from laneway.config.loading import load_config
from laneway.core.files import read_keys
from laneway.gateway.reloading import Reloader
from tests.support.admin import Commands
from tests.support.process import serving, write_config
from tests.support.rig import ANY_PORTS, Rig, until

FAULTS = {
    "deleted": lambda _: None,
    "a folder": lambda path: path.mkdir(),
    "a broken link": lambda path: path.symlink_to(path.name),
    "a pipe": os.mkfifo,
    "binary": lambda path: path.write_bytes(b"a\n\x00\x80\xff"),
    "too large": lambda path: path.write_text("a\n" * (1 << 20)),
}


@pytest.fixture
async def watched(serve, backend, tmp_path, monkeypatch):
    """A gateway that follows its files. The key in each is that file's name."""
    monkeypatch.setattr("laneway.gateway.reloading.POLL_S", 0.02)
    for name in ("a", "b", "c", "admin", "backend"):
        (tmp_path / name).write_text(name)
    entry = {"name": "gpu", "adapter": "vllm", "url": backend.url}
    entry["api_key_file"] = str(tmp_path / "backend")
    keys = {
        "tenants": [{"name": name, "api_key_file": str(tmp_path / name)} for name in "abc"],
        "admin": {"api_key_file": str(tmp_path / "admin")},
        "state": str(tmp_path / "state"),
    }
    path, _ = write_config(tmp_path, entry, listen=ANY_PORTS, **keys)
    reloader, rig = Reloader(path), await serve(entry, **keys)
    assert load_config(path) == rig.gateway.config
    rig.start_another = lambda: serve(entry, **keys)
    following = asyncio.create_task(reloader.run(rig.gateway))
    reloader.ask()
    await rig.until_metric("config_reloads_total", 1)
    yield rig
    following.cancel()


async def until_working(rig, keys, among="abc"):
    async def are_working():
        errors = {key: (await rig.ask("http", key=key)).error for key in among}
        return errors == {key: "" if key in keys else "invalid_api_key" for key in among}

    await until(are_working)


@pytest.mark.parametrize("fault", FAULTS)
async def test_a_faulty_file_stops_its_keys_until_it_is_mended(watched, tmp_path, fault):
    (path := tmp_path / "a").unlink()
    FAULTS[fault](path)
    await until_working(watched, "bc")
    await until_working(await watched.start_another(), "bc")
    path.rmdir() if path.is_dir() else path.unlink(missing_ok=True)
    path.write_text("a")
    await until_working(watched, "abc")


@pytest.mark.parametrize("broken", ["laneway.yaml", "backend", "admin"])
async def test_a_key_is_revoked_whatever_else_is_missing(watched, tmp_path, broken):
    for name in (broken, "a"):
        (tmp_path / name).unlink()
    await until_working(watched, "bc")
    (tmp_path / "b").write_text("")
    await until_working(watched, "c")


async def test_a_key_that_two_tenants_list_works_for_neither(watched, tmp_path, caplog):
    (tmp_path / "a").write_text("b")
    await until_working(watched, "c")
    causes = [each.cause for each in caplog.records if each.message == "keys have stopped working"]
    assert causes == ["tenant a and tenant b have the same key"]


async def test_the_admins_file_stops_no_issued_key(watched, tmp_path):
    command = Commands(watched.address)
    issued = (await command.json("keys", "create", "--tenant", "a"))["key"]
    (tmp_path / "admin").unlink()
    await watched.until_metric("config_reloads_total", 2, outcome="applied")
    assert "not valid" in await command("keys", "list", status=1)
    await until_working(watched, ["a", issued], among=["a", issued])


@pytest.mark.timeout(120)
async def test_workers_follow_a_deletion_and_a_replaced_one_starts(backend, tmp_path):
    for name in "abc":
        (tmp_path / name).write_text(name)
    tenants = [{"name": name, "api_key_file": str(tmp_path / name)} for name in "abc"]
    entry = {"name": "gpu", "adapter": "vllm", "url": backend.url}
    running = serving(tmp_path, entry, workers=2, ready_s=90, tenants=tenants)
    async with contextlib.AsyncExitStack() as stack:
        process, listen = await asyncio.to_thread(stack.enter_context, running)
        session = aiohttp.ClientSession(connector=aiohttp.TCPConnector(force_close=True))
        rig = Rig.at(listen, await stack.enter_async_context(session))
        stack.push_async_callback(rig.close)
        (tmp_path / "laneway.yaml").write_text("backends: [")
        (tmp_path / "a").unlink()
        await until_working(rig, "bc")
        psutil.Process(process.pid).children()[0].kill()
        await rig.until_metric("worker_restarts_total", 1)

        async def has_both_workers():
            return await rig.metric("workers") == 2

        await until(has_both_workers, 90)
        for _ in range(8):
            errors = [(await rig.ask("http", key=key)).error for key in "ab"]
            assert errors == ["invalid_api_key", ""]


def test_a_comment_may_follow_a_key(tmp_path):
    (file := tmp_path / "keys").write_text("# Team\n  # old\none  # José\ntwo\t#Ann\nth#ree\n")
    assert read_keys(None, file, "tenant t") == ["one", "two", "th#ree"]
