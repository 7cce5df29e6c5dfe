"""Callers may show a JWT in place of a key, and its claims choose their tenant."""

import asyncio
import time

import jwt
import pytest
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa
from pydantic import ValidationError

from laneway.client import AsyncClient
from laneway.config.schema import Config
from laneway.config.tenants import Tenant
from laneway.core.errors import SetupError
from laneway.policy.signing_keys import discover_keys
from laneway.policy.tokens import has_claims
from tests.support.admin import ADMIN, Commands
from tests.support.issuer import Issuer
from tests.support.jobs import numbered, submit
from tests.support.rig import until

TENANTS = [{"name": name, "claims": {"groups": name}} for name in "ab"]
STRANGER = ec.generate_private_key(ec.SECP256R1())


@pytest.fixture
async def issuer():
    async with Issuer() as server:
        yield server


@pytest.fixture
def start(serve, backend, issuer):
    def start(settings=None, **keys):
        keys = {"jwt": issuer.settings | (settings or {}), "tenants": TENANTS} | keys
        return serve({"name": "only", "url": backend.url}, **keys)

    return start


@pytest.fixture
def quick_fetches(monkeypatch):
    monkeypatch.setattr("laneway.policy.signing_keys.REFRESH_EVERY_S", 0.02)
    monkeypatch.setattr("laneway.policy.signing_keys.RETRY_AFTER_S", 0.02)


async def test_claims_choose_the_tenant_and_the_user(start, issuer, protocol, monkeypatch, caplog):
    monkeypatch.setenv("admin", "admin")
    rig = await start(admin=ADMIN)
    tokens = issuer.token(groups="b", sub="ann"), issuer.token(groups=["x", "b", "a"], sub="bo")
    for token in tokens:
        assert not (await rig.ask(protocol, key=token)).error
    refused = await rig.ask(protocol, key=issuer.token(groups=["ab"]))
    assert (refused.error, "match no tenant" in refused.message) == ("forbidden_by_policy", True)
    rows = await Commands(rig.address).json("usage", "--by", "tenant,user")
    assert [(row["tenant"], row["user"]) for row in rows if row["tenant"]] == [
        ("a", "bo"),
        ("b", "ann"),
    ]
    assert not any(token in caplog.text for token in tokens)


async def test_each_faulty_token_is_refused_with_its_cause(start, issuer, protocol):
    rig, now = await start(), time.time()
    for token, cause in [
        (issuer.token(exp=now - 1), "has expired"),
        (issuer.token(exp=None), "lacks one of the claims"),
        (issuer.token(exp=float("nan")), "well-formed"),
        (issuer.token(exp=float("inf")), "well-formed"),
        (issuer.token(aud=None), "lacks one of the claims"),
        (issuer.token(aud=["lane", "way"]), "another audience"),
        (issuer.token(iss=issuer.url[:-1]), "another issuer"),
        (issuer.token(iss=None), "another issuer"),
        (issuer.token(nbf=now + 600), "not valid yet"),
        (issuer.token(key=STRANGER), "wrong signature"),
        (issuer.token(key="x" * 32, algorithm="HS256"), "algorithm"),
        (issuer.token(algorithm="none"), "algorithm"),
        (issuer.token(kid="other"), "does not list"),
        ("a.b.c", "well-formed"),
        ("..", "well-formed"),
    ]:
        result = await rig.ask(protocol, key=token)
        assert (result.error, cause in result.message) == ("invalid_api_key", True), cause
    assert not (await rig.ask(protocol, key=issuer.token(iat=now + 30, nbf=now + 30))).error


async def test_a_token_is_verified_once_and_still_expires(start, issuer, monkeypatch):
    rig, token, decode, calls = await start(), issuer.token(), jwt.decode, []
    monkeypatch.setattr(jwt, "decode", lambda *a, **k: calls.append(1) or decode(*a, **k))
    for _ in range(3):
        assert not (await rig.ask("http", key=token)).error
    assert len(calls) == 1
    later = time.time() + 3601
    monkeypatch.setattr(time, "time", lambda: later)
    assert "has expired" in (await rig.ask("http", key=token)).message


async def test_a_new_key_works_at_once_and_a_withdrawn_one_stops(start, issuer, protocol):
    rig, old = await start(), issuer.token()
    assert not (await rig.ask(protocol, key=old)).error
    issuer.rotate("second")
    issuer.answers.clear()
    calls = asyncio.gather(*(rig.ask(protocol, key=issuer.token()) for _ in range(5)))
    await until(lambda: issuer.fetches == 2)
    issuer.answers.set()
    assert [result.error for result in await calls] == [""] * 5
    assert (await rig.ask(protocol, key=old)).error == "invalid_api_key"
    assert issuer.fetches == 2
    await until(lambda: not rig.gateway.permits.memory.used)


async def test_an_upload_waits_for_the_first_keys(start, issuer, tmp_path):
    issuer.answers.clear()
    rig = await start()
    sdk = rig.openai.with_options(api_key=issuer.token())
    upload = asyncio.create_task(sdk.files.create(file=("a", b"x" * 900_000), purpose="batch"))
    await until(lambda: rig.gateway.permits.memory.used)
    issuer.answers.set()
    assert (await upload).bytes == 900_000


async def test_callers_that_wait_for_keys_take_little_memory(start, issuer, monkeypatch):
    monkeypatch.setattr("laneway.serving.permits.UNVERIFIED_SHARE", 0)
    issuer.answers.clear()
    result = await (await start()).ask("http", key=issuer.token())
    assert (result.error, result.retry_after_s) == ("unavailable", 1)
    issuer.answers.set()


