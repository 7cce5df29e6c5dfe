"""Keeps tenants apart on a backend, by giving each its own form of the ids that callers choose."""

import hmac
from collections.abc import Sequence
from typing import Any

from laneway.adapter import Message

MAX_ID_CHARS = 64  # OpenAI's limit.


def tenant_id(salt: str, given: object) -> str:
    """Returns an id that no other tenant can spell. With no tenants, a short one is unchanged."""
    text = str(given)
    if not salt and len(text) <= MAX_ID_CHARS:
        return text
    return hmac.digest(salt.encode(), f"id {text}".encode(errors="replace"), "sha256")[:16].hex()


def with_tenant_uuids(parts: Sequence[dict[str, Any]], salt: str) -> list[dict[str, Any]]:
    """Replaces each part's `uuid`, which vLLM takes as the key of its media cache with no salt."""
    return [
        part if part.get("uuid") is None else part | {"uuid": tenant_id(salt, part["uuid"])}
        for part in parts
    ]


def with_tenant_media(messages: Sequence[Message], salt: str) -> list[Message]:
    return [
        message | {"content": with_tenant_uuids(message["content"], salt)}
        if isinstance(message.get("content"), list)
        else message
        for message in messages
    ]
