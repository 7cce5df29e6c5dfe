"""A tenant that is removed, and a later one of the same name."""

import logging

import pytest

from tests.admin.test_controls import until_error
from tests.support.admin import ADMIN
from tests.support.rig import until

OTHER = {"name": "a", "api_key_env": "a"}
WITH, WITHOUT = [OTHER, {"name": "t"}], [OTHER]


@pytest.fixture
def start(company, backend, state, monkeypatch):
    monkeypatch.setattr("laneway.state.tenants.ANSWER_S", 0.5)

    async def start(tenants, admin=ADMIN):
        keys = {"state": state, "admin": admin}
        rig = await company(tenants=tenants, **keys)
        entry = {"name": "gpu", "url": backend.url}
        rig.take = lambda tenants: rig.reload(entry, tenants=tenants, **keys)
        return rig

    return start


async def issue(rig):
    return (await rig.run.json("keys", "create", "--tenant", "t"))["key"]


async def change(start, rig, how, tenants, **keys):
    if how == "reload":
        await rig.take(tenants)
        return rig
    await rig.stop()
    return await start(tenants, **keys)


async def store(rig, key):
    """Stores a file and a response, and returns their paths."""
    client = rig.openai.with_options(api_key=key)
    file = await client.files.create(file=("a.jsonl", b'{"prompt": "hi"}'), purpose="batch")
    response = await client.responses.create(model="m", input="hi")
    return f"/v1/files/{file.id}", f"/v1/responses/{response.id}"


async def finds(rig, key, paths):
    statuses = set()
    for path in paths:
        async with rig.session.get(rig.url + path, headers={"x-api-key": key}) as reply:
            statuses.add(reply.status)
    assert statuses in ({200}, {404})
    return statuses == {200}


@pytest.mark.parametrize("added_by", ["reload", "restart"])
@pytest.mark.parametrize("removed_by", ["reload", "restart"])
async def test_a_new_tenant_inherits_no_key_and_no_data(start, removed_by, added_by):
    rig = await start(WITH)
    paths = await store(rig, old := await issue(rig))
    rig = await change(start, rig, removed_by, WITHOUT)
    rig = await change(start, rig, added_by, WITH)
    new = await issue(rig)
    for each in (rig, await start(WITH)):
        errors = [(await each.ask("http", key=key)).error for key in (old, new)]
        assert errors == ["invalid_api_key", ""]
        assert not await finds(each, new, paths)
    listed = await rig.run.json("keys", "list", "--tenant", "t")
    assert [each["state"] for each in listed] == ["revoked", "active"]


@pytest.mark.parametrize("how", ["reload", "restart"])
@pytest.mark.parametrize(("key", "is_same"), [("a", True), ("b", False)])
async def test_data_returns_only_with_a_key_that_the_tenant_had(start, caplog, how, key, is_same):
    caplog.set_level(logging.INFO, "laneway.audit")
    rig = await start([{"name": "t", "api_key_env": "a"}], admin=None)
    paths = await store(rig, "a")
    rig = await change(start, rig, how, [], admin=None)
    rig = await change(start, rig, how, [{"name": "t", "api_key_env": key}], admin=None)
    assert await finds(rig, key, paths) == is_same
    if not is_same:
        (added,) = (each for each in caplog.records if each.message == "tenant added again")
        await rig.take([{"name": added.old_data_moved_to, "api_key_env": "a"}])
        assert await finds(rig, "a", paths)


async def test_a_removal_on_one_replica_stops_the_keys_on_all(start):
    here, there = await start(WITH), await start(WITH)
    await until_error(there, old := await issue(here), "")
    await here.take(WITHOUT)
    await until_error(there, old, "invalid_api_key")


@pytest.mark.parametrize("restarts", [False, True])
async def test_a_replica_that_has_the_file_late_spares_a_new_tenant(start, restarts):
    early, late = await start(WITHOUT), await start(WITHOUT)
    await early.take(WITH)
    paths = await store(early, key := await issue(early))
    late = await change(start, late, "restart" if restarts else "reload", WITHOUT)
    await late.take(WITH)
    for rig in (early, late):
        await until_error(rig, key, "")
        assert await finds(rig, key, paths)


async def test_a_replica_that_sees_a_removal_late_spares_the_next_tenant(start):
    early, late = await start(WITH), await start(WITH)
    await issue(early)
    await early.take(WITHOUT)
    await early.take(WITH)
    new = await issue(early)
    await late.take(WITHOUT)
    await late.take(WITH)
    for rig in (early, late):
        await until_error(rig, new, "")


async def test_a_tenant_that_stays_missing_has_its_keys_listed_as_revoked(start, monkeypatch):
    rig = await start(WITH)
    await issue(rig)
    monkeypatch.setattr("laneway.state.tenants.ROLLOUT_S", 0.05)
    monkeypatch.setattr("laneway.admin.roster.RECHECK_S", 0.05)
    rig = await change(start, rig, "restart", WITHOUT)

    async def is_revoked():
        return (await rig.run.json("keys", "list", "--tenant", "t"))[0]["state"] == "revoked"

    await until(is_revoked)


async def test_a_start_without_the_configuration_revokes_no_key(start):
    rig = await start(WITH)
    paths = await store(rig, key := await issue(rig))
    rig = await change(start, rig, "restart", [], admin=None)
    rig = await change(start, rig, "restart", WITH)
    await issue(rig)
    assert (await rig.ask("http", key=key)).error == ""
    assert await finds(rig, key, paths)
