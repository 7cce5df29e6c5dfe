"""The gRPC server's framing, flow control and limits, seen from the wire."""

import asyncio
import gzip
import struct
import zlib

import ngh2
import pytest

from laneway.client import GenerateRequest
from laneway.servers.grpc import connection
from laneway.servers.grpc.connection import GrpcConnection
from tests.support.backend import HANG, delta, ending
from tests.support.http2 import framed, head, http2_caller
from tests.support.rig import HI, until
from tests.support.spying import until_called

REQUEST = GenerateRequest(model="m", messages=HI).SerializeToString()
MIB = 1 << 20


@pytest.fixture
async def caller(rig):
    async with http2_caller(rig) as made:
        yield made
    await until(lambda: rig.gateway.permits.slots.used == rig.gateway.permits.memory.used == 0)


async def status(caller, *data, **options):
    stream = caller.call(*data, **options)
    await until(lambda: stream in caller.closed)
    return int(caller.fields[stream]["grpc-status"]), caller.fields[stream].get("grpc-message", "")


async def test_a_message_may_come_one_byte_at_a_time(caller):
    stream = caller.call(ends=False)
    for byte in framed(REQUEST):
        caller.http2.send_data(stream, bytes([byte]))
        caller.flush()
        await asyncio.sleep(0)
    await until(lambda: stream in caller.closed)
    assert (caller.fields[stream]["grpc-status"], caller.closed[stream]) == ("0", 0)
    assert b"three" in caller.data[stream]


@pytest.mark.parametrize(("name", "pack"), [("gzip", gzip.compress), ("deflate", zlib.compress)])
async def test_a_message_may_be_compressed(caller, name, pack):
    assert await status(caller, framed(pack(REQUEST), True), grpc_encoding=name) == (0, "")


