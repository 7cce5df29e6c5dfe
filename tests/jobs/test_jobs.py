"""Jobs through the gRPC server, on each kind of store."""

import asyncio
import json
import time
from collections import Counter
from datetime import timedelta
from types import SimpleNamespace

import aiohttp
import grpc
import pytest

from laneway.client import AsyncClient, LanewayError
from laneway.core.errors import Unavailable
from laneway.jobs import worker
from laneway.jobs.ingest import ingest
from laneway.jobs.store import jobs as store
from laneway.v1.jobs_pb2 import CreateJobRequest, JobSpec
from laneway.v1.jobs_pb2_grpc import JobServiceStub
from tests.support.backend import HANG, Answer, failure
from tests.support.jobs import (
    answer_of,
    batch_line,
    echo,
    ended,
    numbered,
    prompt_of,
    results_of,
    state_of,
    submit,
)
from tests.support.rig import until
from tests.support.spying import until_called


def hanging_after(count):
    return lambda body: echo(body) if int(prompt_of(body)[1:]) < count else [HANG]


def one_slot(rig):
    rig.gateway.scheduler.set_health("only", "", slots=1)


async def test_every_line_is_answered_once_in_order_as_batch_work(rig, backend, tmp_path):
    job = await submit(rig.grpc, tmp_path, numbered(400))  # Large enough for a process of its own.
    results = await results_of(rig.grpc, job)
    assert [answer_of(result.output_json) for result in results] == [
        f"re: p{n}" for n in range(400)
    ]
    assert [(r.custom_id, r.line) for r in results] == [(f"p{n}", n + 1) for n in range(400)]
    assert {(r.backend, json.loads(r.output_json)["backend"]) for r in results} == {
        ("only", "only")
    }
    job = await ended(rig.grpc, job)
    assert (state_of(job), job.batch.succeeded, len(backend.seen)) == ("completed", 400, 400)
    assert (job.batch.usage.prompt_tokens, job.batch.cost_dollars) == (2800, pytest.approx(2.8))
    assert await rig.metric("requests_total", class_="batch", outcome="on_target") == 400


async def test_results_can_be_resumed_in_either_order(rig, tmp_path):
    job = await ended(rig.grpc, await submit(rig.grpc, tmp_path, numbered(9)))
    for order in ({}, {"as_completed": True}):
        whole = await results_of(rig.grpc, job, **order)
        assert await results_of(rig.grpc, job, skip=4, **order) == whole[4:]
        assert len({result.custom_id for result in whole}) == 9


async def test_chat_completion_and_embedding_lines_run_together(rig, backend, tmp_path):
    vectors = {"data": [{"index": 0, "embedding": [0.5]}], "usage": {"prompt_tokens": 1}}
    backend.default = lambda body: (
        Answer([json.dumps(vectors).encode()], headers={}) if "input" in body else echo(body)
    )
    text = batch_line("chat") + '{"body": {"prompt": "a"}}\n{"model": "m", "input": "b"}\n'
    results = await results_of(rig.grpc, await submit(rig.grpc, tmp_path, text))
    bodies = [json.loads(result.output_json)["response"]["body"] for result in results]
    assert [body["object"] for body in bodies] == ["chat.completion", "text_completion", "list"]
    assert (bodies[1]["choices"][0]["text"], bodies[2]["data"][0]["embedding"]) == ("re: a", [0.5])


