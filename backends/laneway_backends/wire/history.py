"""Rewrites a conversation for what a server's chat template reads."""

from collections.abc import Sequence

from laneway.adapter import Message

_RENAMED = {"reasoning": "reasoning_content"}


def with_reasoning_content(messages: Sequence[Message]) -> list[Message]:
    """Renames earlier reasoning, for a server that reads it only as `reasoning_content`."""
    return [
        {_RENAMED.get(k, k): v for k, v in m.items() if k not in _RENAMED or v} for m in messages
    ]


def without_developer(messages: Sequence[Message]) -> list[Message]:
    """Makes a developer's messages the system's. Most templates skip a role that they lack."""
    return [m | {"role": "system"} if m["role"] == "developer" else m for m in messages]
