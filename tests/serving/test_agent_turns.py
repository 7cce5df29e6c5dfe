"""An agent's turn: its class, its `max_tokens`, and what becomes of it when its backend dies."""

import asyncio

import pytest

from laneway.client import GenerateRequest
from laneway.config.schema import Config
from laneway.core.request import Call, Request
from laneway.policy.classify import Classifier
from laneway.servers.api.callers import HttpCaller
from tests.support.agent_apis import ask
from tests.support.backend import DROP, Answer, delta, ending, failure, tool_piece, words
from tests.support.rig import HI, until
from tests.support.spying import calls_of, until_called

FIRST_TURN = [{"role": "user", "content": "word " * 9600}]
THINK, SAY = delta(reasoning="Hm."), delta(content="Looking.")
CALL = [tool_piece(0, '{"path"', "read"), tool_piece(0, ': "a"}')]
END = ending("tool_calls")
THOUGHT, SAID, CALLED = ("reasoning", "Hm."), ("text", "Looking."), ("call", "read", {"path": "a"})


def groq(backend, **keys):
    entry = {"name": "groq", "adapter": "groq", "url": backend.url, "api_key_env": None}
    return entry | {"models": {"m": "llama-3"}} | keys


@pytest.fixture
async def pair(serve, fake):
    """Starts a gateway whose first attempt gets one script, and whose second the other."""

    async def start(*scripts, adapter="vllm"):
        backends, left = [await fake(), await fake()], list(scripts)
        for each in backends:
            each.default = lambda body: seen.append(body) or left.pop(0)
        entries = (
            {"name": f"b{n}", "url": b.url, "adapter": adapter} for n, b in enumerate(backends)
        )
        return await serve(*entries), seen

    seen = []
    return start


@pytest.mark.parametrize("adapter", ["vllm", "openai"])
@pytest.mark.parametrize(
    ("first", "second", "blocks"),
    [
        ([THINK, SAY, CALL[0]], [THINK, SAY, *CALL], [THOUGHT, SAID, CALLED]),
        ([SAY, *CALL], [delta(content="Let me see."), *CALL], [SAID, CALLED]),
        ([SAY, CALL[0]], [delta(content="No need.")], [("text", "Looking.\n\nNo need.")]),
        (
            [delta(content="Looking.\n\n"), CALL[0]],
            [delta(content="Looking. It is empty.")],
            [("text", "Looking.\n\nIt is empty.")],
        ),
        ([THINK], [delta(reasoning="Hm. So"), *CALL], [THOUGHT, ("reasoning", " So"), CALLED]),
        ([THINK], [delta(reasoning="H"), delta(reasoning="a!")], [THOUGHT, ("reasoning", "Ha!")]),
    ],
    ids=[
        "same again",
        "other words",
        "no call",
        "no call, same start",
        "reasoning goes on",
        "new reasoning",
    ],
)
async def test_a_crash_in_a_call_or_in_reasoning_is_made_good(
    pair, api, adapter, first, second, blocks
):
    rig, seen = await pair([*first, DROP], [*second, *END], adapter=adapter)
    turn = await ask(rig, api)
    assert (turn.error, turn.blocks) == (None, blocks)
    assert seen[1] == seen[0]
    assert turn.body["usage"]["input_tokens"] == 7


async def test_text_that_follows_reasoning_is_continued(pair, api):
    rig, seen = await pair(
        [THINK, delta(content="Loo"), DROP], [delta(content="king."), *CALL, *END]
    )
    turn = await ask(rig, api)
    assert turn.blocks == [THOUGHT, SAID, CALLED]
    assert seen[1]["messages"][-1] == {"role": "assistant", "content": "Loo"}
    assert (turn.body["usage"]["input_tokens"], turn.body["usage"]["output_tokens"]) == (6, 5)


async def test_half_a_text_that_nobody_can_continue_is_an_error_and_is_not_repeated(pair, api):
    rig, seen = await pair([SAY, DROP], adapter="openai")
    assert "cannot go on elsewhere" in (await ask(rig, api)).error["message"]
    assert len(seen) == 1


