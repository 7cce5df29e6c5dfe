"""What a gateway is given when it is one of several workers behind the same ports."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import NamedTuple

from laneway.config.servers import Listen
from laneway.gateway.spending import Entries
from laneway.state.controls import Stored


class Handover(NamedTuple):
    """What a serving worker tells a new one, which may be unable to read the state or the store."""

    spending: Entries
    controls: Stored | None
    #: How many replicas it takes there to be, if it cannot hear them all.
    sharers: int


@dataclass(slots=True)
class Siblings:
    #: The number of workers, including this one.
    count: int
    #: With every port chosen.
    listen: Listen
    #: On the monotonic clock, which processes share.
    began_at: float
    #: For the request log, whose hashes must be the same from every worker.
    log_secret: bytes
    write_log_line: Callable[[str], None]
    #: The prefix of every worker's replica name.
    family: str
    broadcast: Callable[[bytes], None]
    #: Gives None if no other worker is serving.
    ask_for_handover: Callable[[], Awaitable[Handover | None]]
    #: Tells the supervisor why this worker cannot listen yet.
    report_waiting: Callable[[str], None]
