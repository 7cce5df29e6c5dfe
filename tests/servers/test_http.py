"""The HTTP server's framing and limits, on raw sockets."""

import asyncio
import gc
import re
import socket
import weakref
from functools import partial

import pytest

from laneway.core.request import MAX_REQUEST_BYTES
from laneway.servers.http import connection
from laneway.servers.listener import Listener
from tests.support.rig import until

POST = b"POST /echo HTTP/1.1\r\nhost: x\r\n"
CLOSE = b"connection: close\r\n"
HANGING = weakref.WeakSet()


class Handler(connection.Handler):
    upload_routes, max_body_bytes = (), MAX_REQUEST_BYTES

    def screen(self, exchange, body_bytes):
        pass

    async def handle(self, exchange):
        if exchange.refusal:
            exchange.respond(exchange.refusal_status or 500, {}, b"")
        elif exchange.path in ("/hang", "/refuse-slowly"):
            HANGING.add(exchange)
            if exchange.path != "/hang":
                exchange.on_refused()
            await asyncio.Event().wait()
        elif exchange.path == "/crash":
            raise RuntimeError
        elif exchange.path == "/stream":
            exchange.begin({})
            exchange.write(b"a")
            exchange.end(b"b")
        else:
            await asyncio.sleep(0)
            exchange.respond(200, {}, b"<%b>" % exchange.body)


@pytest.fixture
async def connect():
    listener, writers = socket.create_server(("127.0.0.1", 0)), []

    async def connect():
        reader, writer = await asyncio.open_connection(*listener.getsockname())
        writers.append(writer)
        return reader, writer

    server = Listener(partial(connection.HttpConnection, Handler()), listener, max_connections=8)
    async with server:
        connect.port = server.port
        yield connect
        for writer in writers:
            writer.close()


@pytest.fixture
def send(connect):
    """Sends pieces one read apart, and returns all that comes back until the server closes."""

    async def send(*pieces):
        reader, writer = await connect()
        for piece in pieces:
            writer.write(piece)
            await asyncio.sleep(0.001)
        return await reader.read()

    return send


async def test_a_request_is_read_the_same_byte_by_byte(send):
    request = POST + CLOSE + b"transfer-encoding: chunked\r\n\r\n2\r\nhe\r\n1\r\ny\r\n0\r\n\r\n"
    whole = await send(request)
    assert whole.endswith(b"<hey>")
    in_pieces = await send(*(bytes([byte]) for byte in request))
    assert re.sub(b"date: .*", b"", in_pieces) == re.sub(b"date: .*", b"", whole)


async def test_pipelined_requests_are_answered_in_order(send):
    reply = await send(
        POST + b"content-length: 1\r\n\r\n1" + POST + CLOSE + b"content-length: 1\r\n\r\n2"
    )
    assert reply.index(b"<1>") < reply.index(b"<2>")


async def test_a_caller_that_expects_100_continue_gets_it(connect):
    reader, writer = await connect()
    writer.write(POST + CLOSE + b"expect: 100-continue\r\ncontent-length: 1\r\n\r\n")
    assert await reader.readuntil(b"\r\n\r\n") == b"HTTP/1.1 100 Continue\r\n\r\n"
    writer.write(b"x")
    assert (await reader.read()).endswith(b"<x>")


async def test_an_offer_to_upgrade_to_http2_does_not_lose_the_body(send):
    offer = b"connection: Upgrade, close\r\nupgrade: h2c\r\ncontent-length: 3\r\n\r\n"
    assert (await send(POST + offer + b"h", b"ey")).endswith(b"<hey>")


async def test_a_stream_is_chunked_except_for_http_1_0(send):
    chunked = await send(b"GET /stream HTTP/1.1\r\nhost: x\r\n" + CLOSE + b"\r\n")
    assert chunked.endswith(b"\r\n\r\n1\r\na\r\n1\r\nb\r\n0\r\n\r\n")
    assert (await send(b"GET /stream HTTP/1.0\r\n\r\n")).endswith(b"\r\n\r\nab")


