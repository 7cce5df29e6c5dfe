import base64

import pytest

from tests.support.audio import wav
from tests.support.jobs import batch_line, submit
from tests.support.rig import until


@pytest.fixture
def pools(monkeypatch):
    """Two pools that are scaled to zero, so no line is ever answered."""

    async def look_up(_):
        return set()

    monkeypatch.setattr("laneway.fleet.dns.resolve", look_up)
    pool = {"url": "127.0.0.1:1", "pool": {"finish_jobs_in": "4m"}}
    return pool | {"name": "a", "models": "m"}, pool | {"name": "b", "models": "n"}


def job_of(count, *prompt, first=0, **fields):
    return "".join(batch_line(str(first + n), *prompt, **fields) for n in range(count))


async def backlogs_of(rig, tmp_path, text):
    await submit(rig.grpc, tmp_path, text)
    await until(lambda: list(rig.gateway.jobs.worker.backlogs), 30)
    return list(rig.gateway.jobs.worker.backlogs)


async def test_one_short_prompt_does_not_shrink_a_job(serve, pools, tmp_path):
    text = job_of(50, "word " * 800) + batch_line("last", "hi")
    [backlog] = await backlogs_of(await serve(*pools), tmp_path, text)
    assert (backlog.lines, backlog.prompt_tokens) == (51, pytest.approx(1000, rel=0.05))


async def test_a_job_is_shared_among_its_models(serve, pools, tmp_path):
    text = job_of(30, model="m") + job_of(10, first=30, model="n") + "{\n"
    backlogs = await backlogs_of(await serve(*pools), tmp_path, text)
    assert {each.model: round(each.lines) for each in backlogs} == {"m": 30, "n": 10}


async def test_a_long_job_is_sampled_from_end_to_end(serve, pools, tmp_path, state):
    rig = await serve(*pools, state=state)
    text = job_of(1500, model="m") + job_of(1500, first=1500, model="n")
    backlogs = await backlogs_of(rig, tmp_path, text)
    assert {each.model for each in backlogs} == {"m", "n"}
    assert sum(each.lines for each in backlogs) == 3000


async def test_a_rule_restricts_only_the_lines_that_it_matches(serve, pools, tmp_path):
    rule = {"when": {"metadata": {"region": "eu"}}, "require": "eu"}
    rig = await serve(pools[0], pools[0] | {"name": "eu", "labels": "eu"}, rules=[rule])
    text = batch_line("eu", metadata={"region": "eu"}) + job_of(31)
    backlogs = await backlogs_of(rig, tmp_path, text)
    assert {"eu" in each.require: each.lines for each in backlogs} == {True: 1, False: 31}


async def test_a_waiting_job_follows_its_alias(serve, pools, tmp_path, monkeypatch):
    monkeypatch.setattr("laneway.jobs.backlog.RESAMPLE_EVERY_S", 0)
    rig = await serve(*pools, models={"v": "m"})
    [backlog] = await backlogs_of(rig, tmp_path, job_of(3, model="v"))
    assert backlog.model == "m"
    await rig.reload(*pools, models={"v": "n"})
    await until(lambda: [each.model for each in rig.gateway.jobs.worker.backlogs] == ["n"], 30)


async def test_a_recording_counts_by_its_length(serve, pools, tmp_path):
    fields = {"messages": None, "file": base64.b64encode(wav(30)).decode()}
    text = batch_line("a", url="/v1/audio/transcriptions", **fields)
    [backlog] = await backlogs_of(await serve(*pools), tmp_path, text)
    assert backlog.prompt_tokens == 1500


async def test_a_job_still_counts_if_no_drawn_line_is_left(serve, pools, tmp_path, monkeypatch):
    monkeypatch.setattr("laneway.jobs.backlog.DRAWN_LINES", 0)
    [backlog] = await backlogs_of(await serve(*pools), tmp_path, job_of(3))
    assert (backlog.model, backlog.lines) == ("m", 3)


async def test_a_finished_short_line_does_not_shrink_a_job(serve, backend, pools, tmp_path):
    rig = await serve({"name": "live", "url": backend.url}, pools[1])
    await submit(rig.grpc, tmp_path, batch_line("short", "hi") + job_of(3, "w " * 2000, model="n"))
    worker = rig.gateway.jobs.worker
    await until(lambda: list(worker.backlogs) and worker.active[0].succeeded, 30)
    assert {each.model: each.prompt_tokens for each in worker.backlogs}["n"] > 1000


async def test_lines_for_a_forbidden_model_count_for_nothing(serve, pools, tmp_path, monkeypatch):
    monkeypatch.setenv("LANEWAY_API_KEY", "k")
    tenant = {"name": "t", "api_key_env": "LANEWAY_API_KEY", "models": "m"}
    rig = await serve(*pools, tenants=[tenant])
    text = batch_line("allowed") + job_of(30, model="n")
    await submit(rig.grpc, tmp_path, text, requests_per_second=0.5)
    await until(lambda: list(rig.gateway.jobs.worker.backlogs), 30)
    assert [(each.model, each.max_per_s) for each in rig.gateway.jobs.worker.backlogs] == [
        ("m", 0.5)
    ]
