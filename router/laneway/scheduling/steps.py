"""Measures a backend's decoding steps and prefill chunks, from the gaps between deltas."""

import bisect
import math
from itertools import pairwise

from laneway.scheduling import tuning
from laneway.scheduling.occupancy import Occupancy
from laneway.scheduling.ticket import Lease


class StepSampler:
    """Steps are timed only in the spells in which nothing is being prefilled."""

    def __init__(self, occupancy: Occupancy) -> None:
        self._occupancy = occupancy
        # The latest spell, less what has been sampled, and the load at its end.
        self._since = self._until = math.inf
        self._final_load = (0, 0)

    def begin_spell(self, at: float) -> None:
        self._since, self._until = at, math.inf

    def end_spell(self, at: float) -> None:
        self._until = at
        self._final_load = self._occupancy.sequences, self._occupancy.context_tokens

    def sample_chunk(self, lease: Lease, now: float) -> None:
        """Teaches a deployment its chunk size, from a prompt that has just been prefilled alone."""
        began_alone = self._until == lease.started_at
        if not (began_alone and (stream := self._occupancy.running_since(lease.started_at))):
            return
        times = [
            *stream.arrivals[bisect.bisect_right(stream.arrivals, lease.started_at) - 1 :],
            now,
        ]
        step_s = stream.deployment.step_s()
        gaps_s = (later - earlier for earlier, later in pairwise(times))
        if pauses_s := [gap - step_s for gap in gaps_s if gap > tuning.CHUNK_PAUSE_STEPS * step_s]:
            lease.deployment.latency.learn_chunk(lease.new_tokens, pauses_s)

    def sample(self, foreign_sequences: int, now: float) -> None:
        """Teaches a stream's deployment the steps that have passed since the last sample."""
        occupancy, since = self._occupancy, self._since
        if since > now or not (stream := occupancy.running_since(since)):
            return
        arrivals, is_over = stream.arrivals, self._until <= now
        first = bisect.bisect_left(arrivals, since)
        last = min(bisect.bisect_right(arrivals, self._until), len(arrivals) - 1)
        if (gaps := last - first) >= (1 if is_over else tuning.MIN_GAPS_SAMPLED):
            present_load = occupancy.sequences, occupancy.context_tokens
            sequences, context_tokens = self._final_load if is_over else present_load
            deployment = stream.deployment
            step_s = (arrivals[last] - arrivals[first]) / gaps / deployment.tokens.per_delta
            deployment.latency.learn_step(
                sequences + foreign_sequences, context_tokens, step_s, gaps
            )
            self._since = arrivals[last]
        if is_over:
            self._since = math.inf
