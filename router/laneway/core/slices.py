"""Does long work on the event loop in slices, so that it holds up no stream."""

import asyncio
from collections.abc import Iterable
from itertools import islice
from time import monotonic
from typing import TypeVar

T = TypeVar("T")

SLICE_S = 0.002
ITEMS_A_STEP = 16


async def gather_in_slices(items: Iterable[T]) -> list[T]:
    """Makes a list of what a generator yields, and lets other tasks run every few milliseconds."""
    gathered: list[T] = []
    rest, pause_at = iter(items), monotonic() + SLICE_S
    while step := list(islice(rest, ITEMS_A_STEP)):
        gathered += step
        if monotonic() > pause_at:
            await asyncio.sleep(0)
            pause_at = monotonic() + SLICE_S
    return gathered
