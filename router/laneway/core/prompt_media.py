"""The media of one prompt: where each part stands in it, and how large each is taken to be."""

from collections.abc import Iterable
from typing import NamedTuple

from laneway.core.media_sizes import SizeClass

#: A part may cost as little as this on a model that shrinks it: 64 tokens.
FEWEST_PART_BYTES = 256


class Span(NamedTuple):
    """A part's place in a prompt, as if it were text with as many tokens. It follows its hash."""

    start: int
    end: int
    size_class: SizeClass


class PromptMedia:
    """Its sizes are in bytes, and are part of the prompt's size. It holds none of the data."""

    __slots__ = ("_starts", "by_class", "size", "spans", "unsure_bytes")

    def __init__(self, spans: Iterable[Span] = ()) -> None:
        self.spans = tuple(spans)
        self.by_class: dict[SizeClass, int] = {}
        for start, end, size_class in self.spans:
            self.by_class[size_class] = self.by_class.get(size_class, 0) + end - start
        self.size = sum(self.by_class.values())
        #: How much of `size` a model may not charge for. Nothing is refused for good over this.
        self.unsure_bytes = self.size - FEWEST_PART_BYTES * len(self.spans)
        self._starts: dict[int, PromptMedia] = {}

    def up_to(self, end: int) -> "PromptMedia":
        """Returns the parts in the prompt's first bytes. Many engines ask about the same bytes."""
        if end not in self._starts:
            self._starts[end] = PromptMedia(each for each in self.spans if each.end <= end)
        return self._starts[end]


NO_MEDIA = PromptMedia()
