"""Turns the records of a batch file into lines that are ready to run, or that say why not."""

import json
import re
import zlib
from collections.abc import Iterable, Iterator
from typing import Any

import msgspec

from laneway.core.errors import InvalidRequest
from laneway.core.request import MAX_REQUEST_BYTES, Request, prompt_bytes
from laneway.core.text import without_half_characters
from laneway.jobs.job import GENERATE, RESPONSES, BadFile, BatchSpec, Line
from laneway.jobs.readers.columns import COUNTS, LIMITS
from laneway.jobs.readers.endpoints import read_line_call
from laneway.jobs.readers.record import TOO_LONG, InputRecord
from laneway.jobs.readers.rows import request_of

MAX_LINES = 5_000_000
MAX_ID_CHARACTERS = 512

_ID_KEYS = ("custom_id", "id")
# The surrogates that stand for bytes that were not UTF-8.
_UNDECODED = re.compile("[\udc80-\udcff]")
# Engines cache no prefix much shorter than the first size. The second bounds the sort key.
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
            endpoint, fields = request_of(record.value, spec)
            body = _encoded(endpoint, fields, spec)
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


def _custom_id(value: Any, keys: Iterable[str]) -> str:
    given = [value.get(key) for key in keys] if isinstance(value, dict) else []
    custom_id = next((each for each in given if each not in (None, "")), "")
    text = str(custom_id := _whole_number(custom_id))
    if type(custom_id) not in (str, int) or not all(c.isprintable() or c.isspace() for c in text):
        raise InvalidRequest("custom_id must be printable text in UTF-8, or a whole number")
    if len(text) > MAX_ID_CHARACTERS:
        raise InvalidRequest(f"custom_id may have at most {MAX_ID_CHARACTERS} characters")
    return text


def _encoded(endpoint: str, fields: dict[str, Any], spec: BatchSpec) -> bytes:
    """Encodes a line's body, less what the job's own parameters replace."""
    limit = spec.parameters.get("max_completion_tokens") or spec.parameters.get("max_tokens")
    replaced = {"stream", *spec.parameters, *(LIMITS if limit else ())}
    own = {
        k: _whole_number(v) if k in COUNTS else v for k, v in fields.items() if k not in replaced
    }
    own["model"] = spec.parameters.get("model") or fields.get("model") or spec.default_model
    # These two endpoints expect the parameters under other keys.
    if endpoint == RESPONSES and limit:
        own["max_output_tokens"] = limit
    if endpoint == GENERATE and isinstance(sampling := own.get("sampling_params", {}), dict):
        shared = {k: v for k, v in spec.parameters.items() if k in ("max_tokens", "temperature")}
        own["sampling_params"] = sampling | shared
    try:
        return msgspec.json.encode(own)
    except UnicodeEncodeError:
        if _UNDECODED.search(json.dumps(own, ensure_ascii=False)):
            raise InvalidRequest("it is not valid Unicode; save the file as UTF-8") from None
        return without_half_characters(json.dumps(own).encode())
    except (RecursionError, OverflowError):
        raise InvalidRequest("it is nested too deeply, or has a number that is too large") from None


def _whole_number(value: Any) -> Any:
    """Turns 3.0 into 3. pandas writes a column of integers as floats if a value is missing."""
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
