"""What all the jobs of one worker share, batch and fine-tuning alike."""

import asyncio
from dataclasses import dataclass, field

from laneway.jobs.patience import Patience
from laneway.jobs.store.database import Database
from laneway.serving.dispatcher import Dispatcher
from laneway.telemetry.metrics import Metrics


@dataclass(slots=True)
class Workshop:
    #: Its id in the store, as the owner of lines and jobs.
    worker: int
    database: Database
    dispatcher: Dispatcher
    metrics: Metrics
    patiently: Patience = field(default_factory=Patience)
    #: Batch jobs start their lines in turns, a few to each pass of the event loop.
    turn: asyncio.Lock = field(default_factory=asyncio.Lock)
