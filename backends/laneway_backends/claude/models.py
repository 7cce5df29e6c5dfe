"""What each Claude model takes, as far as its name tells.

A name with no version, such as a deployment's, is sent what was asked, and its server may refuse.
"""

import re
from functools import lru_cache
from typing import NamedTuple

from laneway.adapter import Capabilities

# As in `claude-opus-4-6`, `us.anthropic.claude-3-5-haiku-20241022-v1:0` or `claude-opus-4@2025`.
_VERSION = re.compile(r"claude-(?:[a-z]+-)?(\d)(?:[-.](\d))?(?!\d)")
_ALWAYS = frozenset(
    {"stop", "more_than_4_stops", "tools", "tool_choice", "parallel_tool_calls"}
    | {"images", "files", "cache_control"}
)


class Model(NamedTuple):
    capabilities: Capabilities
    #: The values of `thinking.type` that turn its thinking on.
    thinking_types: frozenset[str]
    takes_effort: bool
    #: The API needs a `max_tokens`. This one is within the model's limit.
    default_max_tokens: int


def is_claude(name: str) -> bool:
    return "claude" in name.lower()


@lru_cache(1024)
def model_named(name: str) -> Model:
    found = _VERSION.search(name.lower())
    version = int(found[1]) * 10 + int(found[2] or 0) if found else None

    def within(first: int, last: int = 99) -> bool:
        return version is None or first <= version <= last

    types = {"enabled"} if within(37, 46) else set()
    types |= {"adaptive"} if within(46) else set()
    features = set(_ALWAYS)
    features |= {"temperature", "top_p", "top_k"} if within(0, 46) else set()
    features |= {"response_format", "json_schema"} if within(45) else set()
    features |= {"reasoning_effort", "thinking"} if types else set()
    capabilities = Capabilities(
        only=frozenset(features),
        lacks=frozenset({"json_object"}),
        continues=version is not None and version <= 45,
    )
    takes_effort = within(46) or (version == 45 and "opus" in name.lower())
    max_tokens = 32_000 if within(37) else 8192 if within(35) else 4096
    return Model(capabilities, frozenset(types), takes_effort, max_tokens)
