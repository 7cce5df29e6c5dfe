"""The adapter, alone and in a gateway, against a real llama-server."""

import asyncio

import openai
import pytest

from laneway.adapter import InvalidRequest, Load
from laneway.adapter.conformance import check_adapter
from laneway_backends.llamacpp import LlamaCppAdapter, LlamaCppSettings
from tests.backends.calls import Kept, chat, embedding
from tests.engines.llama import running_llama
from tests.support.rig import until

pytestmark = [pytest.mark.engines, pytest.mark.timeout(600)]

CAPITAL = [{"role": "user", "content": "What is the capital of France?"}]


@pytest.fixture
async def llama(llama_url):
    adapter = LlamaCppAdapter(LlamaCppSettings(name="llama", adapter="llamacpp", url=llama_url))
    yield adapter
    await adapter.close()


async def test_it_conforms(llama_url):
    passed = await check_adapter(LlamaCppAdapter, {"url": llama_url}, "smol", timeout_s=200)
    assert {"continuation", "embeddings", "json_schema", "logprobs"} <= set(passed)


async def test_it_tells_its_slots_its_context_and_that_this_model_has_no_tools(llama):
    status = await llama.probe()
    assert (status.models, status.slots) == ({"smol": 2048}, 2)
    assert llama.capabilities("smol").missing(frozenset({"tools", "images"})) == {"tools", "images"}


async def test_only_what_follows_the_reply_so_far_is_sent(llama):
    request = chat(CAPITAL, {"temperature": 0}, reply_so_far="The capital of")
    await llama.generate(request, kept := Kept())
    assert kept.output.text == " France is Paris."


async def test_an_overlong_prompt_or_input_is_the_callers_fault(llama):
    with pytest.raises(InvalidRequest, match="2048"):
        await llama.generate(chat([{"role": "user", "content": "word " * 3000}]), Kept())
    with pytest.raises(InvalidRequest, match="too large"):
        await llama.embed(embedding(["word " * 900]), Kept())


async def test_cancelling_frees_the_slot(llama):
    async def idle():
        return (await llama.probe()).load == Load(0, 0)

    request, kept = chat(CAPITAL, {"ignore_eos": True}, max_tokens=1900), Kept()
    call = asyncio.create_task(llama.generate(request, kept))
    await until(lambda: kept.received, 60)
    assert (await llama.probe()).load == Load(1, 0)
    call.cancel()
    await until(idle)


async def test_it_is_the_engine_that_refuses_to_embed_an_empty_text(serve, llama_url):
    rig = await serve({"name": "a", "adapter": "llamacpp", "url": llama_url})
    with pytest.raises(openai.BadRequestError, match="Input content cannot be empty"):
        await rig.openai.embeddings.create(model="smol", input=["", "a"])
    assert len((await rig.openai.embeddings.create(model="smol", input=["b", "a"])).data) == 2


@pytest.mark.parametrize("shares", [False, True])
async def test_tenants_reuse_each_others_prompts_only_if_allowed(
    shares, serve, tmp_path, monkeypatch
):
    for name in "ab":
        monkeypatch.setenv(name, f"key-of-{name}")
    tenants, cached = [{"name": name, "api_key_env": name} for name in "ab"], []
    with running_llama(tmp_path) as url:
        backend = {"name": "a", "adapter": "llamacpp", "url": url}
        rig = await serve(
            backend | ({"share_prompt_cache": True} if shares else {}), tenants=tenants
        )
        for name in "ab":
            chat = rig.openai.with_options(api_key=f"key-of-{name}").chat.completions
            reply = await chat.create(model="smol", messages=CAPITAL, max_tokens=1)
            cached.append(reply.usage.prompt_tokens_details.cached_tokens)
    # The first prompt may share its template's start with the gateway's own probe.
    assert cached[1] == reply.usage.prompt_tokens - 1 if shares else cached == [0, 0]
