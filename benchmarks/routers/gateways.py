"""The command that puts each gateway in front of a fleet, and why each has its settings."""

from dataclasses import dataclass
from pathlib import Path

from benchmarks.peers import PEERS, peer_command
from benchmarks.routers.engines import Server
from benchmarks.routers.scenarios import MODEL, TPOT_S, Scenario
from tests.support.process import LANEWAY, write_config
from tests.support.rig import free_port

GATEWAYS = ("laneway", *PEERS)

# Behind a peer, the bulk script holds itself back, or it would fill every step with its prompts.
# A lower cap keeps more chats on target, and a higher one finishes more bulk work.
PEER_BULK_CALLS_PER_ENGINE = 40
_CHAT_SETTINGS = "--policy round_robin"
_AGENT_SETTINGS = {
    # The shared system prompt alone often passes the default threshold of 0.3, and by default
    # loads are read only every 10 s.
    "smg": "--policy cache_aware --cache-threshold 0.7 --load-monitor-interval 1",
    # This follows the engines' KV events, and keeps each `x-session-id` on its engine.
    "vllm-router": (
        f"--policy kv_aware --kv-event-model {MODEL} --kv-aware-session-affinity-ttl-secs 600"
    ),
}


@dataclass
class Deployment:
    command: list[str]
    url: str
    #: How many calls the bulk script keeps open.
    bulk_calls: int


def deploy(gateway: str, scenario: Scenario, servers: list[Server], folder: Path) -> Deployment:
    if gateway == "laneway":
        return _laneway(scenario, servers, folder)
    settings = _AGENT_SETTINGS[gateway] if scenario.agents else _CHAT_SETTINGS
    if "kv_aware" in settings:
        for server in servers:
            settings += f" --kv-event-source {server.url}={server.kv_event_source()}"
    port = free_port()
    return Deployment(
        peer_command(gateway, settings, port, [each.url for each in servers]),
        f"http://127.0.0.1:{port}",
        min(scenario.bulk_calls, PEER_BULK_CALLS_PER_ENGINE * len(servers)),
    )


def _laneway(scenario: Scenario, servers: list[Server], folder: Path) -> Deployment:
    """Laneway is told the addresses, the targets, and whether the engines take priorities."""
    keys = {"adapter": "vllm", "send_priority": scenario.fleet.policy == "priority"}
    backends = [{"name": f"gpu-{n}", "url": each.url} | keys for n, each in enumerate(servers)]
    classes = {"interactive": {"ttft": f"{scenario.ttft_s}s", "tpot": f"{TPOT_S}s"}}
    path, listen = write_config(folder, *backends, classes=classes, state=str(folder / "state"))
    command = [LANEWAY, "serve", "--config", str(path)]
    return Deployment(command, f"http://{listen['http']}", scenario.bulk_calls)
