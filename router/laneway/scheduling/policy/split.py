"""The terms of the cost that apply only where a request can be split between two engines."""

from collections.abc import Iterable

from msgspec.structs import replace

from laneway.scheduling import tuning
from laneway.scheduling.predict.first_token import chance_of_falling_behind
from laneway.scheduling.predict.others import delay_to_later_prompts
from laneway.scheduling.state.backend import Deployment, Role
from laneway.scheduling.state.demand import Headroom
from laneway.scheduling.state.placement import CLOSED, Candidate
from laneway.scheduling.state.queued import QueuedRequest


def best_prefill(decoder: Deployment, prefills: Iterable[Candidate], now: float) -> Candidate:
    """Picks the cheapest prefill for a decode engine, or failing that, one that may soon open."""

    def order(each: Candidate) -> tuple[bool, bool, float]:
        total = each.total + _failing_pair(decoder, each.deployment, now)
        return each.rejection in CLOSED, bool(each.rejection), total

    return min(prefills, key=order)


def add_prefill(candidate: Candidate, prefill: Candidate, now: float) -> None:
    """Adds a prefill's costs to its decode candidate, whose prediction already has the time."""
    candidate.prefill = prefill
    candidate.cost = candidate.cost.plus(replace(prefill.cost, miss=0.0, time=0.0))
    candidate.cost.transfer = _failing_pair(candidate.deployment, prefill.deployment, now)
    candidate.clears_in_s = max(candidate.clears_in_s, prefill.clears_in_s)
    if prefill.rejection and candidate.rejection not in CLOSED:
        candidate.rejection = prefill.rejection


def congestion(
    queued: QueuedRequest, candidate: Candidate, headroom: Headroom | None, now: float
) -> float:
    """Prices the interference between prefills and streams on one endpoint.

    A request gets its first token sooner on one engine than on two. Without this term, no request
    would be disaggregated until streams were nearly late, and by then the decode engine could not
    catch up.
    """
    target = queued.latency_class
    delay_s = delay_to_later_prompts(candidate, (headroom or target).tpot_s, now)
    share = delay_s / (target.ttft_s or tuning.BULK_TTFT_S)
    # A delay is not yet a miss, so its price stays under that of a spill.
    price = tuning.CONGESTION_PRICE * share / (1 + share / 2)
    if queued.has_deadline and candidate.leg.role is not Role.PREFILL:
        price += chance_of_falling_behind(queued, candidate, now)
    return price


def _failing_pair(decoder: Deployment, prefiller: Deployment, now: float) -> float:
    """Counts a split as a miss while those of its two engines keep failing."""
    in_a_row, last_at = decoder.failed_splits.get(prefiller.backend.name, (0, now))
    return float(in_a_row >= tuning.OUTLIERS and now < last_at + tuning.FAILING_PAIR_S)
