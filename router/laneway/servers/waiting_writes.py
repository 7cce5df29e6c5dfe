"""Counts the memory that a reply takes while it waits for its caller to read it."""

from collections import deque


class WaitingWrites:
    """The writes in a buffer that reports only its bytes. Each also takes `overhead_bytes`."""

    __slots__ = ("_ends", "_overhead_bytes")

    def __init__(self, overhead_bytes: int) -> None:
        self._overhead_bytes = overhead_bytes
        # The offset at which each write ends.
        self._ends: deque[int] = deque()

    def add(self, size_bytes: int, buffered_bytes: int) -> int:
        """Notes a write that has had to wait, and returns the memory that the buffer takes."""
        ends = self._ends
        ends.append(size_bytes + (ends[-1] if ends else 0))
        while ends[0] <= ends[-1] - buffered_bytes:
            ends.popleft()
        return self.memory_bytes(buffered_bytes)

    def memory_bytes(self, buffered_bytes: int) -> int:
        return buffered_bytes + self._overhead_bytes * len(self._ends)
