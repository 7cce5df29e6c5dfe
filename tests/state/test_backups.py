"""`laneway backup` and `laneway restore`, within each database and between the two."""

import shutil
import sqlite3
import stat
import time
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import pytest
from sqlalchemy import insert, select, text, update

from laneway.state import controls, spending
from laneway.state.database import Database
from laneway.state.tables import api_keys, jobs, schema, tenants
from tests.support.admin import ADMIN, Commands
from tests.support.agent_apis import ask
from tests.support.rig import until

STORED = Path(__file__).parents[1] / "promises/stored"
SAMPLE = max(STORED.glob("state-*.db"))

laneway = Commands("")


@pytest.fixture(params=["sqlite", pytest.param("postgres", marks=pytest.mark.services)])
def target(request, tmp_path):
    if request.param == "sqlite":
        return str(tmp_path / "target")
    return request.getfixturevalue("postgres").new_database()


@pytest.fixture
def file(tmp_path):
    (tmp_path / "backups").mkdir()
    return tmp_path / "backups/a 100% b?.db"


@contextmanager
def opened(state):
    database = Database(state)
    try:
        with database.transaction(writes=True) as db:
            yield db
    finally:
        database.engine.dispose()


def contents(state):
    with opened(state) as db:
        return {name: set(db.execute(select(table))) for name, table in schema.tables.items()}


async def back_up(file, state, status=0):
    return await laneway("backup", str(file), "--state", str(state), status=status)


async def restore(file, state, *flags, status=0):
    return await laneway("restore", str(file), "--state", str(state), *flags, status=status)


async def restore_once_free(file, state):
    """PostgreSQL takes a moment to notice that a client has gone."""
    reports = []

    async def is_restored():
        with suppress(AssertionError):
            reports.append(await restore(file, state, "--force"))
        return reports

    await until(is_restored)
    return reports[0]


def edit(file, statement):
    with closing(sqlite3.connect(file, isolation_level=None)) as db:
        db.execute(statement)


async def test_a_backup_of_either_database_restores_into_either(state, target, file):
    await restore(SAMPLE, state)
    with opened(state) as db:
        job = db.execute(select(jobs)).first()._asdict() | {"idempotency_key": None}
        del job["key"]
        add_job = insert(jobs).returning(jobs.c.key)
        deleted_key = db.scalar(add_job, job | {"id": "deleted"})
        db.execute(jobs.delete().where(jobs.c.key == deleted_key))
    await back_up(file, state)
    assert (stat.S_IMODE(file.stat().st_mode), [*file.parent.iterdir()]) == (0o600, [file])
    assert "Jobs: 3." in await restore(file, target)
    assert contents(target) == contents(state)
    with opened(target) as db:
        assert db.scalar(add_job, job | {"id": "next"}) > deleted_key


@pytest.mark.parametrize("sample", sorted(STORED.glob("state-*.db")), ids=lambda path: path.stem)
async def test_a_copy_that_sqlite_made_of_any_release_restores(sample, target, file, tmp_path):
    (folder := tmp_path / "old").mkdir()
    shutil.copy(sample, folder / "laneway.db")
    with (
        closing(sqlite3.connect(folder / "laneway.db")) as db,
        closing(sqlite3.connect(file)) as to,
    ):
        db.execute("PRAGMA journal_mode = wal")
        db.backup(to)
    await restore(file, target)
    assert contents(target) == contents(str(folder))


async def test_a_backup_does_not_migrate_the_state(file, tmp_path):
    shutil.copy(STORED / "state-003.db", tmp_path / "laneway.db")
    await back_up(file, tmp_path)
    for each in (file, tmp_path / "laneway.db"):
        with closing(sqlite3.connect(each)) as db:
            assert db.execute("SELECT * FROM alembic_version").fetchall() == [("003",)]


async def test_a_running_gateway_is_backed_up_and_not_restored_over(
    serve, backend, state, file, monkeypatch
):
    monkeypatch.setenv("admin", "admin")
    keys = {"state": state, "admin": ADMIN, "tenants": [{"name": "t"}]}
    rig = await serve({"name": "only", "url": backend.url}, **keys)
    key = (await Commands(rig.address)("keys", "create", "--tenant", "t", "--json")).strip()
    (config := file.with_name("laneway.yaml")).write_text(
        f"state: {state}\nbackends: [{{name: only, adapter: vllm, url: '{backend.url}'}}]"
    )
    await laneway("backup", str(file), "--config", str(config))
    assert "in use" in await restore(file, state, "--force", status=1)
    await rig.stop()
    await restore_once_free(file, state)
    assert [row.id in key for row in contents(state)["api_keys"]] == [True]


