"""Turns a caller's request into a ticket: who asks, how urgent it is, and where it may go."""

import hashlib
import time
from dataclasses import dataclass

from msgspec.structs import replace

from laneway.config.schema import Config
from laneway.core.lane import Lane
from laneway.core.request import Call, prompt_bytes
from laneway.core.settings import Price
from laneway.fleet.registry import Fleet
from laneway.policy.classify import Classifier, Verdict
from laneway.policy.tenants import Tenants
from laneway.scheduling.prefixes import hash_prefixes
from laneway.scheduling.ticket import Ticket
from laneway.serving.caller import Caller
from laneway.serving.tenant_budgets import Spending
from laneway.telemetry.record import Record

_NOWHERE = Lane(())


@dataclass(slots=True)
class Accepted:
    call: Call
    verdict: Verdict
    ticket: Ticket
    fleet_version: int
    intake: "Intake"
    #: The dearest price by the token that its tenant's budget covers. None if there is no budget.
    price: Price | None = None

    def lane(self, fleet: Fleet) -> Lane:
        """Where it may go, as the fleet and the policy now are."""
        request, verdict, intake = self.call.request, self.verdict, self.intake
        if fleet.version != self.fleet_version:
            tenant = intake.tenants.get(self.ticket.tenant)
            more = intake.classifier.requirement(self.call, tenant, verdict.latency_class)
            verdict = replace(verdict, require=verdict.require | more)
        lane = fleet.lane(request, verdict, self.call.tuned)
        if self.price:
            lane = lane.only(lambda name: self.can_afford(fleet.backends[name].settings.price))
        tokens = self.ticket.prompt_bytes / 4 + (request.max_tokens or 0)
        return fleet.roomy(lane, request.model, tokens) if lane.backends else lane

    def cost(self, price: Price) -> float:
        return price.dollars(self.ticket.prompt_bytes / 4, 1000)

    def can_afford(self, price: Price) -> bool:
        return not self.price or self.cost(price) <= self.cost(self.price)

    @property
    def cache_salt(self) -> str:
        """Keeps tenants from sharing, and so from probing, an engine's prefix cache."""
        tenant = self.ticket.tenant
        return tenant and hashlib.sha256(tenant.encode()).hexdigest()[:32]


class Intake:
    def __init__(self, config: Config, fleet: Fleet) -> None:
        self.classifier = Classifier(config)
        self.spending = Spending()
        self._fleet = fleet
        self.configure(config, Tenants(config.tenants))

    def configure(self, config: Config, tenants: Tenants) -> None:
        self.tenants = tenants
        self.classifier.configure(config)
        self.spending.configure(config.tenants)

    def classify(self, caller: Caller, record: Record) -> tuple[Call, Verdict]:
        """Notes each thing in `record` once it is known, so that a refusal is counted under it."""
        tenant = caller.identify(self.tenants)
        record.tenant = tenant.name if tenant else ""
        call = caller.read()
        if tuned := self._fleet.find_tuned(record.tenant, call.request.model):
            call = replace(call, request=replace(call.request, model=tuned.base), tuned=tuned)
        verdict = self.classifier.classify(call, tenant, caller.arrived_at)
        record.classified(verdict.latency_class)
        self._fleet.check_model(call.request.model, tenant.models if tenant else None)
        record.model = call.request.model
        return call, verdict

    def accept(self, call: Call, verdict: Verdict, record: Record) -> Accepted:
        request = call.request
        text, size = prompt_bytes(request)
        embedding = "embeddings" in request.features
        owner = record.tenant, call.tuned.engine_name if call.tuned else request.model
        session = call.session or call.user
        record.ticket = ticket = Ticket(
            class_name=verdict.latency_class,
            latency_class=verdict.target,
            lane=_NOWHERE,
            arrived_at=record.arrived_at,
            prompt_bytes=size,
            tenant=record.tenant,
            model=request.model,
            max_tokens=1 if embedding else request.max_tokens,
            choice_count=request.choice_count,
            streaming=call.streaming,
            prefixes=() if embedding else hash_prefixes(text, owner),
            session=hash((owner, session)) if session else 0,
            wanted_ttft_s=call.wanted_ttft_s,
        )
        accepted = Accepted(call, verdict, ticket, self._fleet.version, self)
        ticket.lane = accepted.lane(self._fleet)
        if ticket.tenant in self.spending.budgets:
            self._keep_to_budget(accepted, time.monotonic())
        return accepted

    def _keep_to_budget(self, accepted: Accepted, now: float) -> None:
        """A tenant with no dollars left may still use the backends that are paid by the hour."""
        ticket = accepted.ticket
        prices = [self._fleet.backends[name].settings.price for name in ticket.lane.backends]
        accepted.price = max(prices, key=accepted.cost)
        cheapest = next((price for price in prices if not price.metered), accepted.price)
        if cheapest is not accepted.price and self.spending.wait_s(ticket, accepted.price, now) > 0:
            accepted.price = cheapest
            ticket.lane = accepted.lane(self._fleet)
        self.spending.check(ticket, accepted.price, now)
