"""The dashboard and the rules, against real Prometheus and two replicas of one fleet."""

import asyncio
import contextlib
import json
import math
import time

import pytest
import yaml

from tests.support.audio import wav
from tests.support.backend import DONE, HANG, Answer, delta, event, failure, whole, words
from tests.support.engine import Engine, prefilled
from tests.support.jobs import numbered, prompt_of
from tests.support.process import run, wait_for
from tests.support.prometheus import DASHBOARD, RULES, prometheus
from tests.support.rig import until

pytestmark = pytest.mark.services

VARIABLES = {"$job": ".*", "$model": ".*", "$class": "interactive", "$__rate_interval": "2m"}
# Healthy traffic leaves these at 0. Every other query must show something.
QUIET = {("Jobs", "at risk"), ("Jobs", "replicas without storage"), ("Queued", "{{class}}")}
QUIET |= {("Reloads", "{{outcome}}"), ("Reloads", "replicas with a rejected file")}
QUIET |= {("Resident and waiting sessions", "waiting in {{class}}")}
QUIET |= {("Session moves per minute", "to {{backend}}")}
MEMBER = "gpu@127.0.0.1"
LONG = [{"role": "user", "content": "word " * 4000}]
USAGE = {"prompt_tokens": 7, "completion_tokens": 2, "prompt_tokens_details": {"cached_tokens": 4}}
REPLY = [delta(content="a"), 0.01, delta("stop", content="b"), event(choices=[], usage=USAGE), DONE]


def dashboard_queries():
    queries = {}
    for panel in json.loads(DASHBOARD.read_text())["panels"]:
        for target in panel.get("targets", ()):
            expression = target["expr"]
            for name, value in VARIABLES.items():
                expression = expression.replace(name, value)
            queries[panel["title"], target["legendFormat"]] = expression
    return queries


def values(series):
    return [float(each["value"][1]) for each in series]


def by_name(server):
    return server.url.replace("127.0.0.1", "localhost")


class Exporter(dict):
    """The pages of a DCGM exporter with one hot GPU that draws 500 W."""

    def get(self, path):
        millijoules = 500_000 * time.monotonic()
        text = 'DCGM_FI_DEV_GPU_TEMP{gpu="0"} 78\n'
        text += f'DCGM_FI_DEV_TOTAL_ENERGY_CONSUMPTION{{gpu="0"}} {millijoules}\n'
        return Answer([text.encode()], headers={})


class TieredEngine(Engine):
    """Its two ranks count ever more prompt tokens, some of them cached in each tier."""

    def _page(self, path):
        tokens = int(100 * time.monotonic())
        cached = 'vllm:prompt_tokens_cached_by_source_total{{engine="{}",source="{}"}} {}\n'
        self.more_metrics = "".join(
            f'vllm:prompt_tokens_total{{engine="{rank}"}} {4 * tokens}\n'
            + "".join(cached.format(rank, tier, tokens) for tier in ("device", "host"))
            for rank in (4, 5)
        )
        return super()._page(path)


class Fleet:
    """Chat prefers `tpu` and spills to the pool `gpu`, which also does the bulk work."""

    def __init__(self, tpu, gpu, replicas):
        self.tpu, self.gpu, self.replicas = tpu, gpu, replicas

    async def ask(self, rig, key="chat", **fields):
        return await rig.ask("http", key=key, **fields)

    async def make_trouble(self, rig):
        """A hedge, a failover, a failure, a tenant's refusal, a preemption and a spill."""
        scheduler = rig.gateway.scheduler
        scheduler.backends["tpu"].endpoints[0].memory.size = 100_000
        for answer in (REPLY, [HANG], failure(500), [delta(reasoning="hm"), DONE]):
            self.tpu.answer(answer)
            await self.ask(rig)
        for _ in range(2):
            await self.ask(rig, key="frugal")
        scheduler.set_health(MEMBER, "", slots=1)
        self.gpu.answer([HANG])
        bulk = asyncio.create_task(self.ask(rig, stream=False, latency_class="batch"))
        await until(lambda: self.gpu.open_replies)
        self.tpu.answer(failure(429, headers={"retry-after": "60"}))
        assert (await self.ask(rig)).backend == MEMBER
        await bulk
        scheduler.backends["tpu"].deployments["m"].budget.provider.pause(time.monotonic())
        scheduler.set_health(MEMBER, "", slots=100)

    async def start_job_that_never_ends(self, rig):
        file = ("in.jsonl", numbered(5).encode())
        client = rig.openai.with_options(api_key="chat")
        uploaded = await client.files.create(file=file, purpose="batch")
        await client.batches.create(
            input_file_id=uploaded.id, endpoint="/v1/chat/completions", completion_window="24h"
        )

    async def chat(self):
        while True:
            for rig in self.replicas:
                await self.ask(rig, model="chat")
                await self.ask(rig, model="retired")
                await self.ask(rig, messages=LONG, session_id="agent")
                unique = [{"role": "user", "content": f"{time.monotonic()} {'word ' * 1000}"}]
                await self.ask(rig, model="large", messages=unique, stream=False)
                for rank in rig.gateway.scheduler.backends["ranked"].endpoints:
                    rank.memory.host.size = 900_000
                transcribe = rig.openai.with_options(api_key="chat").audio.transcriptions.create
                await transcribe(model="m", file=("a.wav", wav(1)))
            await asyncio.sleep(0.2)


