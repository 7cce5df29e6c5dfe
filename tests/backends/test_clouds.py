"""Vertex, Bedrock and Azure, with the vendors' own libraries and SDKs, against a local server.

Every test gives explicit credentials, and a library that tried another host would be stopped.
"""

import asyncio
import json
import logging
import os
import socket
import ssl
import sys
import time

import anthropic
import jwt
import openai
import pytest
import trustme
import yaml
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa
from openai.providers import bedrock

from laneway.adapter import BackendError, InvalidRequest, SetupError
from laneway.cli.check import run_check
from laneway.config.plugins import find_adapter
from laneway_backends.wire import credentials
from laneway_backends.wire.endpoint import Endpoint
from tests.backends.calls import Kept, chat
from tests.support.backend import failure
from tests.support.claude import text
from tests.support.cloud import AWS_KEYS, BEDROCK_KEY, Cloud
from tests.support.rig import HI, until

pytestmark = pytest.mark.filterwarnings("ignore:The load_credentials_from_dict method")

CLAUDE = "claude-haiku-4-5@20251001"
NATIVE = {"max_tokens": 9, "messages": [{"role": "user", "content": [text("hi")]}], "stream": True}


@pytest.fixture(autouse=True)
def no_other_host(monkeypatch, tmp_path):
    for name in list(os.environ):
        if name.upper().startswith(("AWS_", "AZURE_", "GOOGLE_")) or "proxy" in name.lower():
            monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    look_up, others = socket.getaddrinfo, []

    def loopback_only(host, *rest, **options):
        if host != "127.0.0.1":
            others.append(host)
            raise socket.gaierror
        return look_up(host, *rest, **options)

    monkeypatch.setattr(socket, "getaddrinfo", loopback_only)
    yield
    assert not others


@pytest.fixture(scope="module")
def private_key():
    return rsa.generate_private_key(65537, 2048)


@pytest.fixture
async def cloud(tmp_path, monkeypatch):
    authority, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(tmp_path / "ca.pem"))
    server = await Cloud().start(context)
    yield server
    await server.stop()


@pytest.fixture
def entries(cloud, tmp_path, monkeypatch, private_key):
    """A backend for each cloud, with its credentials in the usual place."""
    pem = private_key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    account = {"type": "service_account", "client_email": "a@p.test", "private_key": pem.decode()}
    file = tmp_path / "sa.json"
    file.write_text(json.dumps(account | {"token_uri": f"{cloud.url}/token"}), "utf-8-sig")
    variables = {
        "AWS_ACCESS_KEY_ID": "AKIDEXAMPLE",
        "AWS_SECRET_ACCESS_KEY": AWS_KEYS["AKIDEXAMPLE"],
        "AWS_SESSION_TOKEN": "aws-session-secret",
        "AZURE_TOKEN_CREDENTIALS": "EnvironmentCredential",
        "AZURE_AUTHORITY_HOST": cloud.tls_url,
        "AZURE_TENANT_ID": "tenant",
        "AZURE_CLIENT_ID": "client",
        "AZURE_CLIENT_SECRET": "azure-client-secret",
    }
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    own = {
        "vertex": {"project": "p", "location": "us-east5", "credentials_file": str(file)},
        "bedrock": {"region": "us-east-1", "url": f"{cloud.url}/openai/v1"},
        "openai": {"entra": True, "url": f"{cloud.url}/openai/v1"},
        "anthropic": {"entra": True, "url": f"{cloud.url}/anthropic/v1"},
    }
    usual = {"name": "a", "url": f"{cloud.url}/v1", "models": [CLAUDE]}
    return {adapter: usual | {"adapter": adapter} | keys for adapter, keys in own.items()}


@pytest.fixture
async def make(entries):
    made = []

    def make(adapter, **keys):
        kind = find_adapter(adapter)
        made.append(kind(kind.Settings.model_validate(entries[adapter] | keys)))
        return made[-1]

    yield make
    for each in made:
        await each.close()


