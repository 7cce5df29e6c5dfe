"""Sessions, from the names that callers give them to what operators see."""

import json

import pytest

from laneway.client import GenerateRequest
from laneway.core.session_headers import SESSION_HEADERS
from laneway.tools.simulation.traces import read_trace
from tests.support.backend import Answer, delta, ending
from tests.support.rig import HI, until

LONG = [{"role": "user", "content": " ".join(map(str, range(6000)))}]


@pytest.fixture
def send(protocol):
    async def send(rig, headers):
        if protocol == "http":
            async with rig.post(headers=headers) as reply:
                assert reply.status == 200
        else:
            request = GenerateRequest(model="m", messages=HI)
            await rig.grpc._inference.GenerateUnary(request, metadata=[*headers.items()])
        return len(rig.gateway.fleet.scheduler.sessions)

    return send


async def test_each_agents_headers_name_a_session_and_a_subagent_has_its_own(serve, backend, send):
    rig = await serve({"name": "a", "url": backend.url})
    assert await send(rig, {}) == 0
    for count, (name, *_) in enumerate(SESSION_HEADERS, start=1):
        assert [await send(rig, {name: f"s{count}"}) for _ in range(2)] == [count, count]
    subagent = {"x-claude-code-session-id": "s2", "x-claude-code-agent-id": "helper"}
    assert await send(rig, subagent) == len(SESSION_HEADERS) + 1


async def test_a_session_belongs_to_its_tenant(serve, backend, monkeypatch, protocol):
    for name in "AB":
        monkeypatch.setenv(name, f"key-{name}")
    tenants = [{"name": name, "api_key_env": name} for name in "AB"]
    rig = await serve({"name": "a", "url": backend.url}, tenants=tenants)
    for key in ("key-A", "key-B", "key-A"):
        await rig.ask(protocol, key=key, session_id="same")
    assert len(rig.gateway.fleet.scheduler.sessions) == 2


async def test_a_user_is_a_session_only_while_its_prompts_are_too_short_to_know(rig, protocol):
    sessions = rig.gateway.fleet.scheduler.sessions
    for _ in range(2):
        await rig.ask(protocol, user="ann")
    assert len(sessions) == 1
    await rig.ask(protocol, user="ann", messages=LONG)
    assert len(sessions) == 2


async def test_operators_see_sessions_and_the_cost_of_a_move(serve, fake, tmp_path):
    backends, log = {name: await fake() for name in "ab"}, tmp_path / "requests.jsonl"
    entries = [{"name": name, "url": each.url} for name, each in backends.items()]
    keys = {"request_log": str(log), "classes": {"interactive": {"ttft": "30s"}}}
    rig = await serve(*entries, **keys)
    rig.gateway.fleet.scheduler.backends["a"].endpoints[0].memory.size = 50_000
    rig.gateway.fleet.scheduler.backends["b"].endpoints[0].memory.size = 50_000
    for backend in backends.values():
        backend.default = Answer([delta(content="Hi"), *ending(prompt=7200)])
    home = (await rig.ask("grpc", messages=LONG, session_id="s")).backend
    explained = await rig.grpc.explain(GenerateRequest(model="m", messages=LONG, session_id="s"))
    stay, move = sorted(explained.candidates, key=lambda each: each.backend != home)
    assert (stay.cached_tokens > 0, stay.HasField("move_cost")) == (True, False)
    assert (move.cached_tokens, move.move_cost.ToMilliseconds() > 0) == (0, True)
    assert await rig.metric("backend_resident_sessions", backend=home) == 1
    assert await rig.metric("backend_kv_cache_tokens", backend=home) == 50_000

    assert (await rig.ask("grpc", messages=LONG, session_id="s")).backend == home
    assert await rig.metric("expected_cached_tokens_total", backend=home) > 0
    await rig.reload(*(each | {"enabled": each["name"] != home} for each in entries), **keys)
    await rig.ask("grpc", messages=LONG, session_id="s")
    assert await rig.metric("session_moves_total", backend=move.backend) == 1

    await until(lambda: len(log.read_text().splitlines()) == 3)
    assert len({json.loads(line)["session"] for line in log.read_text().splitlines()}) == 1
    assert [each.named for each in read_trace(log)] == [True] * 3
