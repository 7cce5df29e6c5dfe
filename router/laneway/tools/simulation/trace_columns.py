"""Finds a trace's columns by their names, and the unit in which its times are counted."""

import re
from collections.abc import Collection, Sequence

TIME, PROMPT, REPLY = COLUMNS = ("timestamp", "contexttokens", "generatedtokens")

_UNITS = {
    "ns|nsec|nanos|nanoseconds": 1e-9,
    "us|µs|μs|usec|micros|microseconds": 1e-6,
    "ms|msec|millis|milliseconds": 1e-3,
    "s|sec|secs|seconds": 1.0,
    "min|mins|minutes": 60.0,
}
_EVENT = "arrived|arrival|created|start|started|relative|unix|epoch"
_TIME = (
    f"(?:(?:{_EVENT})?(?:timestamp|time|ts)|(?:arrived|arrival|created|start|started)(?:at)?|t)"
    f"(?:start)??(?:unix|epoch|utc)?(?:in)?(?P<unit>{'|'.join(_UNITS)})?"
)
_SPELLINGS = {
    TIME: _TIME,
    PROMPT: r"(num)?(context|prefill|prompt|input|request)(tokens|toks|len|length|size)|isl",
    REPLY: r"(num)?(generated|decode|completion|output|response)(tokens|toks|len|length|size)"
    r"|osl|tokensize",
}
#: The seconds in a unit of each public format, by the columns that mark it.
_FORMATS = {
    ("requesttokens", "responsetokens", "logtype"): 1.0,  # BurstGPT
    ("arrivedat", "numprefilltokens"): 1.0,  # Vidur
    ("arrivaltimestamp", "promptsize", "tokensize"): 1.0,  # Splitwise
    ("chatid", "parentchatid", "timestamp"): 1.0,  # Qwen on Alibaba's Bailian
    ("timestamp", "inputlength", "hashids"): 1e-3,  # Mooncake and AIPerf
}
# The Unix times of 2015 and 2100.
_EARLIEST, _LATEST = 1.42e9, 4.1e9
# Times within both limits are taken as seconds. As milliseconds, they would mean over 200 requests
# per second for under ten seconds.
_MOST_MEAN_GAP, _MOST_SPAN = 5.0, 10_000.0


def column_named(heading: str) -> str:
    """Returns the one of `COLUMNS` that a heading stands for, or else the heading in plain form."""
    plain = _plain(heading)
    return next((name for name, form in _SPELLINGS.items() if re.fullmatch(form, plain)), plain)


def seconds_per_unit(
    heading: str, headings: Collection[str], times: Sequence[float], is_json: bool
) -> float:
    """Returns the seconds in one unit of the times under `heading`, or raises if it is in doubt."""
    if unit := _named_unit(heading):
        return unit
    first, last = min(times), max(times)
    for unit in (1.0, 1e-3, 1e-6, 1e-9):
        if _EARLIEST <= first * unit <= last * unit <= _LATEST:
            return unit
    if first == last:
        return 1.0
    plain = set(map(_plain, headings))
    unit = next((unit for marks, unit in _FORMATS.items() if plain.issuperset(marks)), 0.0)
    suits_seconds = last - first <= min(_MOST_SPAN, _MOST_MEAN_GAP * (len(times) - 1))
    if is_json and plain >= {"timestamp", "inputlength"} and not unit:  # Mooncake's, less prefixes.
        unit = 0.0 if suits_seconds else 1e-3
    elif unit == 1e-3 and suits_seconds and any(time % 1 for time in times):
        unit = 0.0
    elif suits_seconds and not unit:
        unit = 1.0
    if not unit:
        raise ValueError(
            f"its times run from {first:.15g} to {last:.15g}, which could be seconds or "
            f"milliseconds; rename {heading[:40]!r} to timestamp_s, timestamp_ms, timestamp_us "
            "or timestamp_ns"
        )
    return unit


def _named_unit(heading: str) -> float | None:
    match = re.fullmatch(_TIME, _plain(heading))
    is_plural = match and match["unit"] == "s" and re.search(r"[a-z]s$|[A-Z]S$", heading.strip())
    if not (match and match["unit"]) or is_plural:
        return None
    return next(size for names, size in _UNITS.items() if match["unit"] in names.split("|"))


def _plain(heading: str) -> str:
    return re.sub(r"[\W_]", "", heading).lower()
