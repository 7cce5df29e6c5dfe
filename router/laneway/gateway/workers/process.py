"""One worker's process, as the supervisor sees it."""

import asyncio
import contextlib
import logging
import socket
import sys
from collections.abc import Callable, Mapping
from typing import Any, Self

from laneway.core.errors import SetupError
from laneway.gateway.workers.channel import Channel
from laneway.gateway.workers.update import Update

log = logging.getLogger(__name__)


class WorkerProcess:
    def __init__(self, process: asyncio.subprocess.Process, channel: Channel) -> None:
        self.channel, self.pid = channel, process.pid
        self.is_listening = False
        #: Why it could not start, if it has said.
        self.error: SetupError | None = None
        #: Why it does not listen yet, if it is waiting for the state or the store.
        self.waiting_cause = ""
        self.last_replica_update: bytes | None = None
        self.last_update: Update | None = None
        self.collecting: asyncio.Task[None] | None = None
        #: By backend, the energy that had been counted before it began to count.
        self.missed_joules: dict[str, float] = {}
        self._process = process

    @classmethod
    async def start(cls) -> Self:
        """Starts it in a session of its own, so that Ctrl-C reaches only the supervisor."""
        ours, theirs = socket.socketpair()
        with theirs:
            process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", "-m", "laneway.gateway.workers", str(theirs.fileno())),
                stdin=asyncio.subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        return cls(process, await Channel.open(ours))

    async def run(self, handlers: Mapping[str, Callable[..., Any]]) -> int:
        """Handles its calls until it has ended, and returns its status."""
        try:
            await self.channel.serve({**handlers, "failed": self._failed})
            self.is_listening = False
            return await self._process.wait()
        finally:
            self.kill()

    async def ask_or_kill(self, timeout_s: float, name: str, *arguments: object) -> Any:
        """Asks as its channel does. If no answer comes in time, it hangs, and is killed."""
        try:
            async with asyncio.timeout(timeout_s):
                return await self.channel.ask(name, *arguments)
        except TimeoutError:
            log.error("a worker hangs", extra={"pid": self.pid})
            self.kill()
            raise ConnectionError from None

    def kill(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            self._process.kill()

    def _failed(self, error: SetupError) -> None:
        self.error = error
