"""Judges from two backends' names for a model whether they mean the same weights."""

import re
from functools import lru_cache

# The parts of a model's name that providers add or leave out for the same weights.
_INCIDENTAL = re.compile(
    r".*/|\b(meta|instruct|it|chat|versatile|instant|turbo|hf|gguf|awq|gptq|latest|[bf][fp]\d+"
    r"|int\d|q\d\w*)\b"
)


@lru_cache(4096)
def may_be_same_weights(public: str, one: str, other: str) -> bool:
    """Whether one name is part of the other. A backend that uses the public name tells nothing."""
    if public in (one, other):
        return True
    shorter, longer = sorted(map(_parts, (one, other)), key=len)
    return set(shorter) <= set(longer) or "".join(shorter) in "".join(longer)


def _parts(name: str) -> list[str]:
    return re.findall(r"[a-z]+|[\d.]+", _INCIDENTAL.sub("", name.lower()))
