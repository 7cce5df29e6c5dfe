"""Reads the name of a session from the headers that agents and RL trainers send."""

from collections.abc import Mapping

# From the first choice to the last. Where there are two, the second tells a subagent from its
# parent, which has another conversation under the same first.
SESSION_HEADERS = (
    ("x-session-id",),
    ("x-claude-code-session-id", "x-claude-code-agent-id"),
    ("session-id", "thread-id"),  # Codex
    ("session_id",),  # Older Codex
    ("x-session-affinity",),  # OpenCode
    ("x-smg-routing-key",),
    ("x-dynamo-session-id",),
)
_NAMES = frozenset(name for names in SESSION_HEADERS for name in names)


def session_in(headers: Mapping[str, str]) -> str:
    """Returns the session that lower-case headers or gRPC metadata name, or else nothing."""
    if _NAMES.isdisjoint(headers):
        return ""
    for names in SESSION_HEADERS:
        if parts := [headers[name] for name in names if headers.get(name)]:
            return "\n".join(parts)
    return ""
