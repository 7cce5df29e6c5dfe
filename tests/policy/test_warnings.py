import pytest

from laneway.config.schema import Config
from laneway.policy.warnings import doubtful_targets, find_warnings

BACKENDS = [
    {"name": "a", "adapter": "vllm", "url": "gpu:1", "models": ["m"], "labels": "eu"},
    {"name": "g", "adapter": "groq", "models": ["m", "big"]},
]
TENANTS = [{"name": "x", "api_key_env": "X"}, {"name": "y", "api_key_env": "Y", "models": "m"}]


def warnings(**keys):
    return list(find_warnings(Config.model_validate({"backends": BACKENDS} | keys)))


def size(least, most=2**31):
    return {"prompt_tokens": {"min": least, "max": most}}


@pytest.mark.parametrize(
    ("earlier", "last", "hidden_by"),
    [
        ([{}], {"user": "u"}, "1"),
        ([{"user": ["u", "v"]}], {"user": "u", "streaming": True}, "1"),
        ([{"streaming": True}, {"streaming": False}], {"model": "m"}, "1 or 2"),
        ([{"tenant": "x"}, {"tenant": "y"}], {}, "1 or 2"),
        ([{"model": "m"}], {"tenant": "y"}, "1"),
        ([size(0, 100), size(101)], size(50, 500), "1 or 2"),
        ([{"features": ["tools", "images"]}], {"features": "tools"}, "1"),
        ([{"metadata": {"a": "1"}}], {"metadata": {"a": "1", "b": "2"}}, "1"),
        ([{"user": "u"}], {"user": ["u", "v"]}, None),
        ([{"tenant": "x"}], {}, None),
        ([size(0, 100), size(102)], size(50, 500), None),
        ([{"features": "tools"}], {"features": ["tools", "images"]}, None),
        ([{"metadata": {"a": "1", "b": "2"}}], {"metadata": {"a": "1"}}, None),
    ],
)
def test_a_rule_is_unreachable_only_if_earlier_ones_take_all_it_matches(earlier, last, hidden_by):
    rules = [{"when": when, "class": "batch"} for when in (*earlier, last)]
    said = f"rule {len(rules)} never sets a class: all that it matches goes to rule {hidden_by}"
    assert warnings(rules=rules, tenants=TENANTS) == ([said] if hidden_by else [])


@pytest.mark.parametrize("gives", [{}, {"class": "interactive"}])
def test_a_target_is_hidden_by_an_earlier_one_for_every_class(gives):
    rules = [{"ttft": "1s"}, {"when": {"user": "u"}, "ttft": "200ms"} | gives]
    assert warnings(rules=rules) == ["rule 2 never sets a target: all it matches goes to rule 1"]


def test_a_rule_that_only_requires_is_never_hidden():
    assert not warnings(rules=[{"class": "batch"}, {"when": {"model": "m"}, "require": "eu"}])


def test_a_rule_about_a_model_that_its_tenant_may_not_use_matches_nothing():
    rules = [{"when": {"tenant": "y", "model": "big"}, "class": "batch"}]
    assert warnings(rules=rules, tenants=TENANTS) == ["rule 1 can match no request"]


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({"classes": {"batch": {"require": "eu"}}}, "big: nowhere to go as batch"),
        (
            {"rules": [{"when": {"user": "u"}, "class": "standard", "require": "owned"}]},
            "big: nowhere to go as standard under rule 1",
        ),
        (
            {"tenants": [TENANTS[0] | {"require": "eu"}, TENANTS[1] | {"require": "eu"}]},
            "big: nowhere to go as interactive or standard or batch or agent for tenant x",
        ),
        (
            {"classes": {"batch": {"prefer": "gpus"}}},
            "class batch names 'gpus', which no backend has; did you mean 'gpu'?",
        ),
        (
            {"rules": [{"when": {"features": "tool"}, "class": "batch"}]},
            "rule 1 names the unknown feature 'tool'; did you mean 'tools'?",
        ),
    ],
)
def test_dead_ends_and_slips_are_named(keys, said):
    assert warnings(**keys) == [said]


def test_bulk_work_that_falls_to_a_provider_is_doubted_unless_it_is_preferred():
    paid = [BACKENDS[1] | {"models": "m", "price": {"input_per_mtok": 1}}]
    (warning,) = warnings(backends=paid)
    assert warning.startswith("m: batch goes to g, which charges for each request")
    assert not warnings(backends=paid, classes={"batch": {"prefer": "g"}})


@pytest.mark.parametrize(
    ("agent", "is_ignored"),
    [
        ({"priority": 60}, True),
        ({"ttft": "9s", "priority": 10}, True),
        ({"ttft": "9s", "priority": 60}, False),
    ],
)
def test_an_agent_class_that_agents_would_not_get_is_reported(agent, is_ignored):
    found = warnings(classes={"agent": agent})
    assert any("coding agents will use class standard" in each for each in found) == is_ignored


def test_a_tight_target_on_hosted_apis_alone_gets_a_note_and_no_warning():
    api = {"name": "api", "adapter": "openai", "url": "https://api.test/v1", "models": ["m"]}
    api |= {"labels": "hosted"}
    config = Config.model_validate({"backends": [api]})
    (note,) = doubtful_targets(config)
    assert "500 ms may be out of reach; if so, raise `classes.interactive.ttft`" in note
    assert not [each for each in find_warnings(config) if "out of reach" in each]
    patient = {"backends": [api], "classes": {"interactive": {"ttft": "3s"}}}
    assert not list(doubtful_targets(Config.model_validate(patient)))
