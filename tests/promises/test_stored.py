"""What released versions wrote, in `stored/`, must open in every later one."""

import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import msgspec
import pytest
from sqlalchemy import MetaData, Table, func, select

from laneway.cluster.update import ReplicaUpdate
from laneway.state import engines
from laneway.state.copying import copy_rows
from laneway.state.database import Database
from laneway.state.tables import responses
from laneway.state.versions import migrate
from laneway.tools.simulation.traces import read_trace
from tests.support.admin import ADMIN, Commands
from tests.support.agent_apis import ask
from tests.support.jobs import answer_of, echo, prompt_of, results_of, state_of, submit
from tests.support.rig import HI, until

STORED = Path(__file__).with_name("stored")
MIGRATIONS = Path("router/laneway/state/migrations/versions")


def stored(pattern):
    return pytest.mark.parametrize("path", sorted(STORED.glob(pattern)), ids=lambda path: path.name)


def load_unmigrated(path, url):
    """Gives PostgreSQL the schema 003, and a sample's stored responses."""
    engine = engines.postgres_engine(url)
    with engine.begin() as db, engines.plain_sqlite_engine(path, writes=False).connect() as sample:
        migrate(db, "003")
        copy_rows(sample, db, Table("responses", MetaData(), autoload_with=sample))
    engine.dispose()


@pytest.fixture
def copied(path, tmp_path):
    (tmp_path / "state").mkdir()
    shutil.copy(path, tmp_path / "state/laneway.db")


@pytest.fixture
async def rig(copied, serve, backend):
    backend.default = echo
    return await serve({"name": "new", "url": backend.url})


def test_a_state_is_stored_for_each_schema():
    schemas = {path.name[:3] for path in MIGRATIONS.glob("[0-9]*.py")}
    assert {path.stem[-3:] for path in STORED.glob("state-*.db")} == schemas


@stored("state-*.db")
async def test_a_job_that_was_half_done_is_finished(rig, backend, tmp_path):
    job = await submit(rig.grpc, tmp_path, "found by its key", key="half")
    *good, bad = await results_of(rig.grpc, job)
    assert [answer_of(result.output_json) for result in good] == [f"re: p{n}" for n in range(20)]
    assert [result.backend for result in good] == ["old"] * 10 + ["new"] * 10
    assert [seen.body["max_tokens"] for seen in backend.seen] == [9] * 10
    assert (bad.line, bad.succeeded) == (21, False)
    assert state_of(await rig.grpc.get_job(job.id)) == "completed"


@stored("state-*.db")
async def test_files_and_results_are_whole(rig):
    *_, batch = (await rig.openai.batches.list()).data
    given = (await rig.openai.files.content(batch.input_file_id)).text.splitlines()
    output = (await rig.openai.files.content(batch.output_file_id)).text.splitlines()
    assert [json.loads(line)["custom_id"] for line in given] == ["d0", "d1", "d2"]
    assert list(map(answer_of, output)) == ["re: d0", "re: d1", "re: d2"]


@stored("state-*.db")
async def test_a_tuned_model_is_served_again(rig, backend):
    async def answers():
        return not (await rig.ask("grpc", model="ft:m:kept")).error

    await until(answers)
    ((name, path),) = backend.loras.items()
    assert path == f"/mnt/tuning/{name.removeprefix('laneway-')}/adapter"


@stored("state-*.db")
async def test_responses_are_kept_and_more_can_follow(rig, backend, path):
    new = await rig.openai.responses.create(model="m", input="kept")
    ids = await rig.gateway.jobs.database.read(lambda db: db.scalars(select(responses.c.id)).all())
    assert len(set(ids) - {new.id}) == {"001": 0, "002": 1, "003": 1}.get(path.stem[-3:], 2)
    for name in ids:
        is_second = (await rig.openai.responses.retrieve(name)).previous_response_id
        await rig.openai.responses.create(model="m", input="next", previous_response_id=name)
        *_, body = (seen.body for seen in backend.seen if prompt_of(seen.body) == "next")
        said = [message["content"] for message in body["messages"]]
        assert said == ["kept", "re: kept", *(["more", "re: more"] if is_second else []), "next"]


