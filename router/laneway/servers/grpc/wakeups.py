"""Keeps grpcio's poller from stalling when many of its events come at once.

For each event the poller writes a byte to a socket pair. The loop then handles every waiting event,
but reads only one byte. The pair is full at under 300, and the poller then sleeps until most have
been read: nothing is sent or taken in for 200 passes of the loop.
"""

import asyncio
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

_MOST_BYTES = 4096


@contextmanager
def merged_wakeups() -> Iterator[None]:
    """Make the server inside this, and await nothing: grpcio gives its socket to `add_reader`, and
    shows it nowhere else. If a later grpcio does otherwise, this does nothing."""
    loop: Any = asyncio.get_running_loop()
    add_reader = loop.add_reader

    def add_merging_reader(source: Any, handle: Callable[..., object], *arguments: object) -> None:
        if isinstance(source, socket.socket):
            add_reader(source, _wake_once, source, handle, arguments)
        else:
            add_reader(source, handle, *arguments)

    loop.add_reader = add_merging_reader
    try:
        yield
    finally:
        del loop.add_reader


def _wake_once(
    source: socket.socket, handle: Callable[..., object], arguments: tuple[object, ...]
) -> None:
    """An event is queued before its byte is written, so none is missed. grpcio reads the last."""
    try:
        if (waiting := len(source.recv(_MOST_BYTES, socket.MSG_PEEK))) > 1:
            source.recv(waiting - 1)
    except BlockingIOError:
        pass  # Another thread's loop, which shares the poller, was first.
    handle(*arguments)
