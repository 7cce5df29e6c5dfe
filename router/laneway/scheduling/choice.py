"""Chooses what becomes of one ticket now, from the offers of the backends in its lane."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from laneway.core.errors import GatewayError, InvalidRequest, Overloaded, Unavailable
from laneway.scheduling.budget import too_large
from laneway.scheduling.demand import Demand
from laneway.scheduling.ledger import Ledger
from laneway.scheduling.placement import Objection, Offer, Placement, best_offer
from laneway.scheduling.prefixes import Affinity
from laneway.scheduling.shortlist import most_promising
from laneway.scheduling.ticket import Sidelined, Ticket

# Of a larger tier, only this many of the most promising backends are judged in full.
SHORTLIST = 12
# With this long to spare, a ticket waits for a better backend before it takes a dearer one.
PATIENCE_S = 1.0
# A line that has not moved for this long sends its first ticket, whatever that delays.
STARVED_S = 20.0

_HARD = (Objection.DOWN, Objection.BUDGET)
_HARMFUL = (Objection.HARM, Objection.HOT)


@dataclass(slots=True)
class Send:
    offer: Offer
    reason: str
    overdue: bool = False


@dataclass(slots=True)
class Refuse:
    error: GatewayError


class Hopeless:
    """No backend can keep the ticket's target any more."""


#: None means that it waits.
Outcome = Send | Refuse | Hopeless | None


