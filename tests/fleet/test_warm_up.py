"""An engine has listed its models, but has not yet answered its first request."""

import asyncio

import pytest

from tests.support.backend import words
from tests.support.jobs import answer_of, echo, numbered, results_of, submit
from tests.support.rig import until


@pytest.fixture
def warm(backend, quick_probes):
    """The engine is down at first. Once it is healthy, its warm-up lasts until this is set."""
    backend.healthy, backend.canary = False, [event := asyncio.Event(), *words("a")]
    return event


async def begin_warm_up(rig, backend):
    backend.healthy = True
    await until(lambda: "warming up" in rig.gateway.fleet.backends["own"].down_reason)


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
    hosted = {"adapter": "openai", "labels": "hosted", "models": ["m"]}
    rig = await serve(
        {"name": "own", "url": backend.url}, {"name": "api", "url": provider.url} | hosted
    )
    await begin_warm_up(rig, backend)
    result = await rig.ask("http", service_tier="flex")
    assert (result.error, provider.seen) == ("unavailable", [])
