"""Files that would leak, or spend past a cap, are refused with what to write."""

import pytest
from pydantic import ValidationError

from laneway.config.schema import Config

OWN = {"name": "own", "adapter": "vllm", "url": "gpu:1", "models": ["m", "private"]}
GROQ = {"name": "groq", "adapter": "groq", "models": ["m", "big"]}
CAPPED = {"name": "t", "api_key_env": "KEY", "limits": {"dollars_per_day": 5}}
PRICE = {"price": {"input_per_mtok": 1, "output_per_mtok": 2}}
HALF_PRICED = {"models": {"m": PRICE, "big": "big"}}


def problem(**keys):
    try:
        Config.model_validate({"backends": [OWN]} | keys)
    except ValidationError as error:
        return str(error)
    return ""


@pytest.mark.parametrize(
    ("provider", "tenant", "keys", "is_refused"),
    [
        ({}, {}, {}, True),
        ({}, {"limits": {"dollars_per_hour": 1}}, {}, True),
        (HALF_PRICED, {}, {}, True),
        ({}, {"models": "chat"}, {"models": {"chat": {"fallback": ["private", "big"]}}}, True),
        ({}, {}, {"rules": [{"when": {"tenant": "t", "user": "u"}, "require": "owned"}]}, True),
        ({"price": {"input_per_mtok": 1}}, {}, {}, True),
        ({"price": {"output_per_mtok": 1}}, {}, {}, True),
        ({"price": {"cached_input_per_mtok": 1}}, {}, {}, True),
        ({"price": {"input_per_mtok": 1, "output_per_mtok": 0}}, {}, {}, False),
        (PRICE | {"models": {"m": {"price": {"output_per_mtok": 5}}}}, {}, {}, False),
        (PRICE, {}, {}, False),
        ({"price": {"input_per_mtok": 0}}, {}, {}, False),
        ({"price": {"per_hour": 9}}, {}, {}, False),
        (HALF_PRICED, {"models": "m"}, {}, False),
        ({}, {"limits": {"tokens_per_day": 1}}, {}, False),
        ({}, {"require": "owned"}, {}, False),
        ({}, {"models": "private"}, {}, False),
        ({}, {}, {"rules": [{"when": {"tenant": "t"}, "require": "owned"}]}, False),
    ],
)
def test_a_capped_tenant_reaches_no_provider_without_a_price(provider, tenant, keys, is_refused):
    said = problem(backends=[OWN, GROQ | provider], tenants=[CAPPED | tenant], **keys)
    assert "add `price:" in said if is_refused else said == ""


def test_a_backends_cap_counts_all_its_models():
    capped = GROQ | HALF_PRICED | {"limits": {"dollars_per_day": 5}}
    assert "would not count big" in problem(backends=[capped])


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({"url": "ray:8265", "api_key_env": "KEY"}, "begin it with https://"),
        ({"url": "https://ray.example.com"}, "labels: [owned]"),
        ({"url": "http://ray:8265", "api_key_env": "KEY"}, ""),
        ({"url": "localhost:8265", "api_key_env": "KEY"}, ""),
        ({"url": "ray:8265"}, ""),
        ({"url": "https://ray.example.com", "labels": "hosted"}, ""),
    ],
)
def test_a_trainer_is_not_taken_to_be_owned_nor_sent_its_key_in_clear(keys, said):
    found = problem(trainers=[{"name": "ray", "models": ["m"], "folder": "/mnt"} | keys])
    assert said in found if said else found == ""
