import asyncio
import logging
import threading

import pytest

from laneway.core.errors import SetupError, StorageError
from laneway.serving.watchdog import TICK_S
from laneway.state.database import Database
from tests.support.admin import ADMIN
from tests.support.backend import delta, ending
from tests.support.rig import until


async def until_error(rig, key, error):
    async def has_it():
        return (await rig.ask("http", key=key)).error == error

    await until(has_it)


async def test_a_key_is_shown_once_and_works_until_it_is_revoked_anywhere(
    company, state, caplog, protocol
):
    caplog.set_level(logging.INFO, "laneway")
    here, there = [await company(state=state, tenants=[{"name": "new"}]) for _ in range(2)]
    made = await here.run.json("keys", "create", "--tenant", "new", "--name", "CI")
    assert not (await here.ask(protocol, key=made["key"])).error
    await until_error(there, made["key"], "")
    assert made["id"] in [row["key"] for row in await here.run.json("usage", "--by", "key")]
    await here.run("keys", "revoke", made["id"])
    assert (await here.ask(protocol, key=made["key"])).error == "invalid_api_key"
    await until_error(there, made["key"], "invalid_api_key")
    (listed,) = await there.run.json("keys", "list")
    assert (listed["state"], listed["name"], "key" in listed) == ("revoked", "CI", False)
    audit = [each.message for each in caplog.records if each.name == "laneway.audit"]
    assert audit == ["key created", "key revoked"]
    assert made["key"] not in str([vars(each) for each in caplog.records])


async def test_a_key_is_stored_only_as_a_hash_and_outlives_a_restart(company, tmp_path):
    rig = await company()
    key = (await rig.run.json("keys", "create", "--tenant", "a"))["key"]
    await rig.stop()
    assert not any(key.encode() in each.read_bytes() for each in (tmp_path / "state").iterdir())
    assert not (await (await company()).ask("http", key=key)).error


async def test_a_key_expires(company):
    rig = await company()
    short = await rig.run.json("keys", "create", "--tenant", "a", "--expires-in", "300ms")
    rotated = await rig.run.json("keys", "create", "--tenant", "b")
    assert "expires at" in await rig.run("keys", "revoke", rotated["id"], "--after", "1h")
    await until_error(rig, short["key"], "invalid_api_key")
    states = [each["state"] for each in await rig.run.json("keys", "list")]
    assert states == ["configured", "configured", "expired", "active"]


async def test_known_keys_work_while_the_store_fails(company, monkeypatch):
    async def fail(*_):
        raise StorageError("it is away")

    rig = await company()
    key = (await rig.run.json("keys", "create", "--tenant", "a"))["key"]
    monkeypatch.setattr(Database, "read_apart", fail)
    await rig.until_metric("admin_storage_up", 0)
    assert not (await rig.ask("http", key=key)).error
    without_admin = await company(admin=None)
    assert not (await without_admin.ask("http", key="a")).error


@pytest.mark.parametrize(
    ("words", "key", "cause"),
    [
        ("keys create --tenant a", "a", "needs the admin key"),
        ("why x", "a", "needs the admin key"),
        ("usage", "wrong", "not valid"),
        ("backends list", "", "LANEWAY_API_KEY"),
        ("keys create --tenant c", "admin", "choose from a, b"),
        ("keys create --tenant a --expires-in soon", "admin", "not a duration"),
        ("keys revoke key-1", "admin", "no issued key"),
        ("keys revoke lw-secret", "admin", "not the key"),
        ("backends drain gpv", "admin", "did you mean 'gpu'"),
    ],
)
async def test_a_refused_command_says_why(company, words, key, cause):
    assert cause in await (await company()).run(*words.split(), key=key, status=1)


async def test_without_admin_its_keys_and_drains_have_no_effect(company):
    rig = await company()
    key = (await rig.run.json("keys", "create", "--tenant", "a"))["key"]
    await rig.run("backends", "drain", "gpu")
    plain = await company(admin=None)
    assert [(await plain.ask("http", key=k)).error for k in ("a", key)] == ["", "invalid_api_key"]