@pytest.mark.parametrize("agent_mode", [True, False])
async def test_the_older_servers_survive_a_crash_in_a_call_if_they_opt_in(
    pair, protocol, agent_mode
):
    rig, _ = await pair([SAY, CALL[0], DROP], [SAY, *CALL, *END])
    result = await rig.ask(protocol, agent_mode=agent_mode)
    assert (result.text, result.error) == ("Looking.", "" if agent_mode else "backend_failed")


async def test_a_call_comes_in_one_piece_over_grpc(rig, backend):
    backend.answer([CALL[0], 0.02, CALL[1], *END])
    replies = rig.grpc.generate(GenerateRequest(model="m", messages=HI, agent_mode=True))
    calls = [call async for reply in replies for call in reply.delta.tool_calls]
    assert [(call.name, call.arguments_json) for call in calls] == [("read", '{"path": "a"}')]


@pytest.mark.parametrize("before", [[], CALL[:1]], ids=["before the first token", "in a call"])
async def test_pings_cover_a_wait(rig, backend, api, monkeypatch, before):
    monkeypatch.setattr("laneway.serving.caller.PING_EVERY_S", 0.005)
    monkeypatch.setattr("laneway.serving.caller.FIRST_PING_AFTER_S", 0.05)
    backend.answer([*before, go_on := asyncio.Event(), *CALL[len(before) :], *END])
    pings, call = calls_of(monkeypatch, HttpCaller, "ping"), asyncio.create_task(ask(rig, api))
    await until(lambda: any(caller.exchange.begun for caller, *_ in pings))
    await until_called(HttpCaller, "ping")
    go_on.set()
    turn = await call
    assert turn.blocks == [CALLED]
    assert turn.pings


async def test_a_first_turn_stays_on_owned_hardware_unless_it_asks_for_speed(
    serve, fake, api, monkeypatch
):
    monkeypatch.setenv("KEY", "k")
    gpu, lpu = await fake(), await fake()
    limits = {"tokens_per_minute": 30_000}
    tenants, key = [{"name": "t", "api_key_env": "KEY", "limits": limits}], {"x-api-key": "k"}
    rig = await serve({"name": "gpu", "url": gpu.url}, groq(lpu), tenants=tenants)
    fast = {"speed": "fast"} if api == "messages" else {"service_tier": "ultrafast"}
    another = [{"role": "user", "content": "more " * 9600}]
    turn = await ask(rig, api, another, headers=key, limit=32_000, **fast)
    assert turn.headers["x-laneway-backend"] == "groq"
    turn = await ask(rig, api, FIRST_TURN, headers=key, limit=32_000)
    assert (turn.headers["x-laneway-class"], turn.headers["x-laneway-backend"]) == ("agent", "gpu")
    assert gpu.seen[0].body["max_tokens"] == 32_000


@pytest.mark.parametrize(
    "keys",
    [
        {"limits": {"tokens_per_minute": 30_000}},
        {"limits": {"tokens_per_day": 30_000}},
        {"limits": {"dollars_per_day": 0.02}, "price": {"input_per_mtok": 0, "output_per_mtok": 1}},
    ],
    ids=["rate limit", "token cap", "dollar cap"],
)
async def test_max_tokens_is_lowered_to_what_the_limits_hold(serve, backend, keys):
    turn = await ask(await serve(groq(backend, **keys)), "messages", FIRST_TURN, limit=32_000)
    assert turn.status == 200
    assert 12_000 < backend.seen[0].body["max_completion_tokens"] < 18_000


async def test_max_tokens_is_left_out_where_the_context_cannot_hold_it(serve, backend, api):
    backend.context_tokens = 32_768
    await ask(await serve({"name": "only", "url": backend.url}), api, FIRST_TURN, limit=32_000)
    assert ["max_tokens" in seen.body for seen in backend.seen] == [False]


