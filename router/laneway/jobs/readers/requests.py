"""Turns the records of a batch file into lines that are ready to run, or that say why not."""

import json
import re
import zlib
from collections.abc import Iterable, Iterator
from typing import Any

import msgspec

from laneway.core.errors import InvalidRequest, quote
from laneway.core.parameters import KNOWN_PARAMETERS
from laneway.core.request import MAX_REQUEST_BYTES, Call, Request, prompt_bytes
from laneway.core.text import without_half_characters
from laneway.jobs.job import (
    CHAT,
    COMPLETIONS,
    EMBEDDINGS,
    ENDPOINTS,
    GENERATE,
    RERANK,
    BadFile,
    BatchSpec,
    Line,
)
from laneway.jobs.readers.record import TOO_LONG, InputRecord
from laneway.protocols.codecs import CODECS
from laneway.protocols.writer import WholeWriter

MAX_LINES = 5_000_000
MAX_ID_CHARACTERS = 512

_ID_KEYS = ("custom_id", "id")
_LIMITS = frozenset({"max_tokens", "max_completion_tokens"})
_COUNTS = _LIMITS | {"n", "seed", "top_k", "top_logprobs", "best_of", "dimensions", "top_n"}
# What stands for a byte that was not UTF-8.
_UNDECODED = re.compile("[\udc80-\udcff]")
_AS_BATCH = {"x-laneway-class": "batch"}
# Engines cache nothing shorter than about the first; past the second, keys would only grow.
_FIRST_PREFIX_BYTES, _LAST_PREFIX_BYTES = 128, 256 << 10


def read_lines(records: Iterable[InputRecord], spec: BatchSpec) -> Iterator[Line]:
    id_keys = (spec.id_column,) if spec.id_column else _ID_KEYS
    for number, record in enumerate(records, start=1):
        if number > MAX_LINES:
            raise BadFile(f"a job may have at most {MAX_LINES:,} requests", record.line)
        custom_id = f"request-{number}"
        try:
            custom_id = _custom_id(record.value, id_keys) or custom_id
            if record.problem:
                raise InvalidRequest(record.problem)
            if spec.id_column and not _custom_id(record.value, id_keys):
                raise InvalidRequest(f"it has no {spec.id_column!r}")
            endpoint, fields = _request(record.value, spec)
            body = _encoded(fields, spec)
            if len(whole := with_parameters(body, spec)) > MAX_REQUEST_BYTES:
                raise InvalidRequest(TOO_LONG)
            sort_key = _sort_key(read_line_call(endpoint, whole)[0].request)
        except InvalidRequest as error:
            problem = str(error).replace("\0", " ")
            yield Line(number, record.line, custom_id, b"", "", b"", problem)
        else:
            yield Line(number, record.line, custom_id, sort_key, endpoint, body, "")


def with_parameters(body: bytes, spec: BatchSpec) -> bytes:
    """Adds the job's parameters to a line. Stored with every line, they could fill the disk."""
    shared = {k: v for k, v in spec.parameters.items() if k not in ("model", "stream")}
    return b"%b,%b" % (body[:-1], msgspec.json.encode(shared)[1:]) if shared else body


def read_line_call(endpoint: str, body: bytes, request_id: str = "") -> tuple[Call, WholeWriter]:
    return CODECS[endpoint](body, _AS_BATCH, request_id)


def _custom_id(value: Any, keys: Iterable[str]) -> str:
    given = [value.get(key) for key in keys] if isinstance(value, dict) else []
    custom_id = next((each for each in given if each not in (None, "")), "")
    text = str(custom_id := _whole_number(custom_id))
    if type(custom_id) not in (str, int) or not all(c.isprintable() or c.isspace() for c in text):
        raise InvalidRequest("custom_id must be printable text in UTF-8, or a whole number")
    if len(text) > MAX_ID_CHARACTERS:
        raise InvalidRequest(f"custom_id may have at most {MAX_ID_CHARACTERS} characters")
    return text


def _request(value: Any, spec: BatchSpec) -> tuple[str, dict[str, Any]]:
    column = spec.prompt_column or "prompt"
    if isinstance(value, str):
        return _from_prompt(value, {}, spec)
    if isinstance(value, list):
        return CHAT, {"messages": value}
    if not isinstance(value, dict):
        raise InvalidRequest("expected a request or a prompt")
    if not spec.prompt_column:
        if "body" in value and column not in value:
            return _from_envelope(value, spec)
        embeds = "input" in value and ("model" in value or spec.endpoint == EMBEDDINGS)
        if column in value:  # pandas gives every row every column.
            value = {k: v for k, v in value.items() if v is not None or k in (column, *_LIMITS)}
        is_body = ("model" in value) if "prompt" in value else _own_route(value)
        if "messages" in value or embeds or is_body:
            ids = (*_ID_KEYS, spec.id_column)
            return _from_body({k: v for k, v in value.items() if k not in ids}, spec)
    if column not in value:
        keys = ", ".join(map(quote, list(value)[:8]))
        raise InvalidRequest(f"it has no {column!r}, 'messages' or 'body', only {keys or 'braces'}")
    return _from_prompt(value[column], value, spec)