async def test_unknown_key_ids_cause_one_fetch(start, issuer, monkeypatch):
    monkeypatch.setattr("laneway.policy.signing_keys.RETRY_AFTER_S", 600)
    rig = await start()
    assert not (await rig.ask("http", key=issuer.token())).error
    for number in range(10):
        assert (await rig.ask("http", key=issuer.token(kid=f"k{number}"))).error
    assert issuer.fetches == 2


async def test_known_keys_work_while_the_issuer_is_down(quick_fetches, start, issuer, caplog):
    rig = await start()
    await until(lambda: issuer.fetches > 1)
    issuer.is_up = False
    await until(lambda: any("status 503" in getattr(r, "cause", "") for r in caplog.records))
    assert not (await rig.ask("http", key=issuer.token())).error
    assert (await rig.ask("http", key=issuer.token(kid="new"))).error == "unavailable"
    assert "laneway_issuer_up 0" in await rig.scrape()
    issuer.is_up = True
    await rig.until_metric("issuer_up", 1)


@pytest.mark.parametrize(
    ("discovery", "cause"),
    [
        ({"issuer": "https://other.test"}, "names the issuer 'https://other.test'"),
        ({"jwks_uri": "file:///keys"}, "expected a URL"),
        ({"jwks_uri": "http://keys.invalid/keys"}, "does not begin with https"),
        ({"jwks_uri": None}, "jwks_uri"),
    ],
)
async def test_a_faulty_discovery_document_is_named(issuer, discovery, cause):
    issuer.discovery = discovery
    with pytest.raises(SetupError, match=cause):
        await asyncio.to_thread(discover_keys, issuer.url)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
async def test_keys_can_come_from_a_file(start, issuer, tmp_path, encoding):
    issuer.keys |= {
        "rsa": rsa.generate_private_key(65537, 2048),
        "short": rsa.generate_private_key(65537, 1024),
        "ed": ed25519.Ed25519PrivateKey.generate(),
    }
    (path := tmp_path / "keys.json").write_text(issuer.key_set(), encoding, newline="\r\n")
    rig = await start({"jwks_file": path})
    for kid, algorithm in [("first", "ES256"), ("rsa", "RS256"), ("rsa", "PS512"), ("ed", "EdDSA")]:
        assert not (await rig.ask("http", key=issuer.token(kid, algorithm=algorithm))).error
    assert "does not list" in (await rig.ask("http", key=issuer.token("short", STRANGER))).message
    path.unlink()
    await rig.gateway.reload_keys()
    assert (await rig.ask("http", key=issuer.token())).error == "invalid_api_key"
    assert not issuer.fetches


async def test_a_tenant_that_returns_with_the_same_claims_has_its_data(start, issuer, tmp_path):
    async def jobs_of(rig):
        async with AsyncClient(rig.address, api_key=issuer.token()) as client:
            return [job.id async for job in client.list_jobs()]

    rig = await start()
    async with AsyncClient(rig.address, api_key=issuer.token()) as client:
        job = await submit(client, tmp_path, numbered(1))
    config = rig.gateway.config
    await rig.gateway.reload(config.model_copy(update={"tenants": config.tenants[1:]}))
    assert (await rig.ask("http", key=issuer.token())).error == "forbidden_by_policy"
    await rig.gateway.reload(config)
    assert await jobs_of(rig) == [job.id]


@pytest.mark.parametrize(
    ("wanted", "found", "matches"),
    [
        ({"tid": 12}, {"tid": "12"}, True),
        ({"ok": True}, {"ok": True}, True),
        ({"ok": True}, {"ok": 1}, False),
        ({"g": ["a", "b"]}, {"g": ["b"]}, True),
        ({"g": "a", "h": "b"}, {"g": "a"}, False),
        ({"g": "None"}, {}, False),
        ({"g": "a"}, {"g": {"a": 1}}, False),
        ({"realm": {"roles": "a"}}, {"realm": {"roles": ["a"]}}, True),
        ({"realm": {"roles": "a"}}, {"realm": "roles"}, False),
    ],
)
def test_how_claims_are_compared(wanted, found, matches):
    assert has_claims(found, Tenant(name="t", claims=wanted).claims) == matches


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"tenants": []}, "add a tenant with `claims`"),
        ({"jwt": None}, "add `jwt`"),
        ({"jwt": {"issuer": "http://id.test", "audience": "a"}}, "must begin with https"),
        ({"jwt": {"issuer": "https://id.test"}}, "audience"),
        ({"jwt": {"issuer": "https://id.test", "audience": []}}, "audience"),
        ({"tenants": [{"name": "a", "claims": {}}]}, "expected a claim"),
        ({"tenants": [{"name": "a", "claims": {"g": None}}]}, "needs a value"),
        ({"tenants": [{"name": "a", "certificate": "a"}]}, "add `tls.client_ca`"),
    ],
)
def test_settings_that_would_let_in_anybody_or_nobody_are_refused(keys, cause):
    usual = {"jwt": {"issuer": "https://id.test", "audience": "a"}, "tenants": TENANTS}
    backends = [{"name": "a", "adapter": "vllm", "url": "127.0.0.1:1"}]
    with pytest.raises(ValidationError, match=cause):
        Config.model_validate({"backends": backends} | usual | keys)
