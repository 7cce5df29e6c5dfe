"""What all the jobs of one worker share, batch and fine-tuning alike."""

from dataclasses import dataclass, field

from laneway.core.turns import Turns
from laneway.jobs.backoff import Backoff
from laneway.serving.dispatcher import Dispatcher
from laneway.state.database import Database
from laneway.telemetry.metrics import Metrics


@dataclass(slots=True)
class WorkerContext:
    #: Its id in the store, as the owner of lines and jobs.
    worker_id: int
    database: Database
    dispatcher: Dispatcher
    metrics: Metrics
    backoff: Backoff = field(default_factory=Backoff)
    #: Batch jobs start their lines in turns by tenant, a few to each pass of the event loop.
    starts: Turns = field(default_factory=lambda: Turns(1, 1))
