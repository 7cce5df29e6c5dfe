import asyncio

import pytest

from laneway.config.schema import Config
from laneway.gateway import Gateway
from tests.support.backend import Answer
from tests.support.rig import ANY_PORTS, until


async def get(rig, path):
    async with rig.session.get(rig.admin + path) as reply:
        await reply.read()
        return reply


@pytest.mark.parametrize(
    ("path", "media_type"),
    [
        ("/", "text/html"),
        ("/?refresh", "text/html"),
        ("/page/main.js", "text/javascript"),
        ("/page/style.css", "text/css"),
        ("/page/status.json", "application/json"),
    ],
)
async def test_the_page_is_served_under_a_strict_policy(rig, path, media_type):
    reply = await get(rig, path)
    assert (reply.status, reply.content_type) == (200, media_type)
    policy = reply.headers["content-security-policy"]
    assert policy.startswith("default-src 'none'")
    assert "unsafe" not in policy


@pytest.mark.parametrize(
    "path", ["/nothing", "/page/", "/page/handler.py", "/page/..%2Fhandler.py"]
)
async def test_nothing_else_is_served(rig, path):
    assert (await get(rig, path)).status == 404


async def test_an_ended_request_is_shown_with_its_reason(serve, backend, protocol):
    price = {"input_per_mtok": 1e6, "output_per_mtok": 1e6}
    rig = await serve({"name": "a", "url": backend.url, "hardware": "tpu", "price": price})
    await rig.ask(protocol)
    await rig.until_idle()
    recent = (status := await (await get(rig, "/page/status.json")).json())["recent"]
    assert recent["flows"] == [
        {"latency_class": "interactive", "hardware": "tpu", "backend": "a", "requests": 1}
    ]
    assert recent["dollars"] == {"a": 10}
    assert [each["class_reason"] for each in status["requests"]] == ["the reply is streamed"]


async def test_it_shows_no_key_and_none_of_a_callers_words(serve, backend, monkeypatch):
    monkeypatch.setenv("TENANT_KEY", "secret-tenant-key")
    monkeypatch.setenv("BACKEND_KEY", "secret-backend-key")
    rig = await serve(
        {"name": "a", "url": backend.url, "api_key_env": "BACKEND_KEY"},
        tenants=[{"name": "t", "api_key_env": "TENANT_KEY"}],
    )
    usual = {"authorization": "Bearer secret-tenant-key"}
    said = {"messages": [{"role": "user", "content": "secret prompt"}], "user": "secret-user"}
    statuses = []
    for headers, fields in (
        ({}, {}),
        ({}, {"model": "secret-model"}),
        ({"x-laneway-class": "secret-class"}, {}),
        ({"authorization": "Bearer secret-wrong-key"}, {}),
    ):
        async with rig.post(headers=usual | headers, **said | fields) as reply:
            statuses.append(reply.status)
    assert statuses == [200, 404, 400, 401]
    status = await get(rig, "/page/status.json")
    assert len((await status.json())["requests"]) == 4
    assert "secret" not in await status.text() + await rig.scrape()


async def test_a_gateway_is_not_ready_before_it_has_checked_its_backends(backend):
    answer = asyncio.Event()
    backend.pages["/v1/models"] = Answer([answer, b'{"data": [{"id": "m"}]}'], headers={})
    entry = {"name": "a", "adapter": "vllm", "url": backend.url}
    gateway = Gateway(Config.model_validate({"listen": ANY_PORTS, "backends": [entry]}))

    async def is_ready():
        return not await gateway.why_unready(needs_backend=False)

    async with gateway.running():
        await until(lambda: backend.connections)
        assert not await is_ready()
        answer.set()
        await until(is_ready, 2)


async def test_a_scrape_of_many_writes_is_whole_and_a_head_of_it_has_no_body(serve):
    rig = await serve({"name": "a", "url": "127.0.0.1:1"})
    for n in range(10_000):
        rig.gateway.metrics.spills.labels("interactive", f"b{n}").inc()
    async with rig.session.head(f"{rig.admin}/metrics") as reply:
        assert reply.content_length > 500_000
    assert await rig.metric("spills_total") == 10_000


async def test_readiness_may_leave_backends_out_but_never_a_drain(serve):
    rig = await serve({"name": "a", "url": "127.0.0.1:1"})
    paths = "/readyz", "/readyz?backends=ignore"
    assert [(await get(rig, path)).status for path in paths] == [503, 200]
    await rig.gateway.drain()
    assert (await get(rig, paths[1])).status == 503
