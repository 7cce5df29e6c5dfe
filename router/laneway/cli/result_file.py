"""Writes a job's results as JSON Lines, or as a table if the file's name asks for one."""

import json
from collections.abc import Callable, Iterator
from typing import IO, Any

from laneway.cli.table_file import row_writer

_DELIMITERS = {".csv": ",", ".tsv": "\t"}
_COLUMNS = (
    *("custom_id", "line", "text", "reasoning", "tool_calls", "embedding", "logprobs"),
    *("finish_reason", "prompt_tokens", "completion_tokens", "backend", "error"),
)


def result_writer(file: IO[str], suffix: str) -> Callable[[str], object]:
    """Returns a function that writes one result, given as JSON."""
    if not (delimiter := _DELIMITERS.get(suffix.lower())):
        return lambda result: print(result, file=file)
    file.write("\ufeff")  # Without it, Excel does not take the file for UTF-8.
    write = row_writer(file, delimiter)
    write(_COLUMNS)
    return lambda result: [write(map(row.get, _COLUMNS)) for row in _rows(json.loads(result))]


def _rows(result: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Yields a row for each choice or vector, or one for an error."""
    body = (result["response"] or {}).get("body", {})
    common = result | (body.get("usage") or {}) | {"error": (result["error"] or {}).get("message")}
    for choice in body.get("choices") or body.get("data") or [{}]:
        message = choice.get("message", {})
        cells = choice | message | {"text": message.get("content", choice.get("text"))}
        yield common | {
            k: json.dumps(v) if isinstance(v, list | dict) else v for k, v in cells.items()
        }
