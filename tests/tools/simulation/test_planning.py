import itertools
import math

import pytest

from laneway.config.loading import load_file
from laneway.core.errors import SetupError
from laneway.tools.planning.fleet_spec import FleetSpec
from laneway.tools.planning.planner import make_plan
from laneway.tools.planning.prices import PriceList
from laneway.tools.planning.report import build_report
from laneway.tools.planning.trial import Evaluator
from laneway.tools.planning.workload import build_workload
from laneway.tools.simulation.catalog import BUILT_IN
from laneway.tools.simulation.device_model import DeviceModel
from laneway.tools.simulation.gateway import Laneway
from laneway.tools.simulation.routers import LeastBusy
from laneway.tools.simulation.traffic import Arrival, steady_chat

DEVICES = {kind: DeviceModel.model_validate(BUILT_IN[kind]) for kind in ("gpu", "tpu", "lpu")}
PRICES = {
    "gpu": {"per_hour": 12, "max_units": 3},
    "tpu": {"per_hour": 10, "max_units": 2},
    "lpu": {"input_per_mtok": 1, "output_per_mtok": 1, "max_units": 1},
}


def evaluator_of(*traces, policy=Laneway, **keys):
    wanted = PriceList.model_validate({"prices": PRICES} | keys)
    workloads = [build_workload(trace, wanted, seed) for seed, trace in enumerate(traces)]
    return Evaluator(wanted, DEVICES, workloads, policy)


def report_of(evaluator, max_trials=50):
    plan = make_plan(
        evaluator.price_list, DEVICES, evaluator.workloads, max_trials, lambda *_: None
    )
    return build_report(plan, "chat")


def test_a_plan_matches_playing_every_fleet_to_its_end():
    evaluator = evaluator_of(steady_chat(6, 10, 0), on_target="90%", bulk_tokens_per_s=3000)
    fleets = [FleetSpec(*n) for n in itertools.product(range(4), range(3), range(2)) if any(n)]
    trials = [evaluator.play(fleet, evaluator.workloads[0], may_abandon=False) for fleet in fleets]
    kept = {trial.fleet: trial.dollars_per_hour for trial in trials if not trial.misses}
    assert 0 < len(kept) < len(fleets)
    report = report_of(evaluator)
    mix, gpus = (report.options[name].cheapest for name in ("laneway", "gpus alone"))
    assert mix.dollars_per_hour == min(kept.values())
    assert gpus.dollars_per_hour == min(cost for f, cost in kept.items() if f.gpu == sum(f))
    saved = 1 - mix.dollars_per_hour / gpus.dollars_per_hour
    assert report.savings["gpus alone"] == pytest.approx(saved, abs=1e-4)
    assert list(report.options["static split"].cheapest.pools) == ["live", "bulk"]


@pytest.mark.parametrize(("late", "is_kept"), [(2, True), (3, False)])
def test_a_run_is_abandoned_at_the_first_miss_too_many(late, is_kept):
    """Twenty requests are measured, from 5 s on."""
    trace = [Arrival(6.0 + n, 9000 if 2 * late > n and n % 2 else 10, 5) for n in range(20)]
    trial = evaluator_of(trace, on_target=0.9)(FleetSpec(gpu=1), math.inf)
    assert trial.misses == (
        () if is_kept else ("interactive could no longer reach 90% at 12 s on seed 0",)
    )


def test_a_fleet_must_keep_the_targets_on_the_second_seed_too():
    calm, storm = steady_chat(1, 10, 0), steady_chat(40, 10, 0)
    assert not evaluator_of(calm)(FleetSpec(gpu=1), math.inf).misses
    assert "on seed 1" in evaluator_of(calm, storm)(FleetSpec(gpu=1), math.inf).misses[0]


def test_a_full_first_minute_of_quota_does_not_pass_for_capacity():
    """6,000 tokens a second fit in a full allowance for 20 s, and never in its refill."""
    trace = [Arrival(n / 6, 990, 10) for n in range(1, 121)]
    evaluator = evaluator_of(trace, policy=LeastBusy)
    assert evaluator(FleetSpec(lpu=1), math.inf).misses
    assert evaluator(FleetSpec(lpu=2), math.inf).dollars_per_hour == pytest.approx(21.6, rel=0.02)


def test_a_baseline_obeys_require_as_laneway_must():
    keys = {"classes": {"interactive": {"require": "owned"}}, "policy": LeastBusy}
    assert (
        evaluator_of(steady_chat(1, 20, 0), **keys)(FleetSpec(gpu=1, lpu=1), 99).dollars_per_hour
        == 12
    )


def test_bulk_work_that_falls_behind_is_a_miss():
    trial = evaluator_of(steady_chat(1, 10, 0), bulk_tokens_per_s=30_000)(FleetSpec(1, 1), math.inf)
    assert "short of 30,000" in trial.misses[0]


def test_a_search_that_was_cut_short_says_so():
    report = report_of(evaluator_of(steady_chat(1, 10, 0)), max_trials=1)
    assert any("untried fleets might be cheaper" in line for line in report.warnings)


def test_a_traces_own_bulk_work_is_left_out_and_said_to_be():
    bulk = [Arrival(n, 100, 10, "batch") for n in range(1, 4)]
    report = report_of(evaluator_of([*bulk, Arrival(5, 100, 10)]))
    assert "3 requests with no target were left out" in report.assumptions[-1]
    with pytest.raises(SetupError, match="in a class with a `ttft`"):
        evaluator_of(bulk)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("prices:\n  gpus: {per_hour: 1}", ":2: prices.gpus: unknown hardware; did you mean 'gpu'"),
        ("prices:\n  gpu: {max_units: 2}", ":2: prices.gpu: give `per_hour`"),
        ("on_target: 99%", "prices: this key is required"),
        ("prices: {gpu: {per_hour: 1}}\non_target: 99", ":2: on_target: 99 is not a share"),
        ("prices: {gpu: {per_hour: 1}}\nclasses: {standard: {require: eu}}", "has no 'eu'"),
        (
            "prices: {gpu: {per_hour: 1}}\nbulk_tokens_per_s: 9\nclasses: {batch: {ttft: 1s}}",
            ":3: classes.batch.ttft: bulk work",
        ),
    ],
)
def test_a_fault_in_the_price_list_has_its_line_and_cause(tmp_path, text, cause):
    (path := tmp_path / "prices.yaml").write_text(text)
    with pytest.raises(SetupError) as error:
        load_file(path, PriceList.model_validate)
    assert cause in str(error.value)


def test_an_empty_classes_key_means_the_defaults():
    wanted = PriceList.model_validate({"prices": PRICES, "classes": None})
    assert wanted.classes["interactive"].ttft_s == 0.5
