"""An engine has listed its models, but has not yet answered its first request."""

import asyncio
import json

import pytest

from tests.support.backend import HANG, words
from tests.support.jobs import answer_of, batch_line, echo, numbered, results_of, submit
from tests.support.process import run
from tests.support.rig import until

HOSTED = {"adapter": "openai", "labels": "hosted"}


@pytest.fixture
def warm(backend, quick_probes):
    """The engine is down at first. Once it is healthy, its warm-up lasts until this is set."""
    backend.healthy, backend.canary = False, [event := asyncio.Event(), *words("a")]
    return event


async def begin_warm_up(rig, backend):
    backend.healthy = True
    await until(lambda: any("warming up" in each.down_reason for each in rig.gateway.fleet))


async def test_a_call_is_told_to_retry_and_a_job_waits(serve, backend, warm, tmp_path):
    backend.default = echo
    rig = await serve({"name": "own", "url": backend.url})
    job = await submit(rig.grpc, tmp_path, numbered(3))
    await begin_warm_up(rig, backend)
    assert (await rig.ask("http")).error == "unavailable"
    warm.set()
    answers = [answer_of(result.output_json) for result in await results_of(rig.grpc, job)]
    assert answers == ["re: p0", "re: p1", "re: p2"]


async def test_bulk_work_does_not_leave_for_a_provider(serve, backend, fake, warm):
    provider = await fake()
    api = {"name": "api", "url": provider.url, "models": ["m"]} | HOSTED
    rig = await serve({"name": "own", "url": backend.url}, api)
    await begin_warm_up(rig, backend)
    result = await rig.ask("http", service_tier="flex")
    assert (result.error, provider.seen) == ("unavailable", [])


async def test_a_job_that_names_no_model_waits_for_the_only_one(serve, backend, warm, tmp_path):
    backend.default = echo
    rig = await serve({"name": "own", "url": backend.url})
    await begin_warm_up(rig, backend)
    job = await submit(rig.grpc, tmp_path, batch_line("a", model=None))
    warm.set()
    (result,) = await results_of(rig.grpc, job)
    assert answer_of(result.output_json) == "re: a"
    assert json.loads(result.output_json)["response"]["body"]["model"] == "m"


async def test_a_providers_model_is_not_taken_for_the_only_one(
    serve, backend, fake, warm, tmp_path
):
    provider = await fake("gpt")
    api = {"name": "api", "url": provider.url, "models": ["gpt"]} | HOSTED
    rig = await serve({"name": "own", "url": backend.url}, api)
    await begin_warm_up(rig, backend)
    job = await submit(rig.grpc, tmp_path, batch_line("a", model=None) + batch_line("b"))
    warm.set()
    unnamed, named = [json.loads(each.output_json) for each in await results_of(rig.grpc, job)]
    assert "model is required" in unnamed["error"]["message"]
    assert (named["error"], provider.seen) == (None, [])


@pytest.mark.parametrize(("listed", "aliases"), [(None, {}), (["alias", "m"], {"alias": "gpt"})])
async def test_a_command_does_not_take_a_providers_model_for_the_only_one(
    serve, backend, fake, warm, monkeypatch, listed, aliases
):
    monkeypatch.setenv("LANEWAY_API_KEY", "k")
    provider = await fake("gpt")
    api = {"name": "api", "url": provider.url, "models": ["gpt"], "hardware": "lpu"} | HOSTED
    tenant = {"name": "t", "api_key_env": "LANEWAY_API_KEY", "models": listed}
    rig = await serve({"name": "own", "url": backend.url}, api, models=aliases, tenants=[tenant])
    await begin_warm_up(rig, backend)
    result = await asyncio.to_thread(run, "chat", "--address", rig.address, "hi")
    assert "an engine has not listed its models yet" in result.stderr
    assert provider.seen == []


@pytest.mark.parametrize(("listed", "aliases"), [("m", {}), ("alias", {"alias": "m"})])
async def test_a_command_takes_an_owned_model_while_another_engine_is_down(
    serve, backend, fake, warm, monkeypatch, listed, aliases
):
    monkeypatch.setenv("LANEWAY_API_KEY", "k")
    entries = {"name": "own", "url": backend.url}, {"name": "other", "url": (await fake()).url}
    tenant = {"name": "t", "api_key_env": "LANEWAY_API_KEY", "models": [listed, "absent"]}
    rig = await serve(*entries, models=aliases, tenants=[tenant])
    result = await asyncio.to_thread(run, "chat", "--address", rig.address, "hi")
    assert result.stdout == "one two three\n", result.stderr


async def test_an_engine_that_is_down_does_not_hide_the_only_model(
    serve, backend, fake, warm, tmp_path
):
    (other := await fake()).default = echo
    rig = await serve({"name": "own", "url": backend.url}, {"name": "other", "url": other.url})
    job = await submit(rig.grpc, tmp_path, batch_line("a", model=None))
    assert [answer_of(each.output_json) for each in await results_of(rig.grpc, job)] == ["re: a"]


@pytest.mark.parametrize(("method", "path"), [("GET", "/v1/models/m"), ("POST", "/tokenize")])
async def test_other_routes_are_told_to_retry(serve, backend, warm, method, path):
    rig = await serve({"name": "own", "url": backend.url})
    await begin_warm_up(rig, backend)
    async with rig.session.request(method, rig.url + path, json={"prompt": "a"}) as reply:
        assert reply.status == 503


@pytest.mark.parametrize("model", ["m", None])
async def test_a_waiting_job_keeps_its_pool(serve, backend, warm, tmp_path, monkeypatch, model):
    async def look_up(_):
        return {"127.0.0.1"}

    monkeypatch.setattr("laneway.fleet.dns.resolve", look_up)
    backend.default = [HANG]
    rig = await serve({"name": "own", "url": backend.url, "pool": True})
    await submit(rig.grpc, tmp_path, batch_line("a", model=model))
    await until(lambda: list(rig.gateway.jobs.worker.backlogs))
    await begin_warm_up(rig, backend)
    assert await rig.metric("backends_wanted") == 1
