"""Runs Python's full garbage collection only when garbage may have piled up, and frees memory.

Python would run one whenever a quarter of the open streams had been replaced, and each walks every
stream's objects while no token moves. Nearly all that a request makes is freed without one.
"""

import asyncio
import ctypes
import gc
import sys
import time

from laneway.serving.permits import Permits

# An open call explains one of the allocator's blocks for this much of the memory that it holds.
BYTES_A_BLOCK = 100
GROWTH = 3
# Once calls hold less than this share of what they lately did, a collection is cheap and useful.
EBB_SHARE, MIN_EBB_BYTES = 0.125, 16 << 20
# With Python's 700, the objects of a few open requests would set off a collection.
YOUNG_OBJECTS = 2000
# Work that would pause streams waits, if it can, for a second with less CPU time than this.
QUIET_CPU_S = 0.25

# glibc keeps freed memory for itself unless it is asked. Other C libraries have no such function.
_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", lambda _: 0)


async def collect_when_needed(permits: Permits) -> None:
    gc.freeze()  # What start-up built lives for good, so no collection need walk it.
    gc.set_threshold(YOUNG_OBJECTS, 1, 2**31 - 1)

    def unexplained_blocks() -> int:
        return sys.getallocatedblocks() - permits.memory.used // BYTES_A_BLOCK

    settled = least = unexplained_blocks()
    peak_bytes = 0
    while True:
        cpu_s = time.process_time()
        await asyncio.sleep(1)
        is_quiet = time.process_time() - cpu_s < QUIET_CPU_S
        peak_bytes = max(peak_bytes, permits.memory.used)
        has_ebbed = peak_bytes > MIN_EBB_BYTES and permits.memory.used < EBB_SHARE * peak_bytes
        if (has_ebbed and is_quiet) or unexplained_blocks() > GROWTH * settled:
            gc.collect()
            settled, peak_bytes = max(least, unexplained_blocks()), 0
        if is_quiet:
            await asyncio.to_thread(_malloc_trim, 0)
