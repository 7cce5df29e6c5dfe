"""Migrations, the exactly-once rule and retention, on each kind of store."""

import asyncio
import time

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from sqlalchemy import func, select, text

from laneway.core.errors import Unavailable
from laneway.jobs.ingest import SMALL_FILE_BYTES
from laneway.jobs.job import Line, Result
from laneway.jobs.store import jobs, lines, results, retention
from laneway.state.database import Database
from laneway.state.tables import schema
from laneway.state.versions import schema_version
from tests.support.backend import HANG
from tests.support.jobs import echo, ended, numbered, results_of, submit
from tests.support.rig import until


def counts(db):
    tables = (table for table in schema.tables.values() if table.name != "workers")
    return {table.name: db.scalar(select(func.count()).select_from(table)) for table in tables}


def purge(db, now):
    while retention.purge_some(db, now):
        pass
    return {name for name, count in counts(db).items() if count}


def test_the_migrations_give_the_tables_that_the_code_expects(state):
    with Database(state).transaction(writes=False) as db:
        assert compare_metadata(MigrationContext.configure(db), schema) == []


def test_a_store_of_a_later_version_is_left_alone(state):
    with Database(state).transaction(writes=True) as db:
        db.execute(text("UPDATE alembic_version SET version_num = '999'"))
    with pytest.raises(Unavailable) as failure, Database(state).transaction(False):
        pass
    assert "later version" in failure.value.cause


@pytest.mark.parametrize("version", ["001", "999"])
async def test_a_large_file_is_read_without_migrating_again(version, rig, tmp_path):
    """An operator sets the version back to roll back, and a newer replica sets it forward."""
    database = rig.gateway.jobs.database
    setting = text(f"UPDATE alembic_version SET version_num = '{version}'")
    await database.write(lambda db: db.execute(setting))
    job = await submit(rig.grpc, tmp_path, numbered(2) + "\n" * SMALL_FILE_BYTES)
    assert len(await results_of(rig.grpc, job)) == 2
    assert await database.read(schema_version) == version


async def test_a_line_that_two_workers_answer_gets_one_result(serve, state, backend, tmp_path):
    rig = await serve({"name": "free", "url": backend.url}, state=state)  # It adds no cost.
    backend.default, database = [HANG], rig.gateway.jobs.database
    await submit(rig.grpc, tmp_path, numbered(3))
    await until(lambda: backend.open_replies == 3)
    (job,) = await database.read(jobs.active)
    for name, numbers in (("first", [1, 1, 2]), ("second", [2, 3]), ("third", [3])):
        answers = [results.Answer(Result(n, n, "", True, name, b"{}")) for n in numbers]
        await database.write(results.save, job.key, answers, 0.5, time.time())
    stored = await database.read(results.page, job.key, 0, False)
    assert [result.backend for result in stored] == ["first", "first", "second"]
    progress = (await rig.grpc.get_job(job.id)).batch
    assert (progress.succeeded, progress.cost_dollars) == (3, 1.5)  # Each worker's attempts count.


async def test_lines_are_freed_only_once_their_worker_is_dead(rig, backend, tmp_path):
    backend.default, database = [HANG], rig.gateway.jobs.database
    await submit(rig.grpc, tmp_path, numbered(3))
    await until(lambda: backend.open_replies == 3)
    (job,) = await database.read(jobs.active)

    def take_over(db, now):
        lines.free(db, job.key, 7, now)
        return len(lines.claim(db, job.key, 7))

    assert await database.write(take_over, time.time()) == 0
    assert await database.write(take_over, time.time() + 2 * lines.LEASE_S) == 3


async def test_everything_goes_when_its_retention_is_over(rig, tmp_path):
    await rig.openai.files.create(file=("a.txt", b"a"), purpose="batch")
    for content in (numbered(5), numbered(2) * 2):
        await ended(rig.grpc, await submit(rig.grpc, tmp_path, content))
    database, day = rig.gateway.jobs.database, 86_400
    assert await database.write(purge, time.time() + day) == {"files", "chunks", "jobs", "results"}
    assert await database.write(purge, time.time() + 31 * day) == set()


async def test_a_paced_job_gets_back_the_lines_of_a_live_worker_that_lost_it(
    rig, backend, tmp_path
):
    database, go_on = rig.gateway.jobs.database, asyncio.Event()
    backend.default = lambda body: [go_on, *echo(body)]
    job = await submit(rig.grpc, tmp_path, numbered(3), requests_per_second=100)
    await until(lambda: backend.open_replies == 3)

    def strand(db):
        (running,) = jobs.active(db)
        lines.renew(db, 7, time.time() + 600)
        lines.add(db, running.key, [Line(4, 4, "held", b"", "", b"", "no good")])
        db.execute(text("UPDATE lines SET owner = 7 WHERE number = 4"))
        jobs.change(db, running, total=4)

    await database.write(strand)
    go_on.set()
    assert (await asyncio.wait_for(ended(rig.grpc, job), 5)).batch.failed == 1


@pytest.mark.services
async def test_postgresql_knows_the_size_of_a_new_job(serve, backend, postgres, tmp_path):
    backend.default = [HANG]
    rig = await serve({"name": "only", "url": backend.url}, state=postgres.new_database())
    await submit(rig.grpc, tmp_path, "a\n" * 10_000, "in.txt", requests_per_second=1)
    await until(lambda: backend.open_replies, 30)
    explain = text("EXPLAIN (FORMAT JSON) SELECT * FROM lines WHERE job_key = 1")
    (plan,) = await rig.gateway.jobs.database.read(lambda db: db.scalar(explain))
    assert plan["Plan"]["Plan Rows"] > 9000
