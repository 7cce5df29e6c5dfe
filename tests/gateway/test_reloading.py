import asyncio
import json

import pytest

from laneway.gateway.reloading import Reloader
from tests.support.rig import ANY_PORTS, until


@pytest.fixture
async def watched(serve, backend, tmp_path, monkeypatch):
    """A gateway that follows a file laid out as Kubernetes does, and a way to swap that file."""
    monkeypatch.setattr("laneway.gateway.reloading.POLL_S", 0.02)
    entry, versions = {"name": "a", "adapter": "vllm", "url": backend.url}, iter(range(99))

    def swap(text="", **keys):
        usual = {"listen": ANY_PORTS, "backends": [entry], "state": str(tmp_path / "state")}
        (folder := tmp_path / f"..{next(versions)}").mkdir()
        (folder / "laneway.yaml").write_text(text or json.dumps(usual | keys))
        (tmp_path / "..next").symlink_to(folder)
        (tmp_path / "..next").rename(tmp_path / "..data")

    swap()
    (path := tmp_path / "laneway.yaml").symlink_to("..data/laneway.yaml")
    reloader, rig = Reloader(path), await serve(entry)
    following = asyncio.create_task(reloader.run(rig.gateway))
    yield rig, swap
    following.cancel()


async def test_the_last_good_file_serves_until_the_next_good_one(watched, caplog):
    rig, swap = watched
    swap(rules=[{"class": "batch"}])
    await rig.until_metric("config_reloads_total", 1, outcome="applied")
    swap("backends: [")
    await rig.until_metric("config_reloads_total", 1, outcome="rejected")
    assert await rig.metric("config_current") == 0
    assert "not valid YAML" in caplog.records[-1].cause
    assert (await rig.ask("http")).latency_class == "batch"
    swap(rules=[{"class": "standard"}])
    await rig.until_metric("config_current", 1)
    assert (await rig.ask("http")).latency_class == "standard"
    assert await rig.metric("config_reloads_total") == 3


async def test_a_key_is_replaced_with_no_gap(watched, tmp_path, protocol):
    (rig, swap), keys = watched, tmp_path / "keys"

    async def refuses(key):
        return (await rig.ask(protocol, key=key)).error == "invalid_api_key"

    swap(tenants=[{"name": "t", "api_key_file": str(keys)}])
    await until(lambda: refuses("old"))  # Its key file is not there yet.
    keys.write_text("old\n")
    await rig.until_metric("config_reloads_total", 2, outcome="applied")
    assert (await refuses("old"), await refuses("new")) == (False, True)
    keys.write_bytes("# Both, for now\r\nold\r\n\r\nnew".encode("utf-16"))
    await rig.until_metric("config_reloads_total", 3, outcome="applied")
    assert (await refuses("old"), await refuses("new")) == (False, False)
    keys.write_text("new\n")
    await until(lambda: refuses("old"))
    assert not await refuses("new")


async def test_the_last_key_is_revoked_even_while_the_file_is_wrong(watched, tmp_path):
    (rig, swap), keys = watched, tmp_path / "keys"
    keys.write_text("only")
    swap(tenants=[{"name": "t", "api_key_file": str(keys)}])
    await rig.until_metric("config_reloads_total", 1)
    swap("backends: [")
    await rig.until_metric("config_reloads_total", 2)
    assert not (await rig.ask("http", key="only")).error
    keys.write_text("# Revoked")
    await rig.until_metric("config_reloads_total", 3)
    for key in ("only", ""):
        assert (await rig.ask("http", key=key)).error == "invalid_api_key"


async def test_a_crash_in_a_reload_does_not_end_reloading(watched, monkeypatch):
    async def crash(_):
        raise ValueError("from a plug-in's adapter")

    rig, swap = watched
    with monkeypatch.context() as patch:
        patch.setattr(rig.gateway, "reload", crash)
        swap(rules=[{"class": "standard"}])
        await rig.until_metric("config_reloads_total", 1, outcome="rejected")
    swap(rules=[{"class": "batch"}])
    await rig.until_metric("config_reloads_total", 1, outcome="applied")
