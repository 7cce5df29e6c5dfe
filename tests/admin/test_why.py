import asyncio

import pytest

from tests.support.backend import HANG, failure, words
from tests.support.rig import until

SECRET = [{"role": "user", "content": "my secret"}]


async def send(rig, request_id, key="a", **fields):
    headers = {"x-request-id": request_id, "x-api-key": key}
    async with rig.post(headers=headers, stream=True, **fields) as reply:
        await reply.read()


async def report(rig, request_id):
    (found,) = await rig.run.json("why", request_id)
    return found


async def test_a_late_request_shows_what_was_predicted_and_why_others_lost(company, fake):
    slow, other = await fake(), await fake()
    slow.default = [0.3, *words("a")]
    rig = await company(
        {"name": "slow", "url": slow.url, "hardware": "tpu"},
        {"name": "dear", "url": other.url, "hardware": "tpu", "price": {"input_per_mtok": 9}},
        {"name": "spill", "url": other.url},
        {"name": "plain", "url": other.url, "hardware": "tpu", "lacks": ["top_k", "a_secret_name"]},
        classes={"interactive": {"ttft": "250ms"}},
    )
    await send(rig, "r1", messages=SECRET, top_k=5, a_secret_name=1)
    found = await report(rig, "r1")
    (attempt,) = found["attempts"]
    times = attempt["predicted_ttft"], found["ttft_target"], attempt["ttft"]
    predicted_s, target_s, ttft_s = (float(each.removesuffix("s")) for each in times)
    assert predicted_s < target_s < ttft_s
    reasons = {each["backend"]: each["reason"] for each in found["other_backends"]}
    assert reasons["dear"] == "It charges more per token."
    assert reasons["plain"] == "It does not support 'top_k'."
    assert "only when the preferred backends cannot" in reasons["spill"]
    printed = await rig.run("why", "r1")
    assert all(part in printed for part in ("Late. The first token took", "slow took", "streamed"))
    assert "secret" not in printed


async def test_a_failover_shows_each_attempt(company, fake):
    first, second = await fake(), await fake()
    first.default = failure(500, "my secret")
    rig = await company(
        {"name": "x", "url": first.url, "hardware": "tpu"}, {"name": "y", "url": second.url}
    )
    await send(rig, "r1")
    attempts = [
        (each["backend"], each["outcome"]) for each in (await report(rig, "r1"))["attempts"]
    ]
    assert attempts == [
        ("x", "failed: it answered with status 500"),
        ("y", "finished"),
    ]
    _, failed, finished = (await rig.run("why", "r1")).split("\n\nAttempt ")
    assert failed.startswith("1, on x")
    assert "status 500" in failed
    assert "None came" in failed
    assert finished.startswith("2, on y")
    assert "Finished." in finished


async def test_a_waiting_request_shows_what_it_waits_for(company, backend):
    rig = await company({"name": "gpu", "url": backend.url})
    rig.gateway.scheduler.set_health("gpu", "", slots=1)
    backend.default = [HANG]
    calls = [asyncio.create_task(send(rig, name, latency_class="batch")) for name in ("r1", "r2")]
    await rig.until_metric("queued_requests", 1)

    async def has_a_reason():
        return (await report(rig, "r2")).get("queue_reason")

    await until(has_a_reason)
    found = await report(rig, "r2")
    assert found["outcome"] == "open"
    assert found["queue_reason"] == "backend gpu is running as many requests as it can"
    for call in calls:
        call.cancel()


@pytest.mark.parametrize(
    ("fields", "summary"),
    [
        ({"key": "wrong"}, "the API key is not valid"),
        ({"model": "my secret"}, "model not found; the field at fault is `model`"),
        ({"key": "b"}, "the request and a 4,096-token reply"),
    ],
)
async def test_a_refusal_shows_its_cause_and_none_of_its_text(company, fields, summary):
    tenants = [
        {"name": "a", "api_key_env": "a"},
        {"name": "b", "api_key_env": "b", "limits": {"tokens_per_minute": 1}},
    ]
    rig = await company(tenants=tenants)
    await send(rig, "r1", **fields)
    assert (await report(rig, "r1"))["summary"].startswith(summary)


async def test_a_flood_pushes_out_only_its_own_kind(company, monkeypatch):
    monkeypatch.setattr("laneway.admin.recent.MAX_KEPT", 10)
    rig = await company()
    await send(rig, "rare", key="b")
    for n in range(30):
        await send(rig, f"r{n}")
    assert (await report(rig, "rare"))["tenant"] == "b"
    assert "no request 'r0'" in await rig.run("why", "r0", status=1)
    async with rig.session.get(f"{rig.admin}/page/status.json") as reply:
        assert "rare" in [each["request_id"] for each in (await reply.json())["requests"]]


@pytest.mark.services
async def test_any_replica_answers_for_the_others(company, store):
    here, there = [await company(coordination=store.url) for _ in range(2)]
    await until(lambda: here.gateway._link.member.peers)
    await send(there, "r1")
    assert (await report(here, "r1"))["outcome"] == "on_target"
    assert "did not answer" not in await here.run("why", "r2", status=1)
