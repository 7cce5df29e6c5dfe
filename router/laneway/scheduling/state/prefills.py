"""The prompts that an endpoint has been sent and has not yet answered, from every replica."""

import math

from laneway.scheduling.state.sequence import Sequence

# A prompt is stuck, and leaves the backlog, once a prompt sent this much later is answered.
OVERTAKEN_S = 1.0


class Prefills:
    def __init__(self) -> None:
        #: From the oldest, each with the device's time that it should take.
        self.pending: dict[Sequence, float] = {}
        #: The device time of the pending prompts, and of all prompts so far.
        self.work_s = self._all_work_s = 0.0
        #: When the endpoint began on the oldest.
        self.began_at = -math.inf

    def add(self, sequence: Sequence, work_s: float) -> None:
        if not self.pending:
            self.began_at, self.work_s = sequence.started_at, 0.0
        self.pending[sequence] = work_s
        self.work_s += work_s
        self._all_work_s += work_s

    def remove(self, sequence: Sequence, now: float, was_answered: bool) -> None:
        while was_answered and self.oldest.started_at < sequence.started_at - OVERTAKEN_S:
            self.work_s -= self.pending.pop(self.oldest)
        if was_answered or sequence is self.oldest:
            self.began_at = now
        self.work_s -= self.pending.pop(sequence)

    @property
    def oldest(self) -> Sequence:
        return next(iter(self.pending))

    def overdue_s(self, now: float) -> float:
        """Returns how much longer than expected the next first token is taking."""
        if not self.pending:
            return 0.0
        oldest, work_s = next(iter(self.pending.items()))
        speed = oldest.speed  # It may share its last step with a chunk of the prompts behind it.
        work_s = min(self.work_s, work_s + speed.chunk_tokens * speed.token_s)
        latency_s = speed.latency_s(oldest.prompt_tokens)
        return now - max(self.began_at, oldest.started_at + latency_s) - work_s

    def backlog_s(self, now: float) -> float:
        """Returns the work that is left. What is overdue is likely to take as long again."""
        if not self.pending:
            return 0.0
        if (overdue_s := self.overdue_s(now)) > 0:
            return self.work_s - self.pending[self.oldest] + overdue_s
        return self.planned_s(now)

    def done_s(self, now: float) -> float:
        """Returns all the time that the device should have spent on prefills by now."""
        return self._all_work_s - self.planned_s(now)

    def planned_s(self, now: float) -> float:
        """Returns the work that would be left had all gone as predicted."""
        return max(0.0, self.work_s - (now - self.began_at)) if self.pending else 0.0
