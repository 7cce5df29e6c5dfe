"""Keeps replicas that decide at the same moment from exceeding a limit together.

A replica may take an equal share of what is left of a limit without telling its peers first. A
request that needs more is pending: it waits for a receipt from every peer. Each receipt comes with
everything that the peer has taken so far, so the replica then knows whether the request fits. If
pending requests on two replicas compete, the replica whose name sorts first wins.
"""

import asyncio
import math
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from time import monotonic

from laneway.scheduling.state.meters import Charge, Meter

# Receipts are asked for this often while no request waits for them.
ASK_EVERY_S = 0.25
# A replica that has not run for this long was paused, and its peers may have dropped it. For the
# same time again, every request then waits for receipts.
PAUSED_AFTER_S = 1.0

_DIGITS = 9


@dataclass(slots=True)
class _Round:
    """The charges for which one update asks a receipt."""

    number: int = 0
    taken: dict[Meter, float] = field(default_factory=lambda: defaultdict(float))
    pending: list[tuple[Sequence[Charge], asyncio.Future[bool]]] = field(default_factory=list)


class Confirmations:
    def __init__(self, name: str, clock: Callable[[], float] = monotonic) -> None:
        #: The peers that give receipts, each with the number of the last update that it heard.
        self.receipts: dict[str, int] = {}
        self._name, self._clock = name, clock
        self._next, self._asked = _Round(), deque[_Round]()
        self._asked_at = self._resumed_at = -math.inf
        self._ticked_at = math.inf

    async def confirm(self, charges: Sequence[Charge]) -> bool:
        """Returns whether charges already made fit. If not, the caller must refund them."""
        if not self.receipts:
            return True
        now = self._clock()
        within_share = now - self._ticked_at < PAUSED_AFTER_S <= now - self._resumed_at
        for meter, taken, _ in charges:
            self._next.taken[meter] += taken
            meter.unheard += taken
            # Each peer may have taken as much without this replica knowing yet.
            within_share &= meter.free(now) >= meter.unheard * meter.sharers * len(self.receipts)
        if within_share:
            return True
        verdict: asyncio.Future[bool] = asyncio.get_running_loop().create_future()
        self._next.pending.append((charges, verdict))
        _add_pending(charges, 1)
        try:
            return await verdict
        finally:
            if not verdict.done() or verdict.cancelled() or not verdict.result():
                verdict.cancel()
                _add_pending(charges, -1)

    def start_round(self, number: int, now: float) -> bool:
        """Starts a round before an update. Returns whether the update must be sent now."""
        if now - self._ticked_at >= PAUSED_AFTER_S:
            self._resumed_at = now
        self._ticked_at = now
        if not (self._next.pending or (self._next.taken and now - self._asked_at >= ASK_EVERY_S)):
            return False
        self._next.number, self._asked_at = number, now
        self._asked.append(self._next)
        self._next = _Round()
        self._end_rounds(now)
        return True

    @property
    def awaits_receipts(self) -> bool:
        return bool(self._asked)

    def receive(self, peer: str, number: int, now: float) -> None:
        """Takes a peer's receipt, after the rest of its update has been entered."""
        self.receipts[peer] = max(number, self.receipts.get(peer, 0))
        self._end_rounds(now)

    def drop(self, peer: str, now: float) -> None:
        self.receipts.pop(peer, None)
        self._end_rounds(now)

    def _end_rounds(self, now: float) -> None:
        while self._asked and self._asked[0].number <= min(
            self.receipts.values(), default=math.inf
        ):
            heard = self._asked.popleft()
            for meter, taken in heard.taken.items():
                meter.unheard = max(0.0, round(meter.unheard - taken, _DIGITS))
            for charges, verdict in heard.pending:
                if not verdict.done():
                    verdict.set_result(fits := all(self._fits(each, now) for each in charges))
                    if fits:
                        _add_pending(charges, -1)

    def _fits(self, charge: Charge, now: float) -> bool:
        """Whether a charge fits if every pending request that ranks after it gives way."""
        meter = charge.meter
        yielded = sum(each for peer, each in meter.pending_on_peers.items() if peer > self._name)
        room = meter.free(now) + (meter.pending + yielded) * meter.sharers
        return round(room - meter.needed_for(charge.needed), _DIGITS) >= 0


def _add_pending(charges: Sequence[Charge], sign: int) -> None:
    for meter, taken, _ in charges:
        meter.pending = round(meter.pending + sign * round(taken, _DIGITS), _DIGITS)
