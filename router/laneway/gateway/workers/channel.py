"""Calls between the supervisor and one worker, over a socket pair that only they hold."""

import asyncio
import contextlib
import itertools
import logging
import pickle
import socket
from collections.abc import Callable, Mapping
from typing import Any, Self

from laneway.core.errors import SetupError

# What may wait for a process that is not reading. Past it, what needs no answer is dropped.
MAX_UNSENT_BYTES = 16 << 20
# A larger message, such as a large configuration, is decoded off the event loop.
MAX_INLINE_BYTES = 64 << 10

log = logging.getLogger(__name__)


class Channel:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer
        self._numbers = itertools.count(1)
        self._awaited: dict[int, asyncio.Future[Any]] = {}
        self._answering: set[asyncio.Task[None]] = set()

    @classmethod
    async def open(cls, end: socket.socket) -> Self:
        return cls(*await asyncio.open_unix_connection(sock=end))

    def tell(self, name: str, *arguments: object) -> None:
        """Has the other side call a plain function."""
        if (
            not self._writer.is_closing()
            and self._writer.transport.get_write_buffer_size() < MAX_UNSENT_BYTES
        ):
            self._send(0, name, arguments)

    async def ask(self, name: str, *arguments: object) -> Any:
        """Has the other side await a function. Raises its `SetupError`, or `ConnectionError`."""
        if self._writer.is_closing():
            raise ConnectionError
        number = next(self._numbers)
        answer = self._awaited[number] = asyncio.get_running_loop().create_future()
        try:
            self._send(number, name, arguments)
            return await answer
        finally:
            del self._awaited[number]

    async def receive(self) -> Any:
        size = int.from_bytes(await self._reader.readexactly(4))
        data = await self._reader.readexactly(size)
        if size > MAX_INLINE_BYTES:
            return await asyncio.to_thread(pickle.loads, data)
        return pickle.loads(data)

    async def serve(self, handlers: Mapping[str, Callable[..., Any]]) -> None:
        """Handles the other side's calls and answers, until it has gone."""
        try:
            with contextlib.suppress(asyncio.IncompleteReadError, OSError):
                while True:
                    self._handle(handlers, *await self.receive())
        finally:
            self._writer.close()
            for answer in self._awaited.values():
                if not answer.done():
                    answer.set_exception(ConnectionError())

    async def flush(self) -> None:
        with contextlib.suppress(OSError):
            self._writer.close()
            await self._writer.wait_closed()

    def _handle(
        self, handlers: Mapping[str, Callable[..., Any]], number: int, name: str, value: Any
    ) -> None:
        if not number:
            handlers[name](*value)
        elif name:
            self._answering.add(
                task := asyncio.create_task(self._answer(number, handlers[name], value))
            )
            task.add_done_callback(self._answering.discard)
        elif (answer := self._awaited.get(number)) and not answer.done():
            (answer.set_exception if isinstance(value, SetupError) else answer.set_result)(value)

    async def _answer(self, number: int, handler: Callable[..., Any], arguments: Any) -> None:
        try:
            result = await handler(*arguments)
        except SetupError as error:
            result = error
        except Exception:
            log.exception("a worker's task crashed")
            result = SetupError("a worker's task crashed; the log has the cause")
        if not self._writer.is_closing():
            self._send(number, "", result)

    def _send(self, *message: object) -> None:
        data = pickle.dumps(message)
        self._writer.write(len(data).to_bytes(4) + data)
