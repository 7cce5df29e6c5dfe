"""Reads a trace: a public one in CSV or JSON, or Laneway's own request log."""

import io
import itertools
import math
import random
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

import msgspec

from laneway.core.csv_header import find_header, split_line
from laneway.core.errors import SetupError
from laneway.core.files import read_bounded
from laneway.core.request import BYTES_A_TOKEN
from laneway.core.text import decode_text
from laneway.scheduling.state.prefixes import Prefixes
from laneway.tools.simulation.trace_columns import COLUMNS, column_named, seconds_per_unit
from laneway.tools.simulation.traffic import Arrival

T = TypeVar("T")

MAX_FILE_BYTES = 512 << 20
MAX_TOKENS = 10_000_000
MAX_HEADER_LINE = 20
# The limit is in seconds, so that a current time in milliseconds exceeds it.
MAX_UNIX_TIME = 1e11

# The tokens that one of `hash_ids` may stand for. The first is Mooncake's, and the default.
_BLOCK_TOKENS = (512, 16, 32, 64, 128, 256, 1024)
# Prefixes that end closer together would only take memory.
_MIN_PREFIX_STEP_TOKENS = 64
# Mooncake's times are rounded to 3 s. Wider gaps between bursts are real.
_MAX_TICK_S = 5.0
# This excludes a Unix time with too few digits, such as a spreadsheet's 1.7E+12.
_NUMBER = re.compile(
    r"\d{1,19}(\.\d+)?(e-\d{1,3}|e\+?0?[0-7])?|\d\.\d{12,}e\+[01]\d", re.IGNORECASE
)

_Tokens = Annotated[int, msgspec.Meta(ge=0, le=MAX_TOKENS)]
_Time = Annotated[float, msgspec.Meta(ge=0, le=1e15)]


class _WekaRequest(msgspec.Struct):
    #: Seconds since its conversation began.
    t: _Time
    type: str = "s"
    prompt_tokens: _Tokens = msgspec.field(name="in", default=0)
    reply_tokens: _Tokens = msgspec.field(name="out", default=0)
    hash_ids: list[int] = []
    #: Those of a subagent, if it is one.
    requests: "list[_WekaRequest] | None" = None


class _WekaConversation(msgspec.Struct):
    requests: list[_WekaRequest]
    block_size: Annotated[int, msgspec.Meta(ge=1)] = 64
    hash_id_scope: str = "local"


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
    read = _read_json if re.match(r"\s*(\[\s*)?\{", text) else _read_csv
    arrivals = sorted(read(path, lines), key=lambda arrival: arrival.at)
    if not arrivals:
        raise SetupError(f"{path}: the trace has no requests")
    return [replace(arrival, at=arrival.at - arrivals[0].at) for arrival in arrivals]


def _read_json(path: Path, lines: list[str]) -> Iterator[Arrival]:
    first = next(filter(None, map(str.strip, lines)))
    if first.startswith("["):  # An array's items then stand for lines.
        (items,) = _decoded(path, ["".join(lines)], list[msgspec.Raw], "a trace")
        lines = [bytes(item).decode() for item in items]
        first = lines[0]
    if '"laneway_log"' in first:
        return _with_pauses(_decoded(path, lines, _LogLine, "Laneway's request log"))
    if first == "{":  # One conversation, indented.
        lines = [first := "".join(lines)]
    if re.search(r'"requests"\s*:\s*\[', first):
        return _read_weka(_decoded(path, lines, _WekaConversation, "a WEKA trace"))
    return _read_requests(path, lines, _decoded(path, [first], dict[str, Any], "a trace")[0])


def _decoded(path: Path, lines: list[str], shape: type[T], kind: str) -> list[T]:
    decode, entries = msgspec.json.Decoder(shape, strict=False).decode, list[T]()
    for number, line in enumerate(lines, start=1):
        try:
            if line := line.strip().lstrip("\ufeff"):  # Joined files keep their byte-order marks.
                entries.append(decode(line))
        except (msgspec.DecodeError, RecursionError) as error:
            if shape is _LogLine and entries and number == len(lines):
                break  # It was copied while being written.
            raise SetupError(f"{path}:{number}: not a line of {kind}: {error}") from None
    return entries


def _read_requests(path: Path, lines: list[str], keys: Collection[str]) -> Iterator[Arrival]:
    """Reads a request from each line, by the keys that the first line has."""
    named = {column_named(key): key for key in reversed(list(keys))}
    if not named.keys() >= set(COLUMNS):
        raise SetupError(
            f"{path}: not a trace; each line needs a timestamp, input_length and output_length"
        )
    shape: Any = msgspec.defstruct(
        "Request",
        [
            *zip(("at", "prompt", "reply"), (float, _Tokens, _Tokens), strict=True),
            ("hash_ids", list[int], []),
        ],
        rename=dict(zip(("at", "prompt", "reply"), (named[name] for name in COLUMNS), strict=True)),
    )
    rows = _decoded(path, lines, shape, "a trace with a time and two lengths on every line")
    unit_s = _unit_s(path, named[COLUMNS[0]], keys, [row.at for row in rows], is_json=True)
    block_tokens = _block_tokens([(row.prompt, len(row.hash_ids)) for row in rows if row.hash_ids])
    return _spread_out(
        [
            Arrival(
                row.at * unit_s,
                max(1, row.prompt),
                max(1, row.reply),
                prefixes=_prefixes(row.hash_ids, block_tokens, row.prompt),
            )
            for row in rows
        ]
    )


