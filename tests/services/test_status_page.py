"""The status page, in Chromium."""

import re
import shutil

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as Server
from playwright.async_api import async_playwright, expect

from tests.support.backend import HANG, Answer
from tests.support.jobs import numbered, submit
from tests.support.process import LAUNCHED, serving

pytestmark = [pytest.mark.services, pytest.mark.timeout(120)]

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
PHONE = {"width": 360, "height": 740}

expect.set_options(timeout=20_000)


@pytest.fixture
async def tab():
    async with async_playwright() as playwright:
        program = shutil.which("chromium") or shutil.which("chromium-browser")
        browser = await playwright.chromium.launch(executable_path=program, args=QUIET)
        yield await browser.new_page()
        await browser.close()


@pytest.fixture
async def page(tab):
    """A tab in which nothing may go wrong, and nothing be fetched from beyond the page's URL."""
    complaints, urls = [], []
    tab.on("console", lambda message: complaints.append(message.text))
    tab.on("pageerror", lambda error: complaints.append(error))
    tab.on("request", lambda request: urls.append(request.url))
    yield tab
    assert not complaints
    assert [url for url in urls if not url.startswith(tab.url)] == []


async def fits(page):
    return await page.evaluate("document.documentElement.scrollWidth <= innerWidth")


async def test_it_follows_traffic_without_a_reload(serve, fake, page):
    gpu, tpu = await fake(), await fake()
    rig = await serve(
        {"name": "g", "url": gpu.url, "price": {"per_hour": 12}},
        {"name": "t", "url": tpu.url, "hardware": "tpu", "price": {"per_hour": 0.5}},
        classes={"interactive": {"ttft": "30s", "spill": []}},
    )
    await page.goto(rig.admin)
    await expect(page.get_by_role("status")).to_have_text("Serving")
    await expect(page.locator("#flow")).to_have_text("No traffic yet.")
    await expect(page.locator("#headlines")).to_contain_text("$12.50")
    await rig.ask("grpc")
    await rig.ask("grpc", latency_class="batch")
    await expect(page.locator("#flow svg")).to_have_accessible_name(
        "100% of interactive to tpu. 100% of batch to gpu"
    )
    await expect(page.locator("#ttft figure").first).to_contain_text("100% on target")
    await expect(page.locator("#ttft .median")).to_have_count(1)
    await expect(page.locator("#decisions tbody tr")).to_contain_text(
        [
            "declared by the caller; fills spare capacity",
            "the reply is streamed; expected to keep its target",
        ]
    )


async def test_a_model_name_that_looks_like_markup_stays_text(serve, fake, page):
    name = "<img src=x onerror=alert(1)></td><script>alert(2)</script>" + "x" * 100
    rig = await serve({"name": "constructor", "url": (await fake(name)).url})
    await rig.ask("http", model=name)
    await page.goto(rig.admin)
    await expect(page.locator("#backends")).to_contain_text(name)
    await expect(page.locator("#decisions")).to_contain_text(name)
    await expect(page.locator("main img, main script")).to_have_count(0)
    await expect(page.locator("main")).not_to_contain_text("NaN")
    assert await fits(page)


async def test_it_says_what_is_wrong(rig, backend, quick_probes, page):
    await page.goto(rig.admin)
    rig.gateway.config_is_current = False
    await expect(page.get_by_role("alert")).to_contain_text("configuration file was rejected")
    backend.healthy = False
    await expect(page.get_by_role("status")).to_have_text("Not ready")
    await expect(page.locator("#backends")).to_contain_text(re.compile("Down: .*503"))
    backend.healthy = rig.gateway.config_is_current = True
    await expect(page.get_by_role("status")).to_have_text("Serving")
    await expect(page.get_by_role("alert")).to_be_empty()


async def test_it_says_when_it_has_lost_the_gateway_and_finds_it_again(tmp_path, tab):
    with serving(tmp_path, LAUNCHED) as (_, listen):
        await tab.goto(f"http://{listen['admin']}")
        await expect(tab.get_by_role("status")).to_have_text("Serving")
    await expect(tab.get_by_role("alert")).to_contain_text("Lost contact with the gateway")
    with serving(tmp_path, LAUNCHED, listen=listen):
        await expect(tab.get_by_role("status")).to_have_text("Serving")


async def test_it_shows_jobs(rig, backend, tmp_path, page):
    backend.default = [HANG]
    await submit(rig.grpc, tmp_path, numbered(5))
    await page.goto(rig.admin)
    await expect(page.locator("#queues")).to_contain_text(re.compile("1 job.*5 lines left"))


async def test_it_shows_heat_and_budgets(serve, fake, monkeypatch, page):
    monkeypatch.setenv("KEY", "a-key-for-the-test")
    engine = await fake()
    engine.pages["/dcgm"] = Answer([b'DCGM_FI_DEV_GPU_TEMP{gpu="0"} 95\n'], headers={})
    limits = {"tokens_per_day": 1e6}
    rig = await serve(
        {"name": "a", "url": engine.url, "dcgm": f"{engine.url}/dcgm", "limits": limits},
        tenants=[{"name": "evals", "api_key_env": "KEY", "limits": limits}],
    )
    await page.goto(rig.admin)
    await expect(page.locator("#backends")).to_contain_text("100% of budget left95 °Chot")
    await expect(page.locator("#queues")).to_contain_text("evals100%")


async def test_on_a_phone_the_one_backend_of_200_that_is_down_comes_first(serve, fake, page):
    well, ill = await fake(), await fake()
    ill.healthy = False
    entries = [{"name": f"b{n}", "url": well.url, "hardware": f"kind{n % 9}"} for n in range(199)]
    rig = await serve(*entries, {"name": "ill", "url": ill.url, "models": ["m"]})
    await rig.ask("http")
    await page.set_viewport_size(PHONE)
    await page.goto(rig.admin)
    await expect(page.locator("#health")).to_have_text("199 of 200 up")
    await expect(page.locator("#backends tbody tr").first).to_contain_text("illDown")
    assert await fits(page)


async def test_it_works_behind_a_path_prefix(rig, page):
    async def forward(request):
        async with rig.session.get(f"{rig.admin}/{request.match_info['rest']}") as reply:
            return web.Response(body=await reply.read(), headers=reply.headers)

    app = web.Application()
    app.router.add_get("/ops/laneway/{rest:.*}", forward)
    async with Server(app) as proxy:
        await page.goto(str(proxy.make_url("/ops/laneway/")))
        await expect(page.get_by_role("status")).to_have_text("Serving")
        await page.close()