@pytest.mark.parametrize(
    ("pieces", "status"),
    [
        ([b"\x16\x03\x01\x02\x00"], 400),
        ([b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"], 400),
        ([POST + b"content-length: 1\r\ntransfer-encoding: chunked\r\n\r\n"], 400),
        ([POST + b"content-length: 99999999999\r\n\r\n"], 413),
        ([POST + b"transfer-encoding: chunked\r\n\r\n", b"3000000\r\n" + b"x" * (33 << 20)], 413),
        ([POST + b"x: " + b"y" * 70_000], 431),
        ([POST + b"x: " + b"y" * 70_000 + b"\r\n\r\n"], 431),
        ([POST + b"transfer-encoding: chunked\r\n\r\n0\r\nx: " + b"y" * 2_000_000], 431),
        ([POST + b"".join(b"x%d: y\r\n" % n for n in range(300))], 431),
        ([POST + b"transfer-encoding: chunked\r\n\r\n" + b"1\r\nx\r\n" * 5000], 400),
        ([b"GET /echo HTTP/1.1\r\n\r\n"], 400),
        ([b"CONNECT example:443 HTTP/1.1\r\n\r\n"], 405),
        ([b"GET /crash HTTP/1.1\r\nhost: x\r\n\r\n"], 500),
    ],
)
async def test_what_cannot_be_served_gets_a_status(connect, pieces, status):
    reader, writer = await connect()
    writer.writelines(pieces)
    assert (await reader.readline()).split()[1] == b"%d" % status


async def test_an_unfinished_head_behind_another_request_is_bounded_too(connect):
    reader, writer = await connect()
    headers = b"".join(b"x%d: %b\r\n" % (n, b"y" * 2000) for n in range(40))
    writer.write(POST + b"content-length: 0\r\n\r\n" + POST + headers)
    assert b"HTTP/1.1 431" in await reader.read()


async def test_large_headers_share_a_bound_and_small_ones_still_pass(connect, send, monkeypatch):
    monkeypatch.setattr("laneway.servers.port.MAX_ARRIVING_HEAD_BYTES", 100_000)
    large = POST + CLOSE + b"x: " + b"y" * 60_000
    reader, slow = await connect()
    slow.write(large)
    await until(lambda: connect.port._head_bytes >= 60_000)
    refused, writer = await connect()
    writer.write(large)
    assert b" 503 " in await refused.readline()
    assert (await send(POST, CLOSE, b"\r\n")).endswith(b"<>")
    slow.write(b"\r\n\r\n")
    assert (await reader.read()).endswith(b"<>")
    assert (await send(large, b"\r\n\r\n")).endswith(b"<>")


async def test_a_sender_that_stalls_is_dropped(connect, monkeypatch):
    monkeypatch.setattr("laneway.servers.http.connection.SEND_TIMEOUT_S", 0.01)
    reader, writer = await connect()
    writer.write(POST)
    assert await reader.read() == b""


@pytest.mark.parametrize(
    "request_bytes",
    [
        b"GET /stream HTTP/1.0\r\n%b\r\n",
        b"GET http://x HTTP/1.1\r\nhost: x\r\n%b\r\n",
        POST + b"%btransfer-encoding: chunked\xa0\r\n\r\n1\r\na\r\n0\r\n\r\n",
    ],
)
async def test_an_offer_to_upgrade_changes_no_answer(send, request_bytes):
    offer = b"upgrade: h2c\r\nconnection: upgrade, close\r\n"
    offered, plain = [await send(request_bytes % each) for each in (offer, CLOSE)]
    assert re.sub(b"date: .*", b"", offered) == re.sub(b"date: .*", b"", plain)


@pytest.mark.parametrize(("path", "status"), [(b"/hang", b" 503 "), (b"/refuse-slowly", b" 200 ")])
async def test_a_delayed_refusal_gives_up_its_connection_to_a_new_one(connect, path, status):
    HANGING.clear()
    for _ in range(8):
        (await connect())[1].write(b"GET %b HTTP/1.1\r\nhost: x\r\n\r\n" % path)
    await until(lambda: len(HANGING) == 8)
    reader, writer = await connect()
    writer.write(POST + b"\r\n")
    assert status in await reader.readline()


async def test_a_request_whose_caller_left_is_freed_without_the_garbage_collector(connect):
    HANGING.clear()
    gc.disable()
    try:
        _, writer = await connect()
        writer.write(b"GET /hang HTTP/1.1\r\nhost: x\r\n\r\n")
        await until(lambda: HANGING)
        writer.transport.abort()
        await until(lambda: not HANGING)
    finally:
        gc.enable()
