"""Judges one backend for one ticket: may it go there now, and how good would that be?

Everything is weighed in seconds and dollars. Nothing here changes any state.
"""

import math
from dataclasses import dataclass
from enum import Enum
from itertools import islice
from typing import NamedTuple

from laneway.scheduling.cooling import SHUNNED_HEAT
from laneway.scheduling.deadlines import PACE_SHARE
from laneway.scheduling.forecast import Forecast, forecast
from laneway.scheduling.ledger import Ledger
from laneway.scheduling.ticket import Lease, Ticket

MAX_PREEMPTIONS = 2
MAX_VICTIMS = 8
VICTIMS_AMONG = 256

# A prediction must clear its deadline by this many mean errors to count as safe.
MARGIN_ERRORS = 2.0

# Backfill leaves room for a more urgent class, in shares of that class's own targets:
BACKLOG_SHARE = 0.2  # the prefill backlog that it may join,
SHARED_STEP_SHARE = 0.5  # how long it may make a step that it shares with other prompts,
SLACK_SHARE = 0.7  # the slack that it must leave each stream,
STEP_SHARE = 0.8  # and how slow it may make a step.
SLOTS_SHARE = 0.9
UNGUARDED_BACKLOG_S = 0.5
RESAMPLE_STEPS_S = 2.0
HARMLESS_STALL_S = 0.03

# A provider's allowance is the fleet's burst buffer. It grows dearer between these shares of it.
AMPLE_SHARE = 0.5
SCARCE_SHARE = 0.1
LOWER_CLASS_RESERVE = 0.5


class Objection(Enum):
    NONE = "could take it"
    DOWN = "is down"
    BUDGET = "has too little budget left"
    FULL = "is full"
    HOT = "is being rested, since it is hot"
    SLOW = "would miss the target"
    HARM = "would make a running stream late"
    BUSY = "is kept clear for more urgent work"


class Guard(NamedTuple):
    """The tightest targets among more urgent classes that have lately wanted a backend."""

    ttft_s: float
    tpot_s: float


@dataclass(slots=True)
class Offer:
    forecast: Forecast
    objection: Objection
    spill: bool
    dollars: float
    #: It would keep the target only if the prediction's usual error went its way.
    risky: bool = False
    #: 0 while a provider's allowance is ample, rising through 1 as it runs low.
    scarcity: float = 0.0
    displacement: float = 0.0
    budget_wait_s: float = 0.0

    @property
    def is_willing(self) -> bool:
        return self.objection is Objection.NONE


def best_offer(offers: list[Offer], ticket: Ticket, now: float) -> Offer:
    """Safe before risky, cool before hot, preferred before spill, then cheap, then quick.

    A provider whose allowance is draining loses its place, first to backends where streams already
    slow the bulk work, and at last to any. `shortlist.most_promising` estimates this order, and
    must change with it.
    """
    affordable = min((offer.displacement for offer in offers if not offer.scarcity), default=0.0)

    def rank(offer: Offer) -> tuple[float, ...]:
        plan = offer.forecast
        too_slow = now + plan.ttft_s > ticket.wanted_at
        hot = plan.ledger.cooling.heat >= SHUNNED_HEAT
        first = offer.risky, too_slow, hot, offer.scarcity > affordable, offer.spill
        if ticket.latency_class.pick == "fastest" or (too_slow and ticket.wanted_ttft_s):
            return *first, plan.ttft_s, offer.dollars
        # Its own prefill counts twice, since it also delays whoever comes next.
        seconds = plan.ttft_s + plan.prefill_s + plan.step_s
        return *first, offer.dollars, offer.displacement, bool(plan.victims), seconds

    return offers[0] if len(offers) == 1 else min(offers, key=rank)