async def test_revocations_drains_spending_and_cancels_outlast_a_restore(state, file):
    await restore(SAMPLE, state)
    await back_up(file, state)
    now = time.time()
    with opened(state) as db:
        revoked = controls.end_key(db, db.scalar(select(api_keys.c.id)), now, 0)
        controls.add_key(db, controls.KeyRow("key-new", "t", "", b"", now, False, None))
        controls.drain(db, "later", now)
        spending.save(db, [spending.Spent("cap", "entry", 5, now + 600)], now)
        running = update(jobs).where(jobs.c.state == "running")
        db.execute(running.values(state="cancelled", stopping_at=now, ended_at=now))
        db.execute(text("DELETE FROM chunks"))
    before = contents(state)
    assert "--force" in await restore(file, state, status=1)
    assert contents(state) == before
    report, after = await restore(file, state, "--force"), contents(state)
    assert f"stay revoked: {revoked.id}." in report
    assert "no longer work: key-new." in report
    assert (after["api_keys"], bool(after["chunks"])) == ({revoked}, True)
    assert (after["drains"], after["spending"]) == (before["drains"], before["spending"])
    assert sorted(job.state for job in after["jobs"]) == ["cancelling", "completed", "completed"]


async def test_a_new_tenant_of_an_old_name_inherits_nothing_from_a_backup(
    serve, backend, state, file, monkeypatch
):
    async def started(key):
        monkeypatch.setenv("t", key)
        both = [{"name": name, "api_key_env": name} for name in ("t", "other")]
        return await serve({"name": "only", "url": backend.url}, state=state, tenants=both)

    monkeypatch.setenv("other", "other")
    rig = await started("former")
    turn = await ask(rig, "responses", headers={"x-api-key": "former"})
    await until(lambda: contents(state)["tenants"])
    await rig.stop()
    await back_up(file, state)
    with opened(state) as db:
        db.execute(update(tenants).where(tenants.c.name == "t").values(generation=1))
    assert "removed since the backup, which stay removed: t." in await restore_once_free(
        file, state
    )
    rig, follows = await started("later"), {"previous_response_id": turn.body["id"]}
    assert (await ask(rig, "responses", headers={"x-api-key": "later"}, **follows)).status == 400


@pytest.mark.parametrize("began_afresh", [False, True])
async def test_keys_that_may_have_been_revoked_are_listed(target, began_afresh):
    if began_afresh:
        with opened(target) as db:
            spending.save(db, [spending.Spent("cap", "entry", 5, time.time() + 600)], time.time())
    report = await restore_once_free(SAMPLE, target)
    (key,) = contents(target)["api_keys"]
    assert f"revoke again any that were revoked since: {key.id} (t)." in report
    assert "revoke again" not in await restore_once_free(SAMPLE, target)


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda data: b"", "not a backup"),
        (lambda data: b"\x1f\x8b" + data, "not a backup"),
        (lambda data: data[:50], "cut short"),
        (lambda data: data[:8192], "cut short"),
        (lambda data: data[:-1], "cut short"),
        (lambda data: data[:-100], "cut short"),
        (lambda data: data.replace(b"re: kept", b"re: lost"), "checksum"),
        (lambda data: data[:8192] + bytes(8192) + data[16_384:-86], "damaged"),
    ],
)
async def test_a_damaged_backup_is_refused(spoil, cause, file, tmp_path):
    await restore(SAMPLE, state := str(tmp_path / "state"))
    await back_up(file, state)
    before = contents(state)
    file.write_bytes(spoil(file.read_bytes()))
    assert cause in await restore(file, state, "--force", status=1)
    assert (contents(state), len([*Path(state).iterdir()])) == (before, 1)


@pytest.mark.parametrize(
    ("statement", "cause"),
    [
        ("UPDATE alembic_version SET version_num = '999'", "later version"),
        ("DROP TABLE alembic_version", "not a backup of Laneway"),
        ("DROP TABLE results", "results"),
    ],
)
async def test_a_database_that_this_version_cannot_use_is_refused(statement, cause, state, file):
    await restore(STORED / "state-002.db", state)
    before = contents(state)
    edit(shutil.copy(SAMPLE, file), statement)
    assert cause in await restore(file, state, "--force", status=1)
    assert contents(state) == before


@pytest.mark.services
async def test_a_row_that_postgresql_refuses_leaves_it_as_it_was(postgres, file):
    await restore(STORED / "state-002.db", state := postgres.new_database())
    before = contents(state)
    edit(shutil.copy(SAMPLE, file), "UPDATE results SET arrival = arrival + 1e12")
    assert "nothing was restored" in await restore(file, state, "--force", status=1)
    assert contents(state) == before


async def test_a_backup_replaces_only_another_backup(file, tmp_path):
    state = tmp_path / "state"
    assert "nothing is stored" in await back_up(file, state, status=1)
    await restore(SAMPLE, state)
    assert "the state itself" in await back_up(state / "laneway.db", state, status=1)
    assert "not a backup" in await back_up(file.parent, state, status=1)
    file.write_text("backends: []")
    assert "not a backup" in await back_up(file, state, status=1)
    shutil.copy(SAMPLE, file)
    assert "not a backup" in await back_up(file, state, status=1)
    assert file.read_bytes() == SAMPLE.read_bytes()
    file.write_bytes(b"")
    await back_up(file, state)
    await back_up(file, state)
    good = file.read_bytes()
    (state / "laneway.db").write_bytes(good[:20_000])
    assert "damaged" in await back_up(file, state, status=1)
    assert file.read_bytes() == good