@pytest.mark.parametrize(
    ("refusal", "hint"),
    [
        (failure(400, "This model's maximum context length is 9000 tokens."), "max_tokens"),
        (failure(400, "`max_tokens` must be at most 8192"), "max_tokens"),
        (failure(413, code="rate_limit_exceeded"), "max_tokens"),
        (failure(400, "Unsupported parameter", param="reasoning_effort"), "reasoning_effort"),
    ],
)
async def test_a_hint_that_is_refused_is_left_out(rig, backend, refusal, hint):
    backend.answer(refusal)
    turn = await ask(rig, "messages", limit=32_000, output_config={"effort": "high"})
    refused, served = (seen.body for seen in backend.seen)
    assert (turn.status, refused.keys() - served.keys()) == (200, {hint})


async def test_an_effort_does_not_keep_a_turn_from_a_model_that_cannot_reason(serve, backend):
    turn = await ask(await serve(groq(backend)), "messages", output_config={"effort": "high"})
    assert (turn.status, "reasoning_effort" in backend.seen[0].body) == (200, False)


async def test_a_side_call_waits_behind_a_main_turn_that_came_later(serve, backend):
    backend.answer([held := asyncio.Event(), *words("first")])
    backend.pages["/props"] = Answer([b'{"total_slots": 1}'])
    rig = await serve({"name": "only", "adapter": "llamacpp", "url": backend.url})
    calls = [asyncio.create_task(ask(rig, "messages"))]
    await until(lambda: backend.seen)
    for waiting, task in enumerate(("auxiliary", "main"), start=1):
        history, hint = [{"role": "user", "content": task}], {"x-claude-code-request-class": task}
        calls.append(asyncio.create_task(ask(rig, "messages", history, headers=hint)))
        await rig.until_metric("queued_requests", waiting)
    held.set()
    await asyncio.gather(*calls)
    assert [seen.body["messages"][0]["content"] for seen in backend.seen] == [
        "hi",
        "main",
        "auxiliary",
    ]


async def test_a_limit_that_one_backend_refused_is_still_sent_to_the_next(serve, fake):
    small, large = await fake(), await fake()
    small.context_tokens, small.default = 9000, failure(400, "The prompt is too long.")
    rig = await serve(
        {"name": "s", "url": small.url, "hardware": "tpu"}, {"name": "l", "url": large.url}
    )
    await ask(rig, "messages", limit=5000)
    assert [seen.body.get("max_tokens") for seen in small.seen + large.seen] == [5000, None, 5000]


async def test_gpt_oss_is_not_asked_to_continue_since_it_would_start_again(serve, fake):
    backends = [await fake(), await fake()]
    for each in backends:
        each.default = [THINK, SAY, DROP]
    entries = (
        {"name": f"b{b.port}", "url": b.url, "models": {"m": "gpt-oss-20b"}} for b in backends
    )
    turn = await ask(await serve(*entries), "responses")
    assert (turn.error["code"], sum(len(each.seen) for each in backends)) == ("server_error", 1)


@pytest.mark.parametrize(
    ("fields", "classes", "name"),
    [
        ({"streaming": False}, {}, "standard"),
        ({"agent_task": "compaction"}, {}, "standard"),
        ({"service_tier": "priority"}, {}, "interactive"),
        ({"agent_task": "main"}, {"agent": {"priority": 5}}, "standard"),
    ],
)
def test_a_long_turn_has_time_for_its_prompt_in_any_class(fields, classes, name):
    config = Config(backends=[{"name": "a", "adapter": "vllm", "url": "a"}], classes=classes)
    request = Request(model="m", messages=FIRST_TURN)
    call = Call(**{"request": request, "streaming": True, "agent_mode": True} | fields)
    verdict = Classifier(config).classify(call, None, 0)
    assert (verdict.latency_class, verdict.target.ttft_for(100_000)) == (name, 15)


def classes_of(**given):
    return Config(backends=[{"name": "a", "adapter": "vllm", "url": "a"}], classes=given).classes


def test_the_agent_class_follows_the_files_own_classes():
    interactive, standard = {"priority": 10, "require": "eu"}, {"priority": 4, "spill": []}
    agent = classes_of(interactive=interactive, standard=standard)["agent"]
    assert (agent.priority, agent.require, agent.spill) == (7, ("eu",), ())


def test_a_files_own_agent_class_takes_no_defaults():
    classes = classes_of(agent={"prefer": "gpu"}, other={"prefer": "gpu"})
    assert classes["agent"] == classes["other"]
