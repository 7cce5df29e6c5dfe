import asyncio
import socket
import ssl

import aiohttp
import grpc
import pytest
import trustme

from laneway.client import AsyncClient, LanewayError
from laneway.core.errors import SetupError
from tests.support.backend import words
from tests.support.rig import HI, until


class Authority:
    """Writes its own certificate, and one that it has signed, under a name."""

    def __init__(self, folder, name):
        ca, (self.ca, self.cert, self.key) = trustme.CA(), (folder / f"{name}.{n}" for n in "123")
        leaf = ca.issue_cert("127.0.0.1")
        ca.cert_pem.write_to_path(self.ca)
        leaf.cert_chain_pems[0].write_to_path(self.cert)
        leaf.private_key_pem.write_to_path(self.key)
        self.pair = {"cert": self.cert, "key": self.key}


@pytest.fixture
def authority(tmp_path):
    return lambda name: Authority(tmp_path, name)


async def admits(rig, protocol, trusted, shown=None):
    """Whether a new connection gets an answer."""
    try:
        if protocol == "grpc":
            files = trusted.ca, *((shown.key, shown.cert) if shown else ())
            credentials = grpc.ssl_channel_credentials(*(path.read_bytes() for path in files))
            async with AsyncClient(rig.address, credentials=credentials) as client:
                return bool(await client.list_models())
        context = ssl.create_default_context(cafile=trusted.ca)
        if shown:
            context.load_cert_chain(shown.cert, shown.key)
        url = rig.url.replace("http:", "https:")
        async with rig.session.get(f"{url}/v1/models", ssl=context) as reply:
            return reply.status == 200
    except (LanewayError, aiohttp.ClientError):
        return False


async def test_a_server_with_tls_takes_a_new_certificate(serve, backend, authority, protocol):
    entry, old, new = {"name": "a", "url": backend.url}, authority("old"), authority("new")
    rig = await serve(entry, tls=old.pair)
    assert await admits(rig, protocol, old)
    assert await rig.metric("backend_up") == 1  # The admin port stays plain, for probes.
    await rig.reload(entry, tls=new.pair)
    assert (await admits(rig, protocol, old), await admits(rig, protocol, new)) == (False, True)


async def test_mutual_tls_admits_only_the_current_authority(serve, backend, authority, protocol):
    entry, (own, old, new) = {"name": "a", "url": backend.url}, map(authority, "abc")
    rig = await serve(entry, tls=own.pair | {"client_ca": old.ca})
    assert [await admits(rig, protocol, own, each) for each in (None, old, new)] == [
        False,
        True,
        False,
    ]
    await rig.reload(entry, tls=own.pair | {"client_ca": new.ca})
    assert [await admits(rig, protocol, own, each) for each in (None, old, new)] == [
        False,
        False,
        True,
    ]


@pytest.mark.parametrize("version", [ssl.TLSVersion.TLSv1_2, ssl.TLSVersion.TLSv1_3])
async def test_no_session_outlives_its_authority(serve, backend, authority, version):
    entry, (own, old, new) = {"name": "a", "url": backend.url}, map(authority, "abc")
    rig = await serve(entry, tls=own.pair | {"client_ca": old.ca})
    context = ssl.create_default_context(cafile=own.ca)
    context.load_cert_chain(old.cert, old.key)
    context.maximum_version = version

    def visit(session=None):
        plain = socket.create_connection(rig.gateway.addresses["http"], 5)
        with context.wrap_socket(plain, server_hostname="127.0.0.1", session=session) as secure:
            secure.sendall(b"GET /v1/models HTTP/1.1\r\nhost: a\r\n\r\n")
            if b"200 OK" not in secure.recv(9999):
                raise ConnectionError
            session = secure.session
            secure.unwrap()  # Only a session that ends cleanly is kept.
            return session

    session = await asyncio.to_thread(visit)
    await rig.reload(entry, tls=own.pair | {"client_ca": new.ca})
    with pytest.raises((ssl.SSLError, ConnectionError)):
        await asyncio.to_thread(visit, session)


async def test_the_client_finds_its_certificates_in_the_environment(
    serve, backend, authority, monkeypatch
):
    own = authority("own")
    rig = await serve({"name": "a", "url": backend.url}, tls=own.pair | {"client_ca": own.ca})
    for part in ("ca", "cert", "key"):
        monkeypatch.setenv(f"LANEWAY_TLS_{part.upper()}", str(getattr(own, part)))
    async with AsyncClient(rig.address) as client:
        assert await client.list_models()


async def test_a_key_of_another_certificate_is_a_plain_error(serve, backend, authority):
    mixed = authority("a").pair | {"key": authority("b").key}
    with pytest.raises(SetupError, match="not a PEM certificate and its key"):
        await serve({"name": "a", "url": backend.url}, tls=mixed)


async def test_a_backend_with_a_private_authority_that_asks_for_a_certificate(
    serve, fake, authority
):
    own = authority("own")
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=own.ca)
    context.verify_mode = ssl.CERT_REQUIRED
    context.load_cert_chain(own.cert, own.key)
    url = (await fake(ssl=context)).url.replace("http:", "https:")
    entry = {"name": "a", "url": url, "models": "m"}
    rig = await serve(entry)
    assert "TLS failed" in (await rig.ask("http")).message
    await rig.reload(entry | {"tls": own.pair | {"ca": own.ca}})
    assert (await rig.ask("http")).text == "one two three"


async def test_connections_that_never_shake_hands_make_way(serve, backend, authority, monkeypatch):
    monkeypatch.setattr("laneway.gateway.assembly.open_file_limit", lambda: 140)
    rig = await serve({"name": "a", "url": backend.url}, tls=(own := authority("own")).pair)
    bare = [await asyncio.open_connection(*rig.gateway.addresses["http"]) for _ in range(30)]
    async with asyncio.timeout(5):
        assert await bare[0][0].read() == b""
    assert await admits(rig, "http", own)
    for _, writer in bare:
        writer.close()


async def test_a_large_reply_counts_until_it_is_read(serve, backend, authority):
    rig = await serve({"name": "a", "url": backend.url}, tls=(own := authority("own")).pair)
    backend.answer(words(*["x" * (1 << 20)] * 16))
    url, context = rig.url.replace("http:", "https:"), ssl.create_default_context(cafile=own.ca)
    body = {"model": "m", "messages": HI}
    async with rig.session.post(f"{url}/v1/chat/completions", json=body, ssl=context) as reply:
        async with rig.session.get(f"{url}/v1/models", ssl=context) as later:
            assert later.status == 200
        assert rig.gateway.permits.memory.used > 16 << 20
        assert len(await reply.read()) > 16 << 20
    await until(lambda: not rig.gateway.permits.memory.used)
