"""The lines of a batch job that a worker has started, but that are not yet on a backend."""

from collections import Counter

from laneway.jobs.job import Line

#: The bytes that each line counts for beyond its body, so that tiny prompts still count.
REPLY_BYTES = 2048
STALLED_AFTER_S = 2.0


class WaitingLines:
    """Counts waiting bytes per model, so that a model that is down holds up no other."""

    def __init__(self) -> None:
        #: The keys of the models whose lines have stood still. Those lines go on waiting, but do
        #: not count toward `size_bytes`.
        self.stalled: set[bytes] = set()
        self._numbers: set[int] = set()
        self._bytes_by_model: Counter[bytes] = Counter()
        self._still_since: dict[bytes, float] = {}

    def __contains__(self, line: Line) -> bool:
        return line.number in self._numbers

    @property
    def size_bytes(self) -> int:
        return sum(size for key, size in self._bytes_by_model.items() if key not in self.stalled)

    def add(self, line: Line) -> None:
        if line not in self:
            self._numbers.add(line.number)
            self._bytes_by_model[line.model_key] += len(line.body) + REPLY_BYTES

    def remove(self, line: Line) -> None:
        if line in self:
            self._numbers.remove(line.number)
            self._bytes_by_model[key := line.model_key] -= len(line.body) + REPLY_BYTES
            self._still_since.pop(key, None)
            self.stalled.discard(key)
            if not self._bytes_by_model[key]:
                del self._bytes_by_model[key]

    def find_stalled(self, now: float) -> None:
        """Updates `stalled`. Call it several times a second."""
        for key in self._bytes_by_model:
            if now - self._still_since.setdefault(key, now) > STALLED_AFTER_S:
                self.stalled.add(key)
