"""Takes in many calls in each pass of the event loop.

grpcio's own loop takes in one call in every few passes. Under load the rest then wait inside it,
where they can be neither timed nor refused, until their deadlines have nearly passed. This module
rests on grpcio's internals, so pyproject.toml bounds its version.
"""

import asyncio
from collections.abc import Callable, Coroutine, Mapping
from typing import Any

import grpc
from grpc._cython import cygrpc  # type: ignore[attr-defined]

from laneway.servers.grpc.receiving import Context

# The calls of one method that can be taken in together.
AT_ONCE = 32

_Answer = Coroutine[None, None, None]


class Intake:
    def __init__(
        self,
        server: grpc.aio.Server,
        service: str,
        handlers: Mapping[str, Any],
        refusal: Callable[[Context], _Answer | None],
    ) -> None:
        """Registers these methods of a service. Each handler must be a stream both ways.

        A call that `refusal` answers skips grpcio's tasks for a handler, and so costs less.
        """
        server.add_registered_method_handlers(service, dict(handlers))
        self._server: Any = server._server  # type: ignore[attr-defined]
        self._handlers = {f"/{service}/{name}": each for name, each in handlers.items()}
        self._refusal = refusal
        self._tasks: set[asyncio.Task[None]] = set()
        self._is_open = True

    def start(self) -> None:
        """Call it once the server has started."""
        for path in [*self._handlers] * AT_ONCE:
            self._keep(asyncio.create_task(self._take_calls(path)))

    def stop(self) -> None:
        """Call it before the server stops, since asking a stopped server for a call crashes."""
        self._is_open = False

    async def _take_calls(self, path: str) -> None:
        loop, handler, method = asyncio.get_running_loop(), self._handlers[path], path.encode()
        while self._is_open:
            try:
                call = await self._server._request_registered_call(method)
            except cygrpc._RequestCallError:
                continue
            if refusal := self._refusal(cygrpc._ServicerContext(call, None, None, loop)):
                self._keep(loop.create_task(_until_aborted(refusal)))
            else:
                answer = cygrpc._handle_stream_stream_rpc(handler, call, loop)
                self._keep(loop.create_task(cygrpc._schedule_rpc_coro(answer, call, loop, path)))
            del call  # A refused call is open for as long as anything refers to it.

    def _keep(self, task: asyncio.Task[None]) -> None:
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)


async def _until_aborted(refusal: _Answer) -> None:
    try:
        await refusal
    except grpc.aio.BaseError as error:
        error.__traceback__ = None  # The call keeps its error, so this would be a circle.
