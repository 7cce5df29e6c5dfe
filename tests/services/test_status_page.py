"""The status page, in Chromium."""

import asyncio
import json
import re
import shutil
import time

import pytest
from aiohttp import ClientSession, web
from aiohttp.test_utils import TestServer as Server
from playwright.async_api import async_playwright, expect

from tests.support.admin import ADMIN, TENANTS, Commands
from tests.support.backend import HANG, Answer, delta, failure, words
from tests.support.engine import prefilled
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
    await expect(page.locator("#flow")).to_contain_text("No request has arrived")
    await expect(page.locator("#headlines")).to_contain_text("$12.50")
    await rig.ask("grpc")
    await rig.ask("grpc", latency_class="batch")
    await expect(page.locator("#flow svg")).to_have_accessible_name(
        "100% of interactive to tpu. 100% of batch to gpu"
    )
    await expect(page.locator("#ttft figure").first).to_contain_text("100% on target")
    await expect(page.locator("#ttft .median")).to_have_count(1)
    await expect(page.locator("#requests tbody tr")).to_contain_text(
        ["so it uses spare capacity.", "the best backend that should meet the target."]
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
    for path in ("spending.json", "requests.json?find=acme"):
        assert (await tab.request.get(f"{tab.url}page/{path}")).status == 403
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
    await expect(page.locator("#queues")).to_contain_text(
        re.compile("1 batch job.*5 requests left")
    )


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
    await expect(page.locator("#backends")).to_contain_text(
        re.compile("100% of its tokens_per_day limit is left.*95 °C.*until it cools")
    )
    await expect(page.locator("#tenants")).to_contain_text("tokens_per_day: 1,000,000 of 1,000,000")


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
    await expect(page.locator("#backends tbody tr")).to_have_count(1)
    await expect(page.locator("#backends tbody tr")).to_be_in_viewport(ratio=1)
    await expect(page.locator("#healthy")).to_be_hidden()
    await page.get_by_text("199 healthy backends").click()
    await expect(page.locator("#healthy tbody tr").last).to_be_visible()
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
    await expect(rows).to_contain_text(
        ["key is not valid", "requests_per_minute of 1 is used up; there is room in", "slow took"]
    )
    await expect(page.locator("#tenants")).to_contain_text(re.compile(r"evals.*\$7\.00"))
    await expect(page.locator("#tenants-about")).to_contain_text("has no admin section")
    await expect(page.get_by_role("status")).to_have_text("Serving")
    await expect(page.locator("#backends")).to_contain_text("spareDisabled")
    await rows.last.get_by_role("button").click()
    await expect(page.get_by_role("dialog")).to_contain_text(
        re.compile("evals.*a target of 500 ms.*spare")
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
    await expect(page.locator(".tile").first).to_contain_text(
        f"{missed:g} missed · 6 refused · 1 cancelled"
    )


async def test_an_open_stream_counts_at_its_first_token(rig, backend, page):
    backend.answer([1.05, delta(content="a"), HANG])
    call = asyncio.create_task(rig.ask("http"))
    await page.goto(rig.admin)
    await expect(page.locator("#ttft figure").first).to_contain_text(
        re.compile(r"95% within 1(\.\d)? s")
    )
    call.cancel()


async def test_a_selection_stops_no_update_and_40_backends_all_show(
    serve, backend, quick_probes, page
):
    entries = [{"name": f"b{n}", "url": backend.url} for n in range(40)]
    rig = await serve(*entries, coordination=f"redis://127.0.0.1:{free_port()}")
    await page.set_viewport_size(PHONE)
    await page.goto(rig.admin)
    await expect(page.get_by_role("alert")).to_contain_text("coordination store (Redis) cannot be")
    await page.get_by_text("40 healthy backends").click()
    await page.locator("#healthy .lane").first.select_text()
    backend.healthy = False
    await until(lambda: not any(each.up for each in rig.gateway.fleet))
    await expect(page.locator("#backends .note.bad")).to_have_count(40)
    assert await page.locator("#backends").evaluate("e => e.scrollHeight <= e.clientHeight")
    assert await fits(page)


@pytest.fixture
def keys(monkeypatch):
    for name in ("a", "b", "admin"):
        monkeypatch.setenv(name, name)


async def send(rig, request_id, key="", **fields):
    headers = {"x-request-id": request_id} | ({"x-api-key": key} if key else {})
    async with rig.post(headers=headers, stream=True, **fields) as reply:
        return await reply.text()


async def find(page, text):
    await page.get_by_role("searchbox").fill(text)
    await page.keyboard.press("Enter")


def row_of(page, request_id):
    opener = page.get_by_role("button", name=request_id, exact=True)
    return page.locator("#requests tbody tr").filter(has=opener)


async def test_it_explains_its_terms_and_has_no_jargon(rig, page):
    await rig.ask("http", latency_class="batch")
    await page.goto(rig.admin)
    await expect(page.locator("#queues")).to_contain_text("First token in 500 ms, then 50 ms per")
    await expect(page.locator("#terms dt")).to_contain_text(["Latency class", "Latency target"])
    await page.locator("#requests button").click()
    text = await page.locator("body").inner_text()
    assert not re.findall(r"(?i)\b(?:TTFT|p95|p50|bulk|kind|spills?|budget left|not on)\b", text)


async def test_spending_is_that_of_laneway_usage_after_a_restart(serve, fake, keys, page):
    paid, owned = await fake("paid"), await fake()
    entries = [
        {"name": "paid", "url": paid.url, "price": {"input_per_mtok": 1e3}},
        {"name": "owned", "url": owned.url, "price": {"per_hour": 3_600_000}},
    ]
    tenants = [TENANTS[0] | {"limits": {"dollars_per_month": 500}}, TENANTS[1]]
    rig = await serve(*entries, admin=ADMIN, tenants=tenants)
    await rig.ask("http", key="a", model="paid")
    await rig.ask("http", key="b")
    await rig.stop()
    rig = await serve(entries[0], admin=ADMIN, tenants=tenants)
    rows = await Commands(rig.address).json("usage", "--by", "tenant")
    spent = {each["tenant"]: each["dollars"] + each["hardware_dollars"] for each in rows}
    await page.goto(rig.admin)
    await expect(page.locator("#tenants tbody tr")).to_contain_text(
        [f"b${spent['b']:,.2f}${spent['b']:,.2f}", f"a${spent['a']:.4f}${spent['a']:.4f}"]
    )
    await expect(page.locator("#tenants")).to_contain_text("dollars_per_month: $499.99 of $500.00")


async def test_with_workers_it_shows_spending_and_finds_requests(tmp_path, backend, keys, tab):
    entry = {"name": "x", "adapter": "vllm", "url": backend.url, "price": {"input_per_mtok": 1e6}}
    running = serving(tmp_path, entry, workers=2, admin=ADMIN, tenants=TENANTS)
    _, listen = await asyncio.to_thread(running.__enter__)
    try:
        for n in range(6):
            headers = {"x-api-key": "a", "x-request-id": f"call-{n}"}
            url, body = (
                f"http://{listen['http']}/v1/chat/completions",
                {"model": "m", "messages": HI},
            )
            async with ClientSession() as session, session.post(url, json=body, headers=headers):
                pass
        await tab.goto(f"http://{listen['admin']}")
        await expect(tab.locator("#tenants")).to_contain_text("a$42.00$42.00")
        for text, found in (("call-3", 1), ("call-", 6)):
            await find(tab, text)
            await expect(tab.locator("#requests-about")).to_contain_text(f"newest {found} result")
    finally:
        await asyncio.to_thread(running.__exit__, None, None, None)


@pytest.mark.parametrize("gesture", ["hover", "focus"])
async def test_the_request_under_the_pointer_or_the_focus_is_the_one_that_opens(rig, page, gesture):
    await send(rig, "first")
    await page.goto(rig.admin)
    await getattr(page.get_by_role("button", name="first"), gesture)()
    for n in range(20):
        await send(rig, f"later-{n}")
    await rig.ask("http", model="unknown")  # This adds a row to a panel above.
    await expect(page.locator("#queues")).to_contain_text("1 invalid")
    await expect(page.locator("#requests-about")).to_contain_text("paused")
    if gesture == "hover":
        await page.mouse.down()
        await page.mouse.up()
    else:
        await page.keyboard.press("Enter")
    await expect(page.get_by_role("dialog").get_by_role("heading")).to_contain_text("first")


async def test_a_request_is_found_by_its_id_and_the_list_is_filtered(rig, page):
    await send(rig, "old", latency_class="batch")
    for n in range(20):
        await send(rig, f"new-{n}")
    await page.goto(rig.admin)
    openers = page.locator("#requests button")
    for text, found in (("new-1", ["new-1"]), ("BATCH on target", ["old"]), ("a&b=<i>", [])):
        await find(page, text)
        await expect(openers).to_have_text(found)
    await expect(page.locator("#requests")).to_have_text("No recent request matches.")
    await page.get_by_role("searchbox").clear()
    await expect(openers).to_have_count(12)


TALLEST = """() => Math.max(...[...document.querySelectorAll("td")].map((cell) => {
  const range = document.createRange();
  range.selectNodeContents(cell);
  const { width, height } = range.getBoundingClientRect();
  return width ? height / width : 0;
}).filter((ratio, n) => document.querySelectorAll("td")[n].textContent.length > 8))"""


async def test_long_names_are_readable_at_every_width(serve, fake, keys, page):
    name = "hugging-quants/Meta-Llama-3.1-405B-Instruct-AWQ-INT4-with-a-long-suffix"
    tenants = [{"name": "customer-support", "api_key_env": "a", "limits": {"tokens_per_day": 1e9}}]
    rig = await serve({"name": "h100-us-east-1", "url": (await fake(name)).url}, tenants=tenants)
    await rig.ask("http", key="a", model=name)
    await page.goto(rig.admin)
    await page.locator("#requests button").click()
    for width, height in ((360, 740), (768, 1000), (844, 390), (1101, 800), (1440, 900)):
        await page.set_viewport_size({"width": width, "height": height})
        await page.wait_for_function("() => document.documentElement.scrollWidth <= innerWidth")
        assert await page.evaluate(TALLEST) < 1, width


async def test_a_hedged_request_shows_the_backend_that_answered(serve, fake, page, hedging):
    first, second, gate = await fake(), await fake(), asyncio.Event()
    first.default, second.default = [gate, *words("a")], [HANG]
    rig = await serve(
        {"name": "first", "url": first.url, "hardware": "tpu"},
        {"name": "second", "url": second.url},
    )
    call = asyncio.create_task(send(rig, "r"))
    await until(lambda: second.seen)
    gate.set()
    await call
    await page.goto(rig.admin)
    await expect(row_of(page, "r").locator("[data-heading=Backend]")).to_have_text("first")


async def test_dead_backends_are_not_called_drained(serve, fake, page):
    well, ill = await fake(), await fake()
    ill.healthy = False
    dead = ({"name": f"d{n}", "url": ill.url} for n in range(3))
    rig = await serve({"name": "resting", "url": well.url}, *dead)
    rig.gateway.fleet.set_drained({"resting": 1.0})
    await page.goto(rig.admin)
    await expect(page.get_by_role("alert")).to_contain_text("3 are down and 1 is drained")


async def test_refusals_are_counted_and_a_quiet_page_shows_the_last_activity(
    serve, backend, keys, page, monkeypatch
):
    tenants = [TENANTS[0] | {"limits": {"requests_per_minute": 1}}]
    rig = await serve({"name": "x", "url": backend.url}, tenants=tenants)
    backend.default = failure(500)
    await asyncio.gather(*(rig.ask("http", key="a") for _ in range(58)))
    await page.goto(rig.admin)
    await expect(page.locator(".tile").first).to_contain_text("57 refused")
    monkeypatch.setattr(rig.gateway.history, "_clock", lambda: time.monotonic() + 240)
    await expect(page.locator("#flow")).to_contain_text(
        re.compile("ended 4 min ago.*58 requests, with 57 refused and 1 failed")
    )
    await expect(page.locator("#requests")).to_contain_text("status 500")


async def test_each_kind_of_trouble_is_named(serve, fake, keys, page):
    slow, broken, spare, limited = await fake("slow"), await fake(), await fake(), await fake("few")
    slow.default = [delta(content="a"), 0.7, *words("b")]
    broken.default, spare.default = failure(500), [0.6, *words("a")]
    rig = await serve(
        {"name": "slow", "url": slow.url},
        {"name": "broken", "url": broken.url, "hardware": "tpu"},
        {"name": "spare", "url": spare.url},
        {"name": "few", "url": limited.url, "limits": {"requests_per_minute": 1}},
        {"name": "paid", "url": (await fake("paid")).url, "price": {"output_per_mtok": 1e3}},
        tenants=[TENANTS[0], TENANTS[1] | {"limits": {"dollars_per_day": 0.06}}],
    )
    await rig.ask("http", key="a", model="few")
    await rig.ask("http", key="b", model="paid", max_tokens=5)
    cases = {
        "pace": ({"model": "slow"}, r"slow then took \d.* per token .*, against a target of 50 ms"),
        "failover": ({}, "failed on broken, and spare finished it late"),
        "field": ({"temperature": "warm"}, "the field at fault is `temperature`"),
        "limit": ({"model": "few"}, r"few has no room under .* requests_per_minute; .* in \d+ s"),
        "cap": ({"model": "paid", "key": "b"}, "token reply .* dollars_per_day.*max_tokens"),
    }
    for name, (fields, _) in cases.items():
        await send(rig, name, **{"key": "a"} | fields)
    await page.goto(rig.admin)
    for name, (_, expected) in cases.items():
        await expect(row_of(page, name)).to_contain_text(re.compile(expected))


async def test_an_engine_that_restarts_with_another_model_says_so(serve, backend, page):
    rig = await serve({"name": "x", "url": backend.url, "models": ["m"]})
    backend.models = ["other"]
    backend.default = backend.canary = failure(404, "The model `m` does not exist.")
    assert "no longer lists the model m" in (await rig.ask("http")).message
    await page.goto(rig.admin)
    await expect(page.locator("#backends")).to_contain_text("Down: it no longer lists the model m")


async def test_a_target_that_no_hosted_api_can_meet_is_called_out_of_reach(serve, backend, page):
    backend.default = [1.0, *words("a")]
    hosted = {"adapter": "openai", "labels": "hosted", "models": ["m"]}
    rig = await serve({"name": "api", "url": backend.url} | hosted)
    await asyncio.gather(*(rig.ask("http") for _ in range(3)))
    await page.goto(rig.admin)
    await expect(page.get_by_role("alert")).to_contain_text(
        re.compile("interactive is out of reach.*api.*Raise classes.interactive.ttft")
    )
    assert len(backend.seen) == 3


async def test_it_shows_ranks_roles_and_cache_tiers(serve, fake, new_engine, page):
    ranked, prefiller, decoder = await new_engine(), await fake("big"), await fake("big")
    prefiller.default = prefilled()
    cached = 'vllm:prompt_tokens_cached_by_source_total{{engine="{}",source="{}"}} {}\n'
    for rank in (4, 5):
        ranked.more_metrics += f'vllm:prompt_tokens_total{{engine="{rank}"}} 1000\n'
        ranked.more_metrics += cached.format(rank, "device", 600) + cached.format(rank, "host", 300)
    paired = {"transfer_group": "g"}
    rig = await serve(
        {"name": "ranked", "url": ranked.url},
        paired | {"name": "p", "url": prefiller.url, "role": "prefill"},
        paired | {"name": "d", "url": decoder.url, "role": "decode", "hardware": "cpu"},
        classes={"interactive": {"ttft": "200s", "tpot": "5s"}},
    )
    await send(rig, "r", model="big", messages=[{"role": "user", "content": "word " * 1000}])
    await page.goto(rig.admin)
    for shown in (
        "2 of 2 data-parallel ranks are up",
        "1M tokens in device memory",
        "60% from device memory and 30% from host memory",
        "Prefill role",
        "Decode role",
    ):
        await expect(page.locator("#backends")).to_contain_text(shown)
    await page.get_by_role("button", name="r", exact=True).click()
    await expect(page.get_by_role("dialog")).to_contain_text("The prefill on p took")
