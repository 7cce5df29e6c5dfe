import pytest

from laneway.config.schema import Config
from laneway.core.errors import InvalidRequest
from laneway.core.request import Call, Request
from laneway.policy.classify import Classifier

CONFIG = Config.model_validate(
    {
        "backends": [{"name": "a", "adapter": "vllm", "url": "a"}],
        "classes": {"secret": {"priority": 70, "require": ["vault"]}},
        "tenants": [
            {"name": "app", "api_key_env": "A"},
            {"name": "capped", "api_key_env": "B", "max_class": "standard", "require": ["eu"]},
        ],
        "rules": [
            {"when": {"user": ["cron", "etl"]}, "class": "standard"},
            {"when": {"user": "cron"}, "class": "interactive", "require": ["owned"]},
            {"when": {"metadata": {"kind": ["hr", True]}, "tenant": "app"}, "class": "secret"},
            {"when": {"prompt_tokens": {"min": 1000}}, "ttft": "3s"},
            {"when": {"features": ["tools", "images"], "streaming": True}, "class": "standard"},
        ],
    }
)
APP, CAPPED = CONFIG.tenants


def classify(tenant=APP, streaming=False, prompt="", features=(), **fields):
    request = Request(model="m", prompt=prompt, features=frozenset(features))
    call = Call(request=request, streaming=streaming, **fields)
    return Classifier(CONFIG).classify(call, tenant, now=0)


@pytest.mark.parametrize(
    ("fields", "expected", "reason"),
    [
        ({}, "standard", "no sign"),
        ({"streaming": True}, "interactive", "streamed"),
        ({"timeout_s": 3}, "interactive", "deadline"),
        ({"timeout_s": 600}, "standard", "no sign"),
        ({"streaming": True, "declared_class": " Batch"}, "batch", "declared"),
        ({"service_tier": "flex", "streaming": True}, "batch", "service_tier"),
        ({"service_tier": "priority"}, "interactive", "service_tier"),
        ({"service_tier": "auto"}, "standard", "no sign"),
        ({"service_tier": "fast", "declared_class": "batch"}, "batch", "declared"),
        ({"user": "cron", "streaming": True}, "standard", "rule 1"),
        ({"user": "etl", "declared_class": "interactive"}, "standard", "rule 1"),
        ({"user": "etl", "declared_class": "batch"}, "batch", "declared"),
        ({"metadata": {"kind": "hr"}}, "secret", "rule 3"),
        ({"metadata": {"kind": "true"}}, "secret", "rule 3"),
        ({"metadata": {"kind": "hr"}, "tenant": None}, "standard", "no sign"),
        ({"features": ["tools"], "streaming": True}, "standard", "rule 5"),
        ({"features": ["seed"], "streaming": True}, "interactive", "streamed"),
        ({"tenant": CAPPED, "declared_class": "interactive"}, "standard", "ceiling"),
        ({"tenant": CAPPED, "declared_class": "batch"}, "batch", "declared"),
    ],
)
def test_a_verdict_follows_rules_then_declarations_then_signs(fields, expected, reason):
    verdict = classify(**fields)
    assert verdict.latency_class == expected
    assert reason in verdict.reason


@pytest.mark.parametrize(
    ("size", "declared", "target"),
    [(3999, "interactive", (0.5, 0.05)), (4000, "interactive", (3, 0.05)), (4000, "batch", None)],
)
def test_a_rule_changes_the_target_of_a_class_that_has_one(size, declared, target):
    given = classify(prompt="x" * size, declared_class=declared).target
    assert (given.ttft_s and (given.ttft_s, given.tpot_s)) == target


def test_require_accumulates_from_every_matching_rule_and_the_tenant():
    assert classify(CAPPED, user="cron").require == {"eu", "owned"}


def test_asking_for_a_lower_class_does_not_shed_what_the_ruled_class_requires():
    verdict = classify(metadata={"kind": "hr"}, declared_class="batch")
    assert (verdict.latency_class, verdict.require) == ("batch", {"vault"})


@pytest.mark.parametrize("class_name", ["batch", "removed-by-a-reload"])
def test_a_call_classified_earlier_is_held_to_the_present_rules(class_name):
    call = Call(request=Request(model="m"), streaming=False, metadata={"kind": "hr"})
    assert Classifier(CONFIG).requirement(call, APP, class_name) == {"vault"}


def test_an_unknown_class_is_refused_with_the_known_ones():
    with pytest.raises(InvalidRequest, match="interactive, standard, batch, secret"):
        classify(declared_class="urgent")
