"""Withholds bulk work from a hot backend. It does not know what a degree is."""

import math

from laneway.scheduling import tuning


class ThermalThrottle:
    """Heat runs from 0 to 1, and is the share of its bulk work that the backend gives up: both of
    its time at prefills, and of the sequences that it ran while it was cool."""

    def __init__(self) -> None:
        self.heat = 0.0
        self._cool_sequences = 0
        self._rests_until = -math.inf

    def set_heat(self, heat: float, sequences: int) -> None:
        if not self.heat:  # One that was idle has no load of its own to give up a share of.
            self._cool_sequences = max(sequences, tuning.IDLE_HOT_SEQUENCES)
        self.heat = heat

    def worked(self, prefill_s: float, now: float) -> None:
        if self.heat:
            busy_s = prefill_s / (1 - self.heat) if self.heat < 1 else math.inf
            busy_until = max(self._rests_until, now) + busy_s
            self._rests_until = min(busy_until, now + tuning.LONGEST_REST_S)

    def refuses_bulk(self, sequences: int, now: float) -> bool:
        return bool(self.heat) and (
            now < self._rests_until or sequences >= (1 - self.heat) * self._cool_sequences
        )
