"""The deployments that are open to a request."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property

from laneway.scheduling.state.backend import Deployment, Leg


@dataclass(frozen=True)
class Eligible:
    """Those to use first, and those to use when that keeps the target.

    It may hold a thousand deployments and serve many requests, so it caches what it works out.
    """

    preferred: tuple[Deployment, ...] = ()
    spill: tuple[Deployment, ...] = ()
    #: Ranks of those deployments that are not open to it.
    excluded: frozenset[Leg] = frozenset()

    def __hash__(self) -> int:
        return self._hash

    def __bool__(self) -> bool:
        return bool(self.preferred or self.spill)

    def __contains__(self, deployment: Deployment) -> bool:
        return deployment in self._members

    @cached_property
    def deployments(self) -> tuple[Deployment, ...]:
        return self.preferred + self.spill

    @cached_property
    def tiers(self) -> list[tuple[bool, list[Leg]]]:
        """Each tier that is not empty, with whether it is only for spills. The first is not."""
        tiers = filter(None, (self.preferred, self.spill))
        return [
            (number > 0, [leg for each in tier for leg in each.legs if leg not in self.excluded])
            for number, tier in enumerate(tiers)
        ]

    @cached_property
    def has_several_legs(self) -> bool:
        return sum(len(legs) for _, legs in self.tiers) > 1

    @cached_property
    def has_prices(self) -> bool:
        return any(each.price.metered for each in self.deployments)

    @cached_property
    def backend_names(self) -> frozenset[str]:
        return frozenset(each.backend.name for each in self.deployments)

    @cached_property
    def has_limits(self) -> bool:
        """Whether the operator has set a rate limit or a cap on any of them."""
        return any(each.budget.is_configured for each in self.deployments)

    def any_up(self) -> bool:
        return any(not leg.endpoint.down_reason for _, legs in self.tiers for leg in legs)

    def only(self, keep: Callable[[Deployment], bool]) -> "Eligible":
        preferred, spill = tuple(filter(keep, self.preferred)), tuple(filter(keep, self.spill))
        return Eligible(preferred, spill, self.excluded)

    def without(self, legs: Iterable[Leg]) -> "Eligible":
        """Leaves out these endpoints, and any deployment that has no other."""
        excluded = self.excluded.union(legs)
        return Eligible(self.preferred, self.spill, excluded).only(
            lambda each: not excluded.issuperset(each.legs)
        )

    def supporting(self, features: frozenset[str]) -> "Eligible":
        return self.only(lambda each: not each.missing(features)) if features else self

    def with_context_for(self, prompt_tokens: float, reply_tokens: float) -> "Eligible":
        """Keeps those whose context should hold a prompt and its reply; failing any, the largest.

        The prompt's length is an estimate, which alone must not send it out of the network. So if
        only hosted deployments are left, the owned ones that may yet hold it are kept too.
        """
        if (tokens := prompt_tokens + reply_tokens) <= self._smallest_context:
            return self
        needed = min(tokens, self.largest_context)
        likely = self.only(lambda each: _context(each) >= needed)
        if any("owned" in each.tags for each in likely.deployments):
            return likely
        least = min(needed, fewest_tokens(prompt_tokens) + reply_tokens)
        return self.only(lambda each: _context(each) >= (least if "owned" in each.tags else needed))

    @cached_property
    def largest_context(self) -> float:
        return max(map(_context, self.deployments), default=0)

    @cached_property
    def _members(self) -> frozenset[Deployment]:
        return frozenset(self.deployments)

    @cached_property
    def _hash(self) -> int:
        return hash((self.preferred, self.spill))

    @cached_property
    def _smallest_context(self) -> float:
        return min(map(_context, self.deployments), default=math.inf)


def fewest_tokens(estimate: float) -> float:
    """Returns the fewest tokens that a prompt is believed to have: one for every eight bytes."""
    return estimate / 2


def _context(deployment: Deployment) -> float:
    return deployment.context_tokens or math.inf
