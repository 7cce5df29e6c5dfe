"""What discovery needs of each way to find a pool's members."""

import asyncio
import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence

from laneway.core.pools import Member

MAX_MEMBERS = 4096

log = logging.getLogger(__name__)


class Source(ABC):
    """Follows the members behind one name. A failure to find them removes none of them."""

    def __init__(self, name: str, on_change: Callable[[], None]) -> None:
        self.name = name
        #: In order, so that every replica has the same ones when there are too many.
        self.members: Sequence[Member] = ()
        #: Why `members` may be out of date. Empty while they are current.
        self.fault = ""
        #: Set once it has found the members, or failed to.
        self.tried = asyncio.Event()
        self._on_change = on_change
        self._is_overfull = False

    @abstractmethod
    async def run(self) -> None:
        """Keeps `members` current until it is cancelled."""

    def why_empty(self) -> str:
        """Why a pool with no member is down. Empty if the pool's own URL is tried instead."""
        return ""

    def _set_members(self, members: Iterable[Member]) -> None:
        found = sorted(set(members))
        if len(found) > MAX_MEMBERS and not self._is_overfull:
            cause = f"{self.name} has {len(found)}, and only {MAX_MEMBERS} are used"
            log.warning("a pool has too many members", extra={"cause": cause})
        self.members, self._is_overfull = found[:MAX_MEMBERS], len(found) > MAX_MEMBERS
        self._on_change()

    def _set_fault(self, fault: str) -> None:
        if fault != self.fault:
            self.fault = fault
            if fault:
                log.warning("a pool's members cannot be found", extra={"cause": fault})
            else:
                log.info("a pool's members are current again", extra={"source": self.name})
            self._on_change()
        self.tried.set()
