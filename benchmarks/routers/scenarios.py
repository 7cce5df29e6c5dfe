"""The fleets, and how much traffic each is sent."""

from dataclasses import dataclass, field, replace
from typing import Any

from laneway.config.schema import Config
from laneway.core.settings import LatencyClass
from laneway.simulation.catalog import BUILT_IN
from laneway.simulation.device import DeviceModel

MODEL = "emulated"
PROVIDER = "lpu"
PRICE = {"input_per_mtok": 0.59, "output_per_mtok": 0.79}


@dataclass(frozen=True)
class Scenario:
    name: str
    title: str
    hardware: tuple[str, ...]
    #: The class of the calls that are timed. Every gateway is held to its default target.
    latency_class: str
    chats_per_s: float = 0
    bulk_calls: int = 0
    agents: int = 0
    #: What differs from the simulator's built-in devices.
    device_keys: dict[str, Any] = field(default_factory=dict)

    def device(self, hardware: str) -> DeviceModel:
        return DeviceModel.model_validate(BUILT_IN[hardware] | self.device_keys)

    def target(self) -> LatencyClass:
        backend = {"name": "any", "adapter": "vllm", "url": "127.0.0.1"}
        return Config.model_validate({"backends": [backend]}).classes[self.latency_class]


CHAT = Scenario(
    "chat",
    "Bursty chat beside bulk work, on two GPUs, a TPU and a hosted LPU",
    ("gpu", "gpu", "tpu", PROVIDER),
    "interactive",
    chats_per_s=5,
    bulk_calls=300,
)
AGENTS = Scenario(
    "agents",
    "Coding agents on four GPUs",
    ("gpu",) * 4,
    "agent",
    # Their contexts outgrow the fleet's KV memory during a run, so some caches are evicted.
    agents=56,
    # A faster model than the built-in 70B, which would spend half a run on the first prompts.
    device_keys={"step": "7ms", "prefill_tokens_per_s": 55_000, "per_sequence": "27us"},
)
CROWDED = replace(AGENTS, name="crowded", title="Twice as many agents on the same GPUs", agents=112)
SCENARIOS = {scenario.name: scenario for scenario in (CHAT, AGENTS, CROWDED)}
