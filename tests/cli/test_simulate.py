import json

import pytest

from tests.support.process import LAUNCHED, run, serving

SIMULATE = ("simulate", "--config", "deploy/laneway.yaml", "--seconds", 20)


def test_a_simulation_gives_a_table_the_same_json_each_time_and_a_plot(tmp_path):
    table = run(*SIMULATE, "--bulk", 50, "--plot", tmp_path / "plot.png").stdout
    assert "Emulated" in table
    assert "interactive: on target" in table
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
    first, second = (json.loads(run(*SIMULATE, "--trace", "agents", "--json").stdout) for _ in "12")
    assert first == second
    assert list(first["policies"]) == ["laneway", "static_split", "round_robin"]


def test_a_devices_file_changes_the_result_and_its_faults_have_lines(tmp_path):
    path = tmp_path / "devices.yaml"
    path.write_text("gpu: {step: 1s}\ntpu: {step: 1s}\ngroq: {step: 1s}")
    report = json.loads(run(*SIMULATE, "--devices", path, "--json").stdout)
    assert report["policies"]["laneway"]["classes"]["interactive"]["on_target"] == 0
    path.write_text("gpu:\n  slot: 3")
    assert "devices.yaml:2: gpu.slot: unknown key" in run(*SIMULATE, "--devices", path).stderr


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [(["--trace", "burty"], "steady, bursty"), (["--plot", "/no/such/a.png"], "cannot write")],
)
def test_a_wrong_argument_is_a_plain_error(arguments, cause):
    result = run(*SIMULATE, *arguments)
    assert (result.returncode, "Traceback" in result.stderr) == (1, False)
    assert cause in result.stderr


def test_a_gateways_request_log_holds_no_text_and_can_be_simulated(tmp_path):
    log = tmp_path / "requests.jsonl"
    with serving(tmp_path, LAUNCHED, request_log=str(log)) as (_, listen):
        for _ in range(2):
            run("chat", "--address", listen["grpc"], "SECRET " * 300)
        explained = run("explain", "--address", listen["grpc"], "--no-stream").stdout
    assert "latency class is standard (no sign of urgency)" in explained
    assert "chosen" in explained
    first, second = map(json.loads, log.read_text().splitlines())
    assert "SECRET" not in log.read_text()
    assert first["prefixes"] == second["prefixes"] != []
    result = run("simulate", "--config", tmp_path / "laneway.yaml", "--trace", log, "--json")
    assert (
        json.loads(result.stdout)["policies"]["laneway"]["classes"]["interactive"]["finished"] == 1
    )