@pytest.fixture
def clock(monkeypatch):
    """How far ahead of the real clock the renewals are."""
    ahead = [0.0]
    monkeypatch.setattr(credentials, "time", lambda: time.time() + ahead[0])
    return ahead


async def ask(adapter, model=CLAUDE):
    await adapter.generate(chat(model=model, max_tokens=9), kept := Kept())
    assert kept.output.text == "Hi."


def assert_same_call(cloud, *headers):
    ours, theirs = cloud.seen[-2:]
    assert (ours.path, ours.body) == (theirs.path, theirs.body)
    assert [ours.headers[name] for name in headers] == [theirs.headers[name] for name in headers]


async def test_claude_on_vertex_is_called_as_the_sdk_calls_it(make, cloud, private_key):
    await ask(make("vertex"))
    claims = jwt.decode(
        cloud.grants[0]["assertion"],
        private_key.public_key(),
        ["RS256"],
        options={"verify_aud": False},
    )
    assert claims["scope"] == "https://www.googleapis.com/auth/cloud-platform"
    place = {"region": "us-east5", "project_id": "p", "base_url": f"{cloud.url}/v1"}
    async with anthropic.AsyncAnthropicVertex(access_token="secret-token-1", **place) as sdk:
        version = {"anthropic_version": "vertex-2023-10-16"}
        await (await sdk.messages.create(model=CLAUDE, extra_body=version, **NATIVE)).close()
    assert_same_call(cloud, "authorization", "content-type")


async def test_the_same_vertex_backend_serves_other_models_by_openais_api(make, cloud):
    vertex = make("vertex")
    for model in (CLAUDE, "gemini-3-pro", "openai/gpt-oss-120b-maas"):
        await ask(vertex, model)
    path = "/v1/projects/p/locations/us-east5/endpoints/openapi/chat/completions"
    others = [(path, "google/gemini-3-pro"), (path, "openai/gpt-oss-120b-maas")]
    assert [(seen.path, seen.body["model"]) for seen in cloud.seen[1:]] == others
    assert len(cloud.grants) == 1


@pytest.mark.parametrize("location", ["us-east5", "global", "eu"])
def test_vertexs_address_is_the_sdks(make, location):
    sdk = anthropic.AnthropicVertex(region=location, project_id="p", access_token="-")
    assert make("vertex", url=None, location=location).endpoint.url.startswith(str(sdk.base_url))


async def test_claude_on_bedrock_is_called_as_the_sdk_calls_it(make, cloud, monkeypatch):
    monkeypatch.setenv("AWS_BEARER_TOKEN_BEDROCK", BEDROCK_KEY)
    monkeypatch.setitem(sys.modules, "laneway_backends.credentials.aws", None)  # It needs no extra.
    await ask(make("bedrock"))
    place = {"base_url": f"{cloud.url}/anthropic", "api_key": BEDROCK_KEY}
    async with anthropic.AsyncAnthropicBedrockMantle(aws_region="us-east-1", **place) as sdk:
        version = {"anthropic-version": "2023-06-01"}
        await (await sdk.messages.create(model=CLAUDE, extra_headers=version, **NATIVE)).close()
    assert_same_call(cloud, "authorization", "anthropic-version")


async def test_bedrock_accepts_our_signature_as_it_does_the_sdks(make, cloud):
    ours = make("bedrock", headers={"X-Amzn-Bedrock-Trace": "ENABLED"})
    await ask(ours)
    assert "x-amzn-bedrock-trace" in cloud.seen[0].headers["authorization"]
    await ask(ours, "openai.gpt-oss-120b-1:0")
    provider = bedrock(endpoint="runtime", region="us-east-1", base_url=f"{cloud.url}/openai/v1")
    async with openai.AsyncOpenAI(provider=provider) as sdk:
        options = {"stream": True, "stream_options": {"include_usage": True}}
        reply = await sdk.chat.completions.create(
            model="openai.gpt-oss-120b-1:0", messages=HI, max_completion_tokens=9, **options
        )
        await reply.close()
    assert_same_call(cloud, "x-amz-security-token")
    assert all("/us-east-1/bedrock/" in seen.headers["authorization"] for seen in cloud.seen)


