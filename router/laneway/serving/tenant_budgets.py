"""Enforces the limits of tenants and of API keys.

Each budget has an account, which is the name of its tenant or key. A request reserves tokens once,
and each of its attempts reserves dollars. The estimates use nothing that was learned from traffic,
since other tenants could influence that.
"""

import math
from collections.abc import Awaitable, Callable, Mapping, Sequence
from time import monotonic
from typing import Self

from msgspec.structs import replace

from laneway.config.tenants import Tenant
from laneway.core.durations import rough_duration
from laneway.core.errors import Forbidden, GatewayError, OverBudget
from laneway.core.limits import Limits
from laneway.scheduling import tuning
from laneway.scheduling.predict.usage import estimate, too_large
from laneway.scheduling.state.backend import Deployment
from laneway.scheduling.state.budget import Amount, Budget, Reservation
from laneway.scheduling.state.eligible import Eligible
from laneway.scheduling.state.meters import Cap, Charge
from laneway.scheduling.state.queued import Lease, QueuedRequest
from laneway.telemetry.record import RequestRecord

_NO_LIMITS = Limits()
_LEAST = Amount(requests=1, declared_tokens=1, most_tokens=1)


def key_account(tenant: str, key_id: str) -> str:
    """Names a key's budget. A tenant's account is its name, which cannot hold a space."""
    return f"{tenant} {key_id}"


class TenantBudgets:
    def __init__(self) -> None:
        #: By account. A key's budget includes its tenant's meters. Any change replaces the mapping.
        self.budgets: dict[str, Budget] = {}
        #: The budgets of tenants alone, without those of keys.
        self.of_tenants: dict[str, Budget] = {}
        #: If there are other replicas, this waits to learn whether charges fit beside theirs.
        self.confirm: Callable[[Sequence[Charge]], Awaitable[bool]] | None = None
        self._touched: set[str] = set()

    def configure(self, tenants: Sequence[Tenant]) -> None:
        kept, self.of_tenants = self.of_tenants, {}
        for tenant in tenants:
            if tenant.limits != _NO_LIMITS:
                budget = kept.get(tenant.name) or Budget(tenant.limits, "tenant")
                self.of_tenants[tenant.name] = budget
                if budget.limits != tenant.limits:
                    budget.configure(tenant.limits)
        of_keys = (each for each in self.budgets.items() if each[0] not in kept)
        self.budgets = self.of_tenants | {each[0]: self._under_tenant(*each) for each in of_keys}

    def limit_keys(self, limits: Mapping[str, Limits]) -> None:
        """Sets the limits of issued keys, by account. A key's limits never change."""
        self.budgets = self.of_tenants | {
            account: self.budgets.get(account) or self._under_tenant(account, Budget(own, "key"))
            for account, own in limits.items()
        }

    def affordable(self, queued: QueuedRequest, leaving: Lease | None = None) -> Eligible:
        """Returns the eligible deployments that a request's tenant can pay for now, or raises.

        `leaving` is a running attempt of the same request. Its unspent reservation counts as free.
        """
        if not (budget := self.budgets.get(queued.account)):
            return queued.eligible
        now, freed = monotonic(), _unspent(leaving) if leaving else 0.0
        refusals: dict[Deployment, GatewayError] = {}
        for each in queued.eligible.deployments:
            # The configuration's check of prices cannot know of keys, or of what a model is asked.
            if each.lacks_price_for(queued.audio) and budget.dollars_left(now) is not None:
                cause = f"{queued.model} has no price for this request, so a cap cannot count it"
                refusals[each] = Forbidden(cause)
            elif each.price.metered:
                amount = Amount(most_dollars=max(0, _most_dollars(queued, each) - freed))
                if refusal := _refusal(budget, amount, now, queued):
                    refusals[each] = refusal
        if not refusals:
            return queued.eligible
        kept = queued.eligible.only(lambda each: each not in refusals)
        for each in (leg.deployment for _, legs in kept.tiers for leg in legs):
            if each.budget.wait_s(estimate(queued, each, queued.rough_tokens), now) < math.inf:
                return kept
        raise min(refusals.values(), key=lambda error: error.retry_after_s or math.inf)

    def check_tokens(self, queued: QueuedRequest) -> None:
        """Raises if the limits on requests and tokens do not let a request in now."""
        budget = self.budgets.get(queued.account)
        if budget and (refusal := _refusal(budget, _tokens(queued), monotonic(), queued)):
            raise refusal

    def check_not_spent(self, account: str) -> None:
        """Raises if an account's limits would not let in even the smallest request now."""
        if refusal := _refusal(self.budgets[account], _LEAST, monotonic()):
            raise refusal

    def dollars_left(self, account: str) -> float | None:
        budget = self.budgets.get(account)
        return budget.dollars_left(monotonic()) if budget else None

    def spare_tokens(self, lease: Lease, within_rate: bool) -> float:
        """Returns the tokens per choice that the caps allow, beyond those already reserved.

        With `within_rate`, the tokens must also fit the deployment's rate limits now.
        """
        price, now = lease.deployment.price.dollars(0, 1), monotonic()
        free = min(each.tokens_within_caps(price, now) for each in self.of_lease(lease))
        if within_rate:
            free = min(free, lease.deployment.budget.tokens_within_rate(now))
        return free / lease.queued.choice_count

    def of_lease(self, lease: Lease) -> list[Budget]:
        """Returns the budgets that a lease draws on: its deployment's, and any of its account."""
        return [*filter(None, (lease.deployment.budget, self.budgets.get(lease.queued.account)))]

    def hold(self, queued: QueuedRequest) -> "AttemptHold | None":
        """Reserves the most that an attempt can cost. Returns None if no limit could apply."""
        has_limits = (
            queued.account in self.budgets or (queued.fallback or queued.eligible).has_limits
        )
        return AttemptHold(self, queued) if has_limits else None

    def touch(self, account: str) -> None:
        self._touched.update((account, _tenant_of(account)))

    def take_touched(self) -> set[str]:
        """Returns the accounts whose budgets have changed since the last call."""
        touched, self._touched = self._touched, set()
        return touched

    def _under_tenant(self, account: str, budget: Budget) -> Budget:
        budget.configure(budget.limits, self.of_tenants.get(_tenant_of(account)), overrides=False)
        return budget


