"""A client of LiteLLM, Azure OpenAI, vllm-router or llm-d needs only the new address."""

import grpc
import openai
import pytest

from laneway.client import GenerateRequest
from laneway.v1.inference_pb2_grpc import InferenceServiceStub
from tests.support.backend import HANG, delta
from tests.support.rig import HI

KEY = {"api-key": "k"}


@pytest.fixture
async def keyed(serve, backend, monkeypatch):
    monkeypatch.setenv("KEY", "k")
    backend.models.append("org/other")
    tenants = [{"name": "t", "api_key_env": "KEY"}]
    return await serve({"name": "only", "url": backend.url}, tenants=tenants)


@pytest.mark.parametrize("prefix", ["", "/openai", "/openai/v1"])
async def test_routes_need_no_version(keyed, prefix):
    sdk = keyed.openai.with_options(base_url=keyed.url + prefix, api_key="k")
    assert (await sdk.chat.completions.create(model="m", messages=HI)).choices
    response = await sdk.responses.create(model="m", input="hi")
    assert (await sdk.responses.retrieve(response.id)).output_text == "one two three"
    assert (await sdk.models.retrieve("org/other")).id == "org/other"
    assert (await sdk.files.create(file=("a", b"abc"), purpose="batch")).bytes == 3


async def test_azures_deployment_names_the_model(keyed, backend):
    options = {"azure_endpoint": keyed.url, "api_key": "k", "api_version": "2024-10-21"}
    async with openai.AsyncAzureOpenAI(azure_deployment="org/other", **options) as sdk:
        await sdk.chat.completions.create(model="ignored", messages=HI)
    async with openai.AsyncAzureOpenAI(**options) as sdk:
        await sdk.chat.completions.create(model="m", messages=HI)
        await sdk.responses.create(model="m", input="hi")
    url = f"{keyed.url}/openai/deployments/org%2Fother/chat/completions?api-version=1"
    async with keyed.session.post(url, json={"messages": HI}, headers=KEY) as reply:
        assert reply.status == 200
    assert [each.body["model"] for each in backend.seen] == ["org/other", "m", "m", "org/other"]
    async with keyed.session.post(url, json={"messages": HI}, headers={"api-key": "x"}) as reply:
        assert reply.status == 401


async def test_health_needs_no_key_and_names_no_backend(quick_probes, keyed, backend):
    async def statuses():
        found = []
        for path in ("/health", "/health/readiness", "/health/liveliness", "/liveness"):
            async with keyed.session.get(keyed.url + path) as reply:
                assert "only" not in await reply.text()
                found.append(reply.status)
        return found

    assert await statuses() == [200] * 4
    async with keyed.session.get(f"{keyed.url}/health", data=b"a body") as reply:
        assert reply.status == 401
    backend.healthy = False
    await keyed.until_metric("backend_up", 0)
    assert await statuses() == [503, 503, 200, 200]


@pytest.mark.parametrize(
    ("headers", "expected"),
    [
        ({"inference-objective": "Batch"}, "batch"),
        ({"inference-objective": "no-such-class"}, "standard"),
        ({"slo-ttft-ms": "300"}, "interactive"),
        ({"slo-ttft-ms": "8000", "slo-tpot-ms": "20.5"}, "interactive"),
        ({"slo-ttft-ms": "8000", "slo-tpot-ms": "0"}, "standard"),
        ({"slo-ttft-ms": "300", "inference-objective": "batch"}, "batch"),
    ],
)
async def test_llm_ds_objectives_choose_the_class(rig, headers, expected):
    headers = {f"x-llm-d-{name}": value for name, value in headers.items()}
    async with rig.post(headers=headers) as reply:
        assert reply.headers["x-laneway-class"] == expected
    async with grpc.aio.insecure_channel(rig.address) as channel:
        call = InferenceServiceStub(channel).GenerateUnary
        reply = await call(GenerateRequest(model="m", messages=HI), metadata=[*headers.items()])
    assert reply.route.latency_class == expected


async def test_an_urgent_objective_is_not_shed_as_standard(rig, monkeypatch):
    shedder, judged = rig.gateway.shedder, []
    always = property(lambda _: True, lambda *_: None)
    monkeypatch.setattr(type(shedder), "is_overloaded", always, raising=False)
    monkeypatch.setattr(type(shedder), "refuses_unread", lambda _, __, name: judged.append(name))
    headers = {"x-llm-d-slo-ttft-ms": "300"}
    async with rig.post(headers=headers), grpc.aio.insecure_channel(rig.address) as channel:
        call = InferenceServiceStub(channel).GenerateUnary
        await call(GenerateRequest(model="m", messages=HI), metadata=[*headers.items()])
    assert judged == ["interactive"] * 2


@pytest.mark.parametrize("value", ["soon", "-1", "nan", "1e99"])
async def test_a_faulty_objective_is_named(rig, value):
    async with rig.post(headers={"x-llm-d-slo-ttft-ms": value}) as reply:
        assert (await reply.json())["error"]["param"] == "x-llm-d-slo-ttft-ms"


@pytest.mark.parametrize("steps", [[HANG], [delta(content="a"), HANG]])
async def test_a_backend_can_have_its_own_timeout(quick_watchdog, serve, backend, steps):
    backend.default = steps
    entry = {"name": "only", "url": backend.url, "timeout": "100ms"}
    rig = await serve(entry, failover={"continue_replies": False})
    assert "token in 0.1 s" in (await rig.ask("http")).message
