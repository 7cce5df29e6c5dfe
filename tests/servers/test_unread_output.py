"""What an HTTP caller leaves unread is counted as the memory that it really takes."""

import asyncio
import socket
import tracemalloc

import pytest

from laneway.servers.http.exchange import Exchange
from laneway.servers.port import Peer
from laneway.serving.back_pressure import PAUSE_BYTES
from tests.support.rig import until


@pytest.fixture
async def link():
    """Yields a streamed reply, and the socket of a caller that is not reading it."""
    ours, theirs = socket.socketpair()
    theirs.setblocking(False)
    transport, _ = await asyncio.get_running_loop().connect_accepted_socket(asyncio.Protocol, ours)
    (exchange := Exchange(transport, Peer(True, 0))).begin({})
    with theirs:
        yield exchange, theirs
        transport.abort()


async def fall_behind(exchange, event_bytes):
    while (counted_bytes := exchange.write(bytes(event_bytes))) < PAUSE_BYTES:
        await asyncio.sleep(0)
    return counted_bytes


@pytest.mark.parametrize("event_bytes", [30, 200, 4000])
async def test_small_events_are_counted_with_what_the_event_loop_keeps(link, event_bytes):
    tracemalloc.start()
    try:
        counted_bytes = await fall_behind(link[0], event_bytes)
        real_bytes, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert real_bytes < 1.5 * counted_bytes


async def test_the_tenant_holds_the_count_while_the_gateway_waits_for_the_caller(rig, link):
    exchange, theirs = link
    with rig.gateway.permits.hold_for("a") as exchange.permit:
        counted_bytes = await fall_behind(exchange, 200)
        waiting = asyncio.create_task(exchange.drained())
        await until(lambda: exchange.permit.held_bytes)
        assert exchange.permit.held_bytes == counted_bytes
        while exchange._transport.get_write_buffer_size():
            await asyncio.get_running_loop().sock_recv(theirs, PAUSE_BYTES)
        await waiting
    assert exchange.write(b"a") == 0


async def test_the_count_does_not_grow_for_a_reader_that_keeps_pace(link):
    exchange, theirs = link
    await fall_behind(exchange, 200)
    for _ in range(5000):
        await asyncio.get_running_loop().sock_recv(theirs, len(b"c8\r\n\r\n") + 200)
        counted_bytes = exchange.write(bytes(200))
        await asyncio.sleep(0)
    assert counted_bytes < 2 * PAUSE_BYTES
