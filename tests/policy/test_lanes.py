import pytest

from laneway.config.classes import DEFAULT_CLASSES
from laneway.core.latency_class import LatencyClass
from laneway.core.settings import BackendSettings
from laneway.policy.tiers import find_tiers


def backend(name, *labels):
    return BackendSettings(name=name, adapter="x", hardware=name, labels=labels, models=["m"])


GPU, TPU, LPU = backend("gpu", "eu"), backend("tpu"), backend("lpu", "hosted")
CPU = backend("cpu")
RENTED = backend("gpu", "hosted").model_copy(update={"name": "rented"})


@pytest.mark.parametrize(
    ("class_name", "require", "serving", "unlisted", "expected"),
    [
        ("interactive", [], [GPU, TPU, LPU], [], (("tpu", "lpu"), ("gpu",))),
        ("standard", [], [GPU, TPU, LPU], [], (("gpu", "tpu"), ("lpu",))),
        ("batch", [], [GPU, TPU, LPU], [], (("gpu",), ())),
        ("interactive", ["owned"], [GPU, TPU, LPU], [], (("tpu",), ("gpu",))),
        ("interactive", ["owned", "eu"], [GPU, TPU, LPU], [], ((), ("gpu",))),
        ("batch", [], [GPU, RENTED], [], (("gpu",), ())),
        ("batch", [], [RENTED], [GPU], ((), ())),
        ("batch", [], [RENTED], [], (("rented",), ())),
        ("batch", [], [LPU], [], (("lpu",), ())),
        ("batch", ["owned"], [LPU], [], ((), ())),
        ("batch", [], [LPU], [GPU], ((), ())),
        ("batch", [], [LPU], [TPU], ((), ())),
        ("batch", [], [CPU, LPU], [], (("cpu",), ())),
        ("batch", [], [CPU, RENTED], [], (("cpu",), ())),
        ("batch", [], [CPU, TPU, LPU], [], (("cpu", "tpu"), ())),
    ],
)
def test_eligibility_follows_prefer_spill_and_require(
    class_name, require, serving, unlisted, expected
):
    latency_class = LatencyClass.model_validate(DEFAULT_CLASSES[class_name])
    tiers = find_tiers(latency_class, require, serving, unlisted)
    assert tuple(tuple(each.name for each in tier) for tier in tiers) == expected


@pytest.mark.parametrize(
    ("lists", "expected"),
    [
        ({}, (("cpu",), ())),
        ({"prefer": "gpus"}, (("cpu",), ())),
        ({"prefer": "lpu"}, (("lpu",), ())),
        ({"prefer": "cpu", "spill": "lpu"}, (("cpu",), ("lpu",))),
        ({"prefer": "cpu", "spill": "hosted"}, (("cpu",), ("lpu",))),
    ],
)
def test_work_with_no_target_leaves_owned_hardware_only_for_what_its_class_names(lists, expected):
    tiers = find_tiers(LatencyClass.model_validate(lists), [], [CPU, LPU])
    assert tuple(tuple(each.name for each in tier) for tier in tiers) == expected


def sort(class_name, lists, serving, unlisted=()):
    latency_class = LatencyClass.model_validate(DEFAULT_CLASSES[class_name] | lists)
    tiers = find_tiers(latency_class, [], serving, unlisted)
    return [[each.name for each in tier] for tier in tiers]


@pytest.mark.parametrize("class_name", ["batch", "standard", "interactive"])
def test_owned_backends_come_before_a_hosted_spill_when_nothing_is_preferred(class_name):
    lists = {"prefer": ["gpu"], "spill": ["hosted"]}
    assert sort(class_name, lists, [TPU, LPU]) == [["tpu"], ["lpu"]]
    # The GPU may yet list the model, and an outage must not change where a class may go.
    assert sort(class_name, lists, [TPU, LPU], [GPU]) == [[], ["lpu"]]


def test_owned_hardware_is_left_out_if_a_list_matches_other_owned_hardware():
    assert sort("interactive", {"spill": ["gpu"]}, [CPU, GPU]) == [[], ["gpu"]]


def test_for_bulk_work_hardware_that_is_owned_does_not_name_a_hosted_backend():
    rented = backend("tpu", "hosted").model_copy(update={"name": "rented"})
    assert sort("batch", {"prefer": ["tpu"]}, [TPU, rented]) == [["tpu"], []]
