"""Tenants share no cache on a backend that has any way to keep them apart."""

import pytest
from msgspec.structs import replace

from laneway.adapter import InvalidRequest
from laneway.core.request import build_generate_request
from tests.backends.calls import Kept, chat
from tests.support.backend import failure, whole, words
from tests.support.rig import HI

SALTS = ("one", "one", "two")


def are_apart(values, given=None):
    first, again, other = values
    return first == again != other and given not in values and not {*SALTS} & {*values}


@pytest.mark.parametrize("name", ["vllm", "openai"])
@pytest.mark.parametrize("kind", ["image_url", "input_audio", "video_url", "text"])
@pytest.mark.parametrize("uuid", ["sku-1", 0])
async def test_a_media_uuid_is_its_tenants_own(adapter, name, kind, uuid):
    messages = [{"role": "user", "content": [{"type": kind, "uuid": uuid}]}]
    bodies = [adapter(name).body(chat(messages, cache_salt=salt)) for salt in SALTS]
    assert are_apart([body["messages"][0]["content"][0]["uuid"] for body in bodies], uuid)
    assert adapter(name).body(chat(messages))["messages"] == messages


async def test_so_is_one_beside_token_ids(adapter):
    parts = {"content_parts": [{"type": "image_url", "uuid": "sku-1"}]}
    request = build_generate_request("m", [1], {}, parts)
    bodies = [adapter("vllm").body(replace(request, cache_salt=salt)) for salt in SALTS]
    assert are_apart([body["content_parts"][0]["uuid"] for body in bodies], "sku-1")


@pytest.mark.parametrize(
    ("name", "host", "field", "given"),
    [
        ("openai", "api.openai.com", "user", "a"),
        ("openai", "api.openai.com", "safety_identifier", "a"),
        ("openai", "api.openai.com", "prompt_cache_key", "a"),
        ("openai", "api.openai.com", "prompt_cache_key", None),
        ("openai", "api.deepseek.com", "user_id", None),
        ("openai", "api.fireworks.ai", "prompt_cache_isolation_key", None),
        ("cerebras", "api.cerebras.ai", "prompt_cache_key", None),
    ],
)
async def test_each_tenant_has_its_own_ids(adapter, name, host, field, given):
    server, hints = adapter(name, url=f"https://{host}"), {field: given} if given else {}
    values = [server.hint_fields(chat(hints=hints, cache_salt=salt))[field] for salt in SALTS]
    assert are_apart(values, given)
    assert server.hint_fields(chat(hints=hints)) == hints


async def test_an_engine_behind_the_openai_adapter_gets_the_salt(adapter, backend):
    backend.pages["/v1/models"] = whole(data=[{"id": "m", "owned_by": "vllm"}])
    await (server := adapter("openai")).probe()
    await server.generate(chat(cache_salt="one"), Kept())
    assert backend.seen[-1].body["cache_salt"] == "one"


async def test_a_cache_key_that_has_been_taken_is_never_withdrawn(adapter, backend):
    server, request = adapter("openai"), chat(HI, cache_salt="one")
    await server.generate(request, Kept())
    backend.answer(failure(400, "Invalid request: prompt_cache_key"))
    with pytest.raises(InvalidRequest):
        await server.generate(request, Kept())
    await server.generate(request, Kept())
    assert all("prompt_cache_key" in seen.body for seen in backend.seen)


@pytest.mark.parametrize("field", ["store", "stream_options"])
async def test_one_callers_passing_refusal_changes_nothing_for_others(adapter, backend, field):
    server, request = adapter("openai"), chat(HI, {"store": False})
    backend.answer(words("a"), failure(400, f"Could not download the image {field}"))
    for _ in range(3):
        await server.generate(request, Kept())
    assert [field in seen.body for seen in backend.seen] == [True, True, False, True]


@pytest.mark.parametrize(
    ("keys", "among_tenants", "reuses"),
    [({}, True, False), ({}, False, True), ({"share_prompt_cache": True}, True, True)],
)
async def test_llamacpp_reuses_no_prompt_among_tenants(adapter, keys, among_tenants, reuses):
    body = adapter("llamacpp", **keys).body(chat(among_tenants=among_tenants))
    assert body.get("cache_prompt", True) is reuses
