"""The clock for purging expired data, which ignores a brief jump of the system clock."""

import time

# The clock may gain this much between two readings without having jumped.
MAX_DRIFT_S = 60.0
JUMP_BELIEVED_AFTER_S = 3600.0


class PurgeClock:
    """Reads the wall clock, but leaves out a forward jump until it has lasted for an hour.

    What has expired is hidden by the wall clock at once, and shows again if the clock is put right.
    """

    def __init__(self) -> None:
        self._offset_s = time.time() - time.monotonic()
        self._jumped_at: float | None = None

    def now(self) -> float:
        wall, running = time.time(), time.monotonic()
        if wall - running - self._offset_s > MAX_DRIFT_S:
            self._jumped_at = self._jumped_at or running
            if running - self._jumped_at < JUMP_BELIEVED_AFTER_S:
                return running + self._offset_s
        self._offset_s, self._jumped_at = wall - running, None
        return wall


purge_time = PurgeClock().now
