"""With no tenants, the holder of each client certificate is a tenant."""

import ssl
from datetime import datetime
from types import SimpleNamespace

import grpc
import pytest
import trustme
from cryptography import x509
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.serialization import Encoding

from laneway.client import AsyncClient, GenerateRequest, LanewayError
from laneway.policy.tenants import Tenants
from laneway.servers.tls import identity_of
from tests.support.admin import ADMIN
from tests.support.jobs import ended, numbered, state_of, submit
from tests.support.rig import HI


@pytest.fixture
def authority(tmp_path):
    ca = trustme.CA()
    ca.cert_pem.write_to_path(tmp_path / "ca")
    ca.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "own")
    ca.tls = {"cert": tmp_path / "own", "key": tmp_path / "own", "client_ca": tmp_path / "ca"}
    return ca


class Holder:
    """Calls with a new certificate."""

    def __init__(self, rig, ca, *names, key="", **subject):
        leaf, self._rig, self._key = ca.issue_cert(*names, **subject), rig, key
        self._context = ssl.create_default_context()
        ca.configure_trust(self._context)
        leaf.configure_cert(self._context)
        pems = ca.cert_pem, leaf.private_key_pem, leaf.cert_chain_pems[0]
        credentials = grpc.ssl_channel_credentials(*(pem.bytes() for pem in pems))
        self.grpc = AsyncClient(rig.address, credentials=credentials, api_key=key)

    async def http(self, path, body=None):
        url, method = self._rig.url.replace("http:", "https:") + path, "POST" if body else "GET"
        options = {"json": body, "ssl": self._context, "headers": {"x-api-key": self._key}}
        async with self._rig.session.request(method, url, **options) as reply:
            return await reply.json() if reply.ok else None


@pytest.mark.parametrize(
    ("first", "second", "is_same"),
    [
        ((["a.test"], {}), (["a.test"], {}), True),
        ((["a.test", "b.test"], {}), (["b.test", "a.test"], {}), True),
        ((["a.test"], {}), (["b.test"], {}), False),
        ((["a@a.test"], {}), (["b@a.test"], {}), False),
        ((["a.test"], {"common_name": "é"}), (["a.test"], {"common_name": "è"}), False),
        ((["a.test"], {"organization_name": "a"}), (["a.test"], {"organization_name": "b"}), False),
    ],
)
async def test_each_identity_has_its_own_data_and_cache(
    serve, backend, authority, tmp_path, first, second, is_same
):
    rig = await serve({"name": "a", "url": backend.url}, tls=authority.tls)
    owner, other = (Holder(rig, authority, *names, **more) for names, more in (first, second))
    async with owner.grpc, other.grpc:
        job = await submit(owner.grpc, tmp_path, numbered(1))
        assert state_of(await ended(owner.grpc, job)) == "completed"
        response = await owner.http("/v1/responses", {"model": "m", "input": "hi"})
        await other.grpc.generate_unary(GenerateRequest(model="m", messages=HI))
        for holder, sees in ((owner, True), (other, is_same)):
            assert bool([each async for each in holder.grpc.list_jobs()]) == sees
            assert bool(await holder.http(f"/v1/batches/{job.id}")) == sees
            assert bool((await holder.http("/v1/files"))["data"]) == sees
            assert bool(await holder.http(f"/v1/responses/{response['id']}")) == sees
    line, own, others = (each.body["cache_salt"] for each in backend.seen)
    assert (line == own, own == others) == (True, is_same)


async def test_a_certificate_can_name_a_configured_tenant(serve, backend, authority, monkeypatch):
    monkeypatch.setenv("b", "key of b")
    tenants = [
        {"name": "a", "certificate": ["a.test", "old.test"], "models": "m"},
        {"name": "b", "api_key_env": "b", "models": "other"},
    ]
    backend.models.append("other")
    rig = await serve({"name": "a", "url": backend.url}, tls=authority.tls, tenants=tenants)
    for name, subject, key, models in [
        ("a.test", {}, "", ["m"]),
        ("old.test", {}, "an SDK's placeholder", ["m"]),
        ("a.test", {}, "key of b", ["other"]),
        ("a.test", {}, "lw-revoked", None),
        ("c.test", {"common_name": "a.test"}, "", None),
    ]:
        holder = Holder(rig, authority, name, key=key, **subject)
        async with holder.grpc:
            listed = await holder.http("/v1/models")
            assert (listed and [each["id"] for each in listed["data"]]) == models
            if models:
                await holder.grpc.generate_unary(GenerateRequest(model=models[0], messages=HI))


def test_with_no_alternative_name_the_whole_subject_is_the_identity():
    def tenant_of(subject):
        name, key = x509.Name.from_rfc4514_string(subject), Ed25519PrivateKey.generate()
        serial, day = x509.random_serial_number(), datetime(2026, 1, 1)
        builder = x509.CertificateBuilder(name, name, key.public_key(), serial, day, day)
        der = builder.sign(key, None).public_bytes(Encoding.DER)
        identity = identity_of(SimpleNamespace(getpeercert=lambda binary_form: der))
        return Tenants([]).authenticate("", identity).name

    subjects = "CN=a,OU=a", "CN=a,OU=b", "CN=a", "O=a", "CN=" + "é " * 15 + "é"
    assert len(set(map(tenant_of, subjects * 2))) == len(subjects)


async def test_the_admin_key_reaches_what_was_stored_without_a_certificate(
    serve, backend, authority, tmp_path, monkeypatch
):
    monkeypatch.setenv("admin", "admin")
    plain = await serve(entry := {"name": "a", "url": backend.url})
    job = await submit(plain.grpc, tmp_path, numbered(1))
    await plain.stop()
    rig = await serve(entry, tls=authority.tls, admin=ADMIN)
    admin, other = (Holder(rig, authority, "a.test", key=key) for key in ("admin", "wrong"))
    async with admin.grpc, other.grpc:
        assert state_of(await ended(admin.grpc, job)) == "completed"
        assert await admin.http(f"/v1/batches/{job.id}")
        with pytest.raises(LanewayError, match=job.id):
            await other.grpc.get_job(job.id)