@pytest.mark.parametrize(
    ("url", "chats", "messages"),
    [
        (None, "/openai/v1", "/anthropic/v1"),
        (
            "https://vpce-1.bedrock-runtime.us-east-1.vpce.amazonaws.com",
            "/openai/v1",
            "/anthropic/v1",
        ),
        ("https://bedrock-mantle.us-east-1.api.aws/v1", "/v1", "/anthropic/v1"),
        ("https://proxy.test/aws/anthropic/v1", "/aws/openai/v1", "/aws/anthropic/v1"),
        ("https://proxy.test/v1", "/v1", "/v1"),
    ],
)
def test_bedrocks_url_gives_both_apis_their_paths(make, url, chats, messages):
    adapter = make("bedrock", url=url)
    assert adapter.route_of(chat()) == f"{chats}/chat/completions"
    assert adapter.route_of(chat(model=CLAUDE)) == f"{messages}/messages"


@pytest.mark.parametrize("adapter", ["anthropic", "bedrock"])
@pytest.mark.parametrize("path", ["", "/v1/", "/v1/messages"])
def test_a_url_may_be_an_sdks_or_that_of_the_route(make, adapter, path):
    made = make(adapter, url=f"https://cloud.test/anthropic{path}")
    assert made.route_of(chat(model=CLAUDE)) == "/anthropic/v1/messages"


async def test_expired_aws_keys_are_read_again_from_their_file(make, cloud, tmp_path, monkeypatch):
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"):
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(file := tmp_path / "credentials"))
    adapter = make("bedrock")
    for key, secret in AWS_KEYS.items():
        file.write_text(f"[default]\naws_access_key_id={key}\naws_secret_access_key={secret}\n")
        await ask(adapter)
        assert key in cloud.seen[-1].headers["authorization"]
        cloud.valid.remove(key)


@pytest.mark.parametrize(
    ("adapter", "scope"), [("openai", "cognitiveservices.azure.com"), ("anthropic", "ai.azure.com")]
)
async def test_azure_is_sent_an_entra_token_and_no_key(make, cloud, adapter, scope):
    await ask(make(adapter))
    assert cloud.grants[0]["scope"] == f"https://{scope}/.default"
    assert cloud.seen[0].headers["authorization"] == "Bearer secret-token-1"
    assert cloud.seen[0].headers.keys().isdisjoint({"api-key", "x-api-key"})


@pytest.mark.parametrize("adapter", ["vertex", "openai"])
async def test_one_token_serves_all_callers_and_one_more_follows_a_401(make, cloud, adapter):
    adapter = make(adapter)
    for grants in (1, 2):
        await asyncio.gather(*(ask(adapter) for _ in range(8)))
        assert (len(cloud.grants), len(cloud.seen)) == (grants, 8 * grants)
        cloud.valid.clear()


async def test_a_token_is_renewed_ahead_of_time_while_calls_go_on(make, cloud, clock):
    await ask(vertex := make("vertex"))
    cloud.may_issue.clear()
    clock[0] = 3400
    await vertex.probe()
    await until(lambda: len(cloud.grants) == 2)
    await ask(vertex)  # The server that holds up the library is on this very loop.
    assert cloud.seen[-1].headers["authorization"] == "Bearer secret-token-1"
    clock[0] = 0
    cloud.may_issue.set()

    async def has_the_new_token():
        await ask(vertex)
        return cloud.seen[-1].headers["authorization"] == "Bearer secret-token-2"

    await until(has_the_new_token)
    assert len(cloud.grants) == 2


