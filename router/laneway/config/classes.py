"""The top-level `classes`: the default classes, and how a file overrides their keys."""

from collections import Counter
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator

from laneway.core.latency_class import LatencyClass
from laneway.core.section import Tag, plain_keys, problems_at

DEFAULT_CLASSES: dict[str, dict[str, Any]] = {
    "interactive": {
        "priority": 100,
        "ttft": "500ms",
        "tpot": "50ms",
        "prefer": ["lpu", "tpu"],
        "spill": ["owned"],
        "hedge": True,
    },
    "standard": {
        "priority": 50,
        "ttft": "5s",
        "tpot": "100ms",
        "prefer": ["owned"],
        "spill": ["hosted"],
    },
    "batch": {"priority": 0, "prefer": ["gpu"], "preemptible": True},
}
AGENT_TTFT_S_PER_1K_TOKENS = 0.1


def _over_default_classes(given: Any) -> Any:
    if not isinstance(given, dict):
        return given
    classes: dict[str, Any] = dict(DEFAULT_CLASSES)
    names = [str(name).lower() for name in given]
    if twice := next((name for name, count in Counter(names).items() if count > 1), None):
        raise problems_at(((twice,), "this class is set twice"))
    for name, keys in zip(names, given.values(), strict=True):
        keys = plain_keys({} if keys is None else keys)
        classes[name] = DEFAULT_CLASSES.get(name, {}) | keys if isinstance(keys, dict) else keys
    return classes


def _with_agent_class(classes: dict[str, LatencyClass]) -> dict[str, LatencyClass]:
    """Derives the class `agent` from `standard` and `interactive`, unless the file defines it."""
    standard, interactive = classes["standard"], classes["interactive"]
    changes = {
        "priority": max(standard.priority, (standard.priority + interactive.priority) // 2),
        "ttft_s_per_1k_tokens": max(standard.ttft_s_per_1k_tokens, AGENT_TTFT_S_PER_1K_TOKENS),
        "require": tuple(dict.fromkeys(standard.require + interactive.require)),
        "min_share": 0.0,
    }
    return classes if "agent" in classes else classes | {"agent": standard.changed(**changes)}


def class_for_agents(classes: dict[str, LatencyClass]) -> str:
    """Returns the class for agents' turns. A file's own `agent` may be meant for slow work."""
    agent, standard = classes["agent"], classes["standard"]
    return "agent" if agent.ttft_s and agent.priority >= standard.priority else "standard"


ClassMap = Annotated[
    dict[Tag, LatencyClass],
    BeforeValidator(_over_default_classes),
    AfterValidator(_with_agent_class),
]