@stored("conversations-003.db")
async def test_copied_conversations_are_linked_and_whole(path, serve, backend, state):
    """It has a fork, a deleted first turn, empty inputs and an `item_reference`."""
    with closing(sqlite3.connect(f"file:{path}?immutable=1", uri=True)) as db:
        copies = db.execute("SELECT id, response, history, output FROM responses").fetchall()
    if "://" in state:
        load_unmigrated(path, state)
    else:
        Path(state).mkdir()
        shutil.copy(path, Path(state, "laneway.db"))
    rig = await serve({"name": "new", "url": backend.url}, state=state)
    links = select(func.count(), func.count(responses.c.previous_id))
    assert await rig.gateway.jobs.database.read(lambda db: db.execute(links).one()) == (10, 6)
    for name, response, history, output in copies:
        async with rig.session.get(f"{rig.url}/v1/responses/{name}") as reply:
            assert await reply.json() == json.loads(response)
        await ask(rig, "responses", json.loads(history) + json.loads(output) + HI)
        await ask(rig, "responses", HI, previous_response_id=name)
        sent_whole, followed = (seen.body["messages"] for seen in backend.seen[-2:])
        assert followed == sent_whole


@stored("state-00[2-9].db")
async def test_spending_still_counts(rig, backend):
    await rig.reload({"name": "old", "url": backend.url, "limits": {"tokens_per_day": 100}})
    assert await rig.metric("backend_budget_left_ratio", backend="old") == 0


@stored("state-00[3-9].db")
async def test_keys_drains_and_usage_are_kept(copied, serve, backend, monkeypatch):
    monkeypatch.setenv("admin", "admin")
    entries = [{"name": name, "url": backend.url} for name in ("spare", "other")]
    rig = await serve(*entries, admin=ADMIN, tenants=[{"name": "t"}])
    await until(lambda: rig.gateway.fleet.backends["spare"].state == "draining")
    assert (await rig.ask("http", key="lw-kept")).backend == "other"
    (row,) = await Commands(rig.address).json("usage", "--since", "2060-01", "--until", "2069-06")
    assert (row["tenant"], row["requests"], row["prompt_tokens"]) == ("t", 1, 7)


@stored("state-00[3-9].db")
async def test_a_state_that_was_rolled_back_is_upgraded_again(path, tmp_path):
    shutil.copy(path, tmp_path / "laneway.db")
    with closing(sqlite3.connect(tmp_path / "laneway.db", isolation_level=None)) as db:
        db.execute("UPDATE alembic_version SET version_num = '001'")
    database = Database(str(tmp_path))
    keys = await database.read(lambda db: db.exec_driver_sql("SELECT tenant FROM api_keys").all())
    await database.close()
    assert keys == [("t",)]


@stored("request-log-*.jsonl")
def test_a_request_log_is_still_a_trace(path):
    arrivals = [(a.latency_class, a.prompt_tokens, a.reply_tokens) for a in read_trace(path)]
    assert arrivals == [("interactive", 7, 3), ("standard", 7, 3)]


@stored("bulletin-*.json")
def test_an_older_replica_is_still_understood(path):
    """Replicas send the same values as MessagePack."""
    update = msgspec.json.decode(path.read_bytes(), type=ReplicaUpdate)
    share, budget = update.shares["a"], update.budgets["tenant:t"]
    assert (share.sequences, share.streams, len(share.prompts)) == (2, 2, 1)
    assert (budget.buckets[0].size, budget.caps[0].window_s) == (600, 86_400)
    assert (update.wants[0].ttft_s, update.wants[0].backends) == (0.5, ("a",))