async def test_a_failed_renewal_matters_only_once_the_token_expires(make, cloud, clock, caplog):
    await ask(vertex := make("vertex"))
    cloud.token_refusal, clock[0] = {"error": "invalid_grant"}, 3400
    await ask(vertex)
    await until(lambda: "a renewal failed" in caplog.text)
    await ask(vertex)
    clock[0] = 3700
    for _ in range(3):
        with pytest.raises(BackendError, match="invalid_grant"):
            await ask(vertex)
    assert len(cloud.grants) == 3
    cloud.token_refusal, clock[0] = None, 3710
    await ask(vertex)


async def test_tokens_that_are_always_refused_are_not_fetched_for_every_call(make, cloud, clock):
    cloud.issues_valid, vertex = False, make("vertex")
    for _ in range(5):
        with pytest.raises(BackendError, match="refused the Google credentials"):
            await ask(vertex)
    assert len(cloud.grants) == 2
    cloud.issues_valid, clock[0] = True, 10
    await ask(vertex)


async def test_a_caller_that_leaves_does_not_stop_the_fetch_for_the_others(make, cloud):
    cloud.may_issue.clear()
    vertex = make("vertex")
    leaving, staying = (asyncio.create_task(ask(vertex)) for _ in range(2))
    await until(lambda: cloud.grants)
    leaving.cancel()
    cloud.may_issue.set()
    await staying
    assert len(cloud.grants) == 1


@pytest.mark.parametrize(("status", "kind"), [(400, InvalidRequest), (403, BackendError)])
@pytest.mark.parametrize("model", [CLAUDE, "gemini-3-pro"])
async def test_an_error_does_not_repeat_a_token_or_a_header(make, cloud, status, kind, model):
    cloud.refusal = status, "No: secret-token-1 and team-secret."
    with pytest.raises(kind) as raised:
        await ask(make("vertex", headers={"x-team": "Basic team-secret"}), model)
    assert raised.value.detail == "No: [hidden] and [hidden]."
    assert len(cloud.grants) == 1


@pytest.fixture
def check(tmp_path, capsys, caplog):
    """Runs `laneway check --probe`, and returns its errors. It must show and log no secret."""

    async def check(entry):
        caplog.set_level(logging.DEBUG)
        price = {"price": {"input_per_mtok": 1, "output_per_mtok": 1}}
        (path := tmp_path / "laneway.yaml").write_text(
            yaml.safe_dump({"backends": [entry | price]})
        )
        has_passed = await asyncio.to_thread(run_check, path, False, True)
        out, err = capsys.readouterr()
        assert "secret" not in (out + err + caplog.text).replace("and its secret", "")
        assert not [each for each in caplog.records if each.levelno >= logging.WARNING]
        errors = [line for line in err.splitlines() if not line.startswith(("warning:", "note:"))]
        assert has_passed == (not errors)
        return errors

    return check


@pytest.mark.parametrize("adapter", ["vertex", "bedrock", "openai", "anthropic"])
async def test_a_sound_backend_passes_the_check_and_generates_nothing(
    check, entries, cloud, adapter
):
    assert not await check(entries[adapter])
    assert not cloud.seen


@pytest.mark.parametrize(
    ("adapter", "words"),
    [
        ("vertex", "no Google credentials (invalid_grant); check `credentials_file`"),
        ("openai", "no Entra credentials (AADSTS7000215); check AZURE_TENANT_ID"),
        ("bedrock", "it refused the AWS credentials (status 403); check AWS_ACCESS_KEY_ID"),
    ],
)
async def test_bad_credentials_get_one_line(check, entries, cloud, monkeypatch, adapter, words):
    said = "AADSTS7000215: azure-client-secret" if adapter == "openai" else "a secret"
    cloud.token_refusal = {"error": "invalid_grant", "error_description": said}
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong-secret")
    (line,) = await check(entries[adapter])
    assert line.startswith(f"error: backend a is down: {words}")