@pytest.fixture
async def fleet(store, serve, fake, monkeypatch, hedging):
    tpu, gpu, exporter = await fake(), await fake(), await fake()
    tpu.default, exporter.pages = REPLY, Exporter()
    for each in (tpu, gpu):
        each.pages["/v1/audio/transcriptions"] = whole(text="a")
    gpu.default = lambda body: [HANG] if prompt_of(body) == "p4" else words("a", "b")
    prefiller, decoder, ranked = (
        await fake("large"),
        await fake("large"),
        await TieredEngine().start(),
    )
    prefiller.default, ranked.models = prefilled(), ["ranked"]
    decoder.default = lambda body: (
        words("a") if "kv_transfer_params" in body else [0.5, *words("a")]
    )
    paired = {"transfer_group": "g", "hardware": "cpu"}
    for name in ("chat", "frugal"):
        monkeypatch.setenv(name, name)
    metered = {
        "price": {"input_per_mtok": 1, "output_per_mtok": 0},
        "limits": {"dollars_per_day": 50},
    }
    pool = {"url": by_name(gpu), "pool": True}
    replicas = [
        await serve(
            {"name": "tpu", "url": tpu.url, "hardware": "tpu"} | metered,
            {"name": "gpu", "price": {"per_hour": 12}, "dcgm": by_name(exporter)} | pool,
            {"name": "off", "url": tpu.url, "models": ["old"], "enabled": False},
            paired | {"name": "p", "url": prefiller.url, "role": "prefill", "hardware": "gpu"},
            paired | {"name": "d", "url": decoder.url, "role": "decode"},
            {"name": "ranked", "url": ranked.url},
            coordination=store.url,
            models={"chat": {"fallback": ["old", "m"]}, "retired": "old"},
            classes={"interactive": {"ttft": "2s"}},
            tenants=[
                {"name": "chat", "api_key_env": "chat"},
                {"name": "frugal", "api_key_env": "frugal", "limits": {"requests_per_minute": 1}},
            ],
        )
        for _ in range(2)
    ]
    yield Fleet(tpu, gpu, replicas)
    ranked.stop()


@pytest.fixture
async def query(fleet, tmp_path):
    """It blocks, and the gateways share the test's event loop: call it in a thread."""
    admins = [str(rig.gateway.addresses["admin"]) for rig in fleet.replicas]
    with contextlib.ExitStack() as stack:
        yield await asyncio.to_thread(stack.enter_context, prometheus(tmp_path, *admins))


def check_idle(query):
    wait_for(lambda: query("rate(laneway_requests_total[1m])"))
    for name, expression in dashboard_queries().items():
        assert all(map(math.isfinite, values(query(expression)))), name
    assert not query('{__name__=~".*laneway_budget_burn.*"}')


def check_busy(query):
    rules = [
        rule for group in yaml.safe_load(RULES.read_text())["groups"] for rule in group["rules"]
    ]
    panels = dashboard_queries()
    empty = panels | {rule["record"]: rule["record"] for rule in rules if "record" in rule}

    def all_have_data():
        for name, expression in list(empty.items()):
            if any(0 < v < math.inf or name in QUIET for v in values(query(expression))):
                del empty[name]
        return not empty

    with contextlib.suppress(TimeoutError):
        wait_for(all_have_data, 20)
    assert not empty, "\n".join(map(str, empty))
    # Both replicas report these, and neither may be counted twice.
    wait_for(lambda: values(query("laneway_job_lines_left")) == [1, 1])
    for name, expected in {
        ("Dollars per hour", "{{backend}}, by the hour"): 12,
        ("Temperature", "{{backend}}"): 78,
        ("Jobs", "{{state}}"): 1,
        ("Lines left", "lines"): 1,
        ("Replicas", "{{job}} scraped"): 2,
        ("Replicas", "{{job}} heard"): 2,
        ("Backends wanted and up", "{{pool}} up"): 1,
    }.items():
        assert sum(values(query(panels[name]))) == expected, name
    # A member's gauges must meet its pool's counters.
    for title in ("Energy per token", "Dollars per million tokens"):
        assert "gpu" in {each["metric"]["backend"] for each in query(panels[title, "{{backend}}"])}
    one_replicas = "max(rate(laneway_backend_energy_joules_total[2m]))"
    assert query(f"sum({panels['Power', '{{backend}}']}) == {one_replicas}")


@pytest.mark.timeout(120)
async def test_every_dashboard_query_and_recorded_series_has_data_under_traffic(fleet, query):
    await asyncio.to_thread(check_idle, query)
    for rig in fleet.replicas:
        await fleet.make_trouble(rig)
    await fleet.start_job_that_never_ends(fleet.replicas[0])
    chatting = asyncio.create_task(fleet.chat())
    try:
        await asyncio.to_thread(check_busy, query)
    finally:
        chatting.cancel()
    for rig in fleet.replicas:
        linted = run("check", "metrics", program="promtool", input=await rig.scrape())
        assert linted.returncode == 0, linted.stderr


@pytest.mark.parametrize(
    "arguments",
    [
        "check config deploy/prometheus.yml deploy/compose/prometheus.yml",
        "test rules tests/telemetry/rule-cases.yml",
    ],
)
def test_promtool_accepts_the_rules(arguments):
    result = run(*arguments.split(), program="promtool")
    assert result.returncode == 0, result.stdout + result.stderr
