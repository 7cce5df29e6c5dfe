"""A request's life, from top to bottom. docs/architecture.md tells the same story."""

import asyncio
import time
from functools import partial

from laneway.core.errors import Unavailable
from laneway.core.events import Explanation, Reply
from laneway.core.request import Call, Request
from laneway.fleet.registry import Fleet
from laneway.policy.tenants import Tenants
from laneway.serving.attempts import Commons, Journey
from laneway.serving.caller import Caller
from laneway.serving.explain import explain
from laneway.serving.intake import Intake
from laneway.serving.scope import Scope
from laneway.serving.shedding import LoadShedder
from laneway.serving.tenant_budgets import Tab
from laneway.telemetry.record import Record, Recorder

# Each pass over a prompt of this size takes a while, so other streams get a turn between passes.
LARGE_BYTES = 256 << 10
# A caller whose reply has just ended may be sending its next call on the same connection.
LULL_S = 0.25


class Dispatcher:
    def __init__(
        self, intake: Intake, commons: Commons, shedder: LoadShedder, recorder: Recorder
    ) -> None:
        self._intake = intake
        self._commons = commons
        self.shedder = shedder
        self._recorder = recorder
        self._open: set[Scope] = set()
        self._lull_at = 0.0
        self._closed = False

    async def serve(self, caller: Caller) -> Reply:
        """Answers one call, or raises a `GatewayError`. Cancelling it stops the engine."""
        record = Record(self._recorder, caller.request_id, caller.arrived_at)
        record.logs_success, record.traceparent = caller.logs_success, caller.traceparent
        with record, Scope() as own:
            if self._closed:
                raise _shutting_down()
            self._open.add(own)
            try:
                return await self._answer(caller, record)
            finally:
                self._open.remove(own)
                self._lull_at = time.monotonic() + LULL_S

    def explain(self, caller: Caller) -> Explanation:
        unreported = Record(self._recorder, caller.request_id, caller.arrived_at)
        accepted = self._intake.accept(*self._intake.classify(caller, unreported), unreported)
        commons = self._commons
        return explain(accepted, commons.fleet, commons.admission.scheduler, time.monotonic())

    @property
    def tenants(self) -> Tenants:
        return self._intake.tenants

    @property
    def fleet(self) -> Fleet:
        return self._commons.fleet

    def list_models(self, authorization: str) -> dict[str, int | None]:
        tenant = self.tenants.authenticate(authorization)
        models, name = self.fleet.models(tenant.models if tenant else None), tenant and tenant.name
        tuned = (each for each in self.fleet.tuned.values() if each.tenant == (name or ""))
        return models | {each.name: models[each.base] for each in tuned if each.base in models}

    def sequences_on(self, backend: str) -> int:
        """Those of every replica."""
        return self._commons.admission.scheduler.ledgers[backend].sequences

    def requirement(self, tenant: str, model: str) -> frozenset[str]:
        """What policy requires of wherever a tenant's bulk work for a model is sent."""
        call = Call(request=Request(model=model), streaming=False)
        return self._intake.classifier.requirement(call, self.tenants.get(tenant), "batch")

    async def drain(self, grace_s: float) -> None:
        """Waits for a lull. After `grace_s` it ends open calls with an error, and refuses more."""
        give_up_at = time.monotonic() + grace_s
        while (now := time.monotonic()) < give_up_at and (self._open or now < self._lull_at):
            await asyncio.sleep(0.02)
        self._closed = True
        while self._open:
            for scope in self._open:
                scope.cut_short(_shutting_down())
            await asyncio.sleep(0.02)

    async def _answer(self, caller: Caller, record: Record) -> Reply:
        intake, large = self._intake, caller.size_bytes > LARGE_BYTES
        call, verdict = intake.classify(caller, record)
        self.shedder.admit(verdict.target, caller.size_bytes)
        intake.classifier.opened(verdict, time.monotonic())
        tab = journey = None
        try:
            if large:
                await asyncio.sleep(0)
            accepted = intake.accept(call, verdict, record)
            if accepted.price:
                tab = intake.spending.charge(accepted.ticket, accepted.price, time.monotonic())
            if large:
                await asyncio.sleep(0)
            journey = Journey(self._commons, accepted, caller, record)
            return await journey.run()
        finally:
            if tab and journey and journey.hedge:  # It has been cancelled, and has yet to end.
                journey.hedge.add_done_callback(partial(self._settle, tab, record))
            elif tab:
                self._settle(tab, record)
            self.shedder.release(caller.size_bytes)
            intake.classifier.closed(verdict, time.monotonic())

    def _settle(self, tab: Tab, record: Record, *_: object) -> None:
        self._intake.spending.settle(tab, record.tokens, record.dollars, time.monotonic())


def _shutting_down() -> Unavailable:
    return Unavailable("the gateway is shutting down", retry_after_s=1)
