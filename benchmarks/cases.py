"""Seeded simulations that between them call on every part of the scheduler."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from laneway.tools.simulation.run import Run
from laneway.tools.simulation.traffic import (
    Arrival,
    agent_sessions,
    bursty_chat,
    coding_agents,
    steady_chat,
)
from tests.support.fleets import (
    AGENTS,
    SPLIT_CLASSES,
    SPLIT_DEVICES,
    SPLIT_ROLES,
    TENANTS,
    burst_of_sessions,
    configure,
    simulation,
)

SECONDS, WARM_UP_S = 90, 20
MIXED, TWO = "gpu-a gpu-b tpu lpu", "gpu-a gpu-b"
SLOW_API = {"latency": "50ms", "latency_spread": 0.8}
ERRATIC = {"latency": "300ms", "latency_spread": 1.0, "jitter": 0.6}
# About the prefill speed of a mixture of experts, for which agents' contexts are long.
FAST = {"prefill_tokens_per_s": 40_000, "chunk_tokens": 8192}
OFFLOADED = FAST | {"step": "15ms", "latency": "450ms", "host_tokens": 4_000_000}


@dataclass(frozen=True)
class Case:
    #: Each name starts with its hardware.
    fleet: str
    #: It is given a length in seconds, and a seed.
    traffic: Callable[[float, int], list[Arrival]]
    bulk_calls: int = 0
    devices: Mapping[str, dict[str, Any]] = field(default_factory=dict)
    classes: Mapping[str, dict[str, Any]] = field(default_factory=dict)
    seconds: float = SECONDS
    #: This backend runs at a quarter of its speed for the second quarter of the run.
    slowed: str = ""
    #: More keys for each backend, by its name.
    keys: Mapping[str, dict[str, Any]] = field(default_factory=dict)


def _three_classes(seconds: float, seed: int) -> list[Arrival]:
    trace = bursty_chat(6, seconds, seed)
    trace[::3] = [replace(arrival, latency_class="standard") for arrival in trace[::3]]
    return trace


def _two_tenants(seconds: float, seed: int) -> list[Arrival]:
    loud = [replace(each, tenant="loud") for each in steady_chat(6, seconds, seed + 100)]
    return loud + [replace(each, tenant="quiet") for each in steady_chat(0.7, seconds, seed)]


def _long_bulk_prompts(seconds: float, seed: int) -> list[Arrival]:
    long = [Arrival(at, 40_000, 10, "batch", streaming=False) for at in (1, 25, 50)]
    return long + steady_chat(3, seconds, seed)


def _both(device: dict[str, Any]) -> dict[str, dict[str, Any]]:
    return dict.fromkeys(TWO.split(), device)


_HANG = {"tpu": {"faults": [{"kind": "hang", "at": "25s", "lasts": "3s"}]}}
_CRASH = {"gpu-a": {"faults": [{"at": "30s", "lasts": "10s"}]}}
CASES = {
    "steady": Case(MIXED, partial(steady_chat, 5), 400),
    "bursty": Case(MIXED, partial(bursty_chat, 5), 400),
    "storm": Case(MIXED, partial(bursty_chat, 8), 400),
    "faults": Case(MIXED, partial(steady_chat, 5), 200, _HANG | _CRASH),
    "slow spell": Case("tpu gpu", partial(steady_chat, 3), 100, seconds=160, slowed="tpu"),
    "slow spell beside a provider": Case(
        "tpu lpu", partial(steady_chat, 1), seconds=160, slowed="tpu"
    ),
    "two gpus": Case(TWO, partial(steady_chat, 4), 300),
    "slow api": Case(TWO, partial(steady_chat, 4), 300, _both(SLOW_API)),
    "one provider": Case("lpu", partial(bursty_chat, 3), 100),
    "slow steps": Case(TWO, partial(steady_chat, 0.3), 400, _both({"per_sequence": "0.4ms"})),
    "few slots": Case(TWO, partial(steady_chat, 2), 200, _both({"slots": 24})),
    "small cache": Case(TWO, partial(steady_chat, 2), 300, _both({"kv_tokens": 60_000})),
    "three classes": Case("gpu-a gpu-b lpu", _three_classes, 200),
    "overload": Case(TWO, partial(steady_chat, 14)),
    "long bulk prompts": Case("gpu", _long_bulk_prompts),
    "conversations": Case("gpu-a gpu-b gpu-c", partial(agent_sessions, 10)),
    "agents": Case(TWO, partial(coding_agents, 4), 0, _both(FAST), AGENTS, 200),
    "erratic agents": Case(TWO, partial(coding_agents, 4), 0, _both(FAST | ERRATIC), AGENTS, 200),
    "crowded": Case(TWO, partial(coding_agents, 8), 0, _both(FAST), AGENTS, 200),
    "agents and bulk": Case(TWO, partial(coding_agents, 3), 200, _both(FAST), AGENTS, 120),
    "host memory": Case(TWO, partial(coding_agents, 12), 0, _both(OFFLOADED), AGENTS, 150),
    "ranks in lockstep": Case(
        "gpu", partial(steady_chat, 2), 300, {"gpu": {"ranks": 2, "lockstep": True}}
    ),
    "prefill and decode": Case(
        "gpu-p gpu-d", partial(steady_chat, 13), 0, SPLIT_DEVICES, SPLIT_CLASSES, keys=SPLIT_ROLES
    ),
    "both roles": Case(
        "gpu-p gpu-d",
        partial(steady_chat, 12),
        0,
        SPLIT_DEVICES,
        SPLIT_CLASSES,
        keys=SPLIT_ROLES | {"gpu-p": {"role": "both"}},
    ),
    "tenants' slots": Case("gpu", _two_tenants, 0, {"gpu": {"slots": 24}}),
    "tenants' memory": Case(TWO, burst_of_sessions, 0, _both(FAST), AGENTS),
    "large fleet": Case(
        " ".join(f"gpu-{n}" for n in range(24)), partial(bursty_chat, 30), seconds=45
    ),
}


def play(case: Case, seed: int) -> Run:
    config = configure(case.fleet, case.keys, classes=dict(case.classes), tenants=TENANTS)
    trace = case.traffic(case.seconds, seed)
    run: Run = simulation(config, trace, case.bulk_calls, case.devices, warm_up_s=WARM_UP_S)
    if device := run.devices.get(case.slowed):
        usual = device.model
        slow = {"step_s": usual.step_s * 4, "prefill_tokens_per_s": usual.prefill_tokens_per_s / 4}
        for share, model in ((0.25, usual.model_copy(update=slow)), (0.5, usual)):
            run.clock.at(share * case.seconds, partial(setattr, device, "model", model))
    run.play()
    return run
