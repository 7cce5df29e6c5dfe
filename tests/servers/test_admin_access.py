"""What the admin port shows off loopback."""

import pytest

from tests.support.rig import ANY_PORTS, total

PRICE = {"input_per_mtok": 1e6, "output_per_mtok": 1e6}
LISTEN = ANY_PORTS | {"admin": "0.0.0.0:0"}


@pytest.fixture
def start(serve, backend, monkeypatch, tmp_path):
    monkeypatch.setenv("TENANT", "tenant-key")
    (tmp_path / "admin").write_text("admin-key")
    limits = {"dollars_per_day": 1e6}
    usual = {
        "listen": LISTEN,
        "admin": {"api_key_file": tmp_path / "admin"},
        "tenants": [{"name": "acme", "api_key_env": "TENANT", "limits": limits}],
    }

    async def start(**keys):
        rig = await serve({"name": "a", "url": backend.url, "price": PRICE}, **usual | keys)
        assert not (await rig.ask("http", key="tenant-key")).error

        async def get(path, key=""):
            url = f"http://127.0.0.1:{rig.gateway.addresses['admin'].port}{path}"
            headers = {"authorization": f"Bearer {key}"} if key else {}
            async with rig.session.get(url, headers=headers) as reply:
                await reply.read()
                return reply

        return get

    return start


@pytest.mark.parametrize(
    ("keys", "key", "access"),
    [
        ({}, "", "needs_key"),
        ({}, "admin-key", "full"),
        ({}, "tenant-key", None),
        ({"admin": None}, "", "needs_admin"),
        ({"admin": None}, "tenant-key", "needs_admin"),
        ({"listen": ANY_PORTS}, "", "full"),
    ],
)
async def test_tenants_are_shown_only_on_loopback_or_to_the_admin(start, keys, key, access):
    get = await start(**keys)
    status, scrape = await get("/page/status.json", key), await (await get("/metrics", key)).text()
    assert total(scrape, "requests_total") == 1
    assert ("acme" in scrape, "acme" in await status.text()) == (access == "full",) * 2
    if access:
        shown = await status.json()
        assert (shown["access"], shown["now"]["backends"][0]["state"]) == (access, "up")
        assert bool(shown["requests"]) == bool(shown["recent"]["dollars"]) == (access == "full")
    else:
        assert status.status == 401
    assert [(await get(path, key)).status for path in ("/", "/healthz", "/readyz")] == [200] * 3


async def test_a_gateway_that_knows_no_caller_hides_nothing(start):
    get = await start(tenants=[], admin=None, allow_anonymous=True)
    assert len((await (await get("/page/status.json")).json())["requests"]) == 1


async def test_a_deleted_admin_key_opens_nothing(start, tmp_path):
    get = await start()
    (tmp_path / "admin").unlink()
    assert (await get("/page/status.json", "admin-key")).status == 401
    assert "acme" not in await (await get("/page/status.json")).text()
