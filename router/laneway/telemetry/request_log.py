"""An opt-in file of finished requests' times and sizes, and no text, for `laneway simulate`."""

import hashlib
import logging
import queue
import time
from collections.abc import Callable
from logging.handlers import QueueListener, RotatingFileHandler
from pathlib import Path
from typing import Self

import msgspec

from laneway.core.errors import SetupError
from laneway.telemetry.observers import Observer
from laneway.telemetry.record import RequestRecord

FORMAT_VERSION = 1
MAX_FILE_BYTES = 256 << 20
MAX_UNWRITTEN = 10_000


class RequestLogFile:
    """A thread does the writing. If the disk falls too far behind, lines are dropped."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._lines: queue.Queue[logging.LogRecord] = queue.Queue()

    def __enter__(self) -> Self:
        try:
            self._file = RotatingFileHandler(
                self._path.expanduser(), "a", MAX_FILE_BYTES, 1, "utf-8"
            )
        except OSError as error:
            raise SetupError(f"request_log: cannot open {self._path}: {error.strerror}") from None
        self._writer = QueueListener(self._lines, self._file)
        self._writer.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._writer.stop()
        self._file.close()

    def write(self, line: str) -> None:
        if self._lines.qsize() < MAX_UNWRITTEN:
            self._lines.put(logging.makeLogRecord({"msg": line}))


class RequestLog(Observer):
    def __init__(self, write: Callable[[str], None], secret: bytes) -> None:
        self._write, self._secret = write, secret

    def request_ended(self, record: RequestRecord) -> None:
        queued = record.queued
        if not queued or queued.audio or record.outcome not in ("on_target", "late"):
            return
        prompt_tokens = record.used.prompt_tokens
        line = {
            "laneway_log": FORMAT_VERSION,
            "at": round(time.time() - time.monotonic() + queued.arrived_at, 3),
            "class": queued.class_name,
            "tenant": queued.tenant,
            "model": queued.model,
            "streaming": queued.streaming,
            "prompt_tokens": prompt_tokens,
            "completion_tokens": record.used.completion_tokens,
            "max_tokens": queued.max_tokens,
            "prefixes": [
                (end * prompt_tokens // queued.prompt_bytes, self._blind(key))
                for end, key in queued.prefixes
            ],
        }
        if record.requested_model:
            line["requested_model"] = record.requested_model
        if record.lease and record.lease.session:
            line["session"], line["named"] = self._blind(record.lease.session), bool(queued.session)
            line["duration_s"] = round(record.ended_at - queued.arrived_at, 3)
        self._write(msgspec.json.encode(line).decode())

    def _blind(self, key: int) -> int:
        """Hashes a key under a secret that is never stored, so that no guess can be checked."""
        digest = hashlib.blake2s(str(key).encode(), digest_size=6, key=self._secret).digest()
        return int.from_bytes(digest)
