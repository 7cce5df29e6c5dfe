"""Engines' metrics, pauses, scores and vectors."""

import asyncio
import base64

import pytest

from laneway.adapter import Load
from laneway.core.request import build_rerank_request
from tests.backends.calls import Kept
from tests.support.backend import HANG, Answer, whole
from tests.support.rig import until


@pytest.fixture
def short_waits(monkeypatch):
    for name in ("wire.engine.METRICS", "vllm.PAGE", "llamacpp.PAGE"):
        monkeypatch.setattr(f"laneway_backends.{name}_TIMEOUT_S", 0.2)


def metrics(values, ranks):
    lines = [f"{name}{{{labels}}} {value}" for name, value in values.items() for labels in ranks]
    return Answer(["\n".join(lines).encode()])


@pytest.mark.parametrize(
    ("ranks", "copies"),
    [
        ([f'tp_rank="{n}"' for n in range(4)], 1),
        ([f'tp_rank="{n % 2}",pp_rank="{n // 2}"' for n in range(4)], 1),
        ([f'tp_rank="{n}",moe_ep_rank="{n}"' for n in range(4)], 1),
        ([f'tp_rank="{n}",dp_rank="{n // 2}"' for n in range(4)], 2),
    ],
)
async def test_only_sglangs_data_parallel_ranks_have_loads_of_their_own(
    adapter, backend, ranks, copies
):
    values = {"num_running_reqs": 5, "num_queue_reqs": 2, "token_usage": 0.5}
    values["max_total_num_tokens"] = 1000
    backend.pages["/metrics"] = metrics({f"sglang:{k}": v for k, v in values.items()}, ranks)
    status = await adapter("sglang").probe()
    assert (status.ranks or [status.load]) == [Load(5, 2, 0.5, 1000)] * copies


async def test_sglang_has_the_ranks_that_it_names_though_its_metrics_show_fewer(adapter, backend):
    values = {"sglang:num_running_reqs": 5, "sglang:hicache_host_total_tokens": 9000}
    backend.pages["/metrics"] = metrics(values, ['dp_rank="1"'])
    backend.pages["/server_info"] = Answer([b'{"dp_size": 3}'])
    ranks = (await adapter("sglang").probe()).ranks
    assert ranks == [Load(0, 0), Load(5, 0, host_tokens=9000), Load(0, 0)]


async def test_vllms_ranks_are_in_the_order_of_their_numbers(adapter, backend):
    lines = [f'vllm:num_requests_running{{engine="{n}"}} {n}' for n in (10, 8, 9)]
    lines.append('vllm:cache_config_info{engine="8",kv_offloading_size="64.0"} 1')
    backend.pages["/metrics"] = Answer(["\n".join(lines).encode()])
    ranks = (await adapter("vllm").probe()).ranks
    assert ranks == [Load(8, 0, host_tokens=float("inf")), Load(9, 0), Load(10, 0)]


@pytest.mark.parametrize("name", ["vllm", "sglang", "llamacpp"])
async def test_slow_metrics_fail_no_health_check_and_are_left_alone(
    adapter, backend, short_waits, name
):
    backend.pages["/metrics"], engine = Answer([never := asyncio.Event()]), adapter(name)
    status = await engine.probe()
    assert (list(status.models), status.load) == (["m"], None)
    backend.pages["/metrics"] = metrics({engine.load_metrics.running: 5}, [""])
    assert (await engine.probe()).load is None
    never.set()


async def test_other_clients_load_is_forgotten_when_metrics_stop(serve, backend, quick_probes):
    backend.pages["/metrics"] = metrics({"vllm:num_requests_running": 50}, [""])
    rig = await serve({"name": "a", "url": backend.url})
    endpoint = rig.gateway.fleet.scheduler.backends["a"].endpoints[0]
    await until(lambda: endpoint.foreign_running == 50)
    del backend.pages["/metrics"]
    await until(lambda: endpoint.foreign_running == 0)


async def test_llamacpp_keeps_its_slots_while_its_properties_are_slow(
    adapter, backend, short_waits
):
    backend.pages["/props"], engine = whole(total_slots=4), adapter("llamacpp")
    await engine.probe()
    backend.pages["/props"] = Answer([HANG])
    assert (await engine.probe()).slots == 4


async def test_vllm_stays_paused_while_a_weight_update_blocks_it(adapter, backend, short_waits):
    engine, states = adapter("vllm"), []
    for page in (whole(is_paused=True), Answer([HANG]), whole(is_paused=False), Answer([HANG])):
        backend.pages["/is_paused"] = page
        states.append((await engine.probe()).paused)
    assert states == [True, True, False, False]


@pytest.mark.parametrize(
    ("eos", "replies", "expected"),
    [
        ("</s>", [[0, 0.5]], [0.5, 0.6225]),
        ("<|im_end|>", [[0.99, 0.01]], [0.99, 0.01]),
        (None, [[7.74, -1e9]], [0.9996, 0]),
        (None, [[7.74, -11], [0, 0.5]], [0.5, 0.6225]),
    ],
)
async def test_llamacpps_scores_run_from_0_to_1(adapter, backend, eos, replies, expected):
    backend.pages["/props"], engine = whole(eos_token=eos), adapter("llamacpp")
    await engine.probe()
    for scores in replies:
        results = [{"index": n, "relevance_score": score} for n, score in enumerate(scores)]
        backend.answer(whole(results=results))
        ranking = await engine.rerank(build_rerank_request("m", "q", ["a", "b"], {}), Kept())
    assert ranking.scores == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("encoding", "packed", "expected"),
    [("base64", b"\0\x3c", "ADw="), ("float", b"\0\0\x80\x3f", [1.0])],
)
async def test_embed_dtype_shapes_only_base64(rig, backend, encoding, packed, expected):
    backend.answer(whole(data=[{"embedding": base64.b64encode(packed).decode()}] * 2))
    fields = {"input": ["", "a"], "encoding_format": encoding, "embed_dtype": "float16"}
    async with rig.post("/v1/embeddings", **fields) as reply:
        assert [entry["embedding"] for entry in (await reply.json())["data"]] == [expected] * 2
    assert ("embed_dtype" in backend.seen[-1].body) is (encoding == "base64")
