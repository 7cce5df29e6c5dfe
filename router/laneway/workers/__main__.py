"""One worker: a whole gateway but for the admin port. Its argument is its channel's descriptor."""

import asyncio
import contextlib
import signal
import socket
import sys
from collections.abc import AsyncIterator, Callable
from functools import partial

import uvloop

from laneway.config.schema import Config
from laneway.core.errors import SetupError
from laneway.gateway import Gateway
from laneway.gateway.garbage import collect_when_needed
from laneway.gateway.process import prepare_process, serve_until_stopped
from laneway.gateway.siblings import Siblings
from laneway.replicas.bulletin import Bulletin, encode
from laneway.replicas.link import Transport
from laneway.workers.channel import Channel
from laneway.workers.update import Update


class _ThroughSupervisor(Transport):
    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._heard: asyncio.Queue[bytes] | None = None

    def hear(self, data: bytes) -> None:
        if self._heard:
            self._heard.put_nowait(data)

    @contextlib.asynccontextmanager
    async def subscribed(self) -> AsyncIterator[AsyncIterator[bytes]]:
        async def messages(heard: asyncio.Queue[bytes]) -> AsyncIterator[bytes]:
            while True:
                yield await heard.get()

        self._heard = asyncio.Queue()
        try:
            yield messages(self._heard)
        finally:
            self._heard = None

    async def publish(self, bulletin: Bulletin) -> None:
        self._channel.tell("bulletin", data := encode(bulletin))
        self.hear(data)


async def _update(gateway: Gateway) -> Update:
    snapshot, metrics = await gateway.snapshot(), await gateway.metrics.take()
    return Update(metrics, gateway.history.take(), snapshot, gateway.recent_requests())


class _Stops(asyncio.Queue[None]):
    """A signal only starts the drain, since systemd sends one to the supervisor too."""

    _is_draining = False

    def stop(self, at_once: bool = False) -> None:
        for _ in range((not self._is_draining) + at_once):
            self.put_nowait(None)
        self._is_draining = True


async def _work(descriptor: int) -> None:
    stops, channel = _Stops(), await Channel.open(socket.socket(fileno=descriptor))
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stops.stop)
    _, _, (config, log_level, count, listen, began_at, log_secret) = await channel.receive()
    prepare_process(log_level)
    transport, has_started = _ThroughSupervisor(channel), asyncio.Event()
    write_line = partial(channel.tell, "log")

    async def reload(new: Config) -> None:
        await has_started.wait()
        await gateway.reload(new)

    async def after_start() -> None:
        has_started.set()
        channel.tell("listening")
        await collect_when_needed(gateway.gate)

    try:
        siblings = Siblings(count, listen, began_at, log_secret, write_line, transport)
        gateway = Gateway(config, siblings=siblings)
        handlers: dict[str, Callable[..., object]] = {
            "bulletin": transport.hear,
            "update": partial(_update, gateway),
            "why_unready": gateway.why_unready,
            "reload": reload,
            "reload_keys": gateway.reload_keys,
            "stop": stops.stop,
        }
        listening = asyncio.create_task(channel.serve(handlers))
        listening.add_done_callback(lambda _: stops.stop())  # The supervisor has died.
        await serve_until_stopped(gateway, stops, {"garbage collection": after_start})
        channel.tell("last_update", await _update(gateway))
    except SetupError as error:
        channel.tell("failed", error)
    await channel.flush()


if __name__ == "__main__":
    uvloop.run(_work(int(sys.argv[1])))
