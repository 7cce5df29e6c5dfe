"""Waits for the gateway to take a step, so that a test can show what the step did not do."""

from time import monotonic

import pytest

from laneway.serving import watchdog
from tests.support.rig import until


def calls_of(monkeypatch, owner, name):
    """Returns a list that gains the positional arguments of each call of a function or method."""
    calls, original = [], getattr(owner, name)

    def note(*arguments, **options):
        calls.append(arguments)
        return original(*arguments, **options)

    monkeypatch.setattr(owner, name, note)
    return calls


async def until_called(owner, name, times=1):
    """Waits until a function or method has been called that many more times."""
    with pytest.MonkeyPatch.context() as patch:
        calls = calls_of(patch, owner, name)
        await until(lambda: len(calls) >= times)


async def watchdog_sweeps(after_s):
    """Has the watchdog judge every open request as it would after that long with no news."""
    then = monotonic() + after_s
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(watchdog, "TICK_S", 0.01)
        patch.setattr(watchdog, "monotonic", lambda: then)
        # It reads the clock twice per tick, and ignores the tick in which the clock jumps.
        await until_called(watchdog, "monotonic", 2 * (watchdog.TICKS_A_SWEEP + 2))
