"""Runs Python's full garbage collection only when garbage may have piled up, and frees memory.

Python would run one whenever a quarter of the open streams had been replaced, and each walks every
stream's objects while no token moves. Nearly all that a request makes is freed without one.
"""

import asyncio
import ctypes
import gc
import sys

from laneway.serving.permits import Permits

# An open call explains one of the allocator's blocks for this much of the memory that it holds.
BYTES_A_BLOCK = 100
GROWTH = 1.5
# Once calls hold less than this share of what they lately did, a collection is cheap and useful.
EBB_SHARE, MIN_EBB_BYTES = 0.125, 16 << 20

# glibc keeps freed memory for itself unless it is asked. Other C libraries have no such function.
_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", lambda _: 0)


async def collect_when_needed(permits: Permits) -> None:
    gc.freeze()  # What start-up built lives for good, so no collection need walk it.
    young, middle, _ = gc.get_threshold()
    gc.set_threshold(young, middle, 2**31 - 1)

    def unexplained_blocks() -> int:
        return sys.getallocatedblocks() - permits.memory.used // BYTES_A_BLOCK

    settled = least = unexplained_blocks()
    peak_bytes = 0
    while True:
        await asyncio.sleep(1)
        peak_bytes = max(peak_bytes, permits.memory.used)
        has_ebbed = peak_bytes > MIN_EBB_BYTES and permits.memory.used < EBB_SHARE * peak_bytes
        if has_ebbed or unexplained_blocks() > GROWTH * settled:
            gc.collect()
            settled, peak_bytes = max(least, unexplained_blocks()), 0
        await asyncio.to_thread(_malloc_trim, 0)
