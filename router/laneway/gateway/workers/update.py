"""What a worker hands to the supervisor each time that it is asked."""

from typing import NamedTuple

from laneway.admin.reports import RequestReport
from laneway.telemetry.history import Gains as HistoryGains
from laneway.telemetry.metrics import Gains as MetricGains
from laneway.telemetry.snapshot import Snapshot


class Update(NamedTuple):
    #: Since its last. The supervisor keeps the sums, so they outlive the worker.
    metrics: MetricGains
    history: HistoryGains
    snapshot: Snapshot
    requests: list[RequestReport]
