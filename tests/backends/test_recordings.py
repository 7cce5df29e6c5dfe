"""Every recorded reply, served over HTTP to the adapter that it belongs to."""

import json
from pathlib import Path

import pytest

from laneway.adapter import BackendError, InvalidRequest, Load, PromptTokens, RateLimit, Usage
from tests.backends.calls import Kept, chat
from tests.support.backend import Answer

RECORDINGS = Path("../shared/recordings")
REPLIES = {
    "vllm_chat_stream": ("The capital of France is Paris.", "stop", Usage(37, 8)),
    "vllm_completions_stream": (" Paris.", "length", Usage(5, 8)),
    "vllm_continue_final_message": (" France is Paris.", "stop", Usage(40, 5)),
    "llamacpp_chat_stream": ("The capital of France is Paris.", "stop", Usage(37, 8, 24)),
    "groq_text": ("OpenTelemetry", "stop", Usage(18, 73)),
    "groq_reasoning": ("Hello", "stop", Usage(79, 46, 0, 36)),
    "groq_tool_call": ("square_root", "tool_calls", Usage(156, 49, 0, 21)),
    "cerebras_text": ("Hello", "stop", Usage(21, 2)),
    "cerebras_reasoning": ("Hello", "stop", Usage(75, 39, 0, 27)),
}
FAILURES = {
    "groq_midstream_error": (BackendError, "Tool call validation failed"),
    "groq_error_404": (BackendError, "does not exist"),
    "cerebras_error_404": (BackendError, "does not exist"),
    "vllm_unknown_model": (BackendError, "does not exist"),
    "vllm_overflow_prompt": (InvalidRequest, "2048 tokens"),
    "llamacpp_overflow_prompt": (InvalidRequest, "2048 tokens"),
}
ENGINES = {"vllm": "HuggingFaceTB/SmolLM2-135M-Instruct", "llamacpp": "smol"}

pytestmark = pytest.mark.skipif(
    not RECORDINGS.exists(), reason="the recordings are outside data, and are not here"
)


def recorded(name):
    recording = json.loads((RECORDINGS / f"{name}.json").read_text())
    return Answer([recording["body"].encode()], recording["status"], recording["headers"])


@pytest.fixture
def replay(adapter, backend):
    async def run(name, kept):
        backend.answer(recorded(name))
        return await adapter(name.partition("_")[0]).generate(chat(), kept)

    return run


def test_no_recording_is_left_out():
    pages = {f"{engine}_{page}" for engine in ENGINES for page in ("models", "metrics")}
    assert {path.stem for path in RECORDINGS.glob("*.json")} == {*REPLIES, *FAILURES, *pages}


@pytest.mark.parametrize("name", REPLIES)
async def test_a_reply_gives_its_output_usage_and_every_rate_limit(replay, name):
    (words, reason, usage), kept = REPLIES[name], Kept()
    finish = await replay(name, kept)
    assert words.lower() in (kept.output.text or kept.output.tool_calls[0].name).lower()
    assert bool(kept.output.reasoning) == bool(usage.reasoning_tokens)
    assert (finish.reasons, finish.usage) == ([reason], usage)
    stated = [float(v) for k, v in recorded(name).headers.items() if "-remaining-" in k]
    assert sorted(limit.remaining for limit in kept.limits) == sorted(stated)


@pytest.mark.parametrize(
    ("name", "limit"),
    [
        ("groq_text", RateLimit("requests", 86_400, 14_400, 14_399)),
        ("groq_text", RateLimit("tokens", 60, 6000, 5987)),
        ("cerebras_text", RateLimit("requests", 60, 500, 499)),
        ("cerebras_text", RateLimit("tokens", 3600, 30_000_000, 29_983_609)),
    ],
)
async def test_a_rate_limit_has_its_providers_window(replay, name, limit):
    await replay(name, kept := Kept())
    assert limit in kept.limits


@pytest.mark.parametrize("name", FAILURES)
async def test_a_failure_has_its_cause_and_its_culprit(replay, name):
    with pytest.raises(FAILURES[name][0], match=FAILURES[name][1]):
        await replay(name, Kept())


@pytest.mark.parametrize("engine", ENGINES)
async def test_an_engine_tells_its_context_length_and_load(adapter, backend, engine):
    backend.pages["/v1/models"] = recorded(f"{engine}_models")
    backend.pages["/metrics"] = recorded(f"{engine}_metrics")
    status = await adapter(engine).probe()
    assert status.models == {ENGINES[engine]: 2048}
    of_vllm = Load(0, 0, 0, 46_592, prompt_tokens=PromptTokens(9586, 896, 0))
    assert status.load == (of_vllm if engine == "vllm" else Load(0, 0))
