"""Reads token counts, under every name and in every place that servers give them."""

from typing import Any

import msgspec

from laneway.adapter import Extras, Usage
from laneway_backends.wire.chunks import unknown_fields

Counts = dict[str, int]

# The count that each field of `usage` gives. A dot leads into an object.
_NAMES = {
    "prompt": "prompt_tokens",
    "input": "input_tokens",
    "completion": "completion_tokens output_tokens",
    "total": "total_tokens",
    "cached": "prompt_tokens_details.cached_tokens prompt_token_details.cached_tokens"
    " input_tokens_details.cached_tokens cached_tokens num_cached_tokens prompt_cache_hit_tokens",
    "cache_read": "cache_read_input_tokens",
    "cache_written": "cache_creation_input_tokens prompt_tokens_details.cache_write_tokens"
    " prompt_tokens_details.cache_creation_tokens",
    "written_1h": "cache_creation.ephemeral_1h_input_tokens",
    "reasoning": "completion_tokens_details.reasoning_tokens"
    " output_tokens_details.reasoning_tokens reasoning_tokens",
}
_COUNT_OF = {name: count for count, names in _NAMES.items() for name in names.split()}
_TOTALS = frozenset({"prompt_tokens", "completion_tokens", "total_tokens"})
_DETAILS = ("prompt_tokens_details", "completion_tokens_details")
_REWRITTEN = _TOTALS.union(_DETAILS)
_REWRITTEN_DETAILS = frozenset({"cached_tokens", "reasoning_tokens"})


class UsageReader:
    """Gathers one reply's usage. Each count is the highest seen, as some servers send running
    totals, some send a part in each of two chunks, and some end with zeros."""

    def __init__(self) -> None:
        self._counts: Counts = {}
        self._by_choice: dict[int, Counts] = {}
        self._timings: Any = None
        #: The fields of `usage` that the gateway does not write itself.
        self.extras: dict[str, Any] = {}

    def read(self, usage: Any) -> None:
        if isinstance(usage, dict):
            _raise_counts(self._counts, usage)
            self.extras |= _usage_extras(usage)

    def read_choice(self, index: int, usage: Any) -> None:
        """Reads the usage of one choice alone, which is where Moonshot streams it."""
        if isinstance(usage, dict):
            _raise_counts(self._by_choice.setdefault(index, {}), usage)

    def read_timings(self, timings: Any) -> None:
        """Reads llama.cpp's `timings`, which stand in for any count that `usage` lacks."""
        self._timings = timings

    def of_generation(self) -> Usage | None:
        """Returns None if nothing was counted, so that the gateway's estimate is charged."""
        counts = self._counts
        if self._timings or self._by_choice:
            counts = _timed(self._timings) | self._of_choices() | counts
        usage = _usage(counts)
        return usage if usage.prompt_tokens or usage.completion_tokens else None

    def of_inputs(self) -> Usage | None:
        """Returns the usage of embedding or reranking, where every token is a prompt's."""
        usage = _usage(self._counts)
        tokens = usage.prompt_tokens or self._counts.get("total", 0)
        return Usage(tokens, 0, usage.cached_tokens) if tokens else None

    def _of_choices(self) -> Counts:
        joined: Counts = {}
        for usage in map(_usage, self._by_choice.values()):
            joined["prompt"], joined["cached"] = usage.prompt_tokens, usage.cached_tokens
            joined["completion"] = joined.get("completion", 0) + usage.completion_tokens
            joined["reasoning"] = joined.get("reasoning", 0) + usage.reasoning_tokens
        return joined


def read_whole(content: bytes | bytearray, *payloads: str) -> tuple[Usage | None, Extras | None]:
    """Returns the usage and unknown fields of embeddings or a ranking, parsing no payload again."""
    known = {"id", "object", "model", "created", *payloads}
    fields = msgspec.json.decode(content, type=dict[str, msgspec.Raw])
    others = {k: msgspec.json.decode(v) for k, v in fields.items() if k not in known}
    reader = UsageReader()
    reader.read(others.pop("usage", None))
    has_extras = others or reader.extras
    extras = Extras(unknown_fields(others, frozenset()), usage=dict(reader.extras))
    if not reader.of_inputs():  # Rerankers that follow Cohere have it elsewhere.
        meta = others["meta"] if isinstance(others.get("meta"), dict) else {}
        for usage in (others.get("tokens"), meta.get("tokens"), meta.get("billed_units")):
            reader.read(usage)
    return reader.of_inputs(), extras if has_extras else None


def _usage(counts: Counts) -> Usage:
    """Puts counts in OpenAI's terms: cached tokens within the prompt, and reasoning within the
    completion. Vendors leave out either, and then count it only in the total."""
    prompt, completion = counts.get("prompt", 0), counts.get("completion", 0)
    total, reasoning = counts.get("total", 0), counts.get("reasoning", 0)
    cached = counts.get("cached") or counts.get("cache_read", 0)
    in_cache = cached + counts.get("cache_written", 0)
    is_anthropics = not prompt and not counts.keys().isdisjoint(("cache_read", "cache_written"))
    prompt = prompt or counts.get("input", 0)
    # Where reasoning explains the total as well, it is the reasoning that was left out.
    cache_is_apart = total - prompt - completion == in_cache != reasoning
    if cache_is_apart if total else is_anthropics or cached > prompt:
        prompt += in_cache
    if not prompt and completion:
        prompt = max(0, total - completion)
    if prompt:
        completion = max(completion, total - prompt)
    if reasoning > completion:
        completion += reasoning
    cached = min(cached, prompt)
    written = min(counts.get("cache_written", 0), prompt - cached)
    written_1h = min(counts.get("written_1h", 0), written)
    return Usage(prompt, completion, cached, reasoning, written, written_1h)


def _timed(timings: Any) -> Counts:
    if not isinstance(timings, dict):
        return {}
    new, cached, written = (_count(timings.get(k)) for k in ("prompt_n", "cache_n", "predicted_n"))
    return {"prompt": new + cached, "cached": cached, "completion": written}


def _raise_counts(counts: Counts, fields: dict[str, Any], path: str = "") -> None:
    for name, value in fields.items():
        if isinstance(value, dict) and not path:
            _raise_counts(counts, value, f"{name}.")
        elif (count := _COUNT_OF.get(path + name)) and (n := _count(value)) > counts.get(count, 0):
            counts[count] = n


def _count(value: Any) -> int:
    """Reads a count, which may be written as a float or a string. Anything else is 0."""
    try:
        return max(0, int(float(value)))
    except (TypeError, ValueError, OverflowError):
        return 0


def _usage_extras(usage: dict[str, Any]) -> dict[str, Any]:
    if _TOTALS.issuperset(usage):
        return {}
    extras = unknown_fields(usage, _REWRITTEN)
    for name in _DETAILS:
        details = usage.get(name)
        if isinstance(details, dict) and (others := unknown_fields(details, _REWRITTEN_DETAILS)):
            extras[name] = others
    return extras
