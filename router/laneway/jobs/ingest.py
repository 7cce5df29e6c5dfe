"""Reads a job's file into lines. A large file is read by a separate process.

A thread would hold the GIL, which the event loop needs after every system call.
"""

import asyncio
import io
import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import msgspec
from sqlalchemy import Connection

from laneway.core.errors import Unavailable, quote
from laneway.jobs.job import BadFile, Job, Line, State
from laneway.jobs.readers.file import read_file
from laneway.jobs.store import files, jobs, lines
from laneway.state.database import Database

SMALL_FILE_BYTES = 32 << 10
LINES_PER_WRITE = 2000
BYTES_PER_WRITE = 4 << 20

_STORAGE_FAILED = 75


class _Superseded(Exception):
    """The job was cancelled, or another worker has taken it over."""


class _StoredFile(io.RawIOBase):
    def __init__(self, database: Database, file_id: str) -> None:
        self._database = database
        self._file_id = file_id
        self._chunks_read = 0
        self._chunk = io.BytesIO()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if count := self._chunk.readinto(buffer):
            return count
        with self._database.transaction(writes=False) as db:
            self._chunk = io.BytesIO(files.chunk(db, self._file_id, self._chunks_read))
        self._chunks_read += 1
        return self._chunk.readinto(buffer)


async def ingest(database: Database, job: Job, worker: int) -> None:
    """Stores a job's lines, then starts or fails the job. On `Unavailable`, call it again."""
    if job.file_bytes <= SMALL_FILE_BYTES:
        await asyncio.to_thread(_Ingestion(database, job, worker).run)
        return
    # A new session keeps Ctrl-C from the child. The URL goes by stdin, as it may hold a password.
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-P", "-m", __name__),
        stdin=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.PIPE,
        start_new_session=True,
    )
    try:
        _, stderr = await process.communicate(msgspec.json.encode((database.state, job, worker)))
    finally:
        if process.returncode is None:
            process.kill()
            await process.wait()
    if process.returncode == _STORAGE_FAILED:
        raise Unavailable(stderr.decode(errors="replace").strip())
    if process.returncode:
        raise Unavailable(f"the reader of its file ended with status {process.returncode}")


class _Ingestion:
    """Parses and stores a job's lines, resuming after those that an earlier try stored."""

    def __init__(self, database: Database, job: Job, worker: int) -> None:
        self._database = database
        self._job = job
        self._worker = worker

    def run(self) -> None:
        try:
            try:
                total = self._store_lines()
                if total > LINES_PER_WRITE:
                    with self._database.transaction(writes=True) as db:
                        lines.refresh_statistics(db)
                self._refuse_duplicates()
            except BadFile as error:
                with self._owning() as (db, job):
                    job = jobs.change(db, job, problem=str(error), problem_line=error.line)
                    jobs.end(db, job, State.FAILED, time.time())
            else:
                with self._owning() as (db, job):
                    jobs.change(db, job, state=State.RUNNING, total=total, started_at=time.time())
        except _Superseded:
            pass

    def _store_lines(self) -> int:
        job = self._job
        with self._owning() as (db, _):
            stored = lines.last_number(db, job.key)
        unstored: list[Line] = []
        first, any_good, total, size = None, False, 0, 0
        file = _StoredFile(self._database, job.file_id)
        for total, line in enumerate(read_file(file, job.file_name, job.spec), start=1):
            first, any_good = first or line, any_good or not line.problem
            if total > stored:
                unstored.append(line)
                size += len(line.body)
            if len(unstored) == LINES_PER_WRITE or size > BYTES_PER_WRITE:
                with self._owning() as (db, _):
                    lines.add(db, job.key, unstored)
                unstored, size = [], 0
        if not first:
            raise BadFile(f"the file has no {'requests' if job.is_batch else 'examples'}")
        if not any_good:
            others = "; and no other line can be run either" if total > 1 else ""
            raise BadFile(first.problem + others, first.line)
        with self._owning() as (db, _):
            lines.add(db, job.key, unstored)
        return total

    def _refuse_duplicates(self) -> None:
        with self._database.transaction(writes=False) as db:
            duplicate = lines.first_duplicate(db, self._job.key)
        if duplicate:
            custom_id, first, again = duplicate
            raise BadFile(f"the id {quote(custom_id)} is already used on line {first}", again)

    @contextmanager
    def _owning(self) -> Iterator[tuple[Connection, Job]]:
        with self._database.transaction(writes=True) as db:
            job = jobs.by_key(db, self._job.key, lock=True)
            if not job or (job.state, job.owner) != (State.VALIDATING, self._worker):
                raise _Superseded
            yield db, job


def _main() -> None:
    os.nice(10)
    state, job, worker = msgspec.json.decode(sys.stdin.buffer.read(), type=tuple[str, Job, int])
    try:
        _Ingestion(Database(state, is_migrated=True), job, worker).run()
    except Unavailable as error:
        print(error.cause, file=sys.stderr)
        sys.exit(_STORAGE_FAILED)


if __name__ == "__main__":
    _main()
