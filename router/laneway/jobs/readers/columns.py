"""The keys of a row that mean something, and the value that a table's cell gives to each.

Any other key belongs to the data set, as an answer or a label does, and is never sent.
"""

import ast
import contextlib
import json
import re
from typing import Any

from laneway.core.parameters import KNOWN_PARAMETERS

LIMITS = frozenset({"max_tokens", "max_completion_tokens", "max_output_tokens"})
COUNTS = LIMITS | {"n", "seed", "top_k", "top_logprobs", "best_of", "dimensions", "top_n"}
#: These are for the gateway's own rules and routing.
ROUTING = frozenset({"user", "safety_identifier", "session_id", "prompt_cache_key", "service_tier"})
# The engine-specific parameters whose names are unlikely to be a data set's columns.
_ENGINE_PARAMETERS = frozenset(
    {"chat_template_kwargs", "add_generation_prompt", "continue_final_message", "cache_salt"}
    | {"structured_outputs", "guided_json", "guided_regex", "guided_choice", "guided_grammar"}
    | {"min_tokens", "ignore_eos", "stop_token_ids", "include_stop_str_in_output", "bad_words"}
    | {"skip_special_tokens", "add_special_tokens", "truncate_prompt_tokens", "prompt_logprobs"}
    | {"return_token_ids", "allowed_token_ids", "mm_processor_kwargs", "do_sample", "typical_p"}
    | {"repeat_penalty", "include_reasoning", "separate_reasoning", "reasoning_format"}
    | {"functions", "function_call"}  # So that they are refused, and not lost.
)
GENERATING = KNOWN_PARAMETERS | LIMITS | _ENGINE_PARAMETERS
EMBEDDING = frozenset(
    {"dimensions", "encoding_format", "embed_dtype", "truncate_prompt_tokens", "add_special_tokens"}
)
#: The Responses API's parameters that `GENERATING` lacks.
RESPONDING = frozenset(
    {"instructions", "reasoning", "text", "include", "max_tool_calls", "previous_response_id"}
)
_TEXT = ROUTING | {"custom_id", "id", "model", "system", "prompt", "input", "completion"}
_TEXT |= {"instruction", "instructions", "suffix", "reasoning_effort", "previous_response_id"}
_LISTS = frozenset({"messages", "turns", "stop"})
_TYPED = (GENERATING | EMBEDDING | {"metadata"}) - _TEXT - _LISTS
#: The columns that are read from a table.
COLUMNS = _TEXT | _TYPED | {"messages", "stop"}

_WORDS = {"true": True, "false": False} | dict.fromkeys(("nan", "na", "n/a", "#n/a", "null"))
_NUMBER = re.compile(r"[+-]?(\d{1,30}([.,]\d*)?|[.,]\d+)(e[+-]?\d{1,2})?", re.ASCII | re.IGNORECASE)
# In a count, a number such as 1,000 is ambiguous: it could be a thousand or one.
_GROUPED = re.compile(r".*[.,]\d{3}")
_MAX_PYTHON_LITERAL = 64 << 10


def cell_value(column: str, cell: str) -> Any:
    """Converts a table's cell to the value that it would have in JSON Lines."""
    if column in _LISTS and cell.startswith("[") and isinstance(found := _literal(cell), list):
        return found
    return typed_value(column, cell)


def typed_value(column: str, value: Any) -> Any:
    """Reads a number, a truth value or JSON that is written as text, in a column that takes one.

    Text that does not fit its column stays text, which the check of the request then refuses.
    """
    if column not in _TYPED or not isinstance(value, str):
        return value
    text = value.strip()
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    if _NUMBER.fullmatch(text) and not (column in COUNTS and _GROUPED.fullmatch(text)):
        return int(text) if text.lstrip("+-").isdecimal() else float(text.replace(",", "."))
    return _literal(text) if text.startswith(("[", "{")) else text or None


def _literal(text: str) -> Any:
    """Reads a list or an object, in JSON or as pandas writes it. Anything else stays text."""
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(text)
    if len(text) <= _MAX_PYTHON_LITERAL:
        with contextlib.suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            return json.loads(json.dumps(ast.literal_eval(text)))
    return text
