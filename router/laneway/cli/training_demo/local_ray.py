"""Runs a single-node Ray cluster that listens on loopback and makes no outside calls."""

import contextlib
import os
import secrets
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from laneway.core.errors import SetupError
from laneway.core.fetch import fetch

START_S = 120.0
_PORTS = ("dashboard-port", "port", "dashboard-agent-listen-port", "ray-client-server-port")


@contextlib.contextmanager
def local_ray(programs: Path) -> Iterator[tuple[str, str]]:
    """Starts Ray from the `bin` folder `programs`, and yields its URL and its key."""
    key, ports = secrets.token_hex(16), _free_ports()
    with tempfile.TemporaryDirectory(dir="/tmp") as home:  # Its sockets need a short path.
        # Without this file, Ray queries the clouds' metadata addresses, even with statistics off.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        environment = {"HF_HOME": str(cache / "huggingface"), **os.environ} | {
            "HOME": home,
            "PATH": f"{programs}{os.pathsep}{os.environ['PATH']}",
            "OMP_NUM_THREADS": str(min(8, os.cpu_count() or 1)),
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": key,
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # On any system, this keeps it to loopback.
            "RAY_USAGE_STATS_ENABLED": "0",
        }
        command = [
            *(str(programs / "ray"), "start", "--head", "--block", "--disable-usage-stats"),
            *("--node-ip-address=127.0.0.1", "--dashboard-host=127.0.0.1", f"--temp-dir={home}"),
            *("--num-cpus=1", "--num-gpus=0", '--resources={"TPU": 0}'),
            "--object-store-memory=100000000",
            *(f"--{flag}={port}" for flag, port in zip(_PORTS, ports, strict=True)),
        ]
        with (log := Path(home, "log")).open("w") as output:
            ray = subprocess.Popen(
                command, env=environment, stdout=output, stderr=output, start_new_session=True
            )
        try:
            url = f"http://127.0.0.1:{ports[0]}"
            if not _comes_up(ray, url, key):
                raise SetupError(f"Ray did not start:\n{log.read_text()[-2000:]}")
            yield url, key
        finally:
            ray.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                ray.wait(30)
            with contextlib.suppress(ProcessLookupError):
                os.killpg(ray.pid, signal.SIGKILL)
            ray.wait()


def _free_ports() -> list[int]:
    with contextlib.ExitStack() as held:
        servers = [held.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in _PORTS]
        return [server.getsockname()[1] for server in servers]


def _comes_up(ray: subprocess.Popen[bytes], url: str, key: str) -> bool:
    give_up_at = time.monotonic() + START_S
    while ray.poll() is None and time.monotonic() < give_up_at:
        with contextlib.suppress(OSError):
            if fetch(f"{url}/api/jobs/", timeout_s=5, key=key).status == 200:
                return True
        time.sleep(0.5)
    return False
