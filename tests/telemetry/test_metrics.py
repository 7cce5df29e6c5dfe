import pytest

from laneway.config.schema import Config
from laneway.core.target import is_on_target
from laneway.telemetry.metrics import Metrics
from tests.support.backend import delta, ending, tool_piece
from tests.support.rig import total

TTFT, TPOT = "time_to_first_token_seconds", "time_per_output_token_seconds"


async def test_a_request_is_observed_once_under_its_route(serve, backend, protocol):
    patient = {"interactive": {"ttft": "50s", "tpot": "33ms"}}
    rig = await serve({"name": "only", "url": backend.url}, classes=patient)
    await rig.ask(protocol)
    labels = {"class_": "interactive", "backend": "only", "hardware": "gpu", "model": "m"}
    assert await rig.metric(f"{TTFT}_bucket", le="50.0", **labels) == 1
    assert await rig.metric("requests_total", outcome="on_target", **labels) == 1
    assert await rig.metric(f"{TPOT}_count", **labels) == 1
    for edge in ("0.033", "0.0005"):
        assert f'le="{edge}"' in await rig.scrape()


@pytest.mark.parametrize(
    "first", [delta(content="a"), delta(reasoning_content="a"), tool_piece(0, "", "f")]
)
async def test_ttft_ends_at_the_first_token_and_not_at_the_role(serve, backend, protocol, first):
    rig = await serve(
        {"name": "only", "url": backend.url}, classes={"interactive": {"ttft": "40ms"}}
    )
    backend.default = [delta(role="assistant", content=""), 0.1, first, *ending(completion=1)]
    await rig.ask(protocol)
    assert await rig.metric(f"{TTFT}_count") == 1
    assert await rig.metric(f"{TTFT}_bucket", le="0.08") == 0
    assert await rig.metric("requests_total", outcome="late") == 1


async def test_no_token_gives_no_sample(rig, backend, protocol):
    backend.default = [delta(role="assistant"), *ending(completion=0)]
    await rig.ask(protocol)
    assert (await rig.metric(f"{TTFT}_count"), await rig.metric("requests_total")) == (0, 1)


async def test_callers_cannot_create_series(rig, protocol):
    async def series_after(numbers):
        for n in numbers:
            await rig.ask(protocol, model=f"made-up-{n}")
            await rig.ask(protocol, latency_class=f"class-{n}")
            await rig.ask(protocol, user=f"user-{n}", latency_class="batch")
        return len((await rig.scrape()).splitlines())

    assert await series_after(range(1)) == await series_after(range(1, 30))


@pytest.mark.parametrize(
    ("arrivals", "tokens", "streamed", "expected"),
    [
        ([1, 2, 3], 3, True, True),
        ([1.1, 1.2, 1.3], 3, True, False),
        ([0, 2.5, 2.6], 3, True, False),
        ([0, 0.1, 2.9], 3, True, True),
        ([1, 4], 6, True, True),
        ([2.9, 2.95, 3], 3, False, True),
        ([0, 1, 3.1], 3, False, False),
    ],
)
def test_each_token_has_its_own_deadline(arrivals, tokens, streamed, expected):
    assert is_on_target(arrivals, tokens, due_at=1, tpot_s=1, streamed=streamed) is expected


async def test_a_reload_keeps_the_counts_and_starts_what_is_new_at_zero(rig, backend):
    await rig.ask("grpc")
    old = rig.gateway.config
    new = Config.model_validate(
        {
            "backends": [{"name": n, "adapter": "vllm", "url": backend.url} for n in ("only", "b")],
            "classes": {"voice": {"ttft": "123ms"}},
        }
    )
    await rig.gateway.reload(new.model_copy(update={"listen": old.listen, "state": old.state}))
    await rig.until_metric("backend_up", 2)
    exposition = await rig.scrape()
    route = 'backend="b",class="voice",hardware="gpu",model="m"'
    assert f'laneway_requests_total{{{route},outcome="failed"}} 0.0' in exposition
    assert 'laneway_target_misses_total{cause="queue",class="voice",model="m"} 0.0' in exposition
    await rig.ask("grpc")
    assert await rig.metric("requests_total") == 2
    assert 'le="0.123"' in await rig.scrape()


async def test_any_model_name_stays_a_label(serve, fake):
    name = 'a"} 1\n\\le=""'
    rig = await serve({"name": "only", "url": (await fake(name)).url})
    await rig.ask("grpc", model=name)
    assert await rig.metric(f"{TTFT}_bucket", model=name, le="+Inf") == 1


async def test_what_one_process_hands_over_another_adds_once(rig):
    await rig.ask("http")
    rig.gateway.observers.flush()
    whole = Metrics()
    whole.configure(rig.gateway.config)
    for _ in range(2):
        whole.add(await rig.gateway.metrics.take())
    exposition = b"".join(await whole.render()).decode()
    assert total(exposition, "requests_total") == total(exposition, f"{TTFT}_count") == 1
    assert 'backend="only",class="batch"' in exposition
