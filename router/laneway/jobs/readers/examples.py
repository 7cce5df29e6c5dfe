"""Turns the records of a training file into conversations. Any bad record fails the file."""

import json
from collections.abc import Iterable, Iterator
from typing import Any

import msgspec

from laneway.core.errors import InvalidRequest, quote
from laneway.core.request import build_request, message_text
from laneway.jobs.job import BadFile, Line
from laneway.jobs.readers.record import InputRecord

MAX_EXAMPLES = 1_000_000
MAX_EXAMPLE_BYTES = 1 << 20


def read_examples(records: Iterable[InputRecord], model: str) -> Iterator[Line]:
    for number, record in enumerate(records, start=1):
        if number > MAX_EXAMPLES:
            raise BadFile(f"a file may have at most {MAX_EXAMPLES:,} examples", record.line)
        try:
            if record.problem:
                raise InvalidRequest(record.problem)
            body = msgspec.json.encode(_example(record.value, model))
            if len(body) > MAX_EXAMPLE_BYTES:
                raise InvalidRequest(f"it is over {MAX_EXAMPLE_BYTES >> 20} MiB")
        except InvalidRequest as error:
            raise BadFile(str(error).replace("\0", " "), record.line) from None
        except UnicodeEncodeError:
            raise BadFile("it is not valid Unicode; save the file as UTF-8", record.line) from None
        except (RecursionError, OverflowError):
            cause = "it is nested too deeply, or has a number that is too large"
            raise BadFile(cause, record.line) from None
        yield Line(number, record.line, str(number), b"", "", body, "")


def _example(value: Any, model: str) -> dict[str, Any]:
    row = {"messages": value} if isinstance(value, list) else value
    if not isinstance(row, dict):
        raise InvalidRequest('expected an example, as in {"messages": [...]}')
    if row.get("messages") not in (None, ""):  # pandas gives every row every column.
        messages, system = row["messages"], _as_turns(row.get("system"), "system")
        if isinstance(messages, list) and messages[: len(system)] != system:
            messages = system + messages
    elif {"prompt", "completion"} <= row.keys():
        if row["prompt"] in (None, ""):
            raise InvalidRequest("its prompt is empty")
        roles = {"system": "system", "prompt": "user", "completion": "assistant"}
        messages = [turn for key, role in roles.items() for turn in _as_turns(row.get(key), role)]
    else:
        keys = ", ".join(map(quote, list(row)[:8])) or "braces"
        raise InvalidRequest(
            f"it needs 'messages', or 'prompt' and 'completion'; found only {keys}"
        )
    if not (messages and isinstance(messages, list)):
        raise InvalidRequest("messages must be a list, and not empty")
    request = build_request(
        model, messages, None, None, {k: row.get(k) for k in ("tools", "functions")}
    )
    if others := request.features - {"tools"}:
        raise InvalidRequest(
            f"only text can be trained on, and it has {' and '.join(sorted(others))}"
        )
    turns = [_turn(message, f"messages[{number}]") for number, message in enumerate(messages)]
    if turns[0]["role"] == "assistant":
        raise InvalidRequest("it begins with an assistant turn, which answers nothing")
    if not any(turn.get("weight") for turn in turns):
        raise InvalidRequest("it has no assistant turn to learn from")
    return {"messages": turns, "tools": request.parameters.get("tools")}


def _as_turns(given: Any, role: str) -> list[Any]:
    if isinstance(given, list):
        return given
    return [] if given in (None, "") else [{"role": role, "content": given}]


def _turn(message: dict[str, Any], place: str) -> dict[str, Any]:
    """Converts a message for chat templates: plain text, and a tool call's arguments parsed."""
    role = "system" if message["role"] == "developer" else message["role"]
    turn = {k: v for k, v in message.items() if v is not None and k != "weight"}
    turn |= {"role": role, "content": message_text(message)}
    if role != "assistant":
        return turn
    if (weight := 1 if message.get("weight") is None else message["weight"]) not in (0, 1):
        raise InvalidRequest(f"{place}.weight must be 0 or 1")
    if not (turn["content"].strip() or turn.get("tool_calls")):
        raise InvalidRequest(f"{place} is an assistant turn with nothing in it")
    try:
        for function in (call["function"] for call in turn.get("tool_calls", ())):
            if isinstance(arguments := function["arguments"], str):
                function["arguments"] = json.loads(arguments)
    except (KeyError, TypeError, ValueError):
        cause = f"{place}.tool_calls needs a function, with its arguments in JSON, in each call"
        raise InvalidRequest(cause) from None
    return turn | {"weight": int(weight)}