async def test_credentials_that_are_absent_or_garbled_get_one_line(
    check, entries, monkeypatch, tmp_path
):
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    (line,) = await check(entries["bedrock"])
    assert "no AWS credentials: none were found" in line
    for content, words in [("secret", "is not a JSON key file"), ('{"type": "secret"}', "check")]:
        (tmp_path / "sa.json").write_text(content)
        (line,) = await check(entries["vertex"])
        assert words in line


async def test_a_wrong_region_gets_one_line(check, entries, cloud, monkeypatch):
    (line,) = await check(entries["bedrock"] | {"region": "us-west-2"})
    assert f"does not serve {CLAUDE} (status 403); check the region us-west-2" in line
    for cloud.refusal in [(404, "Not found"), (400, "Model is not servable in region us-east5.")]:
        (line,) = await check(entries["vertex"])
        assert "check the project p and the location us-east5" in line

    async def no_such_host(_):
        raise socket.gaierror

    monkeypatch.setattr(Endpoint, "_open", no_such_host)
    (line,) = await check(entries["bedrock"] | {"region": "us-east-99"})
    assert line.endswith("its host name does not resolve; check the region us-east-99")


@pytest.mark.parametrize(
    ("adapter", "module", "library", "extra"),
    [
        ("vertex", "google", "google.auth", "vertex"),
        ("bedrock", "aws", "botocore.auth", "bedrock"),
        ("openai", "entra", "azure.identity", "azure"),
    ],
)
async def test_a_missing_extra_gets_one_line(
    check, entries, monkeypatch, adapter, module, library, extra
):
    monkeypatch.delitem(sys.modules, f"laneway_backends.credentials.{module}", raising=False)
    monkeypatch.setitem(sys.modules, library, None)
    (line,) = await check(entries[adapter])
    assert line.endswith(f"need the extra `{extra}`: pip install 'laneway[{extra}]'")


async def test_geminis_answer_to_a_bad_key_is_not_the_callers_fault(adapter, backend):
    backend.default = backend.pages["/v1/models"] = failure(400, "Please pass a valid API key")
    gemini = adapter("gemini")
    for call in (gemini.probe(), gemini.generate(chat(), Kept())):
        with pytest.raises(BackendError, match="refused the gateway's API key"):
            await call


async def test_gemini_lists_its_models_by_their_bare_names(adapter, backend):
    backend.models = ["models/gemini-3-pro"]
    assert list((await adapter("gemini").probe()).models) == ["gemini-3-pro"]


@pytest.mark.parametrize(
    ("adapter", "keys", "words"),
    [
        ("vertex", {"location": "us-east-1"}, "such as us-east5"),
        ("vertex", {"project": "a/b"}, "such as my-project"),
        ("vertex", {"url": "proxy.test"}, "begin it with https://"),
        ("bedrock", {"region": "us-east5"}, "such as us-east-1"),
        ("openai", {"url": "a.openai.azure.com"}, "begin it with https://"),
        ("openai", {"api_key_env": "KEY"}, "not both"),
    ],
)
def test_a_setting_that_cannot_be_right_is_refused(make, adapter, keys, words):
    with pytest.raises(ValueError, match=words):
        make(adapter, **keys)


def test_bedrocks_region_may_come_from_the_environment(make, monkeypatch):
    with pytest.raises(SetupError, match="give it a `region`"):
        make("bedrock", region=None)
    monkeypatch.setenv("AWS_REGION", "eu-west-1")
    url = make("bedrock", region=None, url=None).endpoint.url
    assert url == "https://bedrock-runtime.eu-west-1.amazonaws.com/openai/v1"


async def test_a_gateway_serves_every_cloud(serve, entries, protocol):
    named = [entry | {"name": name, "models": {name: CLAUDE}} for name, entry in entries.items()]
    rig = await serve(*named)
    for name in entries:
        result = await rig.ask(protocol, model=name)
        assert (result.text, result.backend) == ("Hi.", name)
