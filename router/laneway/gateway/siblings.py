"""What a gateway is given when it is one of several workers behind the same ports."""

from collections.abc import Callable
from dataclasses import dataclass

from laneway.config.schema import Listen
from laneway.replicas.link import Transport


@dataclass(slots=True)
class Siblings:
    #: With itself.
    count: int
    #: With every port chosen.
    listen: Listen
    #: On the monotonic clock, which processes share.
    began_at: float
    #: For the request log, whose hashes must be the same from every worker.
    log_secret: bytes
    write_log_line: Callable[[str], None]
    #: Used if there is no `coordination`.
    transport: Transport
