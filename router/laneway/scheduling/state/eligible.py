"""The deployments that a request may use."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property

from laneway.scheduling.state.backend import Deployment, Leg, Role


@dataclass(frozen=True)
class Eligible:
    """A request's preferred deployments, and those that it may spill to in order to meet its
    target.

    One instance may hold a thousand deployments and serve many requests, so its properties are
    cached.
    """

    preferred: tuple[Deployment, ...] = ()
    spill: tuple[Deployment, ...] = ()
    #: Endpoints that the request may not use in one role. `Role.WHOLE` excludes every role.
    excluded: frozenset[Leg] = frozenset()

    def __hash__(self) -> int:
        return self._hash

    def __bool__(self) -> bool:
        return bool(self.tiers)

    def __contains__(self, deployment: Deployment) -> bool:
        return deployment in self._members

    @cached_property
    def deployments(self) -> tuple[Deployment, ...]:
        return self.preferred + self.spill

    @cached_property
    def tiers(self) -> list[tuple[bool, list[Leg]]]:
        """For each non-empty tier, whether it is for spills, and the legs that could reply."""
        tiers = (
            [leg for each in tier for leg in self._replying_legs(each)]
            for tier in (self.preferred, self.spill)
        )
        return [(number > 0, legs) for number, legs in enumerate(filter(None, tiers))]

    @cached_property
    def prefill_legs(self) -> list[Leg]:
        """The legs that could prefill for another."""
        prefillers = (each for each in self.deployments if each.prefills_for_others)
        return [leg for each in prefillers for leg in self._open_legs(each, Role.PREFILL)]

    def partners(self, decoder: Deployment) -> list[Leg]:
        """Returns the legs whose prefill a deployment could read. Its own may be among them."""
        if (kind := (decoder.pairing, decoder.cache_format)) not in self._partners:
            fitting = (leg for leg in self.prefill_legs if decoder.can_take_from(leg.deployment))
            self._partners[kind] = list(fitting)
        return self._partners[kind]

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
        up = (leg for _, legs in self.tiers for leg in legs if not leg.endpoint.down_reason)
        return any(leg.role is Role.WHOLE or self._has_partner_up(leg.deployment) for leg in up)

    def only(self, keep: Callable[[Deployment], bool]) -> "Eligible":
        preferred, spill = tuple(filter(keep, self.preferred)), tuple(filter(keep, self.spill))
        return Eligible(preferred, spill, self.excluded)

    def without(self, legs: Iterable[Leg]) -> "Eligible":
        """Leaves out these endpoints, and any deployment that has no other."""
        excluded = self.excluded.union(legs)
        return Eligible(self.preferred, self.spill, excluded).only(
            lambda each: not excluded.issuperset(each.legs)
        )

    def unsplit(self) -> "Eligible":
        """Keeps only the ways of serving a request whole."""
        return self.without(self.prefill_legs)

    def supporting(self, features: frozenset[str]) -> "Eligible":
        if not features:
            return self
        unable = [leg for leg in self.prefill_legs if leg.deployment.lacks_if_split & features]
        return (self.without(unable) if unable else self).only(lambda d: not d.missing(features))

    def with_context_for(self, prompt_tokens: float, reply_tokens: float) -> "Eligible":
        """Keeps the deployments whose context should hold the prompt and reply, or else the
        largest.

        The prompt's length is an estimate, and an estimate alone must not send a prompt to a
        provider. So if only hosted deployments remain, the owned ones that might still hold the
        prompt are kept too.
        """
        if (tokens := prompt_tokens + reply_tokens) <= self._smallest_context:
            return self
        needed = min(tokens, self.largest_context)
        likely = self.only(lambda each: _context(each) >= needed)
        if any("owned" in leg.deployment.tags for _, legs in likely.tiers for leg in legs):
            return likely
        least = min(needed, fewest_tokens(prompt_tokens) + reply_tokens)
        possible = self.only(lambda d: _context(d) >= (least if "owned" in d.tags else needed))
        return possible or self  # It may have left a decode engine with no prefill engine.

    @cached_property
    def largest_context(self) -> float:
        return max((_context(leg.deployment) for _, legs in self.tiers for leg in legs), default=0)

    def _replying_legs(self, deployment: Deployment) -> list[Leg]:
        legs = self._open_legs(deployment, Role.WHOLE) if deployment.serves_whole else []
        partners = self.partners(deployment) if deployment.takes_transfers else ()
        if any(each.deployment is not deployment for each in partners):
            return legs + self._open_legs(deployment, Role.DECODE)
        return legs

    def _open_legs(self, deployment: Deployment, role: Role) -> list[Leg]:
        legs = (leg.in_role(role) for leg in deployment.legs if leg not in self.excluded)
        return [leg for leg in legs if leg not in self.excluded]

    def _has_partner_up(self, decoder: Deployment) -> bool:
        others = (each for each in self.partners(decoder) if each.deployment is not decoder)
        return any(not each.endpoint.down_reason for each in others)

    @cached_property
    def _partners(self) -> dict[object, list[Leg]]:
        return {}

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
