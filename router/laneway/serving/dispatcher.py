"""Serves a request from start to finish. docs/architecture.md describes the same steps."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from time import monotonic

from msgspec.structs import replace

from laneway.config.tenants import Tenant
from laneway.core.errors import GatewayError, InvalidRequest, Unavailable
from laneway.core.events import Explanation, Reply, Tokens
from laneway.core.request import Call, Request
from laneway.fleet.registry import Fleet
from laneway.policy.tenants import JOB_KEY_ID, Tenants
from laneway.serving.attempts import AttemptLoop
from laneway.serving.caller import Caller
from laneway.serving.explain import explain
from laneway.serving.fallback import first_answer
from laneway.serving.open_requests import OpenRequest, OpenRequests
from laneway.serving.pacing import FREE_PARSED_BYTES
from laneway.serving.permits import Permits
from laneway.serving.queueing import Queueing
from laneway.serving.resolver import Classified, Resolver
from laneway.serving.retry import RetryLimits, RetryPolicy
from laneway.serving.shedding import LoadShedder
from laneway.serving.split import Splits
from laneway.serving.tenant_budgets import TenantBudgets, TokenHold
from laneway.serving.tokenizing import Tokenizing
from laneway.telemetry.record import RequestRecord


@dataclass(slots=True)
class Dispatcher:
    permits: Permits
    resolver: Resolver
    shedder: LoadShedder
    budgets: TenantBudgets
    retry_limits: RetryLimits
    fleet: Fleet
    queueing: Queueing
    open_requests: OpenRequests
    _tokenizing: Tokenizing = field(default_factory=Tokenizing)
    _splits: Splits = field(default_factory=Splits)

    async def serve(self, caller: Caller) -> Reply:
        """Answers one call, or raises a `GatewayError`. Cancelling it stops the engine."""
        record = caller.new_record()
        with OpenRequest(self.open_requests, record) as request:
            models = await self.resolver.classify(caller, record)
            _, verdict = models[0]
            if turn := self.shedder.admit(verdict, record.tenant, record.key_id == JOB_KEY_ID):
                await turn
            if verdict.watched_user:
                request.hold(self.resolver.classifier.counting(verdict, monotonic))
            tokens = None
            if record.account in self.budgets.budgets:
                tokens = request.hold(TokenHold(self.budgets, record))
            if len(models) == 1:
                return await self._serve_model(caller, record, tokens, models[0], None)
            return await first_answer(
                models,
                record,
                partial(self._serve_model, caller, record, tokens),
                lambda _: not (record.has_streamed or (tokens and tokens.was_refused)),
            )

    async def _serve_model(
        self,
        caller: Caller,
        record: RequestRecord,
        tokens: TokenHold | None,
        model: Classified,
        later: Sequence[Classified] | None,
    ) -> Reply:
        call, permit = model[0], caller.permit
        if is_large := permit.held_bytes > FREE_PARSED_BYTES:
            await permit.give_way()
        request, queued, find_eligible = self.resolver.prepare(model, record, later)
        if is_large:
            await permit.give_way()
        if tokens:
            queued.eligible = self.budgets.affordable(queued)
        self.fleet.steer_from_failures(queued)
        if tokens:
            await tokens.take(queued)
        affordable = self.budgets.affordable
        policy = RetryPolicy(
            self.retry_limits, request, queued, find_eligible, affordable, call.agent_mode
        )
        if record.fallbacks and record.fallbacks[0][0] != record.model:
            policy.reason = "the request fell back after another model could not answer"
        shared = self.fleet, self.queueing, self._splits, self.budgets, self.open_requests.observers
        return await AttemptLoop(*shared, caller, call, record, policy).run()

    async def explain(self, caller: Caller) -> Explanation:
        """Returns what `serve` would do with a request now. Nothing is reserved or recorded."""
        record = caller.new_record()

        async def explain_for(model: Classified, later: Sequence[Classified] | None) -> Explanation:
            _, queued, _ = self.resolver.prepare(model, record, later)
            fitting, queued.eligible = queued.eligible, self.budgets.affordable(queued)
            self.budgets.check_tokens(queued)
            return explain(*model, queued, fitting, self.fleet, monotonic())

        models = await self.resolver.classify(caller, record)
        found = await first_answer(models, record, explain_for, lambda _: True)
        passed_over = [f"{model}: {error}" for model, error in record.fallbacks]
        return replace(found, requested_model=record.requested_model, fallbacks=passed_over)

    async def tokenize(self, caller: Caller, may_estimate: bool) -> Tokens:
        """Tokenizes a prompt on a backend that the request may use. Nothing is charged."""
        record = caller.new_record()
        read = self._tokenizing.count if may_estimate else self._tokenizing.tokenize

        async def read_for(model: Classified, _: object) -> Tokens:
            _, queued, _ = self.resolver.prepare(model, record, None)
            return await read(model[0].request, queued, self.fleet)

        def may_go_on(error: GatewayError) -> bool:  # Another model's ids would be of no use.
            return may_estimate and isinstance(error, Unavailable | InvalidRequest)

        models = await self.resolver.classify(caller, record)
        if turn := self.shedder.admit(models[0][1], record.tenant):
            await turn
        return await first_answer(models, record, read_for, may_go_on)

    @property
    def tenants(self) -> Tenants:
        return self.permits.tenants

    def list_models(self, tenant: Tenant | None) -> dict[str, int | None]:
        models, name = self.resolver.models(tenant), tenant and tenant.name
        tuned = (each for each in self.fleet.tuned.values() if each.tenant == (name or ""))
        return models | {each.name: models[each.base] for each in tuned if each.base in models}

    def sequences_on(self, backend: str) -> int:
        """Returns the sequences that every replica has on a backend."""
        return self.queueing.scheduler.backends[backend].sequences

    def requirement(self, tenant: str, model: str) -> frozenset[str]:
        """Returns the tags that policy requires of a backend for a tenant's batch work."""
        call = Call(request=Request(model=model), streaming=False)
        return self.resolver.classifier.requirement(call, self.tenants.get(tenant), "batch")