class Chooser:
    def __init__(self, ledgers: Mapping[str, Ledger], affinity: Affinity) -> None:
        self.demand = Demand()
        self._ledgers = ledgers
        self._affinity = affinity
        #: The highest priority that is waiting for each backend, here and on other replicas.
        self.awaited: dict[str, int] = {}
        self.awaited_by_peers: dict[str, int] = {}
        self._turn = 0

    def new_round(self) -> None:
        """Call before going through all the lines, from the most urgent."""
        self.awaited.clear()

    def choose(self, ticket: Ticket, stuck_s: float, now: float) -> Outcome:
        """`stuck_s` is how long the ticket's line has not moved."""
        offers = self.offers(ticket, now)
        for offer in offers:
            if offer.objection is Objection.SLOW:
                offer.forecast.ledger.doubt_if_shunned(now)
        outcome = self.decide(ticket, offers, stuck_s, now)
        if outcome is None:
            self._hold_back_lower_classes(ticket, offers)
        return outcome

    def offers(self, ticket: Ticket, now: float, complete: bool = False) -> list[Offer]:
        """Unless `complete`, it stops at the first that leaves nothing to be desired."""
        ledgers, priority = self._ledgers, ticket.latency_class.priority
        cached = self._affinity.cached_bytes(
            ticket, lambda name, at: name in ledgers and ledgers[name].holds(at)
        )
        placement, guards = Placement(ticket, now, cached), self.demand.guards(priority, now)
        offers: list[Offer] = []
        for spill, tier in ((False, ticket.lane.preferred), (True, ticket.lane.spill)):
            usable = 0
            ranked = most_promising(ticket, [ledgers[name] for name in tier], cached, now)
            for ledger in self._with_outsiders(ranked) if len(ranked) > SHORTLIST else ranked:
                if ledger.prefills or not ticket.has_deadline:
                    ledger.review(now)
                offer = placement.offer(ledger, spill, guards.get(ledger.name))
                if offer.is_willing and self._is_awaited(ledger.name, priority):
                    offer.objection = Objection.BUSY
                offers.append(offer)
                usable += offer.objection not in _HARD
                if not complete:
                    if placement.is_ideal(offer):
                        return offers
                    if usable == SHORTLIST:
                        break
        return offers

    def decide(self, ticket: Ticket, offers: list[Offer], stuck_s: float, now: float) -> Outcome:
        placement, willing = Placement(ticket, now, {}), [o for o in offers if o.is_willing]
        if not willing and ticket.due_at < math.inf and (provider := _only_hope(offers)):
            return Send(provider, "has nowhere better")
        if not ticket.has_deadline:
            return self._backfill(ticket, offers, stuck_s, now)
        if not willing:
            return None if any(map(placement.may_yet_keep, offers)) else Hopeless()
        best = best_offer(willing, ticket, now)
        if ticket.wanted_at - now - best.forecast.ttft_s > PATIENCE_S and any(
            (other.spill, other.dollars) < (best.spill, best.dollars)
            for other in offers
            if not other.is_willing and placement.may_yet_keep(other)
        ):
            return None
        spilled = best.spill and ticket.lane.preferred
        return Send(best, "spilled to keep its target" if spilled else "keeps its target")

    def why_overdue(self, ticket: Ticket, stuck_s: float, now: float) -> str:
        """Why a ticket with no deadline to keep must go now, whatever that delays, if it must."""
        if stuck_s > STARVED_S or now - ticket.arrived_at > ticket.latency_class.longest_wait_s:
            return "has waited too long"
        return "is owed its class's min_share" if self.demand.is_owed(ticket) else ""

    def _is_awaited(self, name: str, priority: int) -> bool:
        here, elsewhere = self.awaited, self.awaited_by_peers
        return here.get(name, priority) > priority or elsewhere.get(name, priority) > priority

    def _with_outsiders(self, ranked: list[Ledger]) -> list[Ledger]:
        """The most promising may all object for a reason that the estimate cannot see, so the rest
        of the shortlist is taken from the others in rotation."""
        best, others = ranked[: SHORTLIST // 2], ranked[SHORTLIST // 2 :]
        self._turn = (self._turn + SHORTLIST // 2) % len(others)
        return best + others[self._turn :] + others[: self._turn]

    def _backfill(self, ticket: Ticket, offers: list[Offer], stuck_s: float, now: float) -> Outcome:
        """For a ticket that is late already, or has no target."""
        usable = [offer for offer in offers if offer.objection not in _HARD]
        if not usable:
            return _refusal(ticket, offers, now)
        # Being in no hurry, it leaves a scarce allowance alone, and spills only if it must.
        modest = [offer for offer in usable if not offer.scarcity] or usable
        if not ticket.late:
            modest = [offer for offer in modest if not offer.spill] or modest
        if willing := [offer for offer in modest if offer.is_willing]:
            reason = "late, but harms no other" if ticket.late else "fills spare capacity"
            return Send(best_offer(willing, ticket, now), reason)
        reason = self.why_overdue(ticket, stuck_s, now)
        if not reason:
            return None
        if now - ticket.arrived_at <= ticket.latency_class.longest_wait_s:
            usable = modest
        if roomy := [offer for offer in usable if offer.objection is not Objection.FULL]:
            least_harm = min(roomy, key=lambda o: (o.objection in _HARMFUL, o.forecast.ttft_s))
            return Send(least_harm, reason, overdue=True)
        return None

    def _hold_back_lower_classes(self, ticket: Ticket, offers: list[Offer]) -> None:
        """Or they would use up each bit of room before there was enough for this ticket."""
        offers = [offer for offer in offers if offer.objection not in _HARD]
        if ticket.late and offers:  # One backend will do, and always the same one.
            offers = [min(offers, key=lambda offer: (offer.scarcity, offer.forecast.ledger.name))]
        for offer in offers:
            name, priority = offer.forecast.ledger.name, ticket.latency_class.priority
            self.awaited[name] = max(priority, self.awaited.get(name, priority))


def _only_hope(offers: list[Offer]) -> Offer | None:
    """Holding a request back helps others only on an engine. A provider has devices to spare."""
    candidates = [offer for offer in offers if offer.objection is not Objection.DOWN]
    if not all(offer.forecast.ledger.hosted for offer in candidates):
        return None
    open_now = (o for o in candidates if o.objection not in (Objection.BUDGET, Objection.FULL))
    return min(open_now, key=lambda offer: offer.forecast.ttft_s, default=None)


def _refusal(ticket: Ticket, offers: list[Offer], now: float) -> Refuse | None:
    """Every backend is down or out of budget. Work with no target waits for either to end."""
    if ticket.narrowed:
        return Refuse(Sidelined("sidelined"))
    down = [offer.forecast.ledger for offer in offers if offer.objection is Objection.DOWN]
    soonest_s = min(
        offer.budget_wait_s if offer.objection is Objection.BUDGET else math.inf for offer in offers
    )
    if soonest_s < math.inf:
        if now + soonest_s <= ticket.arrived_at + ticket.latency_class.longest_wait_s:
            return None
        return Refuse(
            Overloaded("its backends are rate-limited or over budget", retry_after_s=soonest_s)
        )
    if not down:
        cause = f"{too_large(ticket)} than its backends' limits allow"
        return Refuse(InvalidRequest(cause, field="max_tokens"))
    if not ticket.late:
        return None
    cause = "; ".join(f"backend {ledger.name} is down ({ledger.down_reason})" for ledger in down)
    return Refuse(Unavailable(cause, retry_after_s=2))
