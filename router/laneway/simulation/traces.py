"""Reads a trace: Azure's CSV, Mooncake's JSONL, or Laneway's own request log."""

import csv
import io
import itertools
import math
import random
import re
from collections.abc import Iterator
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec

from laneway.core.csv_header import find_header
from laneway.core.errors import SetupError
from laneway.core.files import read_bounded
from laneway.core.request import BYTES_A_TOKEN
from laneway.core.text import decode_text
from laneway.simulation.traffic import Arrival

MAX_FILE_BYTES = 512 << 20
MAX_TOKENS = 10_000_000
MAX_HEADER_LINE = 20
# In seconds. Today in milliseconds is more.
MAX_UNIX_TIME = 1e11

_AZURE_COLUMNS = ("timestamp", "contexttokens", "generatedtokens")
_SPELLINGS = {
    "timestamp": r"(arrived|arrival|created|start|started)(at|time)?s?|time",
    "contexttokens": r"(num)?(prefill|prompt|input|request)(tokens|toks|len|length)|isl",
    "generatedtokens": r"(num)?(decode|completion|output|response)(tokens|toks|len|length)|osl",
}
_MOONCAKE_BLOCK_TOKENS = 512
_Tokens = Annotated[int, msgspec.Meta(ge=0, le=MAX_TOKENS)]
_Time = Annotated[float, msgspec.Meta(ge=0, le=1e15)]


class _MooncakeLine(msgspec.Struct):
    timestamp: _Time
    input_length: _Tokens
    output_length: _Tokens
    hash_ids: list[int] = []

    def arrival(self) -> Arrival:
        prefixes, key = [], 0
        for number, block in enumerate(self.hash_ids, start=1):
            if (end := number * _MOONCAKE_BLOCK_TOKENS) <= self.input_length:
                prefixes.append((end * BYTES_A_TOKEN, key := hash((key, block))))
        sizes = max(1, self.input_length), max(1, self.output_length)
        return Arrival(self.timestamp / 1000, *sizes, prefixes=prefixes)


class _LogLine(msgspec.Struct):
    laneway_log: Literal[1]
    at: Annotated[float, msgspec.Meta(ge=0, le=MAX_UNIX_TIME)]
    prompt_tokens: _Tokens
    completion_tokens: _Tokens
    latency_class: str = msgspec.field(name="class", default="")
    tenant: str = ""
    model: str = ""
    requested_model: str = ""
    streaming: bool = True
    max_tokens: _Tokens | None = None
    prefixes: list[tuple[_Tokens, int]] = []
    session: int = 0
    named: bool = False
    duration_s: _Time = 0.0

    def arrival(self) -> Arrival:
        return Arrival(
            self.at,
            max(1, self.prompt_tokens),
            max(1, self.completion_tokens),
            self.latency_class,
            self.streaming,
            self.requested_model or self.model,
            self.tenant,
            max_tokens=self.max_tokens,
            prefixes=[(end * BYTES_A_TOKEN, key) for end, key in self.prefixes],
            session=self.session,
            named=self.named,
        )


def read_trace(path: Path) -> list[Arrival]:
    """Returns a file's arrivals in order of time, with the first at 0."""
    text = decode_text(read_bounded(path, MAX_FILE_BYTES), "replace")
    lines = io.StringIO(text, newline=None).read().split("\n")
    read = _read_jsonl if text.lstrip().startswith("{") else _read_csv
    arrivals = sorted(read(path, lines), key=lambda arrival: arrival.at)
    if not arrivals:
        raise SetupError(f"{path}: the trace has no requests")
    return [replace(arrival, at=arrival.at - arrivals[0].at) for arrival in arrivals]


def _read_jsonl(path: Path, lines: list[str]) -> Iterator[Arrival]:
    numbered = [(number, line) for number, line in enumerate(lines, start=1) if line.strip()]
    own = '"laneway_log"' in numbered[0][1]
    shape: Any = _LogLine if own else _MooncakeLine
    decode = msgspec.json.Decoder(shape, strict=False).decode
    entries = []
    for number, line in numbered:
        try:
            entries.append(decode(line))
        except (msgspec.DecodeError, RecursionError) as error:
            if own and entries and number == len(lines):  # It was copied while being written.
                break
            kind = "Laneway's request log" if own else "a Mooncake trace"
            raise SetupError(f"{path}:{number}: not a line of {kind}: {error}") from None
    return _with_pauses(entries) if own else _spread_out([each.arrival() for each in entries])


def _with_pauses(lines: list[_LogLine]) -> Iterator[Arrival]:
    """Gives each turn the pause that came before it, unless it overlapped its session's last."""
    ended_at: dict[int, float] = {}
    for line in sorted(lines, key=lambda line: line.at):
        pause_s = line.at - ended_at.get(line.session, math.inf)
        yield replace(line.arrival(), pause_s=pause_s if pause_s >= 0 else None)
        if line.session:
            ended_at[line.session] = line.at + line.duration_s


def _spread_out(arrivals: list[Arrival]) -> Iterator[Arrival]:
    """Spreads arrivals over their tick. Mooncake rounds its times, which would make bursts."""
    ticks = sorted({arrival.at for arrival in arrivals})
    tick_s = min((b - a for a, b in itertools.pairwise(ticks)), default=0.0)
    dice = random.Random(0)
    spread_s = tick_s if len(ticks) < len(arrivals) / 2 else 0.0
    return (replace(arrival, at=arrival.at + dice.uniform(0, spread_s)) for arrival in arrivals)


def _read_csv(path: Path, lines: list[str]) -> Iterator[Arrival]:
    if not (header := find_header(lines[:MAX_HEADER_LINE], _AZURE_COLUMNS, _normalize)):
        raise SetupError(
            f"{path}: not a trace; expected JSON lines, or CSV with the columns "
            "TIMESTAMP, ContextTokens and GeneratedTokens"
        )
    columns = [header.headings.index(name) for name in _AZURE_COLUMNS]
    for number, line in enumerate(lines[header.line :], start=header.line + 1):
        try:
            row = next(csv.reader([line], delimiter=header.delimiter), [])
            cells = [cell.strip() for cell in row]
            if not any(cells) or line == lines[header.line - 1]:
                continue
            if len(cells) <= max(columns):
                raise ValueError("a column is missing")
            moment, prompt, reply = (cells[column] for column in columns)
            yield Arrival(_seconds(moment), _count(prompt), _count(reply))
        except (ValueError, csv.Error) as error:
            raise SetupError(f"{path}:{number}: {error}") from None


def _normalize(heading: str) -> str:
    plain = re.sub(r"[\W_]", "", heading).lower()
    return next(
        (name for name, spellings in _SPELLINGS.items() if re.fullmatch(spellings, plain)), plain
    )


def _seconds(cell: str) -> float:
    if re.fullmatch(r"\d{1,15}(\.\d+)?(e-\d+)?", cell):
        if float(cell) > MAX_UNIX_TIME:
            raise ValueError(f"{cell} is too late a time; write seconds, and not milliseconds")
        return float(cell)
    try:
        moment = datetime.fromisoformat(cell)
    except ValueError:
        raise ValueError(
            f"{cell[:40]!r} is not a time; write 2023-11-16 18:15:46.68, or seconds"
        ) from None
    return (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()


def _count(cell: str) -> int:
    match = re.fullmatch(r"(\d{1,8})(\.0{1,2})?", cell)
    if not match or int(match[1]) > MAX_TOKENS:
        raise ValueError(
            f"{cell[:40]!r} is not a count of tokens; write plain digits, up to {MAX_TOKENS}"
        )
    return max(1, int(match[1]))