def _read_weka(conversations: list[_WekaConversation]) -> Iterator[Arrival]:
    """Starts every conversation at once."""
    for number, conversation in enumerate(conversations, start=1):
        seed = 0 if conversation.hash_id_scope == "global" else number
        pending = [(0.0, request) for request in conversation.requests]
        while pending:
            began_at, request = pending.pop()
            at, size = began_at + request.t, request.prompt_tokens
            if (inner := request.requests) is not None:
                # A subagent's times may count from its own start.
                pending += [(at if inner[0].t < request.t else began_at, each) for each in inner]
                continue
            prefixes = _prefixes(request.hash_ids, conversation.block_size, size, seed)
            sizes = max(1, size), max(1, request.reply_tokens)
            yield Arrival(at, *sizes, streaming=request.type != "n", prefixes=prefixes)


def _block_tokens(sizes: Sequence[tuple[int, int]]) -> int:
    """Returns the size of block that fits each prompt's tokens and its count of `hash_ids`."""
    fitting = (b for b in _BLOCK_TOKENS if all(abs(tokens / b - ids) < 1 for tokens, ids in sizes))
    return next(fitting, _BLOCK_TOKENS[0])


def _prefixes(hash_ids: list[int], block_tokens: int, prompt_tokens: int, key: int = 0) -> Prefixes:
    prefixes, step = [], max(1, _MIN_PREFIX_STEP_TOKENS // block_tokens)
    for number, block in enumerate(hash_ids[: prompt_tokens // block_tokens], start=1):
        key = hash((key, block))
        if not number % step:
            prefixes.append((number * block_tokens * BYTES_A_TOKEN, key))
    return prefixes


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
    spread_s = tick_s if len(ticks) < len(arrivals) / 2 and tick_s <= _MAX_TICK_S else 0.0
    return (replace(arrival, at=arrival.at + dice.uniform(0, spread_s)) for arrival in arrivals)


def _read_csv(path: Path, lines: list[str]) -> Iterator[Arrival]:
    if not (header := find_header(lines[:MAX_HEADER_LINE], COLUMNS, column_named)):
        raise SetupError(
            f"{path}: not a trace; expected JSON lines, or CSV with the columns "
            "TIMESTAMP, ContextTokens and GeneratedTokens"
        )
    columns = [header.headings.index(name) for name in COLUMNS]
    rows: list[tuple[float, int, int]] = []
    has_dates = None
    for number, line in enumerate(lines[header.line :], start=header.line + 1):
        try:
            cells = [cell.strip() for cell in split_line(line, header.delimiter)]
            if not line.strip() or (cells and not any(cells)) or line == lines[header.line - 1]:
                continue
            if len(cells) <= max(columns):
                raise ValueError("a column is missing")
            if any(cells[len(header.headings) :]):
                raise ValueError("it has more cells than the header; write numbers with no commas")
            moment, prompt, reply = (cells[column] for column in columns)
            if header.delimiter != "," and re.fullmatch(r"\d+,(\d{1,2}|\d{4,})|0,\d+", moment):
                moment = moment.replace(",", ".")  # Before three digits, it may mark thousands.
            is_date = not _NUMBER.fullmatch(moment)
            rows.append(
                (_unix_time(moment) if is_date else float(moment), _count(prompt), _count(reply))
            )
            if has_dates == (not is_date):
                raise ValueError("its times mix dates and numbers; write them all one way")
            has_dates = is_date
        except ValueError as error:
            raise SetupError(f"{path}:{number}: {error}") from None
    unit_s = 1.0
    if rows and not has_dates:
        headings = split_line(lines[header.line - 1], header.delimiter)
        unit_s = _unit_s(path, headings[columns[0]], headings, [row[0] for row in rows], False)
    return (Arrival(at * unit_s, prompt, reply) for at, prompt, reply in rows)


def _unit_s(
    path: Path, heading: str, headings: Collection[str], times: list[float], is_json: bool
) -> float:
    try:
        if not all(0 <= time < 1e19 for time in times):
            raise ValueError(f"{heading[:40]!r} has a time that is negative or too large")
        return seconds_per_unit(heading, headings, times, is_json)
    except ValueError as error:
        raise SetupError(f"{path}: {error}") from None


def _unix_time(cell: str) -> float:
    try:
        moment = datetime.fromisoformat(cell)
    except ValueError:
        raise ValueError(
            f"{cell[:40]!r} is not a time; write 2023-11-16 18:15:46.68, or a number such as 46.68"
        ) from None
    return (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()


def _count(cell: str) -> int:
    is_plain = re.fullmatch(r"\d{1,8}(\.0{1,2})?|\d(\.\d+)?[eE]\+?0?\d", cell)
    if not is_plain or (count := float(cell)) > MAX_TOKENS or count % 1:
        raise ValueError(
            f"{cell[:40]!r} is not a count of tokens; write plain digits, up to {MAX_TOKENS}"
        )
    return max(1, int(count))
