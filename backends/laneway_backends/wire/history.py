"""Rewrites a conversation for what a server's chat template reads."""

from collections.abc import Sequence
from itertools import takewhile

from laneway.adapter import Message, message_text

_RENAMED = {"reasoning": "reasoning_content"}
_REASONING = ("reasoning", "reasoning_content")


def with_reasoning_content(messages: Sequence[Message]) -> list[Message]:
    """Renames earlier reasoning, for a server that reads it only as `reasoning_content`."""
    return [
        {_RENAMED.get(k, k): v for k, v in m.items() if k not in _RENAMED or v} for m in messages
    ]


def without_reasoning(messages: Sequence[Message]) -> list[Message]:
    return [{k: v for k, v in m.items() if k not in _REASONING} for m in messages]


def without_developer(messages: Sequence[Message], only_first: bool) -> Sequence[Message]:
    """Makes a developer's messages the system's, since most templates skip a role that they lack.

    Those at the start become one, as some templates allow only one.
    """
    if not any(m["role"] == "developer" for m in messages):
        return messages
    first = list(takewhile(lambda m: m["role"] in ("system", "developer"), messages))
    rest = messages[len(first) :]
    if len(first) > 1 and any(m["role"] == "developer" for m in first):
        first = [{"role": "system", "content": "\n\n".join(map(message_text, first))}]
    return [*map(_as_system, first), *(rest if only_first else map(_as_system, rest))]


def _as_system(message: Message) -> Message:
    return message | {"role": "system"} if message["role"] == "developer" else message
