"""A pool of daemon threads. The standard pool would block exit while a database hangs."""

import asyncio
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")

CLOSE_WITHIN_S = 5.0


class Threads:
    def __init__(self, count: int, name: str) -> None:
        self._count, self._name = count, name
        self._calls: queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None] = (
            queue.SimpleQueue()
        )
        self._threads: list[threading.Thread] = []

    async def run(self, call: Callable[[], T]) -> T:
        """Runs a call on a thread. A call that is cancelled before it starts never runs."""
        if len(self._threads) < self._count:
            self._threads.append(threading.Thread(target=self._work, name=self._name, daemon=True))
            self._threads[-1].start()
        future: Future[T] = Future()
        self._calls.put((future, call))
        return await asyncio.wrap_future(future)

    async def close(self) -> bool:
        """Returns whether every call has ended in time."""
        for _ in self._threads:
            self._calls.put(None)
        for _ in range(round(CLOSE_WITHIN_S / 0.01)):
            if not any(thread.is_alive() for thread in self._threads):
                self._threads.clear()
                return True
            await asyncio.sleep(0.01)
        return False

    def _work(self) -> None:
        for future, call in iter(self._calls.get, None):
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(call())
                except BaseException as error:
                    future.set_exception(error)
            del future, call