async def test_a_report_that_hangs_holds_up_neither_a_revocation_nor_a_stop(company, monkeypatch):
    rig, hang = await company(), threading.Event()
    monkeypatch.setattr("laneway.state.usage.report", lambda *_: hang.wait(30) and {})
    monkeypatch.setattr("laneway.state.threads.CLOSE_WITHIN_S", 0.05)
    made = await rig.run.json("keys", "create", "--tenant", "a")
    reports = [
        asyncio.create_task(rig.gateway._ledger.report(None, None, [], "a")) for _ in range(4)
    ]
    await rig.run("keys", "revoke", made["id"])
    assert (await rig.ask("http", key=made["key"])).error == "invalid_api_key"
    await rig.stop()
    assert not any(each.done() for each in reports)
    hang.set()
    await asyncio.gather(*reports)


async def test_the_admins_key_is_no_tenants(company):
    assert (await (await company()).ask("http", key="admin")).error == "invalid_api_key"
    with pytest.raises(SetupError, match="admin's key"):
        await company(tenants=[{"name": "a", "api_key_env": "admin"}])


async def test_a_drain_lets_streams_end_and_holds_everywhere_until_resumed(company, fake, state):
    first, second = await fake(), await fake()
    entries = (
        {"name": "First", "url": first.url, "hardware": "tpu"},
        {"name": "b", "url": second.url},
    )
    here, there = await company(*entries, state=state), await company(*entries, state=state)
    first.answer([delta(content="a"), go_on := asyncio.Event(), delta(content="b"), *ending()])
    stream = asyncio.create_task(here.ask("grpc", key="a"))
    await until(lambda: first.seen)
    assert "Open sequences: 1" in await here.run("backends", "drain", "first")
    await until(lambda: there.gateway.fleet.backends["First"].state == "draining")
    await there.reload(*entries, state=state, admin=ADMIN)
    for rig, key in ((here, "a"), (there, ""), (await company(*entries, state=state), "a")):
        assert (await rig.ask("http", key=key)).backend == "b"
    go_on.set()
    assert "drained, and empty" in await here.run("backends", "drain", "first", "--wait")
    assert ((await stream).text, len(first.seen)) == ("ab", 1)
    assert "First is up" in await here.run("backends", "resume", "First")
    assert (await here.ask("http", key="a")).backend == "First"
    await until(lambda: there.gateway.fleet.backends["First"].up)


async def test_a_drain_does_not_move_a_stream_that_falls_silent(company, fake, monkeypatch):
    monkeypatch.setattr("laneway.serving.watchdog.MIN_SILENCE_S", 0.0)
    first, second = await fake(), await fake()
    rig = await company(
        {"name": "a", "url": first.url, "hardware": "tpu"}, {"name": "b", "url": second.url}
    )
    first.answer(
        [delta(content="a"), go_on := asyncio.Event(), 3 * TICK_S, delta(content="b"), *ending()]
    )
    stream = asyncio.create_task(rig.ask("grpc", key="a"))
    await until(lambda: first.seen)
    await rig.run("backends", "drain", "a")
    go_on.set()
    assert ((await stream).text, second.seen) == ("ab", [])


async def test_a_gateway_whose_backends_are_all_drained_stays_ready(company):
    rig = await company()
    await rig.run("backends", "drain", "gpu")
    assert "it is drained" in (await rig.ask("http", key="a")).message
    assert not await rig.gateway.why_unready()
    assert [each["state"] for each in await rig.run.json("backends", "list")] == ["drained"]


async def test_a_drain_that_outlives_its_backend_is_listed_until_resumed(company, backend):
    kept, gone = ({"name": name, "url": backend.url} for name in ("kept", "gone"))
    rig = await company(kept, gone)
    await rig.run("backends", "drain", "gone")
    await rig.reload(kept, admin=ADMIN)
    listed = await rig.run.json("backends", "list")
    assert [(b["name"], b["state"]) for b in listed] == [("kept", "up"), ("gone", "drained")]
    await rig.run("backends", "resume", "gone")
    assert len(await rig.run.json("backends", "list")) == 1
