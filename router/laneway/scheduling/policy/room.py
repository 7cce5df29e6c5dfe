"""Checks that an endpoint has a slot, KV memory and a short enough queue for a request.

Without those, the request would wait inside the engine, where a more urgent one cannot pass it.
"""

import math

from laneway.scheduling import tuning
from laneway.scheduling.policy.tenants import slots_to_leave, tokens_to_leave
from laneway.scheduling.predict.others import unshared_tokens
from laneway.scheduling.state.placement import Candidate, Rejection
from laneway.scheduling.state.queued import QueuedRequest

# Nobody knows when a reply will end and free its slot and memory.
_SOON_S = 1.0


def free_slots(queued: QueuedRequest, candidate: Candidate, now: float) -> int:
    """Returns how many slots the request's tenant would have left once the request is running."""
    endpoint, victims = candidate.endpoint, candidate.victims
    if not (sequences := endpoint.sequences - sum(each.choice_count for each in victims)):
        return 0
    # Each unreachable replica is assumed to have as many requests there as this one.
    own = (endpoint.requests - len(victims)) * endpoint.sharers
    taken = max(sequences + endpoint.foreign_running, own) + queued.choice_count
    return endpoint.slots - taken - slots_to_leave(queued.tenant, endpoint, now)


def lack_of_room(
    queued: QueuedRequest, candidate: Candidate, slots: int, now: float
) -> tuple[Rejection, float] | None:
    """Returns what the endpoint lacks and for how long, or None. `slots` is from `free_slots`."""
    endpoint, victims = candidate.endpoint, candidate.victims
    used = endpoint.used_tokens - sum(each.prompt_tokens for each in victims)
    for_others = tokens_to_leave(queued.tenant, endpoint)
    has_host = endpoint.memory.host.size > endpoint.memory.size
    ceiling = tuning.KV_CEILING_WITH_HOST if has_host else tuning.KV_CEILING
    room = endpoint.memory.size * ceiling - used - for_others
    is_alone = endpoint.sequences == sum(each.choice_count for each in victims)
    may_not_fit = room < candidate.prediction.prompt_tokens and not is_alone
    if may_not_fit and room < unshared_tokens(queued, endpoint, candidate.prediction):
        return Rejection.FULL if for_others else Rejection.MEMORY, _SOON_S
    # One more slot than was learned may be tried, in case the figure is too low.
    if slots < (0 if endpoint.slots_are_declared else -1):
        return Rejection.FULL, _SOON_S
    # An overdue prompt does not count here, or a lost one would block the endpoint for good. Nor
    # does work that the engine runs in parallel with a new request, such as transcription.
    prediction = candidate.prediction
    backlog_s = min(prediction.backlog_s, prediction.ttft_s, endpoint.prefills.planned_s(now))
    target_s = queued.due_at - queued.arrived_at if queued.due_at < math.inf else tuning.BULK_TTFT_S
    if backlog_s > target_s and candidate.speed.shares_device:
        return Rejection.FULL, backlog_s - target_s
    return None
