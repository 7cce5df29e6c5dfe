"""A trainer's rollouts and a reranker's scores, on real vLLM: directly, and through the gateway."""

import asyncio
import json
import os
import re
import subprocess
from pathlib import Path

import pytest

from laneway.client import RerankRequest
from tests.engines.vllm import MODEL, running_vllm
from tests.support.process import get
from tests.support.rig import until

pytestmark = [pytest.mark.engines, pytest.mark.timeout(900)]

RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
PAUSE_S = 30


async def until_generating(url):
    async def is_generating():
        metrics = await asyncio.to_thread(get, f"{url}/metrics")
        return re.search(r"(?m)^vllm:num_requests_running\S* [1-9]", metrics)

    await until(is_generating, 120)


async def roll_out(url):
    python = Path(os.environ["VLLM"]).with_name("python")
    command = python, Path(__file__).with_name("rollout.py"), url, MODEL
    return json.loads(await asyncio.to_thread(subprocess.check_output, command))


async def test_a_rollout_is_the_same_through_the_gateway_also_across_a_pause(serve, exact_vllm):
    rig = await serve({"name": "gpu", "url": exact_vllm})
    direct = await roll_out(exact_vllm)
    assert [len(turn["completion_logprobs"]) for turn in direct] == [40] * 3
    assert await roll_out(rig.url) == direct

    paused = asyncio.create_task(roll_out(rig.url))
    await until_generating(exact_vllm)
    async with rig.session.post(f"{exact_vllm}/pause?mode=keep&clear_cache=false") as reply:
        assert reply.status == 200
    late = asyncio.create_task(rig.ask("grpc", model=MODEL, max_tokens=2, latency_class="batch"))
    await asyncio.sleep(PAUSE_S)
    assert not paused.done()
    async with rig.session.post(f"{exact_vllm}/resume") as reply:
        assert reply.status == 200
    assert not (await late).error
    assert [turn["completion_ids"] for turn in await paused] == [
        t["completion_ids"] for t in direct
    ]
    assert await rig.metric("requests_total", outcome="failed") == 0
    assert await rig.metric("failovers_total") == 0


async def test_a_pause_changes_no_log_probability(serve, exact_vllm):
    """Nothing else runs here, since a batch of two rounds differently from a batch of one."""
    rig = await serve({"name": "gpu", "url": exact_vllm})
    direct, paused = await roll_out(exact_vllm), asyncio.create_task(roll_out(rig.url))
    await until_generating(exact_vllm)
    for route in ("pause?mode=keep&clear_cache=false", "resume"):
        async with rig.session.post(f"{exact_vllm}/{route}") as reply:
            assert reply.status == 200
        await asyncio.sleep(12 if route != "resume" else 0)
    assert await paused == direct


async def test_tokenize_answers_as_the_engine_does(serve, exact_vllm):
    rig = await serve({"name": "gpu", "url": exact_vllm})
    for body in (
        {"prompt": "naïve 🙂", "add_special_tokens": False, "return_token_strs": True},
        {"messages": [{"role": "user", "content": "hi"}], "add_generation_prompt": False},
    ):
        direct, through = [
            await (await rig.session.post(f"{url}/tokenize", json=body)).json()
            for url in (exact_vllm, rig.url)
        ]
        assert through == direct


async def test_a_reranker_gives_the_same_scores_at_both_servers(serve, tmp_path):
    asked = {
        "model": RERANKER,
        "query": "What is the capital of France?",
        "documents": ["Horses eat hay.", "Paris is France's capital.", "Rome is in Italy."],
        "top_n": 2,
    }
    with running_vllm(tmp_path, RERANKER, "--max-model-len=512", "--dtype=float32") as url:
        rig = await serve({"name": "gpu", "url": url})
        direct, through = [
            await (await rig.session.post(f"{each}/v1/rerank", json=asked)).json()
            for each in (url, rig.url)
        ]
        by_grpc = await rig.grpc.rerank(RerankRequest(**asked))
    scores = {each["index"]: each["relevance_score"] for each in direct["results"]}
    assert next(iter(scores)) == 1
    assert {r["index"]: r["relevance_score"] for r in through["results"]} == pytest.approx(scores)
    assert {r.index: r.relevance_score for r in by_grpc.results} == pytest.approx(scores)
    assert through["usage"]["total_tokens"] == direct["usage"]["total_tokens"]