async def test_a_bad_line_fails_alone_with_its_line_and_cause(rig, backend, tmp_path):
    backend.default = lambda b: failure(400, "too long") if prompt_of(b) == "long" else echo(b)
    text = batch_line("a") + "{oops\n" + batch_line("b", model="x") + batch_line("long")
    job = await submit(rig.grpc, tmp_path, text)
    errors = [json.loads(result.output_json)["error"] for result in await results_of(rig.grpc, job)]
    assert errors[0] is None
    for line, cause in ((2, "not valid JSON"), (3, "unknown model"), (4, "too long")):
        assert errors[line - 1]["message"].startswith(f"line {line}: ")
        assert cause in errors[line - 1]["message"]
    job = await ended(rig.grpc, job)
    assert (state_of(job), job.batch.succeeded, job.batch.failed) == ("completed", 1, 3)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (numbered(3) + batch_line("p1"), "line 4: the id 'p1' is already used on line 2"),
        ("\n\n", "the file has no requests"),
        ("{a\n{b\n", "no other line can be run"),
    ],
)
async def test_a_file_that_is_wrong_as_a_whole_runs_nothing(rig, backend, tmp_path, text, cause):
    job = await ended(rig.grpc, await submit(rig.grpc, tmp_path, text))
    assert (state_of(job), backend.seen, job.batch.succeeded) == ("failed", [], 0)
    assert cause in job.error.message


@pytest.mark.parametrize("end", ["cancelled", "expired"])
async def test_a_job_that_is_stopped_keeps_its_results(rig, backend, tmp_path, end):
    backend.default = hanging_after(3)
    window = timedelta(seconds=2) if end == "expired" else None
    job = await submit(rig.grpc, tmp_path, numbered(200), window=window)
    if end == "cancelled":
        async for seen in rig.grpc.watch_job(job.id):
            if seen.batch.succeeded == 3:
                await rig.grpc.cancel_job(job.id)
    results = await results_of(rig.grpc, job)
    codes = [(json.loads(result.output_json)["error"] or {}).get("code") for result in results]
    assert codes == [None] * 3 + [f"batch_{end}"] * 197
    assert state_of(await rig.grpc.cancel_job(job.id)) == end
    await rig.until_idle()
    await until(lambda: backend.open_replies == 0)


async def test_a_job_waits_for_its_backend_to_come_back(quick_probes, rig, backend, tmp_path):
    backend.stop()
    job = await submit(rig.grpc, tmp_path, numbered(20))
    await rig.until_metric("queued_requests", 20)
    await backend.start(backend.port)
    assert (await ended(rig.grpc, job)).batch.succeeded == 20


async def test_jobs_share_a_backend_evenly(rig, backend, tmp_path):
    one_slot(rig)
    backend.answer([go_on := asyncio.Event(), *echo({"prompt": ""})])
    jobs = [await submit(rig.grpc, tmp_path, numbered(400, prefix)) for prefix in "ab"]

    async def both_wait():
        return await rig.metric("queued_requests") > 110

    await until(both_wait)
    go_on.set()
    for job in jobs:
        await ended(rig.grpc, job)
    turns = Counter(prompt_of(seen.body)[0] for seen in backend.seen[:500])
    assert abs(turns["a"] - turns["b"]) < 70


async def test_a_job_whose_window_is_at_risk_moves_up(rig, backend, tmp_path):
    one_slot(rig)
    backend.default = lambda body: [0.02, *echo(body)]
    await submit(rig.grpc, tmp_path, numbered(3000, "a"))
    hurried = await submit(rig.grpc, tmp_path, numbered(3000, "b"), window=timedelta(seconds=30))

    runs = rig.gateway.jobs.worker._runs.values()

    def waiting(at_risk):
        return sum(run._waiting.size_bytes for run in runs if run.at_risk == at_risk)

    await until(lambda: waiting(True) > 6 * waiting(False) > 0, 20)
    assert [run.job.id for run in runs if run.at_risk] == [hurried.id]


async def test_a_rate_cap_holds_in_every_second(rig, backend, tmp_path):
    starts = []
    backend.default = lambda body: starts.append(time.monotonic()) or echo(body)
    await ended(rig.grpc, await submit(rig.grpc, tmp_path, numbered(11), requests_per_second=5))
    assert starts[10] - starts[0] > 1.5


