"""Connections to backends: reuse, TLS and proxies."""

import asyncio
import ssl
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import trustme

from laneway.adapter import BackendError, SetupError, Unreachable
from laneway_backends.wire import endpoint, pool
from laneway_backends.wire.connection import TURN_BYTES
from laneway_backends.wire.endpoint import BufferedReply, Endpoint
from laneway_backends.wire.pool import SPARES
from tests.support.backend import DROP, delta
from tests.support.rig import until

LONG = bytes(range(256)) * (16 << 10)


async def post(target):
    await target.post("/x", b"{}", reply := BufferedReply())
    return reply


@pytest.fixture
def authority(monkeypatch):
    authority, trusting = trustme.CA(), ssl.create_default_context()
    authority.configure_trust(trusting)
    monkeypatch.setattr(endpoint, "_tls_context", lambda: trusting)
    return authority


def server_context(authority, name):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert(name).configure_cert(context)
    return context


async def test_one_connection_serves_many_requests(backend):
    target = Endpoint(backend.url, {})
    assert [(await post(target)).status for _ in range(3)] == [200] * 3
    assert backend.connections == 1


async def test_a_pooled_connection_that_the_server_closes_goes_unnoticed(backend):
    target = Endpoint(backend.url, {})
    await post(target)
    backend.close_connections()
    assert (await post(target)).status == 200
    backend.answer([DROP])
    assert (await post(target)).status == 200


async def test_the_pool_has_no_hidden_limit(backend):
    go_on, target = asyncio.Event(), Endpoint(backend.url, {})
    backend.default = [go_on, delta("stop")]
    calls = asyncio.gather(*(post(target) for _ in range(150)))
    await until(lambda: backend.open_replies == 150)
    go_on.set()
    assert {reply.status for reply in await calls} == {200}


@pytest.mark.parametrize(
    ("raw", "expected"),
    [
        (b"HTTP/1.0 200 OK\r\n\r\nbody", b"body"),
        (b"HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 200 OK\r\ncontent-length: 2\r\n\r\nok", b"ok"),
        (b"HTTP/1.1 200 OK\r\ncontent-length: 9\r\n\r\ncut", "broke in mid-reply"),
        (b"HTTP/1.1 200 OK\r\ncontent-length: 2\r\n\r\nokx", b"ok"),
        (b"HTTP/1.1 200 OK\r\ncontent-length: 2\r\n\r\nok" * 2, b"ok"),
        (b"SSH-2.0-OpenSSH\r\n", "not HTTP"),
        (b"", "without answering"),
    ],
)
async def test_replies_that_end_by_closing(raw, expected):
    async def answer(reader, writer):
        await reader.readuntil(b"{}")
        writer.write(raw)
        writer.close()

    async with await asyncio.start_server(answer, "127.0.0.1", 0) as server:
        target = Endpoint(f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}", {})
        if isinstance(expected, bytes):
            assert (await post(target)).content == expected
        else:
            with pytest.raises(BackendError, match=expected):
                await post(target)


async def test_tls_is_verified(fake, authority):
    good = await fake(ssl=server_context(authority, "127.0.0.1"))
    assert (await post(Endpoint(f"https://127.0.0.1:{good.port}", {}))).status == 200
    for wrong in (
        server_context(authority, "other.test"),
        server_context(trustme.CA(), "127.0.0.1"),
    ):
        with pytest.raises(BackendError, match="TLS failed"):
            await post(Endpoint(f"https://127.0.0.1:{(await fake(ssl=wrong)).port}", {}))


async def test_a_full_socket_leaves_the_loop_its_turns(backend):
    backend.default = [LONG]
    target, loop = Endpoint(backend.url, {}), asyncio.get_running_loop()

    class Watching(BufferedReply):
        had_turn, hogged = True, False

        def body(self, data):
            self.hogged |= not self.had_turn
            if len(data) >= 2 * TURN_BYTES:
                self.had_turn = False
                loop.call_soon(setattr, self, "had_turn", True)
            return super().body(data)

    for _ in range(2):
        await target.post("/x", b"{}", reply := Watching())
        assert (reply.content == LONG, reply.hogged) == (True, False)
    assert backend.connections == 1


