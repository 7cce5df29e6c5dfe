"""What one deployment charges for images and the like, learned from the usage that it reports.

One model charges the same for every image, another by area up to a cap, and a third by area alone.
So no formula is fitted. Each size class has its own ratio of real tokens to estimated ones.
"""

import math
from collections import defaultdict, deque
from statistics import median

from laneway.core.media_sizes import STEPS_A_DOUBLING, SizeClass
from laneway.core.prompt_media import PromptMedia
from laneway.core.request import BYTES_A_TOKEN

# A ratio is the median of itself and this many samples, so no one request can set it.
SAMPLES = 4
# Real ratios lie between about 1/256 (a photo on a model with 64 tokens for any image) and 150.
MAX_RATIO = 512


class MediaCosts:
    def __init__(self) -> None:
        #: By kind, and then by step.
        self._ratios: dict[str, dict[int, float]] = defaultdict(dict)
        self._samples: dict[SizeClass, deque[float]] = defaultdict(lambda: deque(maxlen=SAMPLES))

    def tokens(self, media: PromptMedia) -> float:
        sizes = media.by_class.items()
        return sum(size * self._ratio(size_class) for size_class, size in sizes) / BYTES_A_TOKEN

    def knows(self, media: PromptMedia) -> bool:
        """Whether anything has been learned about each kind of media in a prompt."""
        return all(self._ratios[kind] for kind, _ in media.by_class)

    def learn(self, media: PromptMedia, tokens: float) -> None:
        """Takes the real tokens of a prompt's media. They teach only about its largest classes."""
        ratios = {each: self._ratio(each) for each in media.by_class}
        expected = {each: size * ratios[each] for each, size in media.by_class.items()}
        correction = tokens * BYTES_A_TOKEN / sum(expected.values())
        least = max(expected.values()) / 2
        for each in (each for each in expected if expected[each] >= least):
            samples = self._samples[each]
            samples.append(min(MAX_RATIO, max(1 / MAX_RATIO, ratios[each] * correction)))
            if len(samples) > 1:
                self._ratios[each.kind][each.step] = median([ratios[each], *samples])

    def _ratio(self, size_class: SizeClass) -> float:
        """A class that has not been learned is interpolated from the nearest of its kind."""
        known, step = self._ratios[size_class.kind], size_class.step
        if step in known or not known:
            return known.get(step, 1.0)
        if step < (smallest := min(known)):  # Where larger ones are shrunk, it may cost as much.
            ratio = known[smallest]
            return max(ratio, min(1.0, ratio * math.exp2((smallest - step) / STEPS_A_DOUBLING)))
        below = max(each for each in known if each < step)
        above = min((each for each in known if each > step), default=below)
        share = (step - below) / (above - below) if above > below else 0.0
        return float(known[below] * (known[above] / known[below]) ** share)
