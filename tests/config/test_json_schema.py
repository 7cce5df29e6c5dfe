import json
from pathlib import Path

import pytest
import yaml
from jsonschema import Draft202012Validator

from laneway.config.json_schema import config_schema

PUBLISHED = json.loads(Path("deploy/laneway.schema.json").read_text())
BACKEND = {"name": "a", "adapter": "vllm", "url": "gpu:1"}


def test_the_published_schema_is_current():
    assert config_schema() == PUBLISHED, "Run make schema."
    Draft202012Validator.check_schema(PUBLISHED)


def test_it_accepts_the_example_and_the_short_forms():
    validator = Draft202012Validator(PUBLISHED)
    validator.validate(yaml.safe_load(Path("deploy/laneway.yaml").read_text()))
    short = BACKEND | {"labels": "eu", "models": ["m"], "dcgm": "gpu:9400"}
    validator.validate({"backends": [short], "listen": {"http": 80}, "shutdown_grace": "0.5 s"})


@pytest.mark.parametrize(
    "wrong",
    [
        {"backends": []},
        {"backends": [BACKEND | {"modles": ["m"]}]},
        {"backends": [{"name": "g", "adapter": "groq", "launch": {"model": "m"}}]},
        {"backends": [BACKEND], "classes": {"interactive": {"ttft": 500}}},
        {"backends": [BACKEND], "rules": [{"when": {"tennant": "x"}, "class": "batch"}]},
    ],
)
def test_it_rejects_slips(wrong):
    assert not Draft202012Validator(PUBLISHED).is_valid(wrong)
