"""Two real vLLMs that pass KV caches over real NIXL, behind the gateway."""

import asyncio
import contextlib
import json
import random
import shutil

import pytest
from prometheus_client.parser import text_string_to_metric_families

from laneway_backends.vllm import VllmSettings
from tests.engines.vllm import MODEL, running_vllm
from tests.support.process import get
from tests.support.rig import free_port, until

pytestmark = [pytest.mark.engines, pytest.mark.timeout(900)]

PATIENT = {"ttft": "120s", "tpot": "5s", "hedge": False}
EXACT = {"model": MODEL, "temperature": 0, "max_tokens": 16}
LEASE_S = 6


def nixl_vllm(folder, role):
    config = {
        "kv_connector": "NixlConnector",
        "kv_role": role,
        "kv_buffer_device": "cuda" if shutil.which("nvidia-smi") else "cpu",
        "kv_connector_extra_config": {"num_threads": 1, "kv_lease_duration": LEASE_S},
    }
    return running_vllm(
        folder,
        MODEL,
        "--no-enable-prefix-caching",  # A cached prompt rounds differently.
        f"--kv-transfer-config={json.dumps(config)}",
        UCX_TLS="tcp,self,cuda_copy" if shutil.which("nvidia-smi") else "tcp,self",
        UCX_NET_DEVICES="lo",
        VLLM_NIXL_SIDE_CHANNEL_HOST="127.0.0.1",
        VLLM_NIXL_SIDE_CHANNEL_PORT=str(free_port()),
    )


@pytest.fixture(scope="module")
def engines(tmp_path_factory):
    with contextlib.ExitStack() as stack:
        yield [
            stack.enter_context(nixl_vllm(tmp_path_factory.mktemp(role), role))
            for role in ("kv_producer", "kv_consumer")
        ]


@pytest.fixture
async def rig(serve, engines, monkeypatch):
    """Every request is split, though two engines on one CPU gain nothing by that."""
    always = VllmSettings.transfer_protocol._replace(serves_whole=False)
    monkeypatch.setattr(VllmSettings, "transfer_protocol", always)
    rig = await serve(
        *(
            {"name": role, "url": url, "role": role, "hardware": "cpu"}
            for role, url in zip(("prefill", "decode"), engines, strict=True)
        ),
        classes={"interactive": PATIENT, "standard": PATIENT},
    )
    await until(lambda: all(each.up for each in rig.gateway.fleet), 120)
    return rig


def counted(url, name, **labels):
    return sum(
        sample.value
        for family in text_string_to_metric_families(get(f"{url}/metrics"))
        for sample in family.samples
        if sample.name == f"vllm:{name}" and labels.items() <= sample.labels.items()
    )


def question(seed):
    dice = random.Random(seed)
    facts = " ".join(f"Box {n} holds {dice.randrange(100)} apples." for n in range(30))
    return [{"role": "user", "content": f"{facts} How many apples does box {seed} hold?"}]


async def test_the_prompt_is_transferred_and_the_text_is_that_of_one_engine(rig, engines, protocol):
    _, decoder = engines
    sources = "external_kv_transfer", "local_compute"
    for seed in range(2):
        messages = question(seed)
        before = [counted(decoder, "prompt_tokens_by_source_total", source=s) for s in sources]
        result = await rig.ask(protocol, messages=messages, **EXACT)
        after = [counted(decoder, "prompt_tokens_by_source_total", source=s) for s in sources]
        body = EXACT | {"messages": messages}
        async with rig.session.post(f"{decoder}/v1/chat/completions", json=body) as reply:
            alone = await reply.json()
        assert result.text == alone["choices"][0]["message"]["content"] != ""
        assert after[0] - before[0] >= alone["usage"]["prompt_tokens"] - 1
        assert after[1] - before[1] <= 1
    assert counted(decoder, "nixl_bytes_transferred_sum") > 0
    assert counted(decoder, "nixl_num_failed_transfers_total") == 0


async def test_both_engines_report_one_cache_format_and_their_connector(rig):
    first, second = (each.status for each in rig.gateway.fleet)
    assert first.cache_format == second.cache_format
    assert (MODEL in first.cache_format, first.warning) == (True, "")


async def test_callers_that_leave_at_any_moment_strand_no_memory(rig, engines):
    async def ask(seed):
        async with rig.post(
            messages=question(seed), stream=True, **EXACT | {"max_tokens": 1}
        ) as reply:
            await reply.read()

    loop = asyncio.get_running_loop()
    for seed in range(3):
        began_at = loop.time()
        await ask(seed)
    whole_s = loop.time() - began_at
    for step in range(1, 13):
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(ask(step), whole_s * step / 12)
        await until(lambda: all(each.is_idle for each in rig.gateway.fleet), 30)
    assert await rig.metric("disaggregated_attempts_total", outcome="cancelled") >= 6
    await asyncio.sleep(LEASE_S + 1)
    await ask(0)  # An engine publishes its counters as it steps.
    assert counted(engines[0], "nixl_num_kv_expired_reqs_total") == 0