async def test_losing_a_paced_job_while_leaving_crashes_nothing(rig, tmp_path, monkeypatch):
    monkeypatch.setattr("laneway.jobs.worker.BUSY_POLL_S", 0.01)
    job = await submit(rig.grpc, tmp_path, numbered(50), requests_per_second=1)
    await rig.until_metric("job_lines_total", 1)
    jobs = rig.gateway.jobs
    jobs.worker.leave()
    await jobs.database.write(
        store.change, await jobs.of(jobs.dispatcher.permits.hold_for("")).job(job.id), owner=1
    )
    await until(lambda: not jobs.worker._runs)
    await until_called(jobs.worker, "_poll", 2)
    assert not (await rig.ask("http")).error


async def test_an_idempotency_key_finds_the_first_job(rig, backend, tmp_path):
    first = await submit(rig.grpc, tmp_path, numbered(2), key="k")
    again = await submit(rig.grpc, tmp_path, numbered(30_000), key="k")
    assert [job.id async for job in rig.grpc.list_jobs()] == [first.id] == [again.id]


async def test_an_upload_that_is_cut_short_makes_no_job(rig):
    text = numbered(2).encode()
    first = CreateJobRequest(spec=JobSpec(file_bytes=len(text) + 1), data=text)
    async with grpc.aio.insecure_channel(rig.address) as channel:
        with pytest.raises(grpc.RpcError, match="bytes came"):
            await JobServiceStub(channel).CreateJob([first])
    assert [job async for job in rig.grpc.list_jobs()] == []


@pytest.mark.parametrize(
    ("options", "field"),
    [
        ({"model": "x"}, "model"),
        ({"endpoint": "/v1/moderations"}, "endpoint"),
        ({"requests_per_second": float("nan")}, "requests_per_second"),
        ({"window": timedelta(days=31)}, "completion_window"),
        ({"key": "a\0"}, "idempotency_key"),
    ],
)
async def test_a_bad_option_is_refused_by_name(rig, tmp_path, options, field):
    with pytest.raises(LanewayError) as refusal:
        await submit(rig.grpc, tmp_path, numbered(1), **options)
    assert refusal.value.field == field


@pytest.fixture
async def tenants(serve, backend, state, monkeypatch):
    backend.default = echo
    for name in "AB":
        monkeypatch.setenv(name, name)
    listed = [
        {"name": "a", "api_key_env": "A", "storage": "20KB"},
        {"name": "b", "api_key_env": "B"},
    ]
    rig = await serve(
        {"name": "only", "url": backend.url}, state=state, tenants=listed, jobs={"max_active": 1}
    )
    async with (
        AsyncClient(rig.address, api_key="A") as a,
        AsyncClient(rig.address, api_key="B") as b,
    ):
        yield rig, a, b


async def test_a_tenant_sees_nothing_of_anothers_job(tenants, tmp_path):
    rig, a, b = tenants
    job = await ended(a, await submit(a, tmp_path, numbered(1), key="k"))
    for client, reason in ((b, "NOT_FOUND"), (rig.grpc, "INVALID_API_KEY")):
        calls = [call(job.id) for call in (client.get_job, client.cancel_job, client.delete_job)]
        calls += ended(client, job), results_of(client, job)
        errors = await asyncio.gather(*calls, return_exceptions=True)
        assert {error.reason for error in errors} == {reason}
    assert [each async for each in b.list_jobs()] == []
    assert (await submit(b, tmp_path, numbered(1), key="k")).id != job.id


async def test_a_quota_refuses_more_until_room_is_made(tenants, backend, tmp_path):
    _, a, b = tenants
    job = await ended(a, await submit(a, tmp_path, numbered(30)))
    with pytest.raises(LanewayError, match="storage quota"):
        await submit(a, tmp_path, numbered(30))
    await a.delete_job(job.id)
    backend.default = [HANG]
    job = await submit(a, tmp_path, numbered(30))
    with pytest.raises(LanewayError, match="cancel it first"):
        await a.delete_job(job.id)
    await submit(b, tmp_path, numbered(1))
    with pytest.raises(LanewayError, match="at most 1 jobs"):
        await submit(b, tmp_path, numbered(1))


async def test_a_gateway_with_no_use_for_storage_makes_none(serve, backend, tmp_path):
    await (await serve({"name": "only", "url": backend.url})).ask("grpc")
    assert not (tmp_path / "state").exists()


