import json

import pytest

from tests.support.process import run

PLAN = ("plan", "--trace", "steady", "--seconds", 8, "--speed", 0.5, "--prices")


def test_the_example_gives_a_table_its_assumptions_and_a_plot(tmp_path):
    result = run(*PLAN, "deploy/prices.yaml", "--max-trials", 3, "--plot", tmp_path / "plan.png")
    assert (result.returncode, result.stderr) == (0, "")
    for words in ("emulated", "Laneway saves", "static split", "Assumptions", "raise --seconds"):
        assert words in " ".join(result.stdout.split())
    assert (tmp_path / "plan.png").read_bytes().startswith(b"\x89PNG")


def test_the_same_seed_gives_the_same_plan_and_prices_decide_it(tmp_path):
    path = tmp_path / "prices.yaml"
    path.write_text("prices: {gpu: {per_hour: 8, max_units: 2}, tpu: {per_hour: 2, max_units: 2}}")
    first, second = (json.loads(run(*PLAN, path, "--json").stdout) for _ in "12")
    assert first == second
    assert first["options"]["laneway"]["cheapest"]["pools"] == {"all": {"tpu": 1}}
    assert first["savings"] == {"gpus_alone": 0.75, "static_split": 0}


def test_a_target_beyond_any_fleet_fails_and_says_why(tmp_path):
    path = tmp_path / "prices.yaml"
    path.write_text("prices: {tpu: {per_hour: 2}}\nclasses: {interactive: {ttft: 5ms}}")
    result = run(*PLAN, path, "--plot", tmp_path / "plan.svg")
    assert (result.returncode, result.stderr) == (1, "")
    text = " ".join(result.stdout.split())
    assert "with 16 TPU, interactive was 0.0% on target" in text
    assert "Even on an idle device, 100.0% of interactive requests" in text


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["no-such.yaml"], "no-such.yaml"),
        (["deploy/laneway.yaml"], "backends: unknown key"),
        (["deploy/prices.yaml", "--plot", "plan.txt"], "end its name with .png"),
    ],
)
def test_a_wrong_argument_is_a_plain_error(arguments, cause):
    result = run(*PLAN, *arguments)
    assert (result.returncode, result.stdout, "Traceback" in result.stderr) == (1, "", False)
    assert cause in result.stderr


def test_a_fleet_with_prefill_units_is_compared_with_whole_ones(tmp_path):
    (prices := tmp_path / "prices.yaml").write_text(
        "prices: {gpu: {per_hour: 8, max_units: 6}, prefill: {per_hour: 3, max_units: 2}}\n"
        "classes: {interactive: {ttft: 2s, tpot: 25ms}}\non_target: 90%"
    )
    devices = tmp_path / "devices.yaml"
    devices.write_text("gpu: {prefill_tokens_per_s: 5000}\nprefill: {prefill_tokens_per_s: 20000}")
    flags = "--devices", devices, "--json", "--plot", tmp_path / "plan.svg"
    plan = json.loads(run(*PLAN, prices, *flags).stdout)
    cheapest = plan["options"]["prefill_and_decode"]["cheapest"]
    assert cheapest["pools"] == {"all": {"gpu": 1, "prefill": 1}}
    assert cheapest["dollars_per_hour"] == 11
    assert plan["savings"]["prefill_and_decode"] < 0
