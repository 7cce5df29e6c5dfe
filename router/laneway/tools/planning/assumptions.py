"""Describes a plan's assumptions and warnings in sentences."""

import math
from collections import Counter

from laneway.core.latency_class import LatencyClass
from laneway.tools.planning.fleet_spec import unit_name
from laneway.tools.planning.planner import DISAGGREGATED, GPUS_ALONE, MIX, Plan
from laneway.tools.planning.prices import UnitPrice
from laneway.tools.simulation.device_model import DeviceModel
from laneway.tools.simulation.traffic import Arrival

# With fewer misses allowed than this, luck decides which fleet passes.
_FEWEST_MISSES = 3


def state_assumptions(plan: Plan, source: str) -> list[str]:
    """Lists what the plan assumes. `source` names the trace."""
    wanted, workload = plan.price_list, plan.workloads[0]
    counts = Counter(arrival.latency_class for arrival in workload.measured)
    targets = "; ".join(f"{name} {_target(wanted.classes[name])}" for name in sorted(counts))
    seeds = " and ".join(str(each.seed) for each in plan.workloads)
    lines = [
        f"Traffic: {source}, as one model; {counts.total():,} requests in "
        f"{workload.seconds - workload.warm_up_s:.0f} s, after {workload.warm_up_s:.0f} s of "
        "warm-up. Costs assume that this load lasts the whole hour.",
        f"Targets: {wanted.on_target * 100:g}% of each class on target ({targets}), and "
        f"{wanted.bulk_tokens_per_s:,} bulk tokens per second.",
        *(_describe_unit(kind, unit, plan.devices[kind]) for kind, unit in wanted.prices.items()),
        f"Each fleet shown kept the targets on seeds {seeds}, and each figure is the worse of the "
        "two. A seed redraws generated traffic, bulk work and the devices' jitter, but not a "
        "file's requests.",
        "GPUs alone are also scheduled by Laneway. The static split has a pool for live requests "
        "and one for bulk work, each of any hardware up to the limits, behind a least-connections "
        "balancer.",
        f"Each search had up to {plan.max_trials} trials, and assumed that fewer units of the same "
        "kinds never do better. A fleet that was not tried may be cheaper.",
        "Nothing is set aside for failures, growth or the gateway itself.",
    ]
    if DISAGGREGATED in plan.options:
        lines.append(
            "With prefill units, Laneway splits the requests for which that pays. A GPU unit "
            f"fetches {plan.devices['gpu'].transfer_tokens_per_s:,.0f} tokens per second from them."
        )
    if workload.left_out:
        lines.append(
            f"The trace's {workload.left_out:,} requests with no target were left out; "
            "`bulk_tokens_per_s` stands for them."
        )
    return lines


def find_warnings(plan: Plan) -> list[str]:
    share = plan.price_list.on_target
    counts = Counter(arrival.latency_class for arrival in plan.workloads[0].measured)
    lines = [
        f"Only {count:,} {name} requests were measured, so a few decide it; raise --seconds."
        for name, count in sorted(counts.items())
        if share < 1 and count * (1 - share) < _FEWEST_MISSES
    ]
    for option, pools in plan.options.items():
        for pool, search in pools.items():
            name = option if pool == "all" else f"the {option}'s {pool} pool"
            if not search.best:
                lines.append(f"No fleet for {name}: {_why_none(plan, option, pool)}")
            elif search.undecided:
                lines.append(
                    f"The trials for {name} ran out, and {search.undecided:,} untried fleets "
                    "might be cheaper; raise --max-trials."
                )
    return lines


def _why_none(plan: Plan, option: str, pool: str) -> str:
    search = plan.options[option][pool]
    trial = max(search.trials, key=lambda trial: sum(trial.fleet))
    if option == MIX and plan.largest_trial:
        trial = plan.largest_trial
    outcome = "; ".join(trial.misses) or "the targets are kept, but the search did not get there"
    kinds = ["gpu"] if option == GPUS_ALONE else list(plan.devices)
    causes = _out_of_reach(plan, kinds) if trial.misses and pool != "bulk" else []
    advice = "Raise --max-trials." if search.undecided else "Raise `max_units`, or ask for less."
    return f"with {trial.fleet}, {outcome}. {' '.join(causes) or advice}"


def _out_of_reach(plan: Plan, kinds: list[str]) -> list[str]:
    """Describes the classes that no number of units could keep on target."""
    wanted, requests = plan.price_list, plan.workloads[0].measured
    totals = Counter(arrival.latency_class for arrival in requests)
    hopeless = Counter(
        arrival.latency_class
        for arrival in requests
        if all(
            _is_too_slow(plan.devices[kind], arrival, wanted.classes[arrival.latency_class])
            for kind in kinds
        )
    )
    return [
        f"Even on an idle device, {count / totals[name]:.1%} of {name} requests would be late "
        "unless cached; loosen `ttft`, `tpot` or `ttft_per_1k_tokens`."
        for name, count in hopeless.items()
        if count > totals[name] * (1 - wanted.on_target)
    ]


def _is_too_slow(device: DeviceModel, arrival: Arrival, target: LatencyClass) -> bool:
    first_s = (
        device.latency_s
        + math.ceil(arrival.prompt_tokens / device.chunk_tokens) * device.step_s
        + arrival.prompt_tokens / device.prefill_tokens_per_s
    )
    slack_s = target.ttft_for(arrival.prompt_tokens) - first_s
    if target.tpot_s is None:
        return slack_s < 0
    gained_s = (arrival.reply_tokens - 1) * (target.tpot_s - device.step_s - device.per_sequence_s)
    return slack_s + gained_s < 0 or (arrival.streaming and slack_s < 0)


def _target(target: LatencyClass) -> str:
    text = f"TTFT {target.ttft_for(0) * 1e3:g} ms"
    if target.ttft_s_per_1k_tokens:
        text += f" + {target.ttft_s_per_1k_tokens * 1e3:g} ms per 1,000 prompt tokens"
    return f"{text}, then {target.tpot_s * 1e3:g} ms per token" if target.tpot_s else text


def _describe_unit(kind: str, unit: UnitPrice, device: DeviceModel) -> str:
    prices = [f"${unit.per_hour:,.2f} per hour"] if unit.per_hour else []
    if unit.metered:
        prices.append(
            f"${unit.input_per_mtok:g} in and ${unit.output_per_mtok:g} out per million tokens"
        )
    quota = device.tokens_per_minute
    return (
        f"One {unit_name(kind)} unit (up to {unit.max_units}): {' plus '.join(prices)}; "
        + (f"a quota of {quota:,} tokens per minute, empty at the start; " if quota else "")
        + f"{device.step_s * 1e3:g} ms per step, {device.prefill_tokens_per_s:,.0f} prompt tokens "
        "per second"
        + (f"; {device.host_tokens:,} tokens of host memory" if device.host_tokens else "")
        + (f", on each of {device.ranks} ranks" if device.ranks > 1 else "")
        + (" that step together." if device.ranks > 1 and device.lockstep else ".")
    )
