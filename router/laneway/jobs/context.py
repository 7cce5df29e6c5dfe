"""What all the jobs of one worker share, batch and fine-tuning alike."""

from dataclasses import dataclass, field

from laneway.core.turns import Turns
from laneway.jobs.backoff import Backoff
from laneway.serving.dispatcher import Dispatcher
from laneway.state.database import Database
from laneway.telemetry.metrics import Metrics


@dataclass(slots=True)
class WorkerContext:
    #: The worker's id in the store, where it owns lines and jobs.
    worker_id: int
    database: Database
    dispatcher: Dispatcher
    metrics: Metrics
    backoff: Backoff = field(default_factory=Backoff)
    #: Tenants take turns to start batch lines, a few per pass of the event loop.
    starts: Turns = field(default_factory=lambda: Turns(1, 1))