@pytest.mark.parametrize(
    ("data", "options", "code", "words"),
    [
        (b"", {}, 3, "has no request"),
        (b"\0\0", {}, 3, "in the middle of a message"),
        (framed(REQUEST)[:-1], {}, 3, "in the middle of a message"),
        (struct.pack(">?I", False, 33 * MIB), {"ends": False}, 8, "at most 32 MiB"),
        (framed(gzip.compress(bytes(33 * MIB)), True), {"grpc_encoding": "gzip"}, 8, "32 MiB"),
        (framed(gzip.compress(REQUEST)[:-9], True), {"grpc_encoding": "gzip"}, 3, "not valid gzip"),
        (framed(b"x", True), {"grpc_encoding": "snappy"}, 12, "'snappy' is not gzip"),
        (framed(REQUEST, True), {}, 13, "names no encoding"),
        (framed(REQUEST), {"cookie": "x" * 60_000}, 8, "metadata may be at most 16 KiB"),
        (framed(REQUEST), {"path": "/a/b"}, 12, "no method '/a/b'"),
        (framed(REQUEST), {"grpc_timeout": "soon"}, 3, "grpc-timeout"),
        (framed(REQUEST), {"grpc_timeout": "1n"}, 4, "deadline"),
        (framed(bytes(20_000)), {"path": "/grpc.health.v1.Health/Check"}, 8, "at most 16 KiB"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_a_bad_call_is_told_why_and_the_connection_goes_on(
    caller, backend, data, options, code, words
):
    found, message = await status(caller, data, **options)
    assert (found, words in message, backend.seen) == (code, True, [])
    assert await status(caller, framed(REQUEST)) == (0, "")


async def test_what_a_web_page_could_send_is_not_taken_for_a_call(caller, backend):
    stream = caller.call(framed(REQUEST), content_type="text/plain")
    await until(lambda: stream in caller.closed)
    assert (caller.fields[stream], backend.seen) == ({":status": "415"}, [])


async def test_the_gateway_ends_a_call_at_its_deadline(caller, backend):
    backend.default = [delta(content="a"), HANG]
    assert (await status(caller, framed(REQUEST), grpc_timeout="300m"))[0] == 4
    await until(lambda: backend.open_replies == 0)


async def test_input_that_nobody_reads_is_held_back_by_flow_control(caller, backend):
    backend.answer([delta(content="a"), HANG])
    stream = caller.call(framed(REQUEST) + bytes(MIB), ends=False)
    await until(lambda: caller.data[stream])
    assert await status(caller, framed(REQUEST)) == (0, "")
    assert caller.http2.queued_body_size(stream) > 0.8 * MIB


async def test_refused_input_gives_the_connections_window_back(rig, monkeypatch):
    monkeypatch.setattr(connection, "CONNECTION_WINDOW_BYTES", 200_000)
    async with http2_caller(rig) as caller:
        for _ in range(20):
            assert (await status(caller, framed(bytes(50_000)), path="/a/b"))[0] == 12


async def test_a_stream_that_is_not_read_holds_up_no_other(rig, backend):
    backend.answer([*[delta(content="x" * 10_000)] * 30, *ending()])
    async with http2_caller(rig, auto_window_update=False) as caller:
        caller.http2.set_local_window_size(MIB)
        unread = caller.call(framed(REQUEST))
        await until(lambda: len(caller.data[unread]) == 65_535)
        assert await status(caller, framed(REQUEST)) == (0, "")
        assert rig.gateway.permits.slots.used == 1
        caller.http2.set_local_window_size(MIB, stream_id=unread)
        caller.flush()
        await until(lambda: unread in caller.closed)
        assert caller.data[unread].count(b"x" * 10_000) == 30


async def test_calls_that_are_cancelled_as_they_are_made_do_no_work(caller, backend):
    output = b""
    for _ in range(100):
        stream = caller.http2.send_request(head())
        caller.http2.send_data(stream, framed(REQUEST), end_stream=True)
        output += caller.http2.data_to_send()
        caller.http2.reset_stream(stream)
        output += caller.http2.data_to_send()
    caller.transport.write(output)
    assert await status(caller, framed(REQUEST)) == (0, "")
    assert len(backend.seen) < 5


async def test_a_drain_takes_calls_until_the_caller_has_heard_of_it(rig, caller):
    await status(caller, framed(REQUEST))
    caller.transport.pause_reading()
    drain = asyncio.create_task(rig.gateway.drain())
    await until_called(GrpcConnection, "retire")
    stream = caller.call(framed(REQUEST))
    caller.transport.resume_reading()
    await until(lambda: caller.is_lost)
    assert (caller.fields[stream]["grpc-status"], caller.goaways) == ("0", [2**31 - 1, stream])
    await drain


async def test_a_caller_that_stops_answering_pings_is_dropped(rig, backend, monkeypatch):
    for name in ("KEEPALIVE_S", "PING_TIMEOUT_S"):
        monkeypatch.setattr(connection, name, 0.01)
    backend.answer([delta(content="a"), HANG])
    async with http2_caller(rig) as caller:
        stream = caller.call(framed(REQUEST))
        await until(lambda: caller.data[stream])
        caller.transport.pause_reading()
        await until(lambda: backend.open_replies == 0)


async def test_a_caller_that_does_not_speak_http2_is_dropped(rig):
    reader, writer = await asyncio.open_connection(*rig.gateway.addresses["grpc"])
    writer.write(b"GET / HTTP/1.1\r\nhost: x\r\n\r\n")
    assert b"HTTP" not in await reader.read()
    writer.close()


async def test_a_caller_may_cancel_thousands_of_calls_together(caller):
    streams = [caller.call(ends=False) for _ in range(100)]
    await status(caller, framed(REQUEST))
    streams += [caller.call(ends=False) for _ in range(1900)]
    for stream in streams:
        caller.http2.reset_stream(stream, ngh2.ErrorCode.CANCEL)
    assert await status(caller, framed(REQUEST)) == (0, "")
    assert not caller.goaways
