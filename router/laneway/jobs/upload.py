"""Takes a file in pieces of any size, and stores it in chunks."""

import os
import time

from msgspec.structs import replace

from laneway.core.errors import InvalidRequest
from laneway.jobs.job import File
from laneway.jobs.order import printable
from laneway.jobs.store import files
from laneway.jobs.store.quota import Quota
from laneway.state.database import TenantDatabase

MAX_FILE_BYTES = 1 << 30
CHUNK_BYTES = 1 << 20


class Upload:
    def __init__(self, database: TenantDatabase, quota: Quota, keep_s: float) -> None:
        now = time.time()
        self.file = File(
            id=f"file-{os.urandom(12).hex()}",
            tenant=quota.tenant,
            name="",
            purpose="batch",
            created_at=now,
            expires_at=now + keep_s,
        )
        self._database = database
        self._quota = quota
        self._unstored = bytearray()
        self.size_bytes = self._chunks = 0

    async def write(self, data: bytes) -> None:
        self.size_bytes += len(data)
        check_size(self.size_bytes)
        self._unstored += data
        while len(self._unstored) >= CHUNK_BYTES:
            await self._store()

    async def finish(self, name: str, keep_s: float | None = None) -> File:
        if not self.size_bytes:
            raise InvalidRequest("the file is empty", field="file")
        file = replace(
            self.file, name=printable(name, "file_name"), bytes=self.size_bytes, whole=True
        )
        if keep_s:
            file = replace(file, expires_at=min(file.expires_at, file.created_at + keep_s))
        if self._unstored:
            await self._store()
        await self._database.write(files.finish, file, time.time())
        return file

    async def _store(self) -> None:
        if not self._chunks:
            await self._database.write(files.begin, self.file, self._quota)
        chunk = bytes(self._unstored[:CHUNK_BYTES])
        del self._unstored[:CHUNK_BYTES]
        await self._database.write(
            files.append, self.file.id, self._chunks, chunk, self._quota, time.time()
        )
        self._chunks += 1


def check_size(size_bytes: int) -> None:
    if size_bytes > MAX_FILE_BYTES:
        raise InvalidRequest(f"a file may be at most {MAX_FILE_BYTES >> 30} GiB", field="file")
