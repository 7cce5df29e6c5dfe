"""Picks the few endpoints of a large fleet that are priced for one decision."""

from collections.abc import Iterable
from itertools import chain, islice

from laneway.scheduling import tuning
from laneway.scheduling.state.backend import Leg


def shortlist(legs: list[Leg], usual: Iterable[Leg], start: float) -> list[Leg]:
    """Returns a few healthy legs from the share `start` of `legs` on, plus those in `usual`."""
    first = int(start * len(legs))
    rotated = map(legs.__getitem__, chain(range(first, len(legs)), range(first)))
    up = (leg for leg in rotated if not leg.endpoint.down_reason)
    few = list(islice(up, tuning.SHORTLIST)) or legs[: tuning.SHORTLIST]
    return few + [leg for leg in usual if leg not in few and leg in legs]