@pytest.mark.parametrize("away", ["/proc/none/state", "postgresql://me:secret@127.0.0.1:1/none"])
async def test_chat_goes_on_while_storage_is_away(serve, backend, tmp_path, away):
    rig = await serve({"name": "only", "url": backend.url}, state=away)
    with pytest.raises(LanewayError, match="storage failed") as refusal:
        await submit(rig.grpc, tmp_path, numbered(1))
    assert "secret" not in str(refusal.value)
    assert (await rig.ask("grpc")).text == "one two three"


async def test_files_whose_reader_keeps_dying_hold_up_no_other(rig, tmp_path, monkeypatch):
    async def dying(database, job, number):
        if job.file_name == "bad.jsonl":
            raise Unavailable("the reader of its file ended with status -9")
        await ingest(database, job, number)

    monkeypatch.setattr(worker, "ingest", dying)
    for _ in range(worker.READERS):
        await submit(rig.grpc, tmp_path, numbered(1), "bad.jsonl")
    job = await submit(rig.grpc, tmp_path, numbered(1))
    assert state_of(await asyncio.wait_for(ended(rig.grpc, job), 5)) == "completed"


async def test_one_tenant_cannot_take_every_stream(tenants, backend, tmp_path, monkeypatch):
    monkeypatch.setattr("laneway.jobs.service.MAX_STREAMS", 2)
    (_, a, b), backend.default = tenants, [HANG]
    jobs = [await submit(client, tmp_path, numbered(1)) for client in (a, b)]
    await anext(held := a.watch_job(jobs[0].id))
    with pytest.raises(LanewayError, match="too many streams"):
        await anext(a.watch_job(jobs[0].id))
    assert (await anext(b.watch_job(jobs[1].id))).id == jobs[1].id
    await held.aclose()


async def test_a_file_that_can_never_be_read_fails_in_the_end(rig, tmp_path, monkeypatch):
    monkeypatch.setattr("laneway.jobs.worker.ingest", lambda *_: asyncio.Event().wait())
    monkeypatch.setattr("laneway.jobs.worker._OVERTIME_S", {"validating": -86_400})
    job = await ended(rig.grpc, await submit(rig.grpc, tmp_path, numbered(1)))
    assert (state_of(job), "could not be read in time" in str(job)) == ("failed", True)


async def test_reading_a_failed_jobs_results_gives_its_cause(rig, tmp_path):
    job = await submit(rig.grpc, tmp_path, numbered(1) * 2)
    with pytest.raises(LanewayError, match="has failed: line 2"):
        await results_of(rig.grpc, job)
    assert (await rig.grpc.get_job(job.id)).error.line == 2


async def test_calls_that_race_with_one_key_make_one_job(rig, tmp_path):
    calls = (submit(rig.grpc, tmp_path, numbered(1), f"{n}.jsonl", key="k") for n in range(12))
    assert len({job.id for job in await asyncio.gather(*calls)}) == 1


async def test_an_upload_cannot_fill_the_disk_and_its_space_comes_back(rig, tmp_path, monkeypatch):
    if rig.gateway.config.state.startswith("postgres"):
        pytest.skip("PostgreSQL's disk is not watched")

    def disk_usage(folder):
        used = sum(file.stat().st_size for file in folder.iterdir())
        return SimpleNamespace(free=(40 << 20) - used)

    async def pieces(count):
        for _ in range(count):
            yield b"x" * (1 << 20)

    async def upload(mebibytes):
        form = aiohttp.FormData({"purpose": "batch"})
        form.add_field("file", pieces(mebibytes), filename="a.jsonl")
        async with rig.session.post(f"{rig.url}/v1/files", data=form) as reply:
            return (await reply.json()).get("error", {}).get("code")

    async def has_room_again():
        return await upload(10) is None

    monkeypatch.setattr("laneway.state.disk.shutil.disk_usage", disk_usage)
    assert await upload(60) == "insufficient_quota"
    await until(has_room_again)
