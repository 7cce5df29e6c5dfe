"""Keeps one tenant from taking a whole endpoint that others also use."""

import math
from collections import Counter
from itertools import islice

from laneway.scheduling import tuning
from laneway.scheduling.state.endpoint import Endpoint


def slots_to_leave(tenant: str, endpoint: Endpoint, now: float) -> int:
    """Returns the slots that a tenant must leave free: one per four it holds, up to a sixteenth."""
    if not _is_shared(tenant, endpoint, now):
        return 0
    return min((endpoint.by_tenant[tenant] + 1) // 4, math.ceil(endpoint.slots / 16))


def tokens_to_leave(tenant: str, endpoint: Endpoint) -> int:
    """Returns the KV memory that a tenant with most of the sessions must leave for the others."""
    own = (sessions := endpoint.working_set).by_tenant[tenant]
    return others if own > (others := sessions.tokens - own) else 0


def crowds_others(tenant: str, endpoint: Endpoint, now: float) -> bool:
    """Whether a tenant has most of the sessions or requests on an endpoint that others use."""
    if not _is_shared(tenant, endpoint, now):
        return False
    return any(
        2 * held[tenant] > held.total()
        for held in (endpoint.working_set.by_tenant, endpoint.by_tenant)
    )


def harm_share(tenant: str, more: int, held: Counter[str]) -> float:
    """Returns the weight of a harm, which is low if it falls mostly on one heavier tenant."""
    if not held or (len(held) == 1 and tenant in held):
        return 1.0
    heaviest, most = held.most_common(1)[0]
    if heaviest == tenant or 2 * most < held.total():
        return 1.0
    return min(1.0, (held[tenant] + more) / most) ** 2


def _is_shared(tenant: str, endpoint: Endpoint, now: float) -> bool:
    latest = islice(reversed(endpoint.tenant_seen_at.items()), 2)
    return any(other != tenant and at > now - tuning.RECENT_S for other, at in latest)
