"""The status page, in Chromium."""

import asyncio
import json
import re
import shutil

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as Server
from playwright.async_api import async_playwright, expect

from tests.support.backend import HANG, Answer, delta, words
from tests.support.jobs import numbered, submit
from tests.support.process import LAUNCHED, serving
from tests.support.rig import ANY_PORTS, HI, free_port, until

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
    await expect(page.locator("#requests tbody tr")).to_contain_text(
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
    await expect(page.locator("#requests")).to_contain_text(name)
    await expect(page.locator("main img, main script")).to_have_count(0)
    await expect(page.locator("main")).not_to_contain_text("NaN")
    assert await fits(page)


async def test_off_loopback_it_asks_for_the_admin_key(serve, backend, tab, monkeypatch):
    for name in ("acme", "admin"):
        monkeypatch.setenv(name, name)
    rig = await serve(
        {"name": "a", "url": backend.url},
        listen=ANY_PORTS | {"admin": "0.0.0.0:0"},
        admin={"api_key_env": "admin"},
        tenants=[{"name": "acme", "api_key_env": "acme"}],
    )
    await rig.ask("http", key="acme")
    await tab.set_viewport_size(PHONE)
    await tab.goto(rig.admin.replace("0.0.0.0", "127.0.0.1"))
    await expect(tab.locator("#requests")).to_contain_text("only with the admin key")
    await expect(tab.locator("main")).not_to_contain_text(re.compile("acme|NaN"))
    assert await fits(tab)
    for key, shown in (("wrong", "That is not the admin key"), (" admin ", "acme")):
        await tab.get_by_label("Admin key").fill(key)
        await tab.keyboard.press("Enter")
        await expect(tab.locator("body")).to_contain_text(shown)
    await tab.reload()
    await expect(tab.locator("#requests")).to_contain_text("acme")
    await expect(tab.get_by_label("Admin key")).to_be_hidden()


async def test_a_page_of_another_origin_cannot_call_the_api(rig, backend, tab):
    async def blank(_):
        return web.Response(text="<p>", content_type="text/html")

    (app := web.Application()).router.add_get("/", blank)
    body = json.dumps({"model": "m", "messages": HI})
    async with Server(app) as site:
        await tab.goto(str(site.make_url("/")))
        post = "([url, body]) => fetch(url, {method: 'POST', mode: 'no-cors', body}).then(() => 0)"
        await tab.evaluate(post, [f"{rig.url}/v1/chat/completions", body])
    assert (await rig.metric("requests_total", outcome="refused"), backend.seen) == (1, [])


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


CONTRAST = """() => {
  const canvas = document.createElement("canvas").getContext("2d", { willReadFrequently: true });
  const light = (color) => {
    canvas.fillStyle = color;
    canvas.fillRect(0, 0, 1, 1);
    const linear = (v) => (v <= 0.04045 ? v / 12.92 : ((v + 0.055) / 1.055) ** 2.4);
    const [r, g, b] = [...canvas.getImageData(0, 0, 1, 1).data].map((v) => linear(v / 255));
    return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
  };
  const behind = (node) => {
    const color = getComputedStyle(node).backgroundColor;
    return color === "rgba(0, 0, 0, 0)" ? behind(node.parentElement) : color;
  };
  const hasText = (node) => [...node.childNodes].some((c) => c.nodeType === 3 && c.data.trim());
  const ratios = [...document.querySelectorAll("body *")].filter(hasText).map((node) => {
    const ratio = light(getComputedStyle(node).color) / light(behind(node));
    return Math.max(ratio, 1 / ratio);
  });
  return Math.min(...ratios);
}"""


async def test_a_late_or_refused_request_opens_to_its_report(serve, fake, monkeypatch, page):
    monkeypatch.setenv("KEY", "k")
    slow, spare = await fake(), await fake()
    slow.default = [0.7, *words("a")]
    rig = await serve(
        {"name": "slow", "url": slow.url, "hardware": "tpu", "price": {"input_per_mtok": 1e6}},
        {"name": "spare", "url": spare.url, "enabled": False, "models": ["m"]},
        tenants=[{"name": "evals", "api_key_env": "KEY", "limits": {"requests_per_minute": 1}}],
    )
    for key in ("k", "k", "wrong"):
        await rig.ask("http", key=key)
    await page.set_viewport_size(PHONE)
    await page.goto(rig.admin)
    rows = page.locator("#requests tbody tr")
    await expect(rows).to_contain_text(["key is not valid", "budget is spent", "slow took 7"])
    await expect(page.locator("#queues")).to_contain_text(re.compile(r"evals.*\$7\.00"))
    await expect(page.get_by_role("status")).to_have_text("Serving")
    await expect(page.locator("#backends")).to_contain_text("spareDisabled")
    await rows.last.get_by_role("button").click()
    await expect(page.get_by_role("dialog")).to_contain_text(
        re.compile("evals.*due at 500 ms.*spare")
    )
    assert await page.get_by_role("dialog").evaluate("d => d.scrollWidth <= d.clientWidth")
    assert await fits(page)
    for scheme in ("light", "dark"):
        await page.emulate_media(color_scheme=scheme)
        assert await page.evaluate(CONTRAST) >= 4.5


async def test_its_share_on_target_is_that_of_the_metrics(serve, backend, monkeypatch, page):
    monkeypatch.setenv("KEY", "k")
    limited = {"name": "t", "api_key_env": "KEY", "limits": {"requests_per_minute": 4}}
    rig = await serve({"name": "a", "url": backend.url}, tenants=[limited])
    backend.answer([HANG])
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(rig.ask("grpc", key="k"), 0.7)
    for _ in range(9):
        await rig.ask("http", key="k")
    kept, missed = (
        await rig.metric("requests_total", outcome="on_target"),
        await rig.metric("target_misses_total"),
    )
    await page.goto(rig.admin)
    await expect(page.locator(".tile").first).to_contain_text(f"{100 * kept / (kept + missed):g}%")
    await expect(page.locator(".tile").first).to_contain_text(f"{missed:g} missed · 1 cancelled")


async def test_an_open_stream_counts_at_its_first_token(rig, backend, page):
    backend.answer([1.05, delta(content="a"), HANG])
    call = asyncio.create_task(rig.ask("http"))
    await page.goto(rig.admin)
    await expect(page.locator("#ttft figure").first).to_contain_text(re.compile(r"p95 1(\.\d)? s"))
    call.cancel()


async def test_a_selection_stops_no_update_and_40_backends_all_show(
    serve, backend, quick_probes, page
):
    entries = [{"name": f"b{n}", "url": backend.url} for n in range(40)]
    rig = await serve(*entries, coordination=f"redis://127.0.0.1:{free_port()}")
    await page.set_viewport_size(PHONE)
    await page.goto(rig.admin)
    await expect(page.get_by_role("alert")).to_contain_text("coordination store is out of reach")
    await page.locator("#backends .lane").first.select_text()
    backend.healthy = False
    await until(lambda: not any(each.up for each in rig.gateway.fleet))
    await expect(page.locator("#backends .note.bad")).to_have_count(40)
    assert await page.locator("#backends").evaluate("e => e.scrollHeight <= e.clientHeight")
    assert await fits(page)
