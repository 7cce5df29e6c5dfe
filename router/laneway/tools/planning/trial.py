"""Plays the workloads on one fleet, and says whether it kept the targets and what it cost."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from msgspec import Struct

from laneway.tools.planning.fleet_spec import FleetSpec, configure, kind_of
from laneway.tools.planning.prices import PriceList
from laneway.tools.planning.workload import Workload
from laneway.tools.simulation.device_model import DeviceModel
from laneway.tools.simulation.routers import Router, SimRequest
from laneway.tools.simulation.run import Run, Scenario
from laneway.tools.simulation.summary import measured, on_target, summarize

_CHECK_EVERY_S = 1.0


class Trial(Struct, frozen=True):
    """The outcome of simulating one fleet. Each figure is the worst of the seeds played."""

    fleet: FleetSpec
    #: The targets that it missed, in words.
    misses: tuple[str, ...]
    #: Only the rent, if its run was abandoned.
    dollars_per_hour: float
    on_target: dict[str, float] = {}
    bulk_tokens_per_s: int = 0


@dataclass(frozen=True)
class Evaluator:
    price_list: PriceList
    #: By kind of hardware.
    devices: Mapping[str, DeviceModel]
    workloads: Sequence[Workload]
    policy: type[Router]

    def __call__(self, fleet: FleetSpec, to_beat: float) -> Trial:
        """Plays seed after seed, while the fleet keeps the targets for less than `to_beat`."""
        trials = []
        for workload in self.workloads:
            trial = self.play(fleet, workload, may_abandon=True)
            if trial.misses or trial.dollars_per_hour >= to_beat:
                return trial
            trials.append(trial)
        # Descending, so that each class's lowest share is the one left in the dict.
        shares = sorted((pair for t in trials for pair in t.on_target.items()), reverse=True)
        return Trial(
            fleet,
            (),
            max(trial.dollars_per_hour for trial in trials),
            dict(shares),
            min(trial.bulk_tokens_per_s for trial in trials),
        )

    def play(self, fleet: FleetSpec, workload: Workload, may_abandon: bool) -> Trial:
        wanted, config = self.price_list, configure(fleet, self.price_list)
        scenario = Scenario(
            config,
            {backend.name: self.devices[kind_of(backend)] for backend in config.backends},
            sorted([*workload.live, *workload.bulk], key=lambda arrival: arrival.at),
            warm_up_s=workload.warm_up_s,
            seed=workload.seed,
        )
        run = Run(scenario, self.policy)
        # Empty the rate limits, or a short run would get a minute of quota for free.
        for device in run.devices.values():
            device.exhaust_rate_limit()
        counter = _MissCounter(run, workload, wanted.on_target, may_abandon)
        run.play()
        on_seed, goal = f"on seed {workload.seed}", f"{wanted.on_target * 100:g}%"
        if may_abandon and counter.lost:
            miss = f"{counter.lost[0]} could no longer reach {goal} at {run.clock.now:.0f} s"
            return Trial(fleet, (f"{miss} {on_seed}",), round(fleet.rent(wanted), 2))
        summary = summarize(run)
        shares = {name: figures.on_target for name, figures in summary.classes.items()}
        misses = [
            f"{name} was {shares[name]:.1%} on target, short of {goal}" for name in counter.lost
        ]
        if workload.bulk and summary.bulk_tokens_per_s < wanted.bulk_tokens_per_s:
            misses.append(
                f"bulk work got {summary.bulk_tokens_per_s:,} tokens per second, "
                f"short of {wanted.bulk_tokens_per_s:,}"
            )
        return Trial(
            fleet,
            tuple(f"{miss} {on_seed}" for miss in misses),
            summary.total_dollars_per_hour,
            shares,
            summary.bulk_tokens_per_s,
        )


class _MissCounter:
    """Counts the requests that are off target, and halts a run once its verdict is certain."""

    def __init__(self, run: Run, workload: Workload, share: float, may_abandon: bool) -> None:
        self._run, self._may_abandon = run, may_abandon
        self._share = share
        # These are upper bounds, since a session's turns come more slowly on a slower fleet.
        self._totals = Counter(arrival.latency_class for arrival in workload.measured)
        self._missed: Counter[str] = Counter()
        self._open: list[SimRequest] = []
        self._seen = 0
        self._abandoned = False
        run.clock.at(workload.warm_up_s, self._check)

    @property
    def lost(self) -> list[str]:
        """The classes that missed their share. Ask only when the run has ended."""
        if self._abandoned:
            return self._over_budget(self._missed, self._totals)
        sent = [each for each in measured(self._run) if each.arrival.latency_class in self._totals]
        missed = Counter(each.verdict.latency_class for each in sent if not on_target(each))
        return self._over_budget(missed, Counter(each.arrival.latency_class for each in sent))

    def _over_budget(self, missed: Counter[str], totals: Counter[str]) -> list[str]:
        return [name for name in totals if missed[name] > totals[name] * (1 - self._share) + 1e-9]

    def _check(self) -> None:
        run = self._run
        fresh, self._seen = run.requests[self._seen :], len(run.requests)
        self._open += (
            t for t in fresh if t.verdict.target.ttft_s and t.arrived_at >= run.scenario.warm_up_s
        )
        still_open = []
        for each in self._open:
            due_at = each.arrived_at + each.verdict.target.ttft_for(each.arrival.prompt_tokens)
            overdue = each.arrival.streaming and not each.arrivals and run.clock.now > due_at
            if each.outcome or (overdue and self._may_abandon):
                self._missed[each.verdict.latency_class] += not on_target(each)
            else:
                still_open.append(each)
        self._open = still_open
        is_over = run.clock.now > run.scenario.seconds and not self._open
        is_lost = bool(self._over_budget(self._missed, self._totals))
        self._abandoned = self._may_abandon and is_lost and not is_over
        if is_over or self._abandoned:
            run.clock.halt()
        else:
            run.clock.after(_CHECK_EVERY_S, self._check)
