"""Stands in for a Kubernetes Service: each new connection goes to the next ready replica."""

import asyncio
import contextlib
from functools import partial

import aiohttp

PROBE_EVERY_S = 0.25


class Balancer:
    def __init__(self, replicas):
        self.replicas, self.listen = replicas, {"admin": ""}
        self.ready, self.connections = list(replicas), 0

    async def __aenter__(self):
        self._servers = []
        for protocol in ("grpc", "http"):
            server = await asyncio.start_server(partial(self._relay, protocol), "127.0.0.1", 0)
            self.listen[protocol] = f"127.0.0.1:{server.sockets[0].getsockname()[1]}"
            self._servers.append(server)
        self._probing = asyncio.create_task(self._probe())
        return self

    async def __aexit__(self, *_):
        self._probing.cancel()
        for server in self._servers:
            server.close()

    async def _probe(self):
        async with aiohttp.ClientSession() as session:
            while True:
                ready = []
                for listen in list(self.replicas):
                    with contextlib.suppress(aiohttp.ClientError):
                        async with session.get(f"http://{listen['admin']}/readyz") as reply:
                            ready += [listen] * reply.ok
                self.ready = ready
                await asyncio.sleep(PROBE_EVERY_S)

    async def _relay(self, protocol, reader, writer):
        self.connections += 1
        host, port = self.ready[self.connections % len(self.ready)][protocol].split(":")
        with contextlib.suppress(OSError, asyncio.CancelledError), contextlib.closing(writer):
            their_reader, their_writer = await asyncio.open_connection(host, int(port))
            await asyncio.gather(_copy(reader, their_writer), _copy(their_reader, writer))


async def _copy(reader, writer):
    with contextlib.suppress(OSError, RuntimeError), contextlib.closing(writer):
        while data := await reader.read(1 << 16):
            writer.write(data)
