"""Counters and histograms for one thread, and their text in Prometheus's format.

prometheus_client takes a lock for each increment, and builds all of a family's samples at once,
which for a thousand backends holds up every stream for a tenth of a second.
"""

from abc import ABC, abstractmethod
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import accumulate
from typing import Any, Generic, TypeVar

from prometheus_client.utils import floatToGoString

Labels = tuple[str, ...]
S = TypeVar("S")

_ESCAPES = str.maketrans({"\\": r"\\", '"': r"\"", "\n": r"\n"})


def header(name: str, kind: str, description: str) -> str:
    return f"# HELP {name} {description}\n# TYPE {name} {kind}\n"


def label_text(labels: Iterable[tuple[str, str]]) -> str:
    pairs = ",".join([f'{name}="{value.translate(_ESCAPES)}"' for name, value in sorted(labels)])
    return f"{{{pairs}}}" if pairs else ""


class Count:
    __slots__ = ("text", "value")

    def __init__(self) -> None:
        self.value, self.text = 0.0, ""

    def inc(self, amount: float = 1) -> None:
        self.value += amount


class Buckets:
    __slots__ = ("counts", "edges", "sum")

    def __init__(self, edges: Sequence[float]) -> None:
        self.edges, self.counts, self.sum = edges, [0] * len(edges), 0.0

    def observe(self, value: float) -> None:
        self.counts[bisect_left(self.edges, value)] += 1
        self.sum += value


class Family(ABC, Generic[S]):
    kind: str

    def __init__(self, name: str, description: str, label_names: Labels) -> None:
        self.name, self.description, self.label_names = name, description, label_names
        self._series: dict[Labels, S] = {}
        self._taken = 0

    def labels(self, *values: str) -> S:
        if (series := self._series.get(values)) is None:
            series = self._series[values] = self._new()
        return series

    def lines(self) -> Iterator[str]:
        yield header(self.name, self.kind, self.description)
        for values in list(self._series):
            yield from self._lines(values, self._series[values])

    def take(self) -> Iterator[tuple[Labels, Any] | None]:
        """Yields what each series has gained since the last call, or None if it is idle."""
        known, keys = self._taken, list(self._series)
        self._taken = len(keys)
        for number, values in enumerate(keys):
            gain = self._take(self._series[values])
            yield (values, gain) if gain or number >= known else None

    @abstractmethod
    def add(self, gains: Mapping[Labels, Any]) -> None:
        """Adds what another process's `take` has given."""

    @abstractmethod
    def _new(self) -> S: ...

    @abstractmethod
    def _lines(self, values: Labels, series: S) -> Iterable[str]: ...

    @abstractmethod
    def _take(self, series: S) -> Any: ...


class Counter(Family[Count]):
    kind = "counter"

    def add(self, gains: Mapping[Labels, float]) -> None:
        for values, gain in gains.items():
            self.labels(*values).inc(gain)

    def _new(self) -> Count:
        return Count()

    def _lines(self, values: Labels, series: Count) -> Iterable[str]:
        if not series.text:
            series.text = self.name + label_text(zip(self.label_names, values, strict=True))
        return (f"{series.text} {series.value}\n",)

    def _take(self, series: Count) -> float:
        gain, series.value = series.value, 0.0
        return gain


class Histogram(Family[Buckets]):
    kind = "histogram"

    def __init__(self, name: str, description: str, label_names: Labels, edges: set[float]) -> None:
        super().__init__(name, description, label_names)
        self.edges = (*sorted(edges), float("inf"))
        self._edge_texts = [floatToGoString(edge) for edge in self.edges]  # type: ignore[no-untyped-call]

    def add(self, gains: Mapping[Labels, tuple[dict[float, int], float] | None]) -> None:
        for values, gain in gains.items():
            series, (counts, total) = self.labels(*values), gain or ({}, 0.0)
            series.sum += total
            for edge, count in counts.items():
                series.counts[bisect_left(self.edges, edge)] += count

    def _new(self) -> Buckets:
        return Buckets(self.edges)

    def _lines(self, values: Labels, series: Buckets) -> Iterable[str]:
        labels, counts = (
            list(zip(self.label_names, values, strict=True)),
            list(accumulate(series.counts)),
        )
        before, _, after = label_text([*labels, ("le", "")]).partition('le=""')
        own = label_text(labels)
        return [
            *(
                f'{self.name}_bucket{before}le="{edge}"{after} {float(count)}\n'
                for edge, count in zip(self._edge_texts, counts, strict=True)
            ),
            f"{self.name}_count{own} {float(counts[-1])}\n{self.name}_sum{own} {series.sum}\n",
        ]

    def _take(self, series: Buckets) -> tuple[dict[float, int], float] | None:
        if not any(series.counts):
            return None
        gain = {edge: n for edge, n in zip(self.edges, series.counts, strict=True) if n}, series.sum
        series.counts, series.sum = [0] * len(self.edges), 0.0
        return gain
