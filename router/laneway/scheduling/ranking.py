"""The one order among the deployments that could take a ticket. Lower is better."""

from laneway.scheduling import tuning
from laneway.scheduling.placement import Offer
from laneway.scheduling.ticket import Ticket

Rank = tuple[float, ...]

#: Why an offer loses at each key of `rank`.
_WHY_WORSE = (
    "objects",
    "has too little margin",
    "would miss the caller's own target",
    "is hot",
    "is saving its rate limit for a burst",
    "is only for spills",
    "is slower",
    "costs more",
    "would slow more bulk work",
    "would need preemption",
    "is slower, or fuller",
)
#: The keys before the tier. An offer with none of these flaws beats any in a later tier.
FLAWS = slice(5)


def rank(offer: Offer, ticket: Ticket, now: float, affordable: float = 0.0) -> Rank:
    """Ranks an offer. The times are those with no preemption, so judging can only raise a rank.

    A provider's scarcity counts against it once it is above `affordable`.
    """
    plain = offer.plain_forecast
    too_slow = ticket.wanted_ttft_s is not None and now + plain.ttft_s > ticket.wanted_at
    hurry_s = plain.ttft_s if too_slow else 0.0
    if ticket.latency_class.pick == "fastest" and not too_slow:
        hurry_s = plain.ttft_s
        is_agent = ticket.session and ticket.rough_tokens >= tuning.MIN_PAUSED_TOKENS
        if is_agent or not ticket.streaming:
            # An agent, like any caller that does not stream, waits for the end of its reply.
            hurry_s += offer.deployment.reply_tokens(ticket) * plain.step_s
    return (
        not offer.is_willing,
        offer.risky,
        too_slow,
        offer.deployment.backend.throttle.heat >= tuning.AVOIDED_HEAT,
        offer.scarcity > affordable,
        offer.spill,
        hurry_s,
        offer.dollars,
        offer.displacement,
        offer.preempts,
        # Its own prefill counts twice, since it also delays whoever comes next.
        plain.ttft_s + plain.prefill_s + plain.step_s + offer.memory_s,
    )


def ranks(offers: list[Offer], ticket: Ticket, now: float) -> dict[Offer, Rank]:
    """Ranks the willing offers against each other.

    A provider whose rate limit is running low loses its place, first to backends where streams
    already slow the bulk work, and at last to any.
    """
    affordable = min((offer.displacement for offer in offers if not offer.scarcity), default=0.0)
    return {offer: rank(offer, ticket, now, affordable) for offer in offers}


def best_offer(offers: list[Offer], ticket: Ticket, now: float) -> Offer:
    if len(offers) == 1:
        return offers[0]
    return min(offers, key=ranks(offers, ticket, now).__getitem__)


def why_worse(loser: Rank, winner: Rank) -> str:
    """Puts the first key on which two ranks differ into words."""
    for words, own, other in zip(_WHY_WORSE, loser, winner, strict=True):
        if own != other:
            return words if own > other else "is not needed"
    return "is no better"


def why_lost(offer: Offer, chosen: Offer | None) -> str:
    """Says why an offer was passed over, from no more than was worked out at the time."""
    if not (offer.is_willing and chosen):
        return str(offer.objection.value)
    if offer.risky and not chosen.risky:
        return _WHY_WORSE[1]
    return _WHY_WORSE[4] if offer.scarcity else why_worse(offer.best_rank, chosen.best_rank)
