"""The routes that official SDKs call beside the main ones are served, or refused with a reason."""

import gzip

import anthropic
import openai
import pytest

from tests.support.agent_apis import tool_for
from tests.support.backend import Answer, whole
from tests.support.rig import HI


async def test_input_tokens_counts_a_stored_conversation_and_generates_nothing(rig, backend):
    first = await rig.openai.responses.create(model="m", input="hi")
    backend.pages["/tokenize"] = Answer([b'{"count": 321}'])
    counted = await rig.openai.responses.input_tokens.count(
        model="m", input="more", previous_response_id=first.id, tools=[tool_for("responses", "f")]
    )
    assert (counted.object, counted.input_tokens) == ("response.input_tokens", 321)
    _, seen = backend.seen
    assert [each["content"] for each in seen.body["messages"]] == ["hi", "one two three", "more"]
    assert (seen.path, len(seen.body["tools"])) == ("/tokenize", 1)


async def test_input_items_are_listed(rig):
    stored = await rig.openai.responses.create(model="m", input="hi")
    (item,) = [each async for each in rig.openai.responses.input_items.list(stored.id)]
    assert (item.role, item.content[0].text) == ("user", "hi")


async def test_an_unknown_previous_response_has_the_code_that_clients_look_for(rig):
    for call in (rig.openai.responses.create, rig.openai.responses.input_tokens.count):
        with pytest.raises(openai.BadRequestError) as refusal:
            await call(model="m", input="hi", previous_response_id="resp_gone")
        error = refusal.value
        assert (error.code, error.param) == ("previous_response_not_found", "previous_response_id")


async def test_beta_routes_are_the_same_routes(rig):
    for path in ("responses", "responses/input_tokens", "messages", "messages/count_tokens"):
        body = {"messages": HI, "max_tokens": 9} if "messages" in path else {"input": "hi"}
        url = f"{rig.url}/v1/{path}?beta=true"
        async with rig.session.post(url, json=body | {"model": "m"}) as reply:
            assert reply.status == 200, path


async def test_a_route_that_is_not_served_says_what_to_do_instead(rig):
    for path, advice in {
        "/v1/responses/compact": "summary",
        "/v1/responses/resp_1/cancel?beta=true": "close its connection",
        "/v1/messages/batches": "/v1/batches",
        "/v2/embed": "/v1/embeddings",
        "/v2/chat": "/v1/chat/completions",
    }.items():
        async with rig.post(path) as reply:
            error = (await reply.json())["error"]
        assert (reply.status, error["type"]) == (400, "invalid_request_error")
        assert advice in error["message"]


@pytest.mark.parametrize("path", ["/v1/rerank", "/v2/rerank", "/rerank"])
async def test_rerank_is_served_where_each_client_looks_for_it(rig, backend, path):
    scores = [{"index": 0, "relevance_score": 0.1}, {"index": 1, "relevance_score": 0.9}]
    backend.default = whole(results=scores)
    documents = ["a", {"title": "T", "text": "b", "year": 1999}]
    body = {"model": "m", "query": "q", "documents": documents, "rank_fields": ["title", "text"]}
    async with rig.session.post(rig.url + path, json=body | {"top_n": 1}) as reply:
        (best,) = (await reply.json())["results"]
    assert (best["index"], best["relevance_score"]) == (1, 0.9)
    assert backend.seen[0].body["documents"] == ["a", "T\nb"]


async def test_anthropics_sdk_pages_through_models_both_ways(serve, fake):
    rig = await serve({"name": "only", "url": (await fake(*"abcde")).url})
    async with anthropic.AsyncAnthropic(base_url=rig.url, api_key="-") as sdk:
        page = await sdk.models.list(limit=2)
        assert ([model.id for model in page.data], page.has_more) == (["a", "b"], True)
        assert [model.id async for model in sdk.beta.models.list(limit=2)] == list("abcde")
        assert [model.id async for model in sdk.models.list(limit=2, before_id="d")] == list("bca")
        with pytest.raises(anthropic.BadRequestError, match="after_id"):
            await sdk.models.list(after_id="z")


async def test_a_compressed_body_is_refused_as_such(rig):
    for path in ("/v1/chat/completions", "/v1/responses", "/v1/messages", "/v1/embeddings"):
        sent = {"data": gzip.compress(b"{}"), "headers": {"content-encoding": "gzip"}}
        async with rig.session.post(rig.url + path, **sent) as reply:
            assert (reply.status, reply.headers["accept-encoding"]) == (415, "identity")
