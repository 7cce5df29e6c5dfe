"""Replaces what tools returned with notes, for a model that cannot read it.

A tool's image stays in an agent's history, so refusing it would end the conversation for good.
"""

from collections.abc import Callable, Collection
from typing import Any

from msgspec.structs import replace

from laneway.core.request import PART_FEATURES, Message, Request, message_text

_NOUNS = {"images": "an image", "audio": "audio", "video": "a video", "files": "a file"}
_TEXT_PARTS = ("text", "refusal")

Part = dict[str, Any]


def feature_of(part: Part) -> str:
    """Returns the feature that a backend needs for a part that is not text."""
    return PART_FEATURES.get(part["type"], "files")


def unreadable_note(what: str) -> str:
    return f"[The tool returned {what}, which was left out because this model cannot read it.]"


def with_notes(request: Request, is_unreadable: Callable[[Part], bool]) -> Request:
    """Returns the request with a note in a tool's result for each unreadable part of it."""
    notes: dict[int, list[str]] = {}
    kept, removed = [], set()
    for result, part in request.tool_media:
        if is_unreadable(part):
            notes.setdefault(result, []).append(unreadable_note(_NOUNS[feature_of(part)]))
            removed.add(id(part))
        else:
            kept.append((result, part))
    if not removed:
        return request
    messages, features, result = [], set(request.features) - _NOUNS.keys(), -1
    for message in request.messages:
        is_result = message["role"] == "tool"
        result += is_result
        if edited := _edited(message, removed, notes.get(result, ()) if is_result else ()):
            messages.append(edited)
            features.update(map(feature_of, _media(edited.get("content"))))
    if (claude := request.claude) and claude.messages:  # One mark at the end stands for theirs.
        mark = {"type": "ephemeral", "ttl": request.cache_ttl}
        request = replace(request, claude=replace(claude, messages=(), cache_control=mark))
    return replace(request, messages=messages, features=frozenset(features), tool_media=kept)


def _edited(message: Message, removed: set[int], notes: Collection[str]) -> Message | None:
    """Returns None if nothing is left. What is all text becomes a string, as any backend takes."""
    content = message.get("content")
    if not notes and removed.isdisjoint(map(id, _media(content))):
        return message
    parts = content if isinstance(content, list) else [_text(content)] if content else []
    parts = [*(part for part in parts if id(part) not in removed), *map(_text, notes)]
    edited = message | {"content": parts}
    if _media(parts):
        return edited
    return edited | {"content": message_text(edited)} if parts else None


def _text(text: str) -> Part:
    return {"type": "text", "text": text}


def _media(content: object) -> list[Part]:
    return [p for p in content if p["type"] not in _TEXT_PARTS] if isinstance(content, list) else []