class TokenHold:
    """A context manager that reserves a request's tokens, and on exit charges those used."""

    __slots__ = ("_budgets", "_record", "_reservation", "was_refused")

    def __init__(self, budgets: TenantBudgets, record: RequestRecord) -> None:
        self._budgets, self._record, self.was_refused = budgets, record, False
        self._reservation: Reservation | None = None

    def __enter__(self) -> Self:
        return self

    async def take(self, queued: QueuedRequest) -> None:
        """Reserves the tokens or raises. A fallback model reuses the first reservation."""
        budgets = self._budgets
        while not self._reservation and (budget := budgets.budgets.get(queued.account)):
            self.was_refused = True
            budgets.check_tokens(queued)
            self.was_refused = False
            self._reservation = reservation = budget.reserve(_tokens(queued), monotonic())
            budgets.touch(queued.account)
            charges = reservation.charges() if budgets.confirm else ()
            if budgets.confirm and charges and not await budgets.confirm(charges):
                self._reservation = None
                reservation.refund_request(monotonic())
                reservation.settle(0, 0.0, monotonic())
                budgets.touch(queued.account)

    def __exit__(self, *_: object) -> None:
        if self._reservation:
            self._reservation.settle(self._record.tokens, 0.0, monotonic())
            self._budgets.touch(self._record.account)


