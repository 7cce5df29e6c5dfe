"""The commands that put each gateway in front of a fleet, and why each has its settings."""

from dataclasses import dataclass
from pathlib import Path

from benchmarks.peers import PEERS, peer_command
from benchmarks.routers.scenarios import MODEL, PRICE, PROVIDER, Scenario
from tests.support.process import LANEWAY, write_config
from tests.support.rig import free_port

GATEWAYS = ("laneway", *PEERS)

# Of the settings tried, those with the most calls on target, and then the most turns finished.
_SETTINGS = {
    # With two workers, this picks the one with fewer calls. When the provider's rate limit is
    # spent it looks idle, so retries go back to it and fail; more retries or a quicker circuit
    # breaker do not help. Round robin lost no call, but kept about 17 points fewer on target.
    ("smg", "chat"): "--policy power_of_two --power-of-two-load-metric requests",
    ("vllm-router", "chat"): "--policy power_of_two",
    # The GPUs are alike and always full. The load-aware policies gave the same throughput.
    ("smg", "bulk"): "--policy round_robin",
    ("vllm-router", "bulk"): "--policy round_robin",
    # The shared system prompt alone often passes the default threshold of 0.3, and by default
    # loads are read only every 10 s. With the defaults it finished a fifth fewer turns.
    ("smg", "agents"): "--policy cache_aware --cache-threshold 0.7 --load-monitor-interval 1",
    # This keeps each `x-session-id` on one worker. Its cache_aware and kv_aware policies had only
    # half of the prompt tokens cached, and finished a third fewer turns.
    ("vllm-router", "agents"): "--policy sticky_least_loaded",
}

#: The hardware and the URL of each server.
Fleet = list[tuple[str, str]]


@dataclass
class Deployment:
    commands: list[list[str]]
    stream_url: str
    bulk_url: str


def deploy(gateway: str, scenario: Scenario, fleet: Fleet, folder: Path) -> Deployment:
    if gateway == "laneway":
        return _laneway(fleet, folder)
    gpus = [url for hardware, url in fleet if hardware == "gpu"]
    if scenario.agents:
        command, url = _peer(gateway, "agents", gpus)
        return Deployment([command], url, url)
    # One router would put chat behind bulk prompts, so the fleet is split as an operator would.
    chat, chat_url = _peer(gateway, "chat", [url for _, url in fleet if url not in gpus])
    bulk, bulk_url = _peer(gateway, "bulk", gpus)
    return Deployment([chat, bulk], chat_url, bulk_url)


def _laneway(fleet: Fleet, folder: Path) -> Deployment:
    """Laneway is told each server's address and kind, and the provider's price. Nothing else."""
    provider = {"adapter": "groq", "api_key_env": None, "price": PRICE}
    backends = [
        {"name": f"{hardware}-{n}", "hardware": hardware, "url": f"{url}/v1", "models": [MODEL]}
        | (provider if hardware == PROVIDER else {"adapter": "vllm"})
        for n, (hardware, url) in enumerate(fleet)
    ]
    path, listen = write_config(folder, *backends, state=str(folder / "state"))
    url = f"http://{listen['http']}"
    return Deployment([[LANEWAY, "serve", "--config", str(path)]], url, url)


def _peer(name: str, traffic: str, workers: list[str]) -> tuple[list[str], str]:
    port = free_port()
    return peer_command(name, _SETTINGS[name, traffic], port, workers), f"http://127.0.0.1:{port}"
