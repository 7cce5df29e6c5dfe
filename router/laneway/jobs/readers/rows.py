"""Converts an entry of a batch file to a request, whatever the file's format.

An entry with a `body` is used as it is. Any other entry is a row of a data set: its prompt, system
prompt and parameters make the request, and its other keys are ignored.
"""

from typing import Any

from laneway.core.errors import InvalidRequest, quote
from laneway.jobs.job import CHAT, COMPLETIONS, EMBEDDINGS, GENERATE, RERANK, RESPONSES, BatchSpec
from laneway.jobs.readers.columns import (
    EMBEDDING,
    GENERATING,
    LIMITS,
    RESPONDING,
    ROUTING,
    typed_value,
)
from laneway.jobs.readers.endpoints import endpoint_named

Row = dict[str, Any]

_PARAMETERS = {
    CHAT: GENERATING,
    COMPLETIONS: GENERATING,
    RESPONSES: GENERATING | RESPONDING,
    EMBEDDINGS: EMBEDDING,
    RERANK: frozenset(
        {"query", "documents", "top_n", "return_documents", "truncate_prompt_tokens"}
    ),
    GENERATE: frozenset({"token_ids", "sampling_params", "content_parts", "cache_salt"}),
}
# The Responses API would ignore these.
_ONLY_IN_CHAT = ("stop", "n", "response_format", "logit_bias", "logprobs")


def request_of(entry: Any, spec: BatchSpec) -> tuple[str, Row]:
    """Returns an entry's endpoint and body."""
    if isinstance(entry, str):
        entry = {spec.prompt_column or "prompt": entry}
    elif isinstance(entry, list):
        entry = {spec.prompt_column or "messages": entry}
    elif not isinstance(entry, dict):
        raise InvalidRequest("expected a request or a prompt")
    # pandas gives every row every column, and a table has no other way to leave one out.
    row = {key: value for key, value in entry.items() if value not in (None, "")}
    if spec.id_column not in ("", spec.prompt_column or "prompt"):
        row.pop(spec.id_column, None)
    if not (key := _prompt_key(row, spec)):
        if "body" in row and not spec.prompt_column:
            return _as_it_stands(row, spec)
        raise _no_prompt(entry, spec)
    if not spec.prompt_column and key in ("query", "token_ids"):
        endpoint = _endpoint_by_shape(row, spec)
        return endpoint, _parameters(row, endpoint)
    if key == "input" and not spec.prompt_column:
        endpoint = _endpoint_of_input(row, spec)
    else:
        is_chat = _are_messages(row[key]) and spec.endpoint != RESPONSES
        takes_prompts = spec.endpoint in (COMPLETIONS, EMBEDDINGS, RESPONSES)
        endpoint = spec.endpoint if takes_prompts and not is_chat else CHAT
    prompt = row.pop(key)
    if key == "messages" and not isinstance(prompt, list):
        raise InvalidRequest("messages must be a list, in JSON")
    return endpoint, _with_prompt(endpoint, prompt, row)


def _prompt_key(row: Row, spec: BatchSpec) -> str:
    """Returns the key that holds a row's prompt, or "" if there is none."""
    if spec.prompt_column:
        return spec.prompt_column if spec.prompt_column in row else ""
    if "prompt" in row:  # A data set may have `messages` too, which then end with its answer.
        last = row["messages"][-1] if _are_messages(row.get("messages")) else None
        asks = isinstance(last, dict) and last.get("role") != "assistant"
        return "messages" if asks else "prompt"
    if isinstance(row.get("body"), dict):
        return ""
    if "messages" in row:
        return "messages"
    if row.keys() >= {"query", "documents"}:
        return "query"
    if "input" in row and spec.endpoint not in (CHAT, COMPLETIONS) and "instruction" not in row:
        return "input"
    return "token_ids" if "token_ids" in row else ""


def _no_prompt(entry: Row, spec: BatchSpec) -> InvalidRequest:
    if (column := spec.prompt_column or "prompt") in entry:
        return InvalidRequest("its prompt is empty")
    keys = ", ".join(map(quote, list(entry)[:8])) or "braces"
    return InvalidRequest(
        f"it has no {column!r}, 'messages' or 'body', only {keys}; "
        "name the one that holds the whole prompt with --column or prompt_column"
    )


