import random

import pytest

from laneway.core.audio import AudioSize
from laneway.core.events import Usage
from laneway.scheduling.state.regression import LinearModel
from laneway.scheduling.state.tokens import TokenCounts
from laneway.tools.simulation.summary import summarize
from laneway.tools.simulation.traffic import coding_agents, steady_chat
from tests.support.fleets import Bench, configure, played, simulation


def speed_of(run):
    return run.router.scheduler.backends["gpu"].endpoints[0].speeds["m"]


def teach(model, weights, samples, dice):
    for _ in range(samples):
        size = dice.uniform(100, 4000)
        truth = weights[0] + weights[1] * size
        predicted = model.weights[0] + model.weights[1] * size
        model.learn((1, size), truth * dice.gauss(1, 0.05), 0.1 * predicted + 0.01)


@pytest.mark.parametrize("factor", [0.1, 1, 30])
def test_a_model_leaves_a_wrong_prior_ignores_an_outlier_and_follows_a_change(factor):
    model, dice = LinearModel((0.01, 1e-4)), random.Random(1)
    teach(model, (0.01, 1e-4 * factor), 40, dice)
    model.learn((1, 1000), 100 * factor, 0.02 * factor)
    assert model.weights[1] == pytest.approx(1e-4 * factor, rel=0.2)
    teach(model, (0.01, 4e-4 * factor), 15, dice)
    assert model.weights[1] == pytest.approx(4e-4 * factor, rel=0.2)


def test_a_prior_that_is_hundreds_of_times_wrong_is_left_within_a_few_samples():
    model = LinearModel((0.01, 1e-4))
    teach(model, (0.1, 2e-2), 4, random.Random(1))
    assert model.weights[0] + 1000 * model.weights[1] == pytest.approx(20, rel=0.3)


def test_one_slow_first_token_from_a_cold_engine_does_not_send_its_traffic_elsewhere():
    bench = Bench("tpu gpu")
    cold = bench.lease(tokens=10)
    bench.now += 2
    cold.arrivals.append(bench.now)
    bench.scheduler.first_token(cold, bench.now)
    bench.finish(cold)
    assert (cold.backend, bench.lease(tokens=10).backend) == ("tpu", "tpu")