class AttemptHold:
    """Holds the most that one attempt can cost, until `settle` charges its result."""

    __slots__ = ("_budgets", "_covered", "_extensions", "_lease", "_queued", "_reservation")

    def __init__(self, budgets: TenantBudgets, queued: QueuedRequest) -> None:
        self._budgets, self._queued = budgets, queued
        self._lease: Lease | None = None
        self._reservation: Reservation | None = None
        #: `_covered` is how many tokens may arrive before more must be reserved. The running count
        #: is an estimate, so a reply with `max_tokens` is trusted up to twice that number.
        each = 2 * queued.max_tokens if queued.max_tokens else tuning.ASSUMED_MAX_TOKENS
        self._covered = each * queued.choice_count
        self._extensions: list[Reservation] = []
        self._hold((queued.fallback or queued.eligible).deployments)

    def narrow(self, lease: Lease) -> None:
        """Releases what was reserved for deployments that cost more than the chosen one."""
        self._lease = lease
        self._settle(0.0)
        self._hold((lease.deployment,))

    async def confirm(self, lease: Lease) -> bool:
        """Returns whether a lease may be used. Another replica may just have taken its budget."""
        if not (confirm := self._budgets.confirm):
            return True
        of_backend = lease.reservation
        charges = of_backend.charges() + (self._reservation.charges() if self._reservation else [])
        if charges and not await confirm(charges):
            of_backend.refund_request(monotonic())
            return False
        return not lease.result

    def cover(self, lease: Lease, tokens: int) -> float:
        """Extends the reservation as a reply grows, and returns how many more tokens may arrive."""
        if self._queued.max_tokens and tokens < self._covered:
            return self._covered - tokens
        if (wanted := tokens + tuning.ASSUMED_MAX_TOKENS // 2 - self._covered) > 0:
            now, price = monotonic(), lease.deployment.price.dollars(0, 1)
            budgets = self._budgets.of_lease(lease)
            if (free := min(each.tokens_within_caps(price, now) for each in budgets)) == math.inf:
                return math.inf
            if (more := int(min(wanted, free))) > 0:
                amount = Amount(most_tokens=more, most_dollars=more * price)
                self._extensions += [each.reserve(amount, now) for each in budgets]
                self._covered += more
                self._budgets.touch(self._queued.account)
        return self._covered - tokens

    def settle(self) -> None:
        for extension in self._extensions:
            extension.settle(0, 0.0, monotonic())
        self._settle(self._lease.result.dollars if self._lease and self._lease.result else 0.0)

    def _hold(self, deployments: Sequence[Deployment]) -> None:
        queued = self._queued
        if budget := self._budgets.budgets.get(queued.account):
            metered = (each for each in deployments if each.price.metered)
            dearest = max((_most_dollars(queued, each) for each in metered), default=0.0)
            self._reservation = budget.reserve(Amount(most_dollars=dearest), monotonic())
            self._budgets.touch(queued.account)

    def _settle(self, dollars: float) -> None:
        if reservation := self._reservation:
            self._reservation = None
            reservation.settle(0, dollars, monotonic())
            self._budgets.touch(self._queued.account)


def _tokens(queued: QueuedRequest) -> Amount:
    amount = estimate(queued, queued.eligible.deployments[0], queued.rough_tokens)
    reply_tokens = (queued.max_tokens or tuning.USUAL_REPLY_TOKENS) * queued.choice_count
    return replace(amount, likely_tokens=queued.rough_tokens + reply_tokens, most_dollars=0.0)


def _most_dollars(queued: QueuedRequest, deployment: Deployment) -> float:
    return estimate(queued, deployment, queued.rough_tokens).most_dollars


def _unspent(lease: Lease) -> float:
    spent = lease.deployment.price.dollars(lease.prompt_tokens, len(lease.arrivals))
    return _most_dollars(lease.queued, lease.deployment) - spent


def _tenant_of(account: str) -> str:
    return account.partition(" ")[0]


def _refusal(
    budget: Budget, amount: Amount, now: float, queued: QueuedRequest | None = None
) -> GatewayError | None:
    """Says which limit has no room for an amount, and when it will. Returns None if all have."""
    wait_s, meter = budget.longest_wait(amount, now)
    if not meter:
        return None
    if wait_s == math.inf:
        return too_large(queued, f"{meter.name} allows") if queued else None
    cause = f"{meter.name} of {meter.size:,.10g} is used up"
    if queued and isinstance(meter, Cap) and (left := meter.unspent(now)) > 0:
        wanted = amount.most_dollars or amount.most_tokens
        cause = (
            f"{meter.name} has {round(left, 6):,.10g} left, too little to reserve "
            f"{round(wanted, 6):,.10g} for this request{_reply_size(queued)}"
            f"{' as well as those already running' if wanted <= left else ''}"
        )
    return OverBudget(f"{cause}; there is room in {rough_duration(wait_s)}", retry_after_s=wait_s)


def _reply_size(queued: QueuedRequest) -> str:
    if queued.audio:
        return ""
    if queued.max_tokens:
        return f" with a max_tokens of {queued.max_tokens:,}"
    return f" and a {tuning.ASSUMED_MAX_TOKENS:,}-token reply"
