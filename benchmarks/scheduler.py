"""Records the scheduler's decisions on seeded simulations, and compares them with a recording.

    python -m benchmarks.scheduler record FILE     # before a change
    python -m benchmarks.scheduler compare FILE    # after it

A change that is meant to keep the scheduler's behaviour leaves every simulation identical.
"""

import argparse
import json
from pathlib import Path
from typing import Any

from benchmarks.cases import CASES, Case, play
from laneway.tools.simulation.summary import summarize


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
    at = min((min(old[0], new[0]) for old, new in pairs if old != new), default=0)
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