def test_the_size_of_a_token_is_learned_from_usage():
    tokens = TokenCounts()
    for size in (300, 9000, 1200, 4000) * 5:
        tokens.learn(size, 0, Usage(30 + size // 2, 1))
    assert tokens.in_prompt(20_000) == pytest.approx(10_030, rel=0.05)


@pytest.mark.parametrize(("rate", "step_ms"), [(3000, 30), (13_000, 17), (60_000, 6)])
def test_a_devices_speed_is_learned_from_traffic_alone(rate, step_ms):
    device = {"prefill_tokens_per_s": rate, "step": f"{step_ms}ms"}
    config = configure("gpu", classes={"interactive": {"ttft": "3s", "tpot": "100ms"}})
    run = played(config, steady_chat(0.7, 90, seed=1), devices={"gpu": device})
    speed = speed_of(run)
    assert 1000 / speed.prefill_s(1000, 0) == pytest.approx(rate, rel=0.2)
    assert speed.step_s(2, 2000) == pytest.approx(step_ms / 1e3, rel=0.1)
    assert summarize(run).median_ttft_error < 0.15


def test_slots_and_cache_size_are_learned():
    devices = {"gpu-a": {"slots": 20}, "gpu-b": {"kv_tokens": 50_000}}
    run = played(configure("gpu-a gpu-b"), steady_chat(0.3, 60, seed=2), 300, devices)
    few, small = (each.endpoints[0] for each in run.router.scheduler.backends.values())
    assert 17 <= few.slots <= 21
    assert small.memory.size == 50_000


def test_a_backend_that_slows_is_left_and_one_that_recovers_is_used_again():
    run = simulation(configure("tpu gpu"), steady_chat(2, 200, seed=3))
    device = run.devices["tpu"]
    crawling = device.model.model_copy(update={"step_s": 0.08, "prefill_tokens_per_s": 3000})
    run.clock.at(130, lambda model=device.model: setattr(device, "model", model))
    run.clock.at(30, lambda: setattr(device, "model", crawling))
    run.play()

    def share_on_tpu(start, end):
        backends = [request.backend for request in run.requests if start < request.arrived_at < end]
        return backends.count("tpu") / len(backends)

    assert share_on_tpu(0, 30) > 0.8
    assert share_on_tpu(35, 130) < 0.1
    assert share_on_tpu(185, 200) > 0.8


def test_weights_that_move_together_do_not_run_away_when_one_reaches_its_floor():
    model = LinearModel((0.01, 7e-5, 1.3e-9))
    for new, seconds in ((55e3, 0.78), (47e3, 0.74), (44e3, 0.99), (17e3, 0.79), (51e3, 1.21)):
        model.learn((1, new, new * (12e3 + new / 2)), seconds, 0.2 * seconds)
    assert model.weights[1] * 50e3 < 2.5


@pytest.mark.parametrize(("chunk", "attention"), [(512, 20_000), (8192, 200_000)])
def test_an_engines_chunk_and_the_cost_of_a_long_context_are_learned(chunk, attention):
    device = {"chunk_tokens": chunk, "attention_tokens": attention, "prefill_tokens_per_s": 50_000}
    config = configure("gpu", classes={"interactive": {"ttft": "8s", "tpot": "200ms"}})
    run = played(config, coding_agents(1.5, 300, seed=1), devices={"gpu": device})
    assert chunk / 2 < speed_of(run).chunk_tokens < chunk * 2
    expected_s = 2000 * (1 + 60_000 / attention) / 50_000
    assert speed_of(run).prefill_s(2000, 60_000) == pytest.approx(expected_s, rel=0.4)
    assert summarize(run).median_ttft_error < 0.35


def test_the_margin_widens_on_a_host_whose_first_tokens_sometimes_come_late():
    def margin_s(delay_s):
        bench = Bench("gpu")
        for n in range(200):
            lease = bench.lease(tokens=500)
            bench.now += 0.06 + delay_s * (n % 8 == 0)
            lease.arrivals.append(bench.now)
            bench.scheduler.first_token(lease, bench.now)
            bench.finish(lease)
        return bench.endpoint("gpu").speeds["m"].margin_s(0.06)

    assert margin_s(0.2) > 0.15 > 3 * margin_s(0)


def test_a_slow_and_uneven_api_server_is_not_learned_as_a_slow_device():
    def play(**api_server):
        config = configure("gpu", classes={"interactive": {"ttft": "1s"}})
        run = played(config, steady_chat(1, 60, seed=4), 100, {"gpu": api_server})
        (endpoint,) = run.router.scheduler.backends["gpu"].endpoints
        return speed_of(run).prefill_s(1000, 0), summarize(run).bulk_tokens_per_s, endpoint.slots

    assert play(latency="60ms", latency_spread=0.8) == pytest.approx(play(), rel=0.2)


def test_tokens_that_are_read_late_and_together_are_not_learned_as_a_slow_device():
    bench, dice = Bench("gpu"), random.Random(1)
    stream = bench.answer(bench.lease())
    began_at = bench.now
    for _ in range(600):  # A step takes 20 ms, and the gateway reads at uneven times.
        bench.now += dice.choice([0.02, 0.02, 0.3])
        stream.arrivals.extend(
            [bench.now] * (round((bench.now - began_at) / 0.02) - len(stream.arrivals))
        )
        bench.endpoint("gpu").measure(bench.now)
    assert stream.step_s == pytest.approx(0.02, rel=0.1)


def test_audio_is_learned_per_second_and_apart_from_text():
    bench = Bench("gpu")

    def transcribe(seconds):
        size = AudioSize(seconds, seconds)
        lease = bench.lease("standard", 50 * seconds, audio=size, streaming=False)
        bench.now += 0.3 + seconds / 20
        lease.arrivals.append(bench.now)
        bench.scheduler.first_token(lease, bench.now)
        bench.finish(lease)
        return lease.predicted_ttft_s

    text_s = bench.scheduler.explain(bench.queued(), 0).chosen.prediction.ttft_s
    predicted = [transcribe(seconds) for seconds in (4, 60, 20) * 8]
    assert predicted[-3:] == pytest.approx([0.5, 3.3, 1.3], rel=0.1)
    assert bench.scheduler.explain(bench.queued(), bench.now).chosen.prediction.ttft_s == text_s
