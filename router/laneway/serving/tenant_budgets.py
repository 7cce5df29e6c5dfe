"""Tenants' budgets. A request is charged its most when it is accepted, and its use when it ends."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from laneway.config.schema import Tenant
from laneway.core.errors import InvalidRequest, OverBudget
from laneway.core.settings import Limits, Price
from laneway.scheduling.budget import Budget, Charge, too_large
from laneway.scheduling.ticket import Ticket

USUAL_REPLY_TOKENS = 256

_FREE = Price()


class Tab(NamedTuple):
    tenant: str
    budget: Budget
    charge: Charge
    likely_tokens: float


class Spending:
    def __init__(self) -> None:
        self.budgets: dict[str, Budget] = {}
        #: The tenants whose budgets have changed. Whoever tells other replicas empties it.
        self.touched: set[str] = set()

    def configure(self, tenants: Sequence[Tenant]) -> None:
        kept, self.budgets = self.budgets, {}
        for tenant in tenants:
            if tenant.limits != Limits():
                self.budgets[tenant.name] = kept.get(tenant.name) or Budget(tenant.limits, _FREE)
                self.budgets[tenant.name].configure(tenant.limits, _FREE)

    def wait_s(self, ticket: Ticket, price: Price, now: float) -> float:
        """How long until the tenant can afford the request at this price."""
        budget = self.budgets[ticket.tenant]
        budget.price = price
        return budget.wait_s(ticket, ticket.prompt_bytes / 4, 0.0, now)

    def check(self, ticket: Ticket, price: Price, now: float) -> None:
        wait_s = self.wait_s(ticket, price, now)
        if wait_s == math.inf:
            cause = f"{too_large(ticket)} than the tenant's limits allow"
            raise InvalidRequest(cause, field="max_tokens")
        if wait_s > 0:
            raise OverBudget("the tenant's budget is spent for now", retry_after_s=wait_s)

    def charge(self, ticket: Ticket, price: Price, now: float) -> Tab:
        budget, prompt_tokens = self.budgets[ticket.tenant], ticket.prompt_bytes / 4
        reply_tokens = (ticket.max_tokens or USUAL_REPLY_TOKENS) * ticket.choice_count
        budget.price = price
        charge = budget.charge(ticket, prompt_tokens, reply_tokens, now)
        self.touched.add(ticket.tenant)
        return Tab(ticket.tenant, budget, charge, prompt_tokens + reply_tokens)

    def settle(self, tab: Tab, tokens: float, dollars: float, now: float) -> None:
        tab.budget.settle(tab.charge, tokens, dollars, now)
        tab.budget.correct(tokens - tab.likely_tokens, now)
        self.touched.add(tab.tenant)
