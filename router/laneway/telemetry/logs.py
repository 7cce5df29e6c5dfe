"""Structured logs on standard error: JSON lines, or `key=value` text on a terminal.

A record's `extra` becomes its fields. No caller's or backend's text may be put in one.
"""

import logging
import sys
import traceback
from datetime import UTC, datetime
from typing import Any

import msgspec

#: The logger of the admin's changes, which no level silences.
AUDIT = "laneway.audit"

_STANDARD_ATTRIBUTES = frozenset(vars(logging.makeLogRecord({}))) | {"message", "asctime"}


def describe_crash(error: BaseException) -> dict[str, Any]:
    """Where an unexpected exception came from, without its message, which could quote a prompt."""
    frames = traceback.extract_tb(error.__traceback__)
    return {
        "exception": type(error).__name__,
        "stack": [f"{frame.filename}:{frame.lineno} {frame.name}" for frame in frames],
    }


class Formatter(logging.Formatter):
    def __init__(self, as_json: bool) -> None:
        super().__init__()
        self._as_json = as_json
        self._encode = msgspec.json.Encoder(enc_hook=str).encode

    def format(self, record: logging.LogRecord) -> str:
        fields = {k: v for k, v in vars(record).items() if k not in _STANDARD_ATTRIBUTES}
        if record.exc_info and record.exc_info[1]:
            fields |= describe_crash(record.exc_info[1])
        moment, level = datetime.fromtimestamp(record.created, UTC), record.levelname.lower()
        if self._as_json:
            head = {"time": moment, "level": level, "message": record.getMessage()}
            return self._encode(head | fields).decode()
        pairs = (f"{key}={self._encode(value).decode()}" for key, value in fields.items())
        return " ".join([f"{moment:%H:%M:%S} {level:<7} {record.getMessage()}", *pairs])


def configure_logging(level: str) -> None:
    # Each line would otherwise walk the stack and ask for the thread and the process.
    logging._srcfile = None
    logging.logThreads = logging.logProcesses = logging.logMultiprocessing = False
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(Formatter(as_json=not sys.stderr.isatty()))
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    for package in ("laneway", "laneway_backends"):
        logging.getLogger(package).setLevel(level.upper())
    logging.getLogger(AUDIT).setLevel(logging.INFO)
