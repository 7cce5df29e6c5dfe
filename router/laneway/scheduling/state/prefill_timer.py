"""Learns the speed of a device that only prefills, from how long it is busy."""

from operator import add

from laneway.scheduling import tuning
from laneway.scheduling.state.prefills import Prefills
from laneway.scheduling.state.sequence import Sequence


class PrefillTimer:
    """Prompts that share a step are answered together, so it adds up many before it learns."""

    def __init__(self) -> None:
        self._busy_s = 0.0
        #: In the order that `Speed.learn_window` takes.
        self._work = [0.0] * 7

    def answered(self, sequence: Sequence, prefills: Prefills, now: float) -> None:
        """Counts a prompt that is still among `prefills`, with the time since the last answer."""
        speed, new, cached = sequence.speed, sequence.new_tokens, sequence.cached_tokens
        reached_at = prefills.oldest.started_at + speed.latency_s(sequence.prompt_tokens)
        busy_s = max(0.0, now - max(prefills.began_at, reached_at))
        if (is_new_step := busy_s > speed.base_s) and self._busy_s >= 4 * tuning.WINDOW_S:
            speed.learn_window(self._work, self._busy_s)
            self._busy_s, self._work = 0.0, [0.0] * len(self._work)
        steps = is_new_step + new // speed.chunk_tokens
        work = steps, 0, 0, new, new * (cached + new / 2), cached, 0
        self._busy_s, self._work = self._busy_s + busy_s, list(map(add, self._work, work))
