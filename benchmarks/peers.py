"""Installs and starts the routers that Laneway is measured beside."""

import subprocess
import sys
from pathlib import Path

from tests.support.rig import free_port

PEERS = {"smg": "1.13.0", "vllm-router": "0.1.17"}

_BIN = Path(".venv-peers/bin")
_LAUNCH = {"smg": "smg launch --disable-tokenizer-autoload", "vllm-router": "vllm-router"}


def install(peer: str) -> None:
    if not (_BIN / peer).exists():
        subprocess.run([sys.executable, "-m", "venv", _BIN.parent], check=True)
        pip = [str(_BIN / "pip"), "install", "--quiet", "--disable-pip-version-check"]
        subprocess.run([*pip, f"{peer}=={PEERS[peer]}"], check=True)


def peer_command(peer: str, settings: str, port: int, workers: list[str]) -> list[str]:
    command = (
        f"{_BIN}/{_LAUNCH[peer]} {settings} --log-level error "
        f"--host 127.0.0.1 --port {port} --worker-startup-check-interval 1 "
        f"--prometheus-host 127.0.0.1 --prometheus-port {free_port()} --worker-urls"
    )
    return [*command.split(), *workers]
