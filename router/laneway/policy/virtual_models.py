"""Turns the name that a caller asks for into the models to try, in order."""

import fnmatch
import math
import random
import re
from collections.abc import Callable, Collection, Container, Iterator, Mapping

from xxhash import xxh3_64_intdigest

from laneway.config.virtual_models import Path, VirtualModel, paths_from

_LONGEST_NAME = 1024


class VirtualModels:
    def __init__(self, models: Mapping[str, VirtualModel]) -> None:
        self._models = models
        #: Maps each name or pattern to the served models that it can lead to.
        self.served = {name: {p[-1] for p in paths_from(models, (name,))} for name in models}
        patterns = sorted((n for n in models if "*" in n), key=lambda n: -len(n.replace("*", "")))
        self._patterns = {name: _matcher(name) for name in patterns}

    def find(self, asked: str, is_served: bool) -> str:
        """Returns the name or pattern that applies, if any: an exact one, or else the longest."""
        if asked in self._models:
            return asked
        if is_served or len(asked) > _LONGEST_NAME:
            return ""
        return next((name for name, match in self._patterns.items() if match(asked)), "")

    def allowed(self, name: str, listed: Collection[str] | None, asked: str = "") -> set[str]:
        """Returns the models behind a name that a tenant with these `models` may use.

        If the tenant's list has any of those models, only they are allowed. Otherwise, a listed
        virtual name allows every model behind it.
        """
        served = self.served[name]
        if listed is None:
            return served
        if named := served.intersection(listed):
            return named
        if asked in listed:
            return served
        above = (p for p in paths_from(self._models, (name,)) if not set(p).isdisjoint(listed))
        return {path[-1] for path in above}

    def resolve(self, name: str, sticky: str, is_open: Callable[[Path], bool]) -> list[Path]:
        """Returns the paths to try. Calls with the same `sticky` get the same side of a split."""
        first: dict[str, Path] = {}
        for path in self._descend((name,), sticky or str(random.random()), is_open):
            first.setdefault(path[-1], path)
        return list(first.values())

    def contexts(
        self, served: Mapping[str, int | None], listed: Collection[str] | None
    ) -> dict[str, int | None]:
        """Maps each exact name that a tenant can use to its guaranteed context length."""
        names = (name for name in self._models if name not in self._patterns)
        usable = {name: self.allowed(name, listed) & served.keys() for name in names}
        return {name: self._context((name,), served, own) for name, own in usable.items() if own}

    def _is_served(self, path: Path) -> bool:
        return path[-1] not in self._models or path[-1] in path[:-1]

    def _descend(self, path: Path, sticky: str, is_open: Callable[[Path], bool]) -> Iterator[Path]:
        if self._is_served(path):
            yield from filter(is_open, [path])
            return
        model = self._models[path[-1]]
        for target in model.fallback:
            yield from self._descend((*path, target), sticky, is_open)
        for side in _sides(model.split, f"{sticky}\0{path[-1]}"):
            if paths := list(self._descend((*path, side), sticky, is_open)):
                yield from paths
                return

    def _context(
        self, path: Path, served: Mapping[str, int | None], allowed: Container[str]
    ) -> int | None:
        if self._is_served(path):
            return served[path[-1]] if path[-1] in allowed else None
        model = self._models[path[-1]]
        sizes = filter(None, (self._context((*path, t), served, allowed) for t in model.targets))
        return (min if model.split else max)(sizes, default=None)


def _matcher(pattern: str) -> Callable[[str], object]:
    """Compiles a pattern in which only `*` is special."""
    return re.compile(fnmatch.translate(re.sub(r"[\[?]", r"[\g<0>]", pattern))).match


def _sides(weights: Mapping[str, float], key: str) -> list[str]:
    """Orders a split by weighted rendezvous hashing, so that a new weight moves the fewest keys."""

    def distance(side: str) -> float:
        draw = (xxh3_64_intdigest(f"{key}\0{side}".encode(errors="replace")) >> 12) + 0.5
        return -math.log(draw / 2**52) / weights[side]

    return sorted(filter(weights.get, weights), key=distance)
