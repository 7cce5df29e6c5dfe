"""A semaphore that tenants share."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager


class Turns:
    """Limits concurrency in all and per tenant, so that waiting tenants take turns."""

    def __init__(self, in_all: int, for_each: int) -> None:
        self._all = asyncio.Semaphore(in_all)
        self._own: dict[str, asyncio.Semaphore] = defaultdict(lambda: asyncio.Semaphore(for_each))

    @asynccontextmanager
    async def take(self, tenant: str) -> AsyncIterator[None]:
        async with self._own[tenant], self._all:
            yield
