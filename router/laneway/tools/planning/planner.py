"""Makes a plan: Laneway's cheapest fleet, and the cheapest of each baseline."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from laneway.tools.planning.fleet_spec import FleetSpec, largest_fleet
from laneway.tools.planning.prices import PriceList
from laneway.tools.planning.search import Search, find_cheapest
from laneway.tools.planning.trial import Evaluator, Trial
from laneway.tools.planning.workload import Workload
from laneway.tools.simulation.device_model import DeviceModel
from laneway.tools.simulation.gateway import Laneway
from laneway.tools.simulation.routers import LeastBusy

MIX, GPUS_ALONE, STATIC_SPLIT = "laneway", "gpus alone", "static split"
DISAGGREGATED = "prefill and decode"


@dataclass(frozen=True)
class Plan:
    price_list: PriceList
    devices: Mapping[str, DeviceModel]
    workloads: Sequence[Workload]
    max_trials: int
    #: For each option, the search for each of its pools. Pools share nothing, so costs add up.
    options: Mapping[str, Mapping[str, Search]]
    #: If the mix has no fleet: the largest one allowed, played to the end.
    largest_trial: Trial | None


def make_plan(
    price_list: PriceList,
    devices: Mapping[str, DeviceModel],
    workloads: Sequence[Workload],
    max_trials: int,
    on_trial: Callable[[str, FleetSpec], None],
) -> Plan:
    allowed = largest_fleet(price_list)
    largest = allowed._replace(prefill=0)

    def search(
        option: str, evaluator: Evaluator, most: FleetSpec, known: Sequence[Trial] = ()
    ) -> Search:
        def announced(fleet: FleetSpec, to_beat: float) -> Trial:
            on_trial(option, fleet)
            return evaluator(fleet, to_beat)

        return find_cheapest(most, lambda f: f.rent(price_list), announced, max_trials, known)

    def pool(parts: Sequence[Workload]) -> Search:
        return search(STATIC_SPLIT, Evaluator(price_list, devices, parts, LeastBusy), largest)

    scheduled = Evaluator(price_list, devices, workloads, Laneway)
    gpus = search(GPUS_ALONE, scheduled, FleetSpec(gpu=largest.gpu))
    mix = search(MIX, scheduled, largest, gpus.trials)
    pools = {"live": pool([replace(workload, bulk=()) for workload in workloads])}
    if price_list.bulk_tokens_per_s:
        pools["bulk"] = pool([replace(workload, live=()) for workload in workloads])
    options = {MIX: {"all": mix}, GPUS_ALONE: {"all": gpus}, STATIC_SPLIT: pools}
    if not largest.gpu:
        del options[GPUS_ALONE]
    if allowed.prefill:
        most = FleetSpec(gpu=allowed.gpu, prefill=allowed.prefill)
        options[DISAGGREGATED] = {"all": search(DISAGGREGATED, scheduled, most)}
    largest_trial = None
    if not mix.best:
        on_trial(MIX, largest)
        for workload in workloads:
            if (largest_trial := scheduled.play(largest, workload, may_abandon=False)).misses:
                break
    return Plan(price_list, devices, workloads, max_trials, options, largest_trial)
