"""Plays seeded simulations without each of the scheduler's constants and rules in turn.

Each is tried on the cases that it is meant for, and with --all on every case. A row gives the
change beside the whole scheduler, as a mean over the seeds, with its standard error. A change under
2% or $1 is left blank. Where one tenant floods, it is the other tenant's requests that count.
"""

import argparse
import math
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from statistics import mean, stdev
from typing import NamedTuple
from unittest.mock import patch

from benchmarks.cases import CASES, play
from laneway.scheduling import tuning
from laneway.tools.simulation.summary import summarize

NEVER = 1e9
SLOWER_PRIORS = {
    name: tuning.Prior(*(4 * each for each in prior)) for name, prior in tuning.PRIORS.items()
}
#: For each constant, a value that has no effect or is far from its own, and its cases.
CONSTANTS: dict[str, tuple[object, str]] = {
    "URGENT_WEIGHT": (1, "three classes"),
    "WAIT_PRICE": (1e-6, "overload"),
    "WAIT_OVERRUN": (1, "overload, bursty"),
    "FUTILE_SHARE": (NEVER, "overload"),
    "TIME_PRICE": (0, "overload"),
    "CONGESTION_PRICE": (0, "prefill and decode"),
    "SPILL_PRICE": (1e-6, "steady"),
    "DOLLARS_PRICE": (0, "steady"),
    "RATE_LIMIT_PRICE": (0, "storm"),
    "PREEMPTION_PRICE": (1e-6, "few slots"),
    "EVICTION_PRICE": (0, "crowded"),
    "FULLNESS_PRICE": (0, "agents, crowded"),
    "UNSURE_SLOT_PRICE": (0, "few slots"),
    "COLD_ENGINE_PRICE": (0, "one provider"),
    "BACKLOG_PRICE": (0, "overload, long bulk prompts"),
    "BACKLOG_SHARE": (NEVER, "two gpus"),
    "BULK_TTFT_S": (0.05, "two gpus"),
    "SLACK_SHARE": (0, "two gpus"),
    "STEP_SHARE": (NEVER, "slow steps"),
    "LOWER_CLASS_RESERVE": (0, "one provider"),
    "BULK_BESIDE_SESSIONS": (NEVER, "agents and bulk"),
    "MAX_PREEMPTIONS": (0, "few slots"),
    "OVERRUN_SHARE": (0.5, "crowded"),
    "LOOKAHEAD": (1, "storm"),
    "CHUNK_TOKENS": (512, "agents"),
    "PRIORS": (SLOWER_PRIORS, "steady"),
    "USUAL_REPLY_TOKENS": (16, "one provider"),
    "SMOOTHING": (0, "slow api"),
    "DRIFT": (0, "slow spell"),
    "OUTLIERS": (NEVER, "slow spell"),
    "WINDOW_S": (0.01, "slow api"),
    "LOCKSTEP_SHARE": (NEVER, "ranks in lockstep"),
    "NOISE_SHARE": (0.01, "slow api"),
    "NOISE_S": (0.001, "slow api"),
    "MAX_MEMORY_WAIT_S": (0, "crowded"),
    "MAX_STANDSTILL_S": (NEVER, "long bulk prompts"),
    "SHORTLIST": (2, "large fleet"),
    "RECENT_S": (3, "crowded"),
    "HEADROOM_KEPT_S": (0, "two gpus"),
    "KV_CEILING": (NEVER, "small cache"),
    "KV_CEILING_WITH_HOST": (tuning.KV_CEILING, "host memory"),
    "MIN_SESSION_TOKENS": (NEVER, "crowded"),
    "TICK_S": (0.1, "two gpus"),
    "MAX_REST_S": (1, "two gpus"),
}
#: For each rule that has no constant, its function, what that returns without it, and its cases.
RULES: dict[str, tuple[str, object, str]] = {
    "harm": ("policy.cost.streams_made_late", (0, 0, 0), "overload"),
    "move": ("policy.choice._price_moves", None, "host memory"),
    "falling behind": ("policy.split.chance_of_falling_behind", 0, "both roles"),
    "awaited backends": ("state.demand.Demand.is_awaited", False, "few slots"),
    "slow start": ("state.endpoint.Endpoint.warm_slots", math.inf, "one provider"),
    "learned chunk": ("state.speed.Speed.learn_chunk", None, "crowded"),
    "another chance": ("scheduler._give_another_chance", None, "slow spell beside a provider"),
    "tenants' slots": ("policy.room.slots_to_leave", 0, "tenants' slots"),
    "tenants' memory": ("policy.room.tokens_to_leave", 0, "tenants' memory"),
    "tenants' backlog": ("policy.cost.crowds_others", False, "tenants' memory"),
    "tenants' harm": ("policy.cost.harm_share", 1, "tenants' memory"),
}


