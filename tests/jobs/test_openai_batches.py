"""The Files and Batches API, through the official SDK."""

import json

import aiohttp
import openai
import pytest

from tests.support.backend import HANG
from tests.support.jobs import answer_of, batch_line, numbered
from tests.support.rig import until


async def upload(rig, text, name="in.jsonl", **options):
    return await rig.openai.files.create(file=(name, text.encode()), purpose="batch", **options)


async def create(rig, file, **options):
    return await rig.openai.batches.create(
        input_file_id=file.id, endpoint="/v1/chat/completions", completion_window="24h", **options
    )


async def settled(rig, batch, status):
    async def reached():
        return (await rig.openai.batches.retrieve(batch.id)).status == status

    await until(reached, 20)
    batch = await rig.openai.batches.retrieve(batch.id)
    return openai.types.Batch.model_validate(batch.to_dict())


async def test_the_sdks_own_recipe_works(rig):
    file = await upload(rig, numbered(3) + batch_line("hot", temperature=9))
    batch = await settled(rig, await create(rig, file, metadata={"a": "b"}), "completed")
    assert batch.request_counts.to_dict() == {"total": 4, "completed": 3, "failed": 1}
    assert (batch.metadata, batch.usage.total_tokens) == ({"a": "b"}, 24)
    output = await rig.openai.files.content(batch.output_file_id)
    assert list(map(answer_of, output.text.splitlines())) == ["re: p0", "re: p1", "re: p2"]
    error = json.loads((await rig.openai.files.content(batch.error_file_id)).text)
    assert (error["custom_id"], error["response"]["status_code"]) == ("hot", 400)
    described = await rig.openai.files.retrieve(batch.output_file_id)
    assert (described.bytes, described.purpose) == (len(output.content), "batch_output")


async def test_a_file_larger_than_any_request_comes_back_unchanged(rig):
    text = "".join(f"{n}\r\n--\r\n" + "x" * 100_000 for n in range(350))
    file = await upload(rig, text, "é.txt", expires_after={"anchor": "created_at", "seconds": 3600})
    assert (file.bytes, file.filename, file.expires_at - file.created_at) == (
        len(text),
        "é.txt",
        3600,
    )
    assert (await rig.openai.files.content(file.id)).text == text


async def test_uploads_are_read_as_the_command_line_reads_them(rig):
    file = await rig.openai.files.create(
        file=("in.csv", "id;prompt\r\n7;a, b\r\n".encode("utf-16")), purpose="batch"
    )
    batch = await settled(rig, await create(rig, file), "completed")
    assert answer_of((await rig.openai.files.content(batch.output_file_id)).text) == "re: a, b"


async def test_listings_page_and_survive_deleting_as_they_go(rig):
    files = [await upload(rig, numbered(1)) for _ in range(5)]
    batches = [await create(rig, file) for file in files]
    assert [b.id async for b in rig.openai.batches.list(limit=2)] == [b.id for b in batches[::-1]]
    seen = []
    async for file in rig.openai.files.list(limit=2, order="asc", purpose="batch"):
        seen.append((await rig.openai.files.delete(file.id)).id)
    assert seen == [file.id for file in files]
    with pytest.raises(openai.NotFoundError):
        await create(rig, files[0])
    assert (await settled(rig, batches[-1], "completed")).request_counts.completed == 1


async def test_a_batch_can_be_cancelled_and_a_bad_file_says_why(rig, backend):
    backend.default = [HANG]
    batch = await settled(rig, await create(rig, await upload(rig, numbered(2))), "in_progress")
    assert (await rig.openai.batches.cancel(batch.id)).status == "cancelling"
    assert (await settled(rig, batch, "cancelled")).cancelled_at
    twice = await create(rig, await upload(rig, numbered(1) * 2))
    assert (await settled(rig, twice, "failed")).errors.data[0].line == 2


async def test_a_refused_upload_gets_its_answer_and_leaves_nothing(serve, backend, state):
    rig = await serve({"name": "a", "url": backend.url}, state=state, jobs={"storage": "2MB"})
    with pytest.raises(openai.RateLimitError, match="storage quota"):
        await upload(rig, "x" * 40_000_000)
    with pytest.raises(openai.BadRequestError, match="purpose"):
        await rig.openai.files.create(file=("a", b"x" * 1_500_000), purpose="vision")
    assert (await upload(rig, "x" * 1_500_000)).bytes == 1_500_000
    assert len((await rig.openai.files.list()).data) == 1


@pytest.mark.parametrize(
    "body",
    [
        b"",
        b"nonsense",
        b'--b\r\ncontent-disposition: form-data; name="file"\r\n\r\ncut',
        b'--b\r\ncontent-disposition: form-data; name="purpose"\r\n\r\nbatch\r\n--b--\r\n',
        b'--b\r\ncontent-disposition: form-data; name="other"\r\n\r\n' + b"x" * 500_000,
    ],
    ids=range(5),
)
async def test_a_malformed_form_is_refused(rig, body):
    headers = {"content-type": "multipart/form-data; boundary=b"}
    async with rig.session.post(f"{rig.url}/v1/files", data=body, headers=headers) as reply:
        assert (reply.status, "form" in await reply.text()) == (400, True)


async def test_an_upload_in_chunks_with_its_file_first_is_taken(rig):
    form = aiohttp.FormData()
    form.add_field("file", b"a\n", filename="a.txt")
    form.add_field("purpose", "batch")
    async with rig.session.post(f"{rig.url}/v1/files", data=form, chunked=True) as reply:
        assert (await reply.json())["bytes"] == 2


@pytest.mark.parametrize(
    "path", ["files/%00", "batches/a%00", "files?after=%00", "batches?after=x"]
)
async def test_a_made_up_name_is_not_found(rig, path):
    async with rig.session.get(f"{rig.url}/v1/{path}") as reply:
        assert reply.status == 404


async def test_a_batch_for_the_responses_api_gives_responses(rig, backend):
    body = {"model": "m", "instructions": "Be brief", "input": "a", "max_output_tokens": 5}
    lines = [
        {"custom_id": "a", "method": "POST", "url": "/v1/responses", "body": body},
        {"custom_id": "b", "body": {"model": "m", "input": "b"}},
    ]
    file = await upload(rig, "\n".join(map(json.dumps, lines)))
    batch = await rig.openai.batches.create(
        input_file_id=file.id, endpoint="/v1/responses", completion_window="24h"
    )
    batch = await settled(rig, batch, "completed")
    output = (await rig.openai.files.content(batch.output_file_id)).text.splitlines()
    bodies = [json.loads(line)["response"]["body"] for line in output]
    responses = map(openai.types.responses.Response.model_validate, bodies)
    assert [response.output_text for response in responses] == ["re: a", "re: b"]
    assert (batch.endpoint, bodies[0]["store"]) == ("/v1/responses", False)
    sent = next(seen.body for seen in backend.seen if len(seen.body["messages"]) == 2)
    assert (sent["messages"][0]["content"], sent["max_tokens"]) == ("Be brief", 5)