@dataclass(slots=True)
class Placement:
    """The judgement of backends for one ticket at one moment."""

    ticket: Ticket
    now: float
    cached_bytes: dict[str, int]

    def offer(self, ledger: Ledger, spill: bool, guard: Guard | None) -> Offer:
        ticket, now = self.ticket, self.now
        plan = forecast(ticket, ledger, self.cached_bytes.get(ledger.name, 0), now)
        offer = Offer(plan, Objection.NONE, spill, 0.0)
        if ledger.down_reason:
            offer.objection = Objection.DOWN
            return offer
        if ledger.budget.price.metered:
            reply_tokens = min(ledger.predictor.reply_tokens, ticket.max_tokens or math.inf)
            offer.dollars = ledger.budget.price.dollars(plan.prompt_tokens, reply_tokens)
        if ledger.budget.binds(now) and not self._within_budget(offer, guard):
            offer.objection = Objection.BUDGET
        elif not ticket.has_deadline:
            offer.objection = self._judge_backfill(plan, guard)
        else:
            self._judge_deadline(offer, guard)
            if offer.risky or not offer.is_willing:
                return self._with_preemption(offer, guard)
        return offer

    def is_ideal(self, offer: Offer) -> bool:
        """Whether no backend that is less promising, or in a later tier, could be better."""
        plan = offer.forecast
        flawed = offer.risky or offer.scarcity or plan.victims or plan.ledger.overdue_s(self.now)
        in_time = self.ticket.late or self.now + plan.ttft_s <= self.ticket.wanted_at
        cool = plan.ledger.cooling.heat < SHUNNED_HEAT
        return offer.is_willing and in_time and cool and not flawed

    def may_yet_keep(self, offer: Offer) -> bool:
        """Whether the backend could keep the target if all that stands in the way were gone."""
        plan, predictor = offer.forecast, offer.forecast.ledger.predictor
        best_step_s = predictor.step_s(1, plan.prompt_tokens)
        if offer.objection is Objection.DOWN or best_step_s > self._slowest_step_s:
            return False
        alone_s = plan.ttft_s - plan.wait_s - plan.steps * (plan.step_s - best_step_s)
        return self.now + offer.budget_wait_s + alone_s < self.ticket.due_at

    @property
    def _slowest_step_s(self) -> float:
        return (self.ticket.latency_class.tpot_s or math.inf) * PACE_SHARE

    def _within_budget(self, offer: Offer, guard: Guard | None) -> bool:
        ticket, plan, budget = self.ticket, offer.forecast, offer.forecast.ledger.budget
        reserve = LOWER_CLASS_RESERVE if guard or ticket.due_at == math.inf else 0.0
        offer.budget_wait_s = budget.wait_s(ticket, plan.prompt_tokens, reserve, self.now)
        offer.scarcity = max(
            0.0, (AMPLE_SHARE - budget.share_left(self.now)) / (AMPLE_SHARE - SCARCE_SHARE)
        )
        return offer.budget_wait_s <= 0

    def _judge_deadline(self, offer: Offer, guard: Guard | None) -> None:
        plan, ledger = offer.forecast, offer.forecast.ledger
        margin_s = MARGIN_ERRORS * ledger.predictor.error * (plan.ttft_s + 0.05)
        spare_s = self.ticket.due_at - self.now - plan.ttft_s
        offer.risky = spare_s < margin_s or self._is_full(plan, 1.0, may_try=False)
        offer.risky |= ledger.sequences >= ledger.capacity.warm_slots(self.now)
        offer.displacement = ledger.displacement()
        if self._is_full(plan, 1.0):
            offer.objection = Objection.FULL
        elif spare_s < 0 or plan.step_s > self._slowest_step_s:
            offer.objection = Objection.SLOW
        elif self._harms(plan, margin_s / 2):
            offer.objection = Objection.HARM
        elif guard and self._crowds(plan, guard):
            offer.objection = Objection.BUSY
        else:
            offer.objection = Objection.NONE

    def _judge_backfill(self, plan: Forecast, guard: Guard | None) -> Objection:
        """For work with no deadline to keep, which is sent only when it can start at once."""
        ledger, target = plan.ledger, self.ticket.latency_class
        if self._is_full(plan, 1.0) or ledger.sequences >= ledger.capacity.warm_slots(self.now):
            return Objection.FULL
        if not self.ticket.late and ledger.cooling.refuses_bulk(ledger.sequences, self.now):
            return Objection.HOT
        if self._harms(plan, 0.0):
            return Objection.HARM
        if guard is None and target.ttft_s:  # A late ticket leaves room for its own class.
            guard = Guard(target.ttft_s, math.inf)
        if guard is None:
            backlogged = plan.wait_s > UNGUARDED_BACKLOG_S + plan.step_s
            return Objection.BUSY if backlogged else Objection.NONE
        # Steps can be timed only while nothing is being prefilled.
        untimed = not ledger.hosted and self.now - ledger.drained_at > RESAMPLE_STEPS_S
        if ledger.prefills and untimed:
            return Objection.BUSY
        return Objection.BUSY if self._crowds(plan, guard) else Objection.NONE

    def _is_full(self, plan: Forecast, share: float, may_try: bool = True) -> bool:
        """With `may_try`, a learned limit that is on trial may be passed by a little."""
        ledger, capacity = plan.ledger, plan.ledger.capacity
        sequences, context = ledger.sequences, ledger.context_tokens
        for victim in plan.victims:
            sequences -= victim.ticket.choice_count
            context -= victim.prompt_tokens
        if not sequences:
            return False
        on_trial = may_try and capacity.on_trial(self.now)
        slots = capacity.slots + 2 if on_trial else max(1, int(capacity.slots * share))
        own = len(ledger.charges) - len(plan.victims)
        # Peers that cannot be heard are taken to have as many there as this replica.
        taken = max(sequences + capacity.foreign_running, own * capacity.sharers)
        return (
            taken + self.ticket.choice_count > slots
            or context + plan.prompt_tokens > capacity.context_tokens * share
        )

    def _harms(self, plan: Forecast, spare_s: float) -> bool:
        """Each step of its prefill still gives every stream a token, and so a later deadline."""
        ledger = plan.ledger
        if not (ledger.promises or ledger.peer_streams):
            return False
        if ledger.hosted and plan.stall_ends_at - self.now - plan.step_s < HARMLESS_STALL_S:
            return False  # A provider's streams run late for reasons of its own.
        stall_until, tpot_s = ledger.promises.tightest(
            self.ticket.latency_class.priority, self.now, ledger.predictor.tokens_per_delta
        )
        if stall_until == math.inf:
            return False
        if plan.step_s > tpot_s * PACE_SHARE and not ledger.hosted:
            return True
        earned_s = max(0, plan.steps - 1) * min(tpot_s, 1.0)
        return plan.stall_ends_at + spare_s > stall_until + earned_s

    def _crowds(self, plan: Forecast, guard: Guard) -> bool:
        """Whether it would leave a more urgent request no way to start in time."""
        ledger = plan.ledger
        if not ledger.sequences:
            return False
        # On a backend too slow for the target at any load, the limit is relative to its best.
        slowest_step_s = max(guard.tpot_s * STEP_SHARE, 1.5 * ledger.predictor.step_s(1, 0))
        return (
            self._lengthens_backlog(plan, guard)
            or plan.step_s > slowest_step_s
            or self._is_full(plan, SLOTS_SHARE)
            or self._harms(plan, guard.ttft_s * SLACK_SHARE)
        )

    def _lengthens_backlog(self, plan: Forecast, guard: Guard) -> bool:
        """It should arrive just in time for the engine's next step, and not make that step long."""
        ledger = plan.ledger
        if not ledger.prefills or plan.wait_s <= guard.ttft_s * BACKLOG_SHARE:
            return False
        next_step_at = ledger.backlog.last_step_at
        if ledger.hosted or not 0 <= next_step_at - self.now <= guard.ttft_s * BACKLOG_SHARE:
            return True
        return plan.stall_ends_at - next_step_at > guard.ttft_s * SHARED_STEP_SHARE

    def _with_preemption(self, plain: Offer, guard: Guard | None) -> Offer:
        """Stops the newest bulk work first, since it has the least to lose."""
        ledger, best = plain.forecast.ledger, plain
        victims: tuple[Lease, ...] = ()
        for lease in islice(reversed(ledger.charges), VICTIMS_AMONG):
            if len(victims) == MAX_VICTIMS:
                break
            if not self._may_preempt(lease):
                continue
            victims += (lease,)
            cached_bytes = self.cached_bytes.get(ledger.name, 0)
            plan = forecast(self.ticket, ledger, cached_bytes, self.now, victims)
            offer = Offer(plan, Objection.NONE, plain.spill, plain.dollars, scarcity=plain.scarcity)
            self._judge_deadline(offer, guard)
            if offer.is_willing:
                if not offer.risky:
                    return offer
                if not best.is_willing:
                    best = offer
            crowded = self._is_full(plan, 1.0, may_try=False) or plan.step_s > self._slowest_step_s
            if lease.arrivals and not crowded:
                break  # Only prefills delay it, and there are no more to stop.
        return best

    def _may_preempt(self, lease: Lease) -> bool:
        victim = lease.ticket
        return (
            victim.latency_class.preemptible
            and victim.latency_class.priority < self.ticket.latency_class.priority
            and not lease.protected
            and victim.preemptions < MAX_PREEMPTIONS
            and not (victim.streaming and lease.arrivals)
        )
