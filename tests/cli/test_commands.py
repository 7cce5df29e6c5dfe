import asyncio
import json
import os
import signal
import socket

import psutil
import pytest

from tests.support.process import FAKE_VLLM, LAUNCHED, run, serving, wait_for, write_config
from tests.support.rig import free_port

REMOTE = {"name": "a", "adapter": "vllm", "url": "127.0.0.1:1"}


def assert_plain_error(result, cause):
    assert result.returncode == 1
    assert cause in result.stderr
    assert "Traceback" not in result.stderr


def engine_pid(listen):
    return int(run("chat", "--address", listen["grpc"], "hi").stdout or 0)


def is_gone(pid):
    return not psutil.pid_exists(pid)


@pytest.mark.parametrize("group", [[], ["jobs"], ["keys"], ["backends"]])
def test_help_shows_each_summary_whole_and_no_value_for_a_flag(group):
    options, commands = run(*group, "--help").stdout.split("Commands:")
    assert "<bool>" not in options
    assert "..." not in commands


def test_check_shows_where_each_class_goes():
    result = run("check", "deploy/laneway.yaml")
    assert result.returncode == 0
    assert "gpt-oss: batch -> h100-a (gpu), h100-b (gpu)\n" in result.stdout


@pytest.mark.parametrize("command", [["check"], ["serve", "--config"]])
def test_a_wrong_configuration_is_a_plain_error(tmp_path, command):
    path, _ = write_config(tmp_path, REMOTE | {"modles": ["m"]})
    assert_plain_error(run(*command, path), f"{path}:12: backends[0].modles: unknown key; did you")
    assert_plain_error(run(*command, tmp_path / "absent.yaml"), "No such file")


@pytest.mark.parametrize("port_of", ["grpc", "http", "admin"])
def test_a_port_in_use_is_a_plain_error_even_if_its_owner_would_share(tmp_path, port_of):
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        path, _ = write_config(tmp_path, REMOTE, listen={port_of: address})
        result = run("serve", "--config", path)
    assert_plain_error(
        result, f"cannot listen on {address} (listen.{port_of}): address already in use"
    )


@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        (REMOTE | {"api_key_env": "NOT_SET_ANYWHERE"}, "NOT_SET_ANYWHERE is not set"),
        (LAUNCHED | {"launch": {"model": "m", "command": "no-such-vllm"}}, "`vllm` extra"),
        (LAUNCHED | {"launch": {"model": "missing", "command": FAKE_VLLM}}, "exited with status 3"),
        ({"name": "a", "adapter": "local", "models": {"m": "/no/such/folder"}}, "is not a folder"),
    ],
)
def test_a_backend_that_cannot_start_is_a_plain_error(tmp_path, entry, cause):
    assert_plain_error(run("serve", "--config", write_config(tmp_path, entry)[0]), cause)


def test_chat_with_no_gateway_is_a_plain_error():
    assert_plain_error(run("chat", "--address", f"127.0.0.1:{free_port()}", "hi"), "laneway serve")


def test_a_launched_engine_is_restarted_when_it_dies_and_stopped_with_the_gateway(tmp_path):
    with serving(tmp_path, LAUNCHED) as (gateway, listen):
        first = engine_pid(listen)
        assert first
        os.kill(first, signal.SIGKILL)
        second = wait_for(lambda: engine_pid(listen))
        gateway.terminate()
        assert gateway.wait() == 0
    assert second != first
    assert is_gone(second)
    lines = [json.loads(line) for line in (tmp_path / "log").read_text().splitlines()]
    assert any(line["message"] == "engine exited" for line in lines)
    assert all(line["request_id"] for line in lines if line["message"] == "request")


def test_a_launched_engine_does_not_outlive_a_killed_gateway(tmp_path):
    with serving(tmp_path, LAUNCHED) as (gateway, listen):
        piped = run("chat", "--address", listen["grpc"], "--class", "batch", input="hi")
        gateway.kill()
    assert "[batch on a (gpu)" in piped.stderr
    assert wait_for(lambda: is_gone(int(piped.stdout)))


def test_check_fails_on_a_warning_only_if_strict(tmp_path):
    path, _ = write_config(tmp_path, REMOTE, rules=[{"class": "batch"}, {"class": "standard"}])
    assert run("check", path).returncode == 0
    assert_plain_error(run("check", "--strict", path), "rule 2 never sets a class")


async def test_check_probes_without_generating(tmp_path, backend):
    live = {"name": "live", "adapter": "vllm", "url": backend.url, "models": ["m", "typo"]}
    path, _ = write_config(tmp_path, REMOTE, live)
    result = await asyncio.to_thread(run, "check", "--probe", path)
    assert_plain_error(result, "backend a is down: cannot connect: connection refused")
    assert "backend live does not list typo" in result.stderr
    assert ("backend live answers" in result.stdout, backend.canaries) == (True, 0)


def test_check_probes_the_exporter_of_a_backend_that_it_does_not_launch(tmp_path):
    path, _ = write_config(tmp_path, LAUNCHED | {"dcgm": f"127.0.0.1:{free_port()}"})
    assert_plain_error(run("check", "--probe", path), "backend a has no GPU telemetry")


def test_check_reads_the_keys_and_certificates_that_are_here(tmp_path):
    file = str(tmp_path / "secret")
    tenants = [{"name": name, "api_key_file": file} for name in "xy"]
    backend = REMOTE | {"url": "https://127.0.0.1:1", "tls": {"ca": file}}
    path, _ = write_config(tmp_path, backend, tenants=tenants, tls={"cert": file, "key": file})
    assert run("check", "--strict", path).returncode == 0
    (tmp_path / "secret").write_text("hunter2\n")
    result = run("check", path)
    for cause in ("have the same key", "not a PEM certificate and its key", "no PEM certificate"):
        assert_plain_error(result, cause)
    assert "hunter2" not in result.stdout + result.stderr


def test_sighup_reloads(tmp_path):
    with serving(tmp_path, LAUNCHED) as (process, listen):
        pid = engine_pid(listen)
        process.send_signal(signal.SIGHUP)
        wait_for(lambda: "configuration reloaded" in (tmp_path / "log").read_text())
        assert engine_pid(listen) == pid