class Figures(NamedTuple):
    on_target: float
    requests: float
    bulk_tokens_per_s: float
    p99_ttft_s: float
    dollars_per_hour: float


def figures(name: str, case: str, seed: int) -> Figures:
    """Plays one case without one constant or rule, or with no name, whole."""
    if name in RULES:
        target, result, _ = RULES[name]
        change = patch(f"laneway.scheduling.{target}", lambda *_: result)
    else:
        change = patch.object(tuning, name, CONSTANTS[name][0]) if name else nullcontext()
    with change:
        run = play(CASES[case], seed)
    run.requests = [each for each in run.requests if each.arrival.tenant != "loud"]
    summary = summarize(run)
    chat = summary.classes["interactive"]
    p99_s = (chat.ttft_ms["p99"] or math.nan) / 1000
    return Figures(
        chat.on_target,
        chat.requests,
        summary.bulk_tokens_per_s,
        p99_s,
        summary.provider_dollars_per_hour,
    )


def row(name: str, case: str, wholes: list[Figures], withouts: list[Figures]) -> str:
    points = [100 * (b.on_target - a.on_target) for a, b in zip(wholes, withouts, strict=True)]
    error = f" ± {stdev(points) / math.sqrt(len(points)):.1f}" if len(points) > 1 else ""
    whole, without = (Figures(*map(mean, zip(*runs, strict=True))) for runs in (wholes, withouts))
    pairs = zip(whole[1:4], without[1:4], strict=True)
    changes = [new / old - 1 if old else 0.0 for old, new in pairs]
    dollars = without.dollars_per_hour - whole.dollars_per_hour
    cells = [f"{each:+.0%}" if abs(each) >= 0.02 else "" for each in changes]
    cells.append(f"{dollars:+.0f}" if abs(dollars) >= 1 else "")
    return f"| {name} | {case} | {mean(points):+.1f}{error} | {' | '.join(cells)} |"


def main() -> None:
    meant_for = {name: each[-1].split(", ") for name, each in (CONSTANTS | RULES).items()}
    parser = argparse.ArgumentParser("python -m benchmarks.ablations", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help="left out, all of them")
    parser.add_argument("--all", action="store_true", help="try each on every case")
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    options = parser.parse_args()
    if unknown := set(options.names) - meant_for.keys():
        parser.error(f"no constant or rule is named {min(unknown)}")
    names = options.names or meant_for
    pairs = [(name, case) for name in names for case in (CASES if options.all else meant_for[name])]
    print("| without | case | on target, points | requests | bulk | p99 TTFT | $ per hour |")
    print("|---" * 7 + "|")
    with ProcessPoolExecutor() as pool:
        needed = dict.fromkeys(key for name, case in pairs for key in (("", case), (name, case)))
        runs = {key: [pool.submit(figures, *key, seed) for seed in options.seeds] for key in needed}
        for name, case in pairs:
            results = ([each.result() for each in runs[key, case]] for key in ("", name))
            print(row(name, case, *results), flush=True)


if __name__ == "__main__":
    main()
