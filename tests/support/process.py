"""The `laneway` command, run as a user would run it."""

import contextlib
import json
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

from tests.support.rig import free_port

LANEWAY = str(Path(sys.executable).with_name("laneway"))
FAKE_VLLM = str(Path(__file__).with_name("fake_vllm.py"))
LAUNCHED = {"name": "a", "adapter": "vllm", "launch": {"model": "m", "command": FAKE_VLLM}}


def run(*arguments, program=LANEWAY, timeout=50, **options):
    command = [program, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=timeout, **options)


def write_config(folder, *backends, **keys):
    listen = {protocol: f"127.0.0.1:{free_port()}" for protocol in ("grpc", "http", "admin")}
    listen |= keys.pop("listen", {})
    path = folder / "laneway.yaml"
    path.write_text(json.dumps({"listen": listen, "backends": backends} | keys, indent=2))
    return path, listen


def get(url):
    with urllib.request.urlopen(url, timeout=5) as reply:
        return reply.read().decode()


def wait_for(condition, timeout_s=30):
    """Returns the condition's first true value. A refused connection counts as false."""
    give_up_at = time.monotonic() + timeout_s
    while time.monotonic() < give_up_at:
        with contextlib.suppress(OSError):
            if value := condition():
                return value
        time.sleep(0.1)
    raise TimeoutError


@contextlib.contextmanager
def started(*command, **options):
    with subprocess.Popen(list(map(str, command)), **options) as process:
        try:
            yield process
        finally:
            process.terminate()
            try:
                process.wait(60)
            except subprocess.TimeoutExpired:  # vLLM ignores the signal while it starts.
                process.kill()


@contextlib.contextmanager
def serving(folder, *backends, program=LANEWAY, ready="readyz", ready_s=30, **keys):
    """Yields the process and its addresses once it is ready. Its log is `folder/log`."""
    path, listen = write_config(folder, *backends, **keys)
    with (
        (folder / "log").open("w") as log,
        started(program, "serve", "--config", path, stderr=log, cwd=folder) as process,
    ):
        wait_for(
            lambda: process.poll() is not None or get(f"http://{listen['admin']}/{ready}"), ready_s
        )
        assert process.poll() is None, (folder / "log").read_text()
        yield process, listen
