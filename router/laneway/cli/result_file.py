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
    """Yields a row for each choice or vector, or one for any other result."""
    body = (result["response"] or {}).get("body", {})
    common = result | (body.get("usage") or {}) | {"error": (result["error"] or {}).get("message")}
    if body.get("object") == "response":
        choices = [_of_response(body)]
    elif "results" in body:  # The ranking, best first.
        choices = [{"text": body["results"]}]
    else:
        choices = body.get("choices") or body.get("data") or [{"text": body.get("text")}]
    for choice in choices:
        message = choice.get("message", {})
        texts = (message.get("content"), message.get("refusal"), choice.get("text"))
        text = next(filter(None, texts), choice.get("token_ids"))
        cells = choice | message | {"text": text}
        yield common | {
            k: json.dumps(v) if isinstance(v, list | dict) else v for k, v in cells.items()
        }


def _of_response(response: dict[str, Any]) -> dict[str, Any]:
    def text_of(kind: str) -> str:
        items = (item for item in response["output"] if item["type"] == kind)
        parts = (part for item in items for part in item["content"])
        return "".join(part.get("text") or part.get("refusal", "") for part in parts)

    return {
        "text": text_of("message"),
        "reasoning": text_of("reasoning"),
        "tool_calls": [item for item in response["output"] if "call_id" in item] or None,
        "finish_reason": (response["incomplete_details"] or {}).get("reason", response["status"]),
        "prompt_tokens": response["usage"]["input_tokens"],
        "completion_tokens": response["usage"]["output_tokens"],
    }
