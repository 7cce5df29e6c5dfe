"""The bytes with which grpcio's poller wakes the loop."""

import asyncio
import socket

from laneway.servers.grpc import wakeups
from tests.support.rig import until


async def test_many_bytes_wake_the_handler_once():
    loop, (ours, theirs), read = asyncio.get_running_loop(), socket.socketpair(), []
    with ours, theirs:
        ours.setblocking(False)
        with wakeups.merged_wakeups():
            loop.add_reader(ours, lambda size: read.append(ours.recv(size)), 1)
        theirs.sendall(b"a" * 200 + b"z")
        await until(lambda: read)
        loop.remove_reader(ours)
    assert read == [b"z"]


async def test_the_installed_grpcio_wakes_the_server_this_way(serve, backend, monkeypatch):
    wake_once, woken = wakeups._wake_once, []
    monkeypatch.setattr(wakeups, "_wake_once", lambda *given: woken.append(wake_once(*given)))
    rig = await serve({"name": "only", "url": backend.url})
    assert (await rig.ask("grpc")).text == "one two three"
    assert woken