@pytest.mark.parametrize("scheme", ["http", "https"])
async def test_a_long_reply_is_whole_when_the_server_closes_at_once(authority, scheme):
    sent = LONG[:600_000]

    class Closing(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(2)
            self.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n" + sent)

    with ThreadingHTTPServer(("127.0.0.1", 0), Closing) as server:
        if scheme == "https":
            context = server_context(authority, "127.0.0.1")
            server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        target = Endpoint(f"{scheme}://127.0.0.1:{server.server_port}", {})
        try:
            assert [len((await post(target)).content) for _ in range(10)] == [len(sent)] * 10
        finally:
            server.shutdown()


async def test_plain_http_goes_through_the_proxy_by_full_url(backend, monkeypatch):
    monkeypatch.setenv("http_proxy", backend.url)
    await post(Endpoint("http://engine.test:8000", {}))
    assert backend.seen[0].path == "http://engine.test:8000/x"


async def test_https_is_tunnelled_through_the_proxy(fake, authority, monkeypatch):
    backend, heads = await fake(ssl=server_context(authority, "api.test")), []

    async def pump(reader, writer):
        while data := await reader.read(65536):
            writer.write(data)
        writer.close()

    async def proxy(reader, writer):
        heads.append(await reader.readuntil(b"\r\n\r\n"))
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", backend.port)
        writer.write(b"HTTP/1.1 200 OK\r\n\r\n")
        await asyncio.gather(
            pump(reader, far_writer), pump(far_reader, writer), return_exceptions=True
        )

    server = await asyncio.start_server(proxy, "127.0.0.1", 0)
    monkeypatch.setenv("https_proxy", f"me:pw@127.0.0.1:{server.sockets[0].getsockname()[1]}")
    target = Endpoint("https://api.test", {"authorization": "Bearer key"})
    assert (await post(target)).status == 200
    target.close()
    server.close()
    assert heads[0].startswith(b"CONNECT api.test:443 ")
    assert b"Basic bWU6cHc=" in heads[0]
    assert b"Bearer" not in heads[0]


def test_a_malformed_proxy_is_refused_at_start_without_repeating_its_password(monkeypatch):
    monkeypatch.setenv("https_proxy", "http://me:Secret/9@127.0.0.1:3128")
    with pytest.raises(SetupError, match="https_proxy") as caught:
        Endpoint("https://api.test", {})
    assert "Secret" not in str(caught.value)


@pytest.mark.parametrize("answer", [b"HTTP/1.1 502 Bad Gateway\r\n\r\n", b""])
async def test_a_request_that_gets_no_tunnel_never_reached_the_backend(answer, monkeypatch):
    async def proxy(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        writer.write(answer)
        writer.close()

    async with await asyncio.start_server(proxy, "127.0.0.1", 0) as server:
        monkeypatch.setenv("https_proxy", f"127.0.0.1:{server.sockets[0].getsockname()[1]}")
        with pytest.raises(Unreachable, match="the proxy"):
            await post(Endpoint("https://api.test", {}))


async def test_requests_over_tls_find_their_connections_already_open(fake, authority):
    backend, go_on = await fake(ssl=server_context(authority, "127.0.0.1")), asyncio.Event()
    backend.default = [go_on, delta("stop")]
    target = Endpoint(f"https://127.0.0.1:{backend.port}", {})
    await target.get("/v1/models")
    await until(lambda: len(target._pool._idle) == SPARES)
    backend._server.close()  # No new connection can be made.
    calls = asyncio.gather(*(post(target) for _ in range(SPARES)))
    await until(lambda: backend.open_replies == SPARES)
    go_on.set()
    assert {reply.status for reply in await calls} == {200}
    target.close()


async def test_a_connection_that_has_been_idle_too_long_is_not_used(backend, monkeypatch):
    target = Endpoint(backend.url, {})
    await post(target)
    await until(lambda: target._pool._idle)
    later = time.monotonic() + pool.IDLE_TIMEOUT_S + 1
    monkeypatch.setattr(pool, "monotonic", lambda: later)
    await post(target)
    assert backend.connections == 2
