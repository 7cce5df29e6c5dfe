"""Chooses what becomes of one ticket now, from the offers of the deployments in its lane."""

import math
import random
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from operator import attrgetter
from typing import TypeVar

from laneway.core.errors import GatewayError, Overloaded, Unavailable
from laneway.scheduling import tuning
from laneway.scheduling.budget import too_large
from laneway.scheduling.demand import Demand
from laneway.scheduling.deployment import Deployment
from laneway.scheduling.placement import Headroom, Objection, Offer, Placement
from laneway.scheduling.ranking import FLAWS, best_offer, rank
from laneway.scheduling.sessions import SessionTable
from laneway.scheduling.ticket import Ticket

T = TypeVar("T")

_HARD = (Objection.DOWN, Objection.BUDGET, Objection.MOVE)
_HARMFUL = (Objection.HARM, Objection.HOT, Objection.EVICTS)
_BEST_RANK = attrgetter("best_rank")
_WAITED = "has waited too long"


@dataclass(slots=True)
class Send:
    offer: Offer
    reason: str
    overdue: bool = False


@dataclass(slots=True)
class Refuse:
    error: GatewayError


class Hold(Enum):
    WAIT = auto()
    #: No deployment can keep the ticket's target any more.
    LATE = auto()
    #: Its session must wait for KV memory.
    PAUSE = auto()


Choice = Send | Refuse | Hold


