"""One worker: a whole gateway but for the admin port. Its argument is its channel's descriptor."""

import asyncio
import contextlib
import signal
import socket
import sys
from collections.abc import Callable
from functools import partial

import uvloop

from laneway.config.schema import Config
from laneway.core.errors import SetupError
from laneway.gateway import Gateway
from laneway.gateway.garbage import collect_when_needed
from laneway.gateway.process import prepare_process, serve_until_stopped
from laneway.gateway.siblings import Handover, Siblings
from laneway.gateway.workers.channel import Channel
from laneway.gateway.workers.update import Update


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
    _, _, (config, log_level, count, listen, began_at, log_secret, family) = await channel.receive()
    prepare_process(log_level)
    may_reload = asyncio.Event()

    async def reload(new: Config) -> None:
        await may_reload.wait()
        await gateway.reload(new)

    def report_waiting(cause: str) -> None:
        may_reload.set()
        channel.tell("waiting", cause)

    async def ask_for_handover() -> Handover | None:
        with contextlib.suppress(ConnectionError):  # The supervisor has died, so this will stop.
            handover: Handover | None = await channel.ask("handover")
            return handover
        return None

    async def after_start() -> None:
        may_reload.set()
        channel.tell("listening")
        await collect_when_needed(gateway.permits)

    try:
        siblings = Siblings(
            count,
            listen,
            began_at,
            log_secret,
            partial(channel.tell, "log"),
            family,
            partial(channel.tell, "replica_update"),
            ask_for_handover,
            report_waiting,
        )
        gateway = Gateway(config, siblings=siblings)
        handlers: dict[str, Callable[..., object]] = {
            "replica_update": gateway.hear_sibling,
            "hand_over": gateway.hand_over,
            "update": partial(_update, gateway),
            "why_unready": gateway.why_unready,
            "find_requests": gateway.find_requests,
            "search_requests": gateway.search_requests,
            "spending": gateway.spending,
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