def _from_envelope(line: dict[str, Any], spec: BatchSpec) -> tuple[str, dict[str, Any]]:
    if not isinstance(body := line["body"], dict):
        raise InvalidRequest("body must be a JSON object")
    if str(line.get("method") or "POST").strip().upper() != "POST":
        raise InvalidRequest("method must be POST")
    if not line.get("url"):
        return _from_body(body, spec)
    return endpoint_named(str(line["url"]), "url"), body


def endpoint_named(url: str, field: str) -> str:
    path = "/v1/" + url.strip().lower().strip("/").rpartition("v1/")[2]
    path = GENERATE if path == "/v1/generate" else path
    if path not in ENDPOINTS:
        raise InvalidRequest(f"{field} must be one of {', '.join(ENDPOINTS)}", field=field)
    return path


def _from_body(body: dict[str, Any], spec: BatchSpec) -> tuple[str, dict[str, Any]]:
    if "messages" in body:
        return CHAT, body
    if "prompt" not in body and "input" not in body and (route := _own_route(body)):
        return route, body
    if "prompt" in body and spec.endpoint == CHAT:
        return CHAT, {k: v for k, v in body.items() if k != "prompt"} | _turns(body["prompt"], "")
    return EMBEDDINGS if "input" in body else COMPLETIONS, body


def _own_route(body: dict[str, Any]) -> str:
    if "token_ids" in body:
        return GENERATE
    return RERANK if body.keys() >= {"query", "documents"} else ""


def _from_prompt(prompt: Any, row: dict[str, Any], spec: BatchSpec) -> tuple[str, dict[str, Any]]:
    """Builds a request from a bare prompt. A row's other fields, such as its answer, stay out."""
    if not prompt or (isinstance(prompt, str) and prompt.isspace()):
        raise InvalidRequest("its prompt is empty")
    is_turns = isinstance(prompt, list) and all(isinstance(each, str) for each in prompt)
    if is_turns and spec.endpoint not in (EMBEDDINGS, COMPLETIONS):
        prompt = prompt[0]  # The later turns need the answer to the first.
    fields = {k: v for k, v in row.items() if k in KNOWN_PARAMETERS | _LIMITS | {"model"}}
    if spec.endpoint == EMBEDDINGS:
        return EMBEDDINGS, fields | {"input": prompt}
    if spec.endpoint == COMPLETIONS:
        return COMPLETIONS, {"max_tokens": None} | fields | {"prompt": prompt}
    return CHAT, fields | _turns(prompt, row.get("system"))


def _turns(prompt: Any, system: Any) -> dict[str, Any]:
    asked = prompt if isinstance(prompt, list) else [{"role": "user", "content": prompt}]
    return {"messages": [{"role": "system", "content": system}, *asked] if system else asked}


def _encoded(fields: dict[str, Any], spec: BatchSpec) -> bytes:
    replaced = _LIMITS if not _LIMITS.isdisjoint(spec.parameters) else ()
    own = {k: v for k, v in fields.items() if k not in replaced and k not in spec.parameters}
    own = {k: _whole_number(v) if k in _COUNTS else v for k, v in own.items() if k != "stream"}
    own["model"] = spec.parameters.get("model") or fields.get("model") or spec.default_model
    try:
        return msgspec.json.encode(own)
    except UnicodeEncodeError:
        if _UNDECODED.search(json.dumps(own, ensure_ascii=False)):
            raise InvalidRequest("it is not valid Unicode; save the file as UTF-8") from None
        return without_half_characters(json.dumps(own).encode())
    except (RecursionError, OverflowError):
        raise InvalidRequest("it is nested too deeply, or has a number that is too large") from None


def _whole_number(value: Any) -> Any:
    """pandas writes a column of whole numbers as floats if any is missing."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _sort_key(request: Request) -> bytes:
    """Hashes ever longer prefixes, so that prompts sort together as far as they agree."""
    prompt, _ = prompt_bytes(request)
    running = zlib.crc32(request.model.encode())
    key, start, end = running.to_bytes(4), 0, _FIRST_PREFIX_BYTES
    while end <= min(len(prompt), _LAST_PREFIX_BYTES):
        running = zlib.crc32(prompt[start:end], running)
        key += running.to_bytes(4)[:2]
        start, end = end, end + max(_FIRST_PREFIX_BYTES, end // 4)
    return key
