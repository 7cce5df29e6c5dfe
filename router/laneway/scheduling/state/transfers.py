"""This replica's requests on a decode engine whose KV caches are still to come from another."""

from laneway.scheduling.state.sequence import Sequence


class Transfers:
    def __init__(self) -> None:
        #: Each with the time by which its first token should have come.
        self.due_at: dict[Sequence, float] = {}
        #: All that they have to fetch.
        self.tokens = 0

    def add(self, sequence: Sequence, due_at: float) -> None:
        self.due_at[sequence] = due_at
        self.tokens += sequence.new_tokens

    def discard(self, sequence: Sequence) -> None:
        if self.due_at.pop(sequence, None) is not None:
            self.tokens -= sequence.new_tokens

    def on_time(self, now: float) -> int:
        return sum(now < due_at for due_at in self.due_at.values())
