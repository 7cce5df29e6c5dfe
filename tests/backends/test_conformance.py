"""The conformance suite passes every built-in adapter, and fails adapters that break a rule."""

import asyncio
import contextlib
import json
import subprocess
import sys
from importlib.metadata import entry_points

import pytest

from laneway.adapter import Adapter, Capabilities, Delta, Finish, Status
from laneway.adapter.conformance import check_adapter
from laneway.config.plugins import find_adapter
from tests.support import claude
from tests.support.backend import Answer, ending, event
from tests.support.tiny_model import write_tiny_model

TEXT = "one two three four five six seven eight nine ten"
CLAUDE = "claude-haiku-4-5"
ALWAYS = {"probe", "chat", "max_tokens", "concurrency", "cancellation", "receiver_errors", "stop"}
HOSTED = "tools json_schema"
ENGINE = f"{HOSTED} prompt logprobs embeddings token_inputs"
APPLICABLE = {
    "anthropic": f"{HOSTED} continuation",
    "bedrock": HOSTED,
    "gemini": HOSTED,
    "vertex": HOSTED,
    "cerebras": f"{HOSTED} prompt logprobs",
    "groq": f"{HOSTED} continuation",
    "llamacpp": f"{ENGINE} continuation",
    "local": "prompt continuation",
    "openai": f"{ENGINE} choices dimensions",
    "sambanova": f"{HOSTED} prompt",
    "sglang": f"{ENGINE} choices dimensions continuation",
    "vllm": f"{ENGINE} choices dimensions continuation",
}


def obedient(body):
    """A server that does as it is asked, a character to a token."""
    if "input" in body:
        size = body.get("dimensions", 4)
        data = [{"index": i, "embedding": [len(x)] * size} for i, x in enumerate(body["input"])]
        return Answer([json.dumps({"data": data}).encode()])
    if "tools" in body:
        call = {"id": "1", "function": {"name": "count", "arguments": "{}"}}
        return [event(choices=[{"delta": {"tool_calls": [call]}}]), *ending("tool_calls")]
    text = '{"last": "ten"}' if "response_format" in body else TEXT
    text = text.removeprefix(body["messages"][-1]["content"] if "messages" in body else "")
    text = text.partition(body.get("stop", ["\0"])[0])[0]
    cut = text[: body.get("max_tokens") or body["max_completion_tokens"]]
    tokens = [{"token": cut, "top_logprobs": [{"token": "a"}] * body.get("top_logprobs", 0)}]
    choice = {"delta": {"content": cut}, "logprobs": {"content": tokens}}
    reason = "stop" if cut == text else "length"
    indexes = range(body.get("n", 1))
    return [
        event(choices=[choice | {"index": index} for index in indexes]),
        0.01,
        event(choices=[{"index": index, "finish_reason": reason} for index in indexes]),
    ]


def obedient_claude(body):
    if "tools" in body:
        return claude.message(claude.use(name="count"))
    last = body["messages"][-1]["content"][0]["text"]
    text = '{"last": "ten"}' if "output_config" in body else TEXT.removeprefix(last)
    text = text.partition(body.get("stop_sequences", ["\0"])[0])[0]
    cut = text[: body["max_tokens"]]
    reason = "end_turn" if cut == text else "max_tokens"
    blocks = claude.UNSHOWN, claude.text(cut)
    *start, ending, stop = claude.message(*blocks, reason=reason, output_tokens=len(cut))
    return [*start, 0.01, ending, stop]


def cloud_settings(name, monkeypatch):
    """Gives a key, so that no library looks for credentials."""
    monkeypatch.setenv("KEY", "key")
    own = {"vertex": {"project": "p", "location": "global"}, "bedrock": {"region": "us-east-1"}}
    return own[name] | {"api_key_env": "KEY"} if name in own else {}


@pytest.mark.parametrize("name", ["vertex", "bedrock"])
async def test_claude_in_a_cloud_conforms(name, backend, monkeypatch):
    backend.default = obedient_claude
    settings = {"url": backend.url} | cloud_settings(name, monkeypatch)
    passed = await check_adapter(find_adapter(name), settings, CLAUDE)
    assert set(passed) == ALWAYS | set(APPLICABLE["anthropic"].split())


@pytest.mark.parametrize(
    "name",
    [p.name for p in entry_points(group="laneway.adapters") if p.dist.name == "laneway"],
)
async def test_a_built_in_adapter_conforms(name, backend, tmp_path, monkeypatch):
    backend.default = obedient
    settings, model = {"url": backend.url, "api_key_env": None}, "m"
    settings |= cloud_settings(name, monkeypatch)
    if name == "anthropic":
        backend.default, backend.models, model = obedient_claude, [CLAUDE], CLAUDE
    if name == "local":
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
        settings, model = {"threads": 1}, str(write_tiny_model(tmp_path))
    passed = await check_adapter(find_adapter(name), settings, model)
    assert set(passed) == ALWAYS | set(APPLICABLE[name].split())


async def test_a_model_that_only_embeds_is_not_asked_to_chat(fake):
    backend = await fake("E5-small")
    backend.default = obedient
    settings = {"url": backend.url, "api_key_env": None, "supports": ["dimensions"]}
    passed = await check_adapter(find_adapter("sambanova"), settings, "E5-small", chat=False)
    assert passed == ["probe", "embeddings", "dimensions"]


def flawed(flaw):
    class Flawed(Adapter):
        def capabilities(self, model):
            return Capabilities(only=frozenset(), continues=True)

        async def probe(self):
            return Status(models={"m": 0 if flaw == "zero" else None})

        async def generate(self, request, receiver):
            text = TEXT if flaw == "restarts" else TEXT.removeprefix(request.reply_so_far)
            cut = text if flaw == "overruns" else text[: request.max_tokens]
            if flaw == "changes":
                request.messages[0]["name"] = "x"
            if flaw == "late":
                asyncio.get_running_loop().call_soon(receiver.deltas, [Delta("x")])
            swallowed = {"deaf": Exception, "stubborn": asyncio.CancelledError}.get(flaw, ())
            with contextlib.suppress(swallowed):
                receiver.deltas([Delta(cut), Delta("")] if flaw == "empty" else [Delta(cut)])
                if flaw != "late":
                    await asyncio.sleep(0.01)
            return Finish(["stop" if cut == text else "length"])

    return Flawed


@pytest.mark.parametrize(
    ("flaw", "complaint"),
    [
        ("zero", "must be None"),
        ("restarts", "reply so far again"),
        ("overruns", "must end with `length`"),
        ("changes", "changed the request"),
        ("late", "after the call had ended"),
        ("deaf", "what the receiver raises"),
        ("stubborn", "CancelledError"),
        ("empty", "empty delta"),
    ],
)
async def test_a_broken_rule_is_named(flaw, complaint):
    with pytest.raises(AssertionError, match=complaint):
        await check_adapter(flawed(flaw), {}, "m")


async def test_the_flawed_adapter_passes_with_no_flaw():
    assert "continuation" in await check_adapter(flawed(None), {}, "m")


def test_the_suite_is_not_loaded_unasked_and_needs_no_pytest():
    script = (
        "import sys, laneway.adapter; assert 'laneway.adapter.conformance' not in sys.modules; "
        "import laneway.adapter.conformance; assert 'pytest' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
