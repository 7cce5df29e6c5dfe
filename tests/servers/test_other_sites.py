"""What a web page can have a browser send, to ports that ask for no key."""

import aiohttp
import pytest

from tests.support.rig import ANY_PORTS, HI

PAGE = "https://page.test"
CROSS_SITE = {"sec-fetch-site": "cross-site"}
OFF_LOOPBACK = {"listen": ANY_PORTS | {"http": "0.0.0.0:0"}, "allow_anonymous": True}


async def status_of(rig, method, headers, url=None):
    port = rig.gateway.addresses["http"].port
    headers = {name: value.replace("PORT", str(port)) for name, value in headers.items()}
    path, body = "/v1/files", None
    if method == "POST":
        path, body = "/v1/chat/completions", {"model": "m", "messages": HI}
    url = url or f"http://127.0.0.1:{port}{path}"
    async with rig.session.request(method, url, headers=headers, json=body) as reply:
        return reply.status


# Each has its status on loopback, and off it.
CASES = [
    ("POST", {"content-type": "application/x-www-form-urlencoded"}, 200, 200),
    ("POST", {"origin": PAGE, "content-type": "text/plain"}, 403, 403),
    ("POST", {"origin": PAGE, "authorization": "Bearer any"}, 403, 403),
    ("POST", {"origin": "null"}, 403, 403),
    ("POST", {"origin": "http://127.0.0.1:1"}, 403, 403),
    ("POST", {"origin": "http://127.0.0.1:PORT"}, 200, 200),
    ("POST", {"origin": PAGE, "sec-fetch-dest": "document"} | CROSS_SITE, 403, 403),
    ("POST", {"origin": "http://localhost:1", "sec-fetch-site": "same-origin"}, 200, 200),
    ("POST", {"origin": "http://page.test:PORT", "host": "page.test:PORT"}, 403, 403),
    ("POST", {"origin": PAGE, "host": "page.test"}, 403, 200),
    ("POST", {"origin": "http://page.test", "host": "page.test"}, 403, 200),
    ("POST", {"host": "page.test:PORT"}, 403, 200),
    ("OPTIONS", {"origin": PAGE}, 403, 403),
    ("GET", {"sec-fetch-mode": "no-cors", "sec-fetch-dest": "script"} | CROSS_SITE, 403, 403),
    ("GET", {"sec-fetch-site": "same-site"}, 403, 403),
    ("GET", {"sec-fetch-dest": "iframe"} | CROSS_SITE, 403, 403),
    ("GET", {"sec-fetch-dest": "document"} | CROSS_SITE, 200, 200),
    ("GET", {"sec-fetch-mode": "cors"}, 200, 200),  # Node's fetch sends this alone.
    ("GET", {"host": "page.test:PORT", "sec-fetch-site": "same-origin"}, 403, 200),
    ("GET", {"host": "localhost.page.test"}, 403, 200),
    ("GET", {"host": "127.0.0.1.page.test"}, 403, 200),
    ("GET", {"host": "LOCALHOST:PORT"}, 200, 200),
    ("GET", {"host": "[::1]:PORT"}, 200, 200),
    ("GET", {"host": "host.docker.internal:PORT"}, 200, 200),
]


@pytest.mark.parametrize("is_local", [True, False])
async def test_only_programs_and_the_gateways_own_origin_are_served(serve, backend, is_local):
    rig = await serve({"name": "a", "url": backend.url}, **{} if is_local else OFF_LOOPBACK)
    for method, headers, local, remote in CASES:
        assert await status_of(rig, method, headers) == (local if is_local else remote), headers


async def test_another_sites_form_stores_no_file(rig):
    form = aiohttp.FormData({"purpose": "batch"})
    form.add_field("file", b'{"prompt": "hi"}', filename="a.jsonl")
    async with rig.session.post(f"{rig.url}/v1/files", data=form, headers={"origin": PAGE}) as r:
        assert (r.status, "cors.origins" in await r.text()) == (403, True)
    assert not (await rig.openai.files.list()).data


@pytest.mark.parametrize(("origins", "admin_status"), [(PAGE, 200), ("*", 403)])
async def test_cors_lets_a_page_and_its_proxy_in(serve, backend, origins, admin_status):
    rig = await serve({"name": "a", "url": backend.url}, cors={"origins": origins})
    assert await status_of(rig, "POST", {"origin": PAGE} | CROSS_SITE) == 200
    assert await status_of(rig, "GET", {"host": "page.test"}) == 200
    assert await status_of(rig, "GET", {"host": "page.test"}, rig.admin) == admin_status


async def test_a_call_with_a_tenants_key_may_come_from_anywhere(serve, backend, monkeypatch):
    monkeypatch.setenv("KEY", "key")
    tenants = [{"name": "t", "api_key_env": "KEY"}]
    rig = await serve({"name": "a", "url": backend.url}, tenants=tenants)
    headers = {"origin": PAGE, "host": "proxy.test", "x-api-key": "key"}
    assert await status_of(rig, "POST", headers) == 200


@pytest.mark.parametrize("headers", [{"host": "page.test"}, {"origin": PAGE}, CROSS_SITE])
async def test_the_admin_port_answers_another_site_only_its_probes(serve, headers):
    rig = await serve({"name": "private", "url": "127.0.0.1:1"})
    statuses = {"/": 403, "/page/status.json": 403, "/metrics": 403, "/healthz": 200}
    for path, status in (statuses | {"/readyz": 503, "/readyz?backends=ignore": 200}).items():
        async with rig.session.get(rig.admin + path, headers=headers) as reply:
            assert (reply.status, "private" in await reply.text()) == (status, False)
