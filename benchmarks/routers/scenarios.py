"""The fleets, how much traffic each is sent, and the targets by which every gateway is judged."""

from dataclasses import dataclass, replace

MODEL = "benchmark"
TPOT_S = 0.05


@dataclass(frozen=True)
class Fleet:
    #: Names from `roofline.ENGINES`.
    engines: tuple[str, ...]
    #: vLLM's `--scheduling-policy`.
    policy: str = "fcfs"
    kv_events: bool = False


@dataclass(frozen=True)
class Scenario:
    name: str
    title: str
    fleet: Fleet
    ttft_s: float
    warm_up_s: float
    measured_s: float
    chats_per_s: float = 0
    bulk_calls: int = 0
    agents: int = 0


CHAT = Scenario(
    "chat",
    "Chat beside bulk work, on two unlike engines",
    Fleet(("llama-70b-4xh100", "llama-70b-2xh200"), policy="priority"),
    ttft_s=0.5,
    warm_up_s=20,
    measured_s=45,
    chats_per_s=5,
    bulk_calls=400,
)
AGENTS = Scenario(
    "agents",
    "24 coding agents, whose caches fit",
    Fleet(("gpt-oss-120b-2xh100",) * 2, kv_events=True),
    ttft_s=2,
    warm_up_s=40,
    measured_s=60,
    agents=24,
)
CROWDED = replace(
    AGENTS, name="crowded", title="48 coding agents, whose caches do not fit", agents=48
)
SCENARIOS = {scenario.name: scenario for scenario in (CHAT, AGENTS, CROWDED)}
