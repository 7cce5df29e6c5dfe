"""What became of each class's requests over the whole demo."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from statistics import median

from rich.table import Table

from laneway.core.latency_class import LatencyClass
from laneway.telemetry.observers import Observer
from laneway.telemetry.record import RequestRecord


class Summary(Observer):
    def __init__(self) -> None:
        self._outcomes: defaultdict[str, Counter[str]] = defaultdict(Counter)
        self._hardware: defaultdict[str, Counter[str]] = defaultdict(Counter)
        self._ttfts_s: defaultdict[str, list[float]] = defaultdict(list)

    def request_ended(self, record: RequestRecord) -> None:
        name = record.route.latency_class
        self._outcomes[name][record.outcome] += 1
        if record.ttft_s is not None:
            self._hardware[name][record.route.hardware] += 1
            self._ttfts_s[name].append(record.ttft_s)

    def table(self, classes: Mapping[str, LatencyClass]) -> Table:
        table = Table(
            "class", "requests", "on target", "median TTFT", "went to", title="On emulated devices"
        )
        for name, target in classes.items():
            if outcomes := self._outcomes[name]:
                went, ttfts_s = self._hardware[name], self._ttfts_s[name]
                shares = (f"{kind} {n / went.total():.0%}" for kind, n in went.most_common())
                table.add_row(
                    name,
                    f"{outcomes.total():,}",
                    f"{outcomes['on_target'] / outcomes.total():.1%}" if target.ttft_s else "-",
                    f"{median(ttfts_s) * 1e3:,.0f} ms" if ttfts_s else "-",
                    ", ".join(shares),
                )
        return table
