"""Keeps a subscriber running for each rank of an engine that publishes KV events."""

import asyncio
import re
from collections.abc import Callable, Sequence
from functools import partial

from laneway.adapter import CacheEvent

Listener = Callable[[int, Sequence[CacheEvent]], None]


class Subscriptions:
    def __init__(self, backend: str, host: str, is_local: bool) -> None:
        """Events are read from `host` alone, and from nowhere if that is empty."""
        self.listener: Listener | None = None
        #: By rank: the addresses of its events and of their replay, and the task that reads them.
        self.running: dict[int, tuple[tuple[str, str], asyncio.Task[None]]] = {}
        self._backend, self._host, self._is_local = backend, host, is_local

    def follow(self, advertised: Sequence[tuple[str, str]]) -> None:
        """Follows each rank's events and replay, at the ports that its engine names."""
        sources = [(self._address(events), self._address(replay)) for events, replay in advertised]
        wanted = {rank: source for rank, source in enumerate(sources) if source[0]}
        for rank, (source, task) in list(self.running.items()):
            if wanted.get(rank) != source:
                del self.running[rank]
                task.cancel()
        for rank in wanted.keys() - self.running.keys() if self.listener else ():
            # ZeroMQ takes time and memory to load, which most fleets have no use for.
            from laneway_backends.wire.subscriber import Subscriber

            assert self.listener
            subscriber = Subscriber(self._backend, *wanted[rank], partial(self.listener, rank))
            self.running[rank] = wanted[rank], asyncio.create_task(subscriber.run())

    async def close(self) -> None:
        tasks = [task for _, task in self.running.values()]
        self.follow(())
        await asyncio.gather(*tasks, return_exceptions=True)

    def _address(self, advertised: str) -> str:
        """An engine must not be able to aim the gateway at another host."""
        if advertised.startswith("ipc://") and self._is_local:
            return advertised
        port = re.fullmatch(r"tcp://.*:([1-9][0-9]{0,4})", advertised)
        if not (port and self._host and int(port[1]) < 2**16):
            return ""
        host = f"[{self._host}]" if ":" in self._host else self._host
        return f"tcp://{host}:{port[1]}"
