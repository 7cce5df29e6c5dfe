import struct

import grpc
import openai
import pytest

from laneway.adapter import Embeddings, Usage
from laneway.client import EmbedRequest, LanewayError


@pytest.fixture
async def rig(serve, backend, monkeypatch):
    """Its backend's vector for an input is the input's length, and a half."""
    rig = await serve(
        {
            "name": "only",
            "url": backend.url,
            "supports": ["embeddings", "token_inputs", "dimensions"],
        }
    )
    rig.asked = []

    async def embed(request, receiver):
        rig.asked.append(request)
        return Embeddings(
            [struct.pack("<2f", len(text), 0.5) for text in request.prompt], Usage(4, 0)
        )

    monkeypatch.setattr(rig.gateway.fleet.backends["only"].adapter, "embed", embed)
    return rig


@pytest.mark.parametrize("encoding", [{}, {"encoding_format": "float"}])
@pytest.mark.parametrize(
    ("given", "sizes"), [("abc", [3]), (["a", "bc"], [1, 2]), ([7, 8], [2]), ([[7], [8]], [1, 1])]
)
async def test_the_sdk_embeds_text_and_tokens(rig, encoding, given, sizes):
    reply = await rig.openai.embeddings.create(model="m", input=given, **encoding)
    assert [item.embedding for item in reply.data] == [[size, 0.5] for size in sizes]
    assert (reply.usage.prompt_tokens, rig.asked[0].parameters) == (4, {})


async def test_embedding_over_grpc_is_standard_even_with_a_short_deadline(rig):
    reply = await rig.grpc.embed(
        EmbedRequest(model="m", inputs=["a", "bc"], dimensions=2), timeout_s=5
    )
    assert [list(embedding.values) for embedding in reply.embeddings] == [[1, 0.5], [2, 0.5]]
    assert (reply.route.latency_class, reply.finish.usage.prompt_tokens) == ("standard", 4)
    assert rig.asked[0].parameters == {"dimensions": 2}
    await rig.until_idle()


@pytest.mark.parametrize("given", [[], ["a"] * 2049, ["a", 1], None], ids=range(4))
async def test_bad_input_is_refused_by_name(rig, given):
    with pytest.raises(openai.BadRequestError, match="input"):
        await rig.openai.embeddings.create(model="m", input=given)


async def test_a_backend_that_cannot_embed_is_not_asked(serve, backend):
    rig = await serve({"name": "only", "url": backend.url, "lacks": "embeddings"})
    with pytest.raises(LanewayError, match="'embeddings'") as caught:
        await rig.grpc.embed(EmbedRequest(model="m", inputs=["a"]))
    assert caught.value.code == grpc.StatusCode.INVALID_ARGUMENT
