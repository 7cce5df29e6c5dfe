"""A request's life, from top to bottom. docs/architecture.md tells the same story."""

from dataclasses import dataclass, field
from time import monotonic

from msgspec.structs import replace

from laneway.config.sections import Tenant
from laneway.core.errors import GatewayError, InternalError, InvalidRequest, Saturated, Unavailable
from laneway.core.events import Explanation, Reply, Tokens
from laneway.core.request import Call, Request
from laneway.fleet.registry import Fleet
from laneway.policy.tenants import JOB_KEY_ID, Credential, Tenants
from laneway.serving.attempts import AttemptLoop
from laneway.serving.caller import Caller
from laneway.serving.drain import OpenCall, OpenCalls
from laneway.serving.explain import explain
from laneway.serving.fallback import FallbackPolicy
from laneway.serving.permits import Permits
from laneway.serving.queueing import Queueing
from laneway.serving.resolver import Classified, Resolver
from laneway.serving.retry import RetryLimits, RetryPolicy
from laneway.serving.shedding import LoadShedder
from laneway.serving.tenant_budgets import TenantBudgets, TokenHold
from laneway.serving.tokenizing import Tokenizing
from laneway.telemetry.observers import Observers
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
    observers: Observers
    open_calls: OpenCalls = field(default_factory=OpenCalls)
    _tokenizing: Tokenizing = field(default_factory=Tokenizing)

    async def serve(self, caller: Caller) -> Reply:
        """Answers one call, or raises a `GatewayError`. Cancelling it stops the engine."""
        with _Recording(caller, self.observers) as record, OpenCall(self.open_calls):
            models = await self.resolver.classify(caller, record)
            _, verdict = models[0]
            await self.shedder.admit(verdict, record.tenant, record.key_id == JOB_KEY_ID)
            with (
                self.resolver.classifier.counting(verdict, monotonic),
                self.budgets.hold_tokens(record) as tokens,
            ):
                fallback = FallbackPolicy(len(models))
                while True:
                    attempts_before = len(record.leases)
                    try:
                        return await self._serve_model(caller, record, models, fallback, tokens)
                    except GatewayError as error:
                        if record.has_streamed or tokens.was_refused:
                            raise
                        fallback.after_failure(error, len(record.leases) > attempts_before)
                        record.fell_back(error, monotonic())

    async def _serve_model(
        self,
        caller: Caller,
        record: RequestRecord,
        models: list[Classified],
        fallback: FallbackPolicy,
        tokens: TokenHold,
    ) -> Reply:
        resolver, budgets = self.resolver, self.budgets
        (call, verdict), *later = models[fallback.index :]
        await caller.permit.give_way()
        queued, find_eligible = resolver.queued(
            call, verdict, record, () if fallback.is_last else later
        )
        await caller.permit.give_way()
        queued.eligible, queued.has_next_model = budgets.affordable(queued), not fallback.is_last
        self.fleet.steer_from_failures(queued)
        await tokens.take(queued)
        request = resolver.upstream_request(call, queued)
        policy = RetryPolicy(
            self.retry_limits, request, queued, find_eligible, budgets.affordable, call.agent_mode
        )
        return await AttemptLoop(
            self.fleet, self.queueing, budgets, self.observers, caller, call, record, policy
        ).run()

    async def explain(self, caller: Caller) -> Explanation:
        """Says what `serve` would do with a call now. Nothing is reserved or observed."""
        record = RequestRecord(caller.request_id, caller.arrived_at)
        models = await self.resolver.classify(caller, record)
        fallback, passed_over = FallbackPolicy(len(models)), list[str]()
        while True:
            (call, verdict), *later = models[fallback.index :]
            try:
                queued, _ = self.resolver.queued(
                    call, verdict, record, () if fallback.is_last else later
                )
                fitting, queued.eligible = queued.eligible, self.budgets.affordable(queued)
                queued.has_next_model = not fallback.is_last
                self.budgets.check_tokens(queued)
                found = explain(call, verdict, queued, fitting, self.fleet, monotonic())
                return replace(found, requested_model=record.requested_model, fallbacks=passed_over)
            except GatewayError as error:
                fallback.after_failure(error, was_sent=False)
                passed_over.append(f"{call.request.model}: {error}")

    async def tokenize(self, caller: Caller, may_estimate: bool) -> Tokens:
        """Reads a call's prompt, as a backend that is open to it would. Nothing is charged."""
        record = RequestRecord(caller.request_id, caller.arrived_at)
        models = await self.resolver.classify(caller, record)
        await self.shedder.admit(models[0][1], record.tenant)
        fallback = FallbackPolicy(len(models))
        read = self._tokenizing.count if may_estimate else self._tokenizing.tokenize
        while True:
            call, verdict = models[fallback.index]
            try:
                queued, _ = self.resolver.queued(call, verdict, record)
                return await read(call.request, queued, self.fleet)
            except GatewayError as error:
                if not (may_estimate and isinstance(error, Unavailable | InvalidRequest)):
                    raise  # Another model's ids would be of no use.
                fallback.after_failure(error, was_sent=False)

    def sheds(
        self, request_id: str, credential: Credential, declared_class: str, is_read: bool = False
    ) -> bool:
        """Whether to refuse a call as `Saturated` before it costs more. If so, it is counted."""
        if verdict := self.shedder.refuses_unread(credential.name, declared_class, is_read):
            self.observers.shed(request_id, credential.name, credential.key_id, verdict)
        return bool(verdict)

    async def before_refusal(self, credential: Credential, error: GatewayError) -> None:
        """Delays an error as far as it takes to keep callers who retry at once from the CPU."""
        if isinstance(error, Saturated):
            await self.shedder.before_refusal()
        else:
            await self.permits.refusals.wait(credential.name)

    def refused(self, request_id: str, credential: Credential, error: GatewayError) -> None:
        """Reports a request that its server turned away before it was read."""
        if isinstance(error, Saturated):
            return  # `sheds` has reported it.
        record = RequestRecord(request_id, monotonic())
        record.identified(credential.name, credential.key_id)
        self.observers.request_started(record)
        record.failed(error)
        self.observers.request_ended(record)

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
        """Returns what policy requires of wherever a tenant's bulk work for a model is sent."""
        call = Call(request=Request(model=model), streaming=False)
        return self.resolver.classifier.requirement(call, self.tenants.get(tenant), "batch")


class _Recording:
    """Reports a request once, however its block ends. A crash becomes an `InternalError`."""

    __slots__ = ("_caller", "_observers", "_record")

    def __init__(self, caller: Caller, observers: Observers) -> None:
        self._caller, self._observers = caller, observers
        self._record = RequestRecord(
            caller.request_id, caller.arrived_at, caller.traceparent, caller.logs_success
        )

    def __enter__(self) -> RequestRecord:
        self._observers.request_started(self._record)
        return self._record

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        record = self._record
        try:
            if isinstance(error, GatewayError):
                record.failed(error)
            elif isinstance(error, Exception):
                record.failed(internal := InternalError(record.request_id))
                raise internal from error
        finally:
            record.ended(monotonic())
            self._caller.billed(record.dollars)
            self._observers.request_ended(record)