class Chooser:
    def __init__(self, demand: Demand, sessions: SessionTable) -> None:
        self._demand = demand
        self._sessions = sessions
        self._dice = random.Random(0)

    def offers(self, ticket: Ticket, now: float, complete: bool = False) -> list[Offer]:
        """Judges a ticket's deployments, from the best quote down.

        Unless `complete`, it leaves out those that could not change the choice.
        """
        session, priority = self._sessions.find(ticket), ticket.latency_class.priority
        placement = Placement(ticket, now, session, now - self._sessions.idle_limit_s)
        headrooms = self._demand.headrooms(priority, now)
        home = self._home(placement, headrooms)
        last = home.deployment if home else session.home if session else None
        offers: list[Offer] = []
        may_stop, ticket.offers = not complete, ()
        for spill, tier in ((False, ticket.lane.preferred), (True, ticket.lane.spill)):
            quoted = tier if complete else self._sample(tier, last)
            quotes = [placement.quote(each, spill) for each in quoted]
            for each in quotes if home else ():
                if home and each.deployment is not home.deployment:
                    placement.price_move(each, home)
            for each in quotes:
                each.best_rank = rank(each, ticket, now)
            ranked = sorted(quotes, key=_BEST_RANK)
            ticket.offers = [*ticket.offers, *ranked[: tuning.MAX_KEPT_OFFERS]]
            unbeaten, flawless, usable = None, False, 0
            for offer in ranked if complete else self._with_rotation(ranked):
                # A cheaper one that cannot take it now may still be worth waiting for.
                if unbeaten and offer.dollars >= unbeaten.dollars:
                    continue
                name = offer.deployment.backend.name
                placement.judge(offer, headrooms.get(name))
                if offer.is_willing and self._demand.is_awaited(name, priority):
                    offer.objection = Objection.BUSY
                offers.append(offer)
                # A scarce provider's rank depends on all the other offers.
                may_stop &= not (offer.is_willing and offer.scarcity)
                if (
                    may_stop
                    and not unbeaten
                    and offer.is_willing
                    and rank(offer, ticket, now) == offer.best_rank
                ):
                    unbeaten, flawless = offer, not any(offer.best_rank[FLAWS])
                usable += offer.objection not in _HARD
                if usable == tuning.MAX_JUDGED and not complete:
                    break
            if flawless:
                break
        return offers

    def choose(self, ticket: Ticket, offers: list[Offer], stuck_s: float, now: float) -> Choice:
        """Decides a ticket's fate. `stuck_s` is how long its queue has not moved."""
        placement, willing = Placement(ticket, now), [o for o in offers if o.is_willing]
        if len(offers) == len(willing) == 1 and ticket.has_deadline:
            return _on_time(ticket, willing[0])
        if not willing and ticket.due_at < math.inf and (provider := _provider_anyway(offers)):
            return Send(provider, "has nowhere better")
        if not willing and ticket.tenant and (owed := _owed_to_tenant(ticket, offers, now)):
            return Send(owed, "is owed its tenant's share")
        if not ticket.has_deadline:
            return self._backfill(ticket, offers, stuck_s, now)
        if not willing:
            return Hold.WAIT if any(map(placement.may_yet_keep, offers)) else Hold.LATE
        best = best_offer(willing, ticket, now)
        if ticket.wanted_at - now - best.forecast.ttft_s > tuning.WAIT_FOR_BETTER_S and any(
            (other.spill, other.dollars) < (best.spill, best.dollars)
            for other in offers
            if not other.is_willing and placement.may_yet_keep(other)
        ):
            return Hold.WAIT
        return _on_time(ticket, best)

    def why_overdue(self, ticket: Ticket, stuck_s: float, now: float) -> str:
        """Returns why a ticket with no deadline to keep must go now, whatever that delays."""
        if stuck_s > tuning.STARVED_S or now > ticket.waits_until():
            return _WAITED
        return "is owed its class's min_share" if self._demand.is_owed(ticket) else ""

    def _home(self, placement: Placement, headrooms: Mapping[str, Headroom]) -> Offer | None:
        """Returns the offer of the deployment that has, or awaits, a long session, if usable."""
        if not (session := placement.session):
            return None
        ticket, home = placement.ticket, placement.admitted_to or session.home
        is_kept = placement.admitted_to or (ticket.is_rollout and ticket.session)
        least_tokens = 0 if is_kept else home.backend.kv.long_tokens
        if home.tokens.in_prompt(ticket.prompt_bytes) < least_tokens or home not in ticket.lane:
            return None
        offer = placement.quote(home, spill=False)
        if offer.forecast.cached_tokens < least_tokens:
            return None
        is_overdue = placement.now > ticket.waits_until(offer.forecast.ttft_s)
        if is_overdue and offer.objection is Objection.FULL:
            return None
        if home.budget.binds(placement.now):
            placement.judge(offer, headrooms.get(home.backend.name))
        return None if offer.objection in _HARD else offer

    def _sample(self, tier: Sequence[Deployment], home: Deployment | None) -> Sequence[Deployment]:
        """Bounds the quotes from a very large tier: a session's last deployment, and others."""
        if len(tier) <= tuning.MAX_QUOTED:
            return tier
        up = [each for each in tier if not each.backend.down_reason] or list(tier)
        sample = self._rotated(up)[: tuning.MAX_QUOTED]
        return [home, *sample] if home and home in up and home not in sample else sample

    def _with_rotation(self, ranked: list[Offer]) -> list[Offer]:
        """Rotates the tail of a large tier, in case its best quotes all fail the dear checks."""
        if len(ranked) <= tuning.MAX_JUDGED:
            return ranked
        return ranked[: tuning.MAX_JUDGED // 2] + self._rotated(ranked[tuning.MAX_JUDGED // 2 :])

    def _rotated(self, items: list[T]) -> list[T]:
        start = self._dice.randrange(len(items))
        return items[start:] + items[:start]

    def _backfill(self, ticket: Ticket, offers: list[Offer], stuck_s: float, now: float) -> Choice:
        """Decides for a ticket that is late already, or has no target."""
        usable = [offer for offer in offers if offer.objection not in _HARD]
        if not usable:
            return _refusal(ticket, offers, now)
        # Being in no hurry, it leaves a scarce rate limit alone, and spills only if it must.
        modest = [offer for offer in usable if not offer.scarcity] or usable
        if not ticket.late:
            modest = [offer for offer in modest if not offer.spill] or modest
        if willing := [offer for offer in modest if offer.is_willing]:
            reason = "late, but harms no other" if ticket.late else "fills spare capacity"
            return Send(best_offer(willing, ticket, now), reason)
        if now > ticket.waits_until(min(offer.forecast.ttft_s for offer in usable)):
            reason, allowed = _WAITED, usable
        else:
            reason, allowed = self.why_overdue(ticket, stuck_s, now), modest
        with_room = [offer for offer in allowed if offer.objection is not Objection.FULL]
        if not (reason and with_room):
            return Hold.WAIT
        least_harm = min(with_room, key=lambda o: (o.objection in _HARMFUL, o.forecast.ttft_s))
        return Send(least_harm, reason, overdue=True)


def awaited_backends(ticket: Ticket, offers: list[Offer]) -> Iterable[str]:
    """Returns the backends to reserve for a waiting ticket."""
    usable = [(o.scarcity, o.deployment.backend.name) for o in offers if o.objection not in _HARD]
    # For one that is late, one backend will do, and always the same one.
    return [min(usable)[1]] if ticket.late and usable else [name for _, name in usable]


def _on_time(ticket: Ticket, offer: Offer) -> Send:
    spilled = offer.spill and ticket.lane.preferred
    return Send(offer, "spilled to keep its target" if spilled else "expected to keep its target")


def _provider_anyway(offers: list[Offer]) -> Offer | None:
    """Returns the quickest offer if all are providers', where holding a request back helps none."""
    up = [offer for offer in offers if offer.objection not in (Objection.DOWN, Objection.MOVE)]
    if any(offer.deployment.latency.shares_device for offer in up):
        return None
    open_now = (o for o in up if o.objection not in (Objection.BUDGET, Objection.FULL))
    return min(open_now, key=lambda offer: offer.forecast.ttft_s, default=None)


def _owed_to_tenant(ticket: Ticket, offers: list[Offer], now: float) -> Offer | None:
    """Returns the quickest offer that objects only because of one much heavier tenant."""
    crowded = (
        offer
        for offer in offers
        if offer.objection in (Objection.SLOW, Objection.HARM, Objection.FULL)
        and ticket.due_at < math.inf
        and offer.deployment.backend.occupancy.tenants.crowds_out(ticket)
        and offer.deployment.backend.occupancy.sequences < offer.deployment.backend.capacity.slots
    )
    return min(crowded, key=lambda offer: offer.forecast.ttft_s, default=None)


def _refusal(ticket: Ticket, offers: list[Offer], now: float) -> Refuse | Hold:
    """Decides for a ticket whose deployments are all down or out of budget."""
    down = [offer.deployment.backend for offer in offers if offer.objection is Objection.DOWN]
    waits = (offer.budget_wait_s for offer in offers if offer.objection is Objection.BUDGET)
    error: GatewayError
    if any(offer.objection is Objection.MOVE for offer in offers):
        return Hold.WAIT
    if (soonest_s := min(waits, default=math.inf)) < math.inf:
        may_wait = now + soonest_s <= ticket.waits_until()
        error = Overloaded("its backends are rate-limited or over budget", retry_after_s=soonest_s)
    elif down:
        may_wait = not ticket.late  # Work with no target waits for them to return.
        if any(each.is_paused for each in down):
            longest_s = ticket.latency_class.max_wait_s
            may_wait |= now - ticket.arrived_at < (
                tuning.MAX_WAIT_FOR_RESUME_S if longest_s is None else longest_s
            )
        cause = "; ".join(f"backend {each.name} is down ({each.down_reason})" for each in down)
        error = Unavailable(cause, retry_after_s=2)
    else:
        may_wait, error = False, too_large(ticket, "its backends'")
    return (
        Hold.WAIT
        if may_wait and not (ticket.fallback_lane or ticket.has_next_model)
        else Refuse(error)
    )
