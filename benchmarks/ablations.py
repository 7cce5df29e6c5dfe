"""Plays the seeded simulations without each of the scheduler's special cases in turn.

Usage: python -m benchmarks.ablations [NAME ...]. Each row has the change in the share on target,
in points, and in bulk throughput: as means over all cases and seeds, and in the worst case.
"""

import math
import sys
from concurrent.futures import ProcessPoolExecutor
from statistics import mean
from unittest.mock import patch

from benchmarks.scheduler import CASES, play
from laneway.scheduling import tuning
from laneway.simulation.summary import summarize

SEEDS = 1, 2
#: The value with which each has no effect.
NEUTRAL = {
    "MARGIN_ERRORS": 0,
    "STREAM_MARGIN_SHARE": 0,
    "PACE_SHARE": 1,
    "LATE_TOLERANCE_S": 0,
    "MAX_EARNED_A_STEP_S": 0,
    "WAIT_FOR_BETTER_S": math.inf,
    "BACKLOG_SHARE": math.inf,
    "SHARED_STEP_SHARE": math.inf,
    "SLACK_SHARE": 0,
    "STEP_SHARE": math.inf,
    "RESAMPLE_STEPS_S": math.inf,
    "OVERTAKEN_S": math.inf,
    "PROVIDER_QUORUM": math.inf,
    "SCARCE_SHARE": -math.inf,
    "LOWER_CLASS_RESERVE": 0,
    "MAX_PREEMPTIONS": 0,
    "LOOKAHEAD": 1,
    "PROBED_SLOTS": 0,
    "KV_CEILING": 1,
    "CACHE_REGROWTH": 1,
    "FIRST_RESET_AFTER_S": math.inf,
}


def figures(name: str) -> dict[str, tuple[float, float]]:
    """Returns each case's share on target and bulk throughput, with one special case left out."""
    by_case = {}
    with patch.dict(vars(tuning), {name: NEUTRAL[name]} if name else {}):
        for case_name, case in CASES.items():
            summaries = [summarize(play(case, seed)) for seed in SEEDS]
            by_case[case_name] = (
                mean(each.on_target for summary in summaries for each in summary.classes.values()),
                mean(summary.bulk_tokens_per_s for summary in summaries),
            )
    return by_case


if __name__ == "__main__":
    names = sys.argv[1:] or list(NEUTRAL)
    print("| without | on target | worst | bulk | worst |\n" + "|---" * 5 + "|")
    with ProcessPoolExecutor() as pool:
        results = pool.map(figures, ["", *names])
        usual = next(results)
        for name, changed in zip(names, results, strict=True):
            points = {case: 100 * (changed[case][0] - usual[case][0]) for case in usual}
            bulk = {case: changed[case][1] / usual[case][1] - 1 for case in usual if usual[case][1]}
            late, slow = min(points, key=points.get), min(bulk, key=bulk.get)
            print(
                f"| {name} | {mean(points.values()):+.2f} | {points[late]:+.1f} ({late}) "
                f"| {mean(bulk.values()):+.1%} | {bulk[slow]:+.1%} ({slow}) |",
                flush=True,
            )
