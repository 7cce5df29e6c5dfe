"""Runs a child process for the length of a block, under a reaper that leaves no orphan."""

import asyncio
import os
import sys
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from pathlib import Path

STOP_GRACE_S = 15

_REAPER = str(Path(__file__).with_name("reaper.py"))


@asynccontextmanager
async def child_process(
    command: Sequence[str], env: Mapping[str, str], stdout: int | None
) -> AsyncIterator[asyncio.subprocess.Process]:
    """Runs a command in its own session, so Ctrl-C reaches only the gateway, which drains first."""
    lifeline, held = os.pipe()
    process = None
    try:
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-I", _REAPER, str(STOP_GRACE_S), *command),
            stdin=lifeline,
            stdout=stdout,
            env={**os.environ, **env},
            start_new_session=True,
        )
        yield process
    finally:
        os.close(lifeline)
        os.close(held)
        if process:
            await process.wait()
