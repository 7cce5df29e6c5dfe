"""Starts grpcio's awaited writes from a plain callback.

A task would be woken twice for each message: to start its write, and to hear that it is over. Here
a write's coroutine is started at once, and is finished only when something is waiting for it.
"""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any

import grpc
from google.protobuf.message import Message

Write = Callable[[Any], Coroutine[asyncio.Future[Any], None, None]]


class Writes:
    """One stream's writes, of which grpcio allows one at a time."""

    def __init__(self, write: Write) -> None:
        self._write = write
        self._running: Coroutine[asyncio.Future[Any], None, None] | None = None
        #: What the running write awaits.
        self.awaited: asyncio.Future[Any] | None = None

    def start(self, message: Message) -> None:
        self._running = self._write(message)
        self._step()

    def is_busy(self) -> bool:
        while self.awaited and self.awaited.done():
            self._step()
        return self.awaited is not None

    def cancel(self) -> None:
        if self.is_busy() and self.awaited and self._running:
            self.awaited.cancel()
            self._running.close()
        self._running = self.awaited = None

    def _step(self) -> None:
        assert self._running
        self.awaited = None
        try:
            self.awaited = self._running.send(None)
        except (StopIteration, grpc.aio.BaseError, asyncio.InvalidStateError):
            self._running = None  # After an error the caller has left, and the method is cancelled.
