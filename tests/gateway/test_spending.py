"""A cap holds across restarts, and against everything that can be billed."""

import asyncio
import json
import os

import pytest

from tests.support.backend import HANG, delta, ending
from tests.support.process import serving
from tests.support.rig import HI, Result, Rig, until
from tests.support.spending import stored_spending

WORDS = "word " * 8000


@pytest.fixture
def capped(monkeypatch):
    monkeypatch.setenv("KEY", "k")
    return lambda **limits: [{"name": "t", "api_key_env": "KEY", "limits": limits}]


@pytest.mark.parametrize("whose", ["tenant", "backend", "model"])
async def test_a_spent_cap_stays_spent_for_the_next_gateway(serve, backend, state, capped, whose):
    limits = {whose: {"tokens_per_day": 1000}}
    entry = {"name": "only", "url": backend.url, "limits": limits.get("backend", {})}
    entry["models"] = {"m": {"limits": limits.get("model", {})}}
    keys = {"state": state, "tenants": capped(**limits.get("tenant", {}))}
    backend.default = [delta(content="a"), *ending(prompt=600)]
    for expected in (True, True, False):
        rig = await serve(entry, **keys)
        assert (not (await rig.ask("http", key="k", max_tokens=9)).error) == expected
        await rig.stop()


async def test_kill_9_loses_only_the_last_moments(rig, backend, tmp_path):
    entry = {
        "name": "only",
        "adapter": "vllm",
        "url": backend.url,
        "limits": {"tokens_per_day": 1000},
    }
    backend.default = [delta(content="a"), *ending(prompt=999)]
    for error in ("", "overloaded"):
        running = serving(tmp_path, entry, state=str(tmp_path / "kept"))
        process, listen = await asyncio.to_thread(running.__enter__)
        other = Rig.at(listen, rig.session)
        assert (await other.ask("http", max_tokens=9)).error == error
        await until(lambda: stored_spending(tmp_path / "kept") >= 1000)
        process.kill()
        await asyncio.to_thread(running.__exit__, None, None, None)
        await other.close()


async def test_a_gateway_that_cannot_store_it_says_so_and_serves(serve, backend, capped, caplog):
    entry, tenants = {"name": "only", "url": backend.url}, capped(tokens_per_day=1e6)
    rig = await serve(entry, tenants=tenants, state=f"{os.devnull}/state")
    assert not (await rig.ask("http", key="k")).error
    await rig.until_metric("spending_storage_up", 0)
    assert "the state is out of reach" in caplog.text
    assert not (await rig.ask("http", key="k")).error


@pytest.mark.parametrize(
    "fields",
    [
        {"messages": [*HI, {"role": "assistant", "content": "a", "reasoning": WORDS}, *HI]},
        {"messages": [HI[0] | {"name": WORDS}]},
        {"messages": [{"role": "user", "content": [{"type": "refusal", "refusal": WORDS}]}]},
        {"response_format": {"type": "json_schema", "json_schema": {"description": WORDS}}},
        {"chat_template_kwargs": {"note": WORDS}},
        {"path": "/v1/completions", "messages": None, "prompt": [1] * 9000},
        {"path": "/v1/completions", "messages": None, "prompt": "a", "suffix": WORDS},
        {"path": "/v1/completions", "messages": None, "prompt": "a", "best_of": 100},
    ],
    ids=lambda fields: json.dumps(fields)[:70],
)
async def test_all_that_can_be_billed_is_reserved(serve, backend, capped, fields):
    entry = {"name": "only", "adapter": "openai", "url": backend.url}
    rig = await serve(entry, tenants=capped(tokens_per_day=8000))
    async with rig.post(headers={"x-api-key": "k"}, max_tokens=100, **fields) as reply:
        assert "than the tenant's tokens_per_day allows" in (await reply.json())["error"]["message"]


@pytest.mark.parametrize("stream", [True, False])
async def test_replies_with_no_limit_end_together_at_the_cap(serve, backend, capped, stream):
    backend.default = [step for _ in range(300) for step in (delta(content="a") * 100, 0.001)]
    rig = await serve({"name": "only", "url": backend.url}, tenants=capped(tokens_per_day=20_000))
    results = await asyncio.gather(*(rig.ask("http", stream, "k") for _ in range(3)))
    assert [result.error for result in results] == [""] * 3
    assert 19_000 < await rig.metric("tenant_tokens_total") < 22_000


async def test_a_cancelled_call_is_charged_for_chunks_of_many_tokens(serve, backend, capped):
    backend.answer([delta(content=WORDS), HANG])
    rig = await serve({"name": "only", "url": backend.url}, tenants=capped())
    call = asyncio.create_task(rig.ask("http", key="k", result=(result := Result())))
    await until(lambda: result.pieces)
    call.cancel()
    await rig.until_metric("tenant_tokens_total", 10_000, kind="completion")
