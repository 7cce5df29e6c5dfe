"""A caller that stops sending, as `nc` does, and one that has left."""

import asyncio
import json
from http.client import HTTPResponse
from io import BytesIO
from types import SimpleNamespace

import pytest

from tests.support.backend import HANG, delta, ending
from tests.support.rig import HI, until


async def post(rig, stream, version="1.1", count=1):
    body = json.dumps({"model": "m", "messages": HI, "stream": stream})
    head = f"POST /v1/chat/completions HTTP/{version}\r\nhost: localhost\r\n"
    reader, writer = await asyncio.open_connection(*rig.gateway.addresses["http"])
    writer.write(f"{head}content-length: {len(body)}\r\n\r\n{body}".encode() * count)
    return reader, writer


def parsed(data):
    reply = HTTPResponse(SimpleNamespace(makefile=lambda _: BytesIO(data)))
    reply.begin()
    return reply.status, reply.read()


@pytest.mark.parametrize("version", ["1.0", "1.1"])
@pytest.mark.parametrize("stream", [False, True])
async def test_a_half_close_before_the_reply_loses_none_of_it(rig, backend, stream, version):
    backend.answer([go_on := asyncio.Event(), delta(content="whole"), *ending()])
    reader, writer = await post(rig, stream, version)
    writer.write_eof()
    early = await reader.readexactly(2)
    go_on.set()
    status, body = parsed(early + await reader.read())
    assert (status, b"whole" in body) == (200, True)
    writer.close()


async def test_a_half_close_in_a_stream_loses_none_of_it(rig, backend):
    backend.answer(
        [delta(content="one"), go_on := asyncio.Event(), delta(content="two"), *ending()]
    )
    reader, writer = await post(rig, True)
    early = await reader.readuntil(b'"one"') + await reader.readuntil(b"\n\n\r\n")
    writer.write_eof()
    early += await reader.readexactly(1)
    go_on.set()
    _, body = parsed(early + await reader.read())
    assert b'"two"' in body
    assert body.endswith(b"data: [DONE]\n\n")
    writer.close()


async def test_each_pipelined_request_is_answered(rig):
    reader, writer = await post(rig, False, count=3)
    writer.write_eof()
    assert (await reader.read()).count(b"HTTP/1.1 200 OK") == 3
    writer.close()


@pytest.mark.parametrize("half_closes_first", [False, True])
@pytest.mark.parametrize("stream", [False, True])
async def test_a_caller_that_has_left_stops_its_work(rig, backend, stream, half_closes_first):
    backend.answer([delta(content="one"), HANG])
    reader, writer = await post(rig, stream)
    await until(lambda: backend.seen)
    if stream:
        await reader.readuntil(b'"one"')
        await reader.readuntil(b"\n\n\r\n")
    if half_closes_first:
        writer.write_eof()
        await reader.readexactly(1)
    writer.close()
    await rig.until_metric("requests_total", 1, outcome="cancelled")
