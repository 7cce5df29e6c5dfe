"""Records the scheduler's decisions on seeded simulations, and compares them with a recording.

    python -m benchmarks.scheduler record FILE     # before a change
    python -m benchmarks.scheduler compare FILE    # after it

A change that is meant to keep the scheduler's behaviour leaves every simulation identical.
"""

import argparse
import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from laneway.config.schema import Config
from laneway.simulation.catalog import BUILT_IN
from laneway.simulation.device import DeviceModel
from laneway.simulation.gateway import Laneway
from laneway.simulation.run import Run, Scenario
from laneway.simulation.summary import summarize
from laneway.simulation.traffic import GENERATORS

SECONDS, WARM_UP_S = 100, 20
GROQ = {"adapter": "groq", "price": {"input_per_mtok": 0.59, "output_per_mtok": 0.79}}
NOISY = {"device_per_request": True, "latency": "200ms", "latency_spread": 0.5}


@dataclass(frozen=True)
class Case:
    #: The hardware of each backend, which are named b0, b1 and so on.
    fleet: str
    traffic: str
    per_s: float
    bulk_calls: int
    devices: Mapping[str, dict[str, Any]] = field(default_factory=dict)
    classes: Mapping[str, dict[str, Any]] = field(default_factory=dict)
    #: Every third request is of the class `standard`.
    with_standard: bool = False


CASES = {
    "steady": Case("gpu gpu tpu lpu", "steady", 5, 400),
    "bursty": Case("gpu gpu tpu lpu", "bursty", 5, 400),
    "storm": Case("gpu gpu tpu lpu", "bursty", 8, 400),
    "gpus and a provider": Case("gpu gpu lpu", "steady", 5, 400),
    "one gpu": Case("gpu", "steady", 1.5, 200),
    "one provider": Case("lpu", "steady", 2, 100),
    "noisy provider": Case("gpu lpu", "steady", 3, 100, {"b1": NOISY}),
    "few slots": Case("gpu gpu", "steady", 2, 200, {"b0": {"slots": 24}, "b1": {"slots": 48}}),
    "small cache": Case("gpu gpu", "steady", 2, 300, {"b0": {"kv_tokens": 60_000}}),
    "three classes": Case(
        "gpu gpu lpu",
        "bursty",
        6,
        200,
        classes={"interactive": {"pick": "fastest"}, "batch": {"min_share": 0.1}},
        with_standard=True,
    ),
    "conversations": Case("gpu gpu gpu gpu", "agents", 10, 0),
    "large fleet": Case("gpu " * 14 + "tpu", "bursty", 20, 100),
}


def play(case: Case, seed: int) -> Run:
    backends = [
        {"name": f"b{n}", "hardware": kind, "url": "unused", "models": ["m"]}
        | (GROQ if kind == "lpu" else {"adapter": "vllm"})
        for n, kind in enumerate(case.fleet.split())
    ]
    config = Config.model_validate({"backends": backends, "classes": dict(case.classes)})
    devices = {
        b.name: DeviceModel.model_validate(BUILT_IN[b.hardware] | case.devices.get(b.name, {}))
        for b in config.backends
    }
    trace = GENERATORS[case.traffic](case.per_s, SECONDS, seed)
    if case.with_standard:
        trace[::3] = [replace(arrival, latency_class="standard") for arrival in trace[::3]]
    run = Run(Scenario(config, devices, trace, case.bulk_calls, WARM_UP_S, seed), Laneway)
    run.play()
    return run


def recording(case: Case) -> dict[str, Any]:
    run = play(case, seed=1)
    summary = summarize(run)
    figures = (
        f"{summary.classes['interactive'].on_target:.1%} on target, "
        f"{summary.bulk_tokens_per_s:,} bulk, ${summary.provider_dollars_per_hour:.2f}"
    )
    decisions = [
        [round(each.started_at, 6), each.backend, each.preemptions, each.outcome]
        for each in run.requests
    ]
    return {"figures": figures, "decisions": decisions}


def compare(name: str, before: dict[str, Any], after: dict[str, Any]) -> str:
    if before["decisions"] == after["decisions"]:
        return f"{name}: identical, {len(after['decisions']):,} requests"
    pairs = zip(before["decisions"], after["decisions"], strict=False)
    at = min((min(old[0], new[0]) for old, new in pairs if old != new), default=SECONDS)
    return f"{name}: differs from {at:.1f} s; {before['figures']} -> {after['figures']}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=["record", "compare"])
    parser.add_argument("file", type=Path)
    arguments = parser.parse_args()
    if arguments.action == "record":
        arguments.file.write_text(json.dumps({name: recording(c) for name, c in CASES.items()}))
    else:
        for name, recorded in json.loads(arguments.file.read_text()).items():
            print(compare(name, recorded, recording(CASES[name])), flush=True)