def _as_it_stands(line: Row, spec: BatchSpec) -> tuple[str, Row]:
    if not isinstance(body := line["body"], dict):
        raise InvalidRequest("body must be a JSON object")
    if str(line.get("method", "POST")).strip().upper() != "POST":
        raise InvalidRequest("method must be POST")
    if "url" in line:
        return endpoint_named(str(line["url"]), "url"), body
    if (endpoint := _endpoint_by_shape(body, spec)) == COMPLETIONS and spec.endpoint == CHAT:
        others = {key: value for key, value in body.items() if key != "prompt"}
        return CHAT, others | {"messages": _messages(body.get("prompt"), None)}
    return endpoint, body


def _endpoint_by_shape(body: Row, spec: BatchSpec) -> str:
    if "messages" in body:
        return CHAT
    if "prompt" in body:
        return COMPLETIONS
    if body.keys() >= {"query", "documents"}:
        return RERANK
    if "token_ids" in body:
        return GENERATE
    return _endpoint_of_input(body, spec) if "input" in body else spec.endpoint or CHAT


def _endpoint_of_input(row: Row, spec: BatchSpec) -> str:
    if spec.endpoint in (EMBEDDINGS, RESPONSES):
        return spec.endpoint
    wants_text = not row.keys().isdisjoint({"system", "instructions", *LIMITS})
    return RESPONSES if wants_text or _are_messages(row["input"]) else EMBEDDINGS


def _with_prompt(endpoint: str, prompt: Any, row: Row) -> Row:
    if not prompt or (isinstance(prompt, str) and prompt.isspace()):
        raise InvalidRequest("its prompt is empty")
    fields, system = _parameters(row, endpoint), row.get("system")
    if endpoint == EMBEDDINGS:
        return fields | {"input": prompt}
    if endpoint == RESPONSES:
        return _for_responses(fields) | {"input": _messages(prompt, system)}
    if "max_output_tokens" in fields:
        fields["max_tokens"] = fields.pop("max_output_tokens")
    if endpoint == CHAT:
        return fields | {"messages": _messages(prompt, system)}
    if system:
        raise InvalidRequest("a text completion has no place for 'system'; use the chat endpoint")
    return {"max_tokens": None} | fields | {"prompt": prompt}


def _parameters(row: Row, endpoint: str) -> Row:
    known = _PARAMETERS[endpoint]
    fields = {k: typed_value(k, v) for k, v in row.items() if k in known or k == "model"}
    # A data set may use these names for things of its own, which then have other types.
    if not isinstance(fields.get("store"), bool):
        fields.pop("store", None)
    if not (isinstance(hint := fields.get("prediction"), dict) and hint.get("type") == "content"):
        fields.pop("prediction", None)
    fields |= {k: v for k, v in row.items() if k in ROUTING and isinstance(v, str)}
    if isinstance(metadata := row.get("metadata"), dict):
        fields["metadata"] = {k: v for k, v in metadata.items() if isinstance(v, str)}
    return fields


def _for_responses(fields: Row) -> Row:
    """Gives a row's parameters the names that they have in the Responses API."""
    if lost := [name for name in _ONLY_IN_CHAT if fields.get(name)]:
        raise InvalidRequest(f"the Responses API has no {lost[0]!r}; use the chat endpoint")
    renamed = {
        "max_output_tokens" if name in LIMITS else name: value
        for name, value in fields.items()
        if name not in ("text", "reasoning") or isinstance(value, dict)
    }
    if effort := renamed.pop("reasoning_effort", None):
        renamed["reasoning"] = {"effort": effort}
    return renamed


def _messages(prompt: Any, system: Any) -> list[Any]:
    if isinstance(prompt, list) and prompt and all(isinstance(turn, str) for turn in prompt):
        if len(prompt) > 1:
            raise InvalidRequest(
                f"it has {len(prompt)} turns, and a line gets one answer; keep one turn, "
                "or write 'messages' with the earlier answers in them"
            )
        prompt = prompt[0]
    messages = prompt if isinstance(prompt, list) else [{"role": "user", "content": prompt}]
    opening = {"role": "system", "content": system}
    return [opening, *messages] if system and opening not in messages[:1] else messages


def _are_messages(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict)
