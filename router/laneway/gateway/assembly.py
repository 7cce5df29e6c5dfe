"""Builds a gateway from its configuration, runs it, and takes it down in the right order."""

import asyncio
import logging
import os
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from functools import partial
from typing import TYPE_CHECKING

from laneway.admin.controls import Controls
from laneway.admin.ledger import Ledger, Spending
from laneway.admin.recent import RecentRequests
from laneway.admin.reports import RequestReport
from laneway.cluster.budget_sync import BudgetSync
from laneway.cluster.link import Link
from laneway.cluster.member import Member
from laneway.cluster.queries import Queries
from laneway.config.schema import Config
from laneway.config.sections import Tracing
from laneway.config.servers import Address
from laneway.core.errors import NotFound, SetupError
from laneway.core.supervise import supervise
from laneway.fleet.adapters import MakeAdapter, installed_adapter
from laneway.fleet.backend import DRAINED, PAUSED, Backend
from laneway.fleet.reconciler import Reconciler
from laneway.fleet.registry import Fleet, down_reasons
from laneway.fleet.thermal import ThermalMonitor
from laneway.gateway.host import memory_limit_bytes, open_file_limit
from laneway.gateway.listening import open_admin_port, open_servers
from laneway.gateway.reloading import check_reloadable
from laneway.gateway.siblings import Handover, Siblings
from laneway.gateway.sizer import Sizer
from laneway.gateway.spending import SpendingKeeper
from laneway.gateway.status import StatusReader
from laneway.jobs.service import Jobs
from laneway.policy.signing_keys import IssuerKeys
from laneway.policy.tenants import IssuedKeys, Tenants
from laneway.policy.tokens import TokenVerifier
from laneway.scheduling.scheduler import Scheduler
from laneway.servers.admin import AdminHandler
from laneway.servers.api.handler import ApiHandler
from laneway.servers.grpc.admin import AdminService
from laneway.servers.grpc.handler import GrpcHandler
from laneway.servers.grpc.services import add_services
from laneway.servers.tls import Certificates, CertificateStore
from laneway.serving.admission import AdmissionControl
from laneway.serving.dispatcher import Dispatcher
from laneway.serving.open_requests import OpenRequests
from laneway.serving.pacing import RefusalPacer
from laneway.serving.permits import Permits
from laneway.serving.queueing import Queueing
from laneway.serving.resolver import Resolver
from laneway.serving.retry import RetryLimits
from laneway.serving.shedding import LoadShedder
from laneway.serving.tenant_budgets import TenantBudgets
from laneway.serving.watchdog import Watchdog
from laneway.state.database import Database
from laneway.state.responses import ResponseStore
from laneway.telemetry.access_log import AccessLog
from laneway.telemetry.history import History
from laneway.telemetry.metrics import Metrics
from laneway.telemetry.observers import Observers, observe
from laneway.telemetry.request_log import RequestLog, RequestLogFile
from laneway.telemetry.request_metrics import RequestMetrics
from laneway.telemetry.snapshot import Snapshot

if TYPE_CHECKING:
    from laneway.telemetry.tracing import Tracer

# How long a new replica or worker leaves callers to the others, while it checks the backends.
WARM_UP_S = 5.0
CATCH_UP_EVERY_S = 1.0

log = logging.getLogger(__name__)


class Gateway:
    """One gateway process, or one worker: its servers, scheduler, fleet and background tasks."""

    def __init__(
        self,
        config: Config,
        make_adapter: MakeAdapter = installed_adapter,
        siblings: Siblings | None = None,
    ) -> None:
        #: Where each server listens, once running.
        self.addresses: dict[str, Address] = {}
        self.config, self.config_is_current = config, True
        self.scheduler, self.metrics, self.observers = Scheduler(), Metrics(), Observers()
        queueing, budgets = Queueing(self.scheduler), TenantBudgets()
        self._siblings, self._issued_keys, queries = siblings, IssuedKeys(), Queries()
        memory_bytes = memory_limit_bytes() // (siblings.count if siblings else 1)
        self._issuer_keys = IssuerKeys()
        tenants = self._read_tenants(config)
        self.permits = Permits(tenants, budgets, memory_bytes, open_file_limit())
        self.shedder = LoadShedder(self.permits)
        self.fleet = Fleet(self.scheduler, queueing.requeue)
        self._dispatcher = dispatcher = Dispatcher(
            self.permits,
            Resolver(config, self.fleet, self.permits),
            self.shedder,
            budgets,
            RetryLimits(config.failover),
            self.fleet,
            queueing,
            OpenRequests(self.observers),
        )
        self._admission = AdmissionControl(
            self.permits,
            self.shedder,
            dispatcher.resolver.classifier,
            dispatcher.open_requests,
            RefusalPacer(),
        )
        self.fleet.listeners += self._on_backend_change, self._note_models
        self._database = Database(config.state)
        self.jobs = Jobs(config.jobs, self._database, dispatcher, self.metrics)
        self._responses = ResponseStore(config.responses, self._database)
        self.api = ApiHandler(
            self._admission, dispatcher, self.jobs, self._responses, self.why_unready
        )
        self._certificates = CertificateStore(config.tls) if config.tls else None
        self._thermal = ThermalMonitor(self.fleet, self.scheduler)
        self._sizer = Sizer(self.fleet, self.jobs.worker.backlogs)
        self.history = History(time.monotonic, siblings.began_at if siblings else None)
        self._recent = RecentRequests(self.fleet, queries, self.observers.flush)
        self._ledger = Ledger(
            self._database,
            self.fleet,
            queries,
            self.observers.flush,
            self.metrics.usage_dropped.inc,
        )
        self._controls = Controls(
            self._database, self._issued_keys, self.permits, budgets, self.fleet, queries
        )
        self._log_file: RequestLogFile | None = None
        self._tracer = _tracer(config.tracing) if config.tracing else None
        self.observers.add([RequestMetrics(self.metrics), AccessLog(), self._request_log()])
        self.observers.add([self._tracer, self.history, self._sizer, self._recent, self._ledger])
        self._link = self._join(queries)
        shared = (
            self._link.member.budget_sync if self._link else BudgetSync(self.scheduler, budgets)
        )
        self._spending = SpendingKeeper(shared, self._database)
        self._status = StatusReader(
            self.fleet,
            self._thermal,
            budgets,
            self.jobs.worker,
            self._sizer,
            self._link if config.coordination else None,
            self.permits,
            self._spending.health,
            (self._ledger.health, self._controls.health),
            self._issuer_keys,
        )
        self._draining = False
        self._warm = False
        #: Why it does not listen yet, if that is for want of the state or the store.
        self._waiting_cause = ""
        self._health_changed = asyncio.Event()
        self._apply(config, dispatcher.tenants, None)
        self._reconciler = Reconciler(config, make_adapter, self.fleet, self._on_fleet_change)

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Opens the servers at once, and starts the backends behind them.

        If a backend cannot start, the block is cancelled and its `SetupError` is raised.
        """
        try:
            async with AsyncExitStack() as stack:
                if self._log_file:
                    stack.enter_context(self._log_file)
                if self._tracer:
                    stack.push_async_callback(self._tracer.close)
                stack.push_async_callback(self._reconciler.close)
                stack.push_async_callback(self._database.close)
                stack.push_async_callback(self._responses.flush)
                await self._read_state()
                stack.push_async_callback(self._controls.refresh)
                stack.push_async_callback(self._ledger.write)
                stack.push_async_callback(self._spending.sync)
                stack.callback(self.observers.flush)
                group = await stack.enter_async_context(asyncio.TaskGroup())
                if self._link:  # What has been spent must be known before anything more is.
                    stack.callback(
                        group.create_task(supervise("coordination", self._link.run)).cancel
                    )
                    await self._link.tried.wait()
                await self._start(stack)
                stack.callback(group.create_task(self._reconciler.confirm_start()).cancel)
                stack.callback(group.create_task(self._warm_up()).cancel)
                for name, run in self._background_tasks().items():
                    stack.callback(group.create_task(supervise(name, run)).cancel)
                stack.push_async_callback(self._dispatcher.open_requests.drain, 0)
                stack.callback(self.jobs.worker.leave)
                yield
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None

    async def reload(self, config: Config) -> None:
        """Applies a configuration in one pass of the event loop, or raises and applies nothing."""
        check_reloadable(self.config, config)
        tenants = await asyncio.to_thread(self._read_tenants, config)
        tls = config.tls
        certificates = await asyncio.to_thread(Certificates.read, tls) if tls else None
        await self._reconciler.change(config, lambda: self._apply(config, tenants, certificates))
        await self._read_state()

    async def reload_keys(self) -> None:
        """Reads the key files again, even if the rest of the configuration no longer loads."""
        config = self.config
        tenants = await asyncio.to_thread(self._read_tenants, config)
        if config is self.config:
            self.permits.configure(tenants)

    async def probed(self) -> None:
        """Returns when every backend has started and been checked once, up or not."""
        for backend in self.fleet:
            await backend.probed.wait()

    async def drain(self) -> None:
        """Turns unready at once, sends callers elsewhere, and lets open requests finish."""
        self._draining = True
        self._health_changed.set()
        log.info("draining", extra={"grace_s": self.config.shutdown_grace_s})
        self.jobs.worker.leave()
        await self._servers.drain(self.config.shutdown_delay_s)
        give_up_at = time.monotonic() + self.config.shutdown_grace_s
        await self._dispatcher.open_requests.drain(self.config.shutdown_grace_s)
        await self._servers.send_replies(give_up_at)

    async def why_unready(self, needs_backend: bool = True) -> str:
        if self._draining:
            return "the gateway is shutting down"
        if self._waiting_cause:
            return self._waiting_cause
        if not needs_backend:
            return "" if self._warm else "the backends have not been checked yet"
        # With every backend drained it must still be reached, to resume one.
        if any(each.down_reason in ("", PAUSED, DRAINED) for each in self.fleet):
            return ""
        return down_reasons(self.fleet)

    async def snapshot(self) -> Snapshot:
        self.observers.flush()
        return await self._status.snapshot(self.config, self.config_is_current)

    def recent_requests(self) -> list[RequestReport]:
        return self._recent.sample()

    async def find_requests(self, request_id: str) -> list[RequestReport]:
        with suppress(NotFound):
            return await self._recent.find(request_id)
        return []

    async def search_requests(self, text: str) -> list[RequestReport]:
        return await self._recent.search(text)

    async def spending(self) -> Spending | None:
        return await self._ledger.spending()

    def hear_sibling(self, update: bytes) -> None:
        if self._link:
            observe(self._link.hear_sibling, update)

    async def hand_over(self) -> Handover:
        sharers = self._link.member.sharers if self._link else 1
        return Handover(self._spending.known(), self._controls.known, sharers)

    async def _start(self, stack: AsyncExitStack) -> None:
        """Opens the servers and starts the backends. A worker first learns which of them are up."""
        admin = AdminService(self.permits, self._ledger, self._controls, self._recent)
        config, grpc = self.config, GrpcHandler(self._admission)
        self._grpc_health = add_services(grpc, self._dispatcher, self.jobs, admin)
        open_ = partial(
            open_servers, stack, config, self._certificates, self._admission, self.api, grpc
        )
        if self._siblings:
            await self._reconciler.start()
            await self._warm_up()
            await self._catch_up()
            self._servers = await open_(self._siblings.listen)
            return
        admin_port = await open_admin_port(stack, config, self._certificates, AdminHandler(self))
        await self._catch_up()
        self._servers = await open_(None)
        self.addresses = {"admin": admin_port} | self._servers.addresses
        log.info(
            "listening", extra={port_name: str(at) for port_name, at in self.addresses.items()}
        )
        await self._reconciler.start()

    def _read_tenants(self, config: Config) -> Tenants:
        tokens = TokenVerifier(config.jwt, self._issuer_keys) if config.jwt else None
        return Tenants(config.tenants, config.admin, self._issued_keys, tokens)

    async def _read_state(self) -> None:
        await self._controls.refresh()  # First, since a key may have caps.
        await self._spending.sync()

    async def _catch_up(self) -> None:
        """Waits until the gateway knows of earlier spending, drains and revoked keys."""
        while not await self._learn_from_sibling() and (cause := self._why_behind()):
            if cause != self._waiting_cause:
                self._waiting_cause = cause
                log.warning("not listening yet", extra={"cause": cause})
                if self._siblings:
                    self._siblings.report_waiting(cause)
            await asyncio.sleep(CATCH_UP_EVERY_S)
            await self._read_state()
        self._waiting_cause = ""

    async def _learn_from_sibling(self) -> bool:
        if not (
            self._siblings and self._link and (told := await self._siblings.ask_for_handover())
        ):
            return False
        if told.controls:
            self._controls.adopt(told.controls)
        self._spending.adopt(told.spending)
        self._link.member.sharers = max(self._link.member.sharers, told.sharers)
        return True

    def _why_behind(self) -> str:
        if self.config.admin and self._controls.known is None:
            return "`state` cannot be read, so drains and issued keys are unknown"
        if not self._spending.has_caps():
            return ""
        if not self._spending.has_read_state:
            return "`state` cannot be read, so what has been spent of each cap is unknown"
        has_own_state = self.config.coordination and "://" not in self.config.state
        if has_own_state and self._link and not self._link.has_read_store:
            return "`coordination` cannot be reached, so what other replicas have spent is unknown"
        return ""

    async def _warm_up(self) -> None:
        """Waits a while for each backend's first check. Until then, calls for it are refused."""
        with suppress(TimeoutError):
            async with asyncio.timeout(WARM_UP_S):
                await self.probed()
        self._warm = True

    def _request_log(self) -> RequestLog | None:
        if not self.config.request_log:
            return None
        if self._siblings:
            return RequestLog(self._siblings.write_log_line, self._siblings.log_secret)
        self._log_file = RequestLogFile(self.config.request_log)
        return RequestLog(self._log_file.write, os.urandom(16))

    def _background_tasks(self) -> dict[str, Callable[[], Awaitable[None]]]:
        dispatcher = self._dispatcher
        return {
            "readiness": self._publish_health,
            "discovery": self._reconciler.follow_pools,
            "watchdog": Watchdog(dispatcher.retry_limits, self.fleet, dispatcher.queueing).run,
            "GPU telemetry": self._thermal.run,
            "load shedding": partial(self.shedder.run, self.metrics.loop_lag.observe),
            "job worker": self.jobs.worker.run,
            "LoRA loader": self.jobs.loader.run,
            "spending": self._spending.run,
            "usage": self._ledger.run,
            "keys and drains": self._controls.run,
            "signing keys": self._issuer_keys.run,
            "response retention": self._responses.keep_purging,
        }

    def _apply(self, config: Config, tenants: Tenants, certificates: Certificates | None) -> None:
        """Gives every part the new configuration. Nothing here may fail or wait."""
        self.observers.flush()
        self.config, dispatcher = config, self._dispatcher
        observe(self.metrics.configure, config)
        self.jobs.settings, self._responses.settings = config.jobs, config.responses
        self.api.cors, self._ledger.settings = config.cors, config.admin
        self.jobs.worker.tuner.trainers.configure(config.trainers)
        self.permits.configure(tenants)
        jwt = config.jwt
        self._issuer_keys.follow(jwt.issuer if jwt and not jwt.jwks_file else "")
        dispatcher.resolver.configure(config)
        dispatcher.budgets.configure(config.tenants)
        dispatcher.retry_limits.configure(config.failover)
        if self._certificates and certificates:
            self._certificates.current = certificates

    def _join(self, queries: Queries) -> Link | None:
        """Returns the link to other replicas, if there are any. A worker counts as a replica."""
        siblings, store = self._siblings, None
        count, family = (siblings.count, siblings.family) if siblings else (1, "")
        if settings := self.config.coordination:
            from laneway.cluster.redis_transport import RedisTransport

            store, count = RedisTransport(settings), count * settings.assumed_replicas
        if not (store or siblings):
            return None
        budgets, sizer = self._dispatcher.budgets, self._sizer
        member = Member(self.scheduler, budgets, count, sizer.add_work, queries, family)
        sizer.on_work, budgets.confirm = member.note_work, member.confirmations.confirm
        broadcast = siblings.broadcast if siblings else None
        return Link(member, self._dispatcher.queueing.decide, store, broadcast)

    def _on_fleet_change(self) -> None:
        self._health_changed.set()
        self._sizer.configure(self.config)

    def _on_backend_change(self, _: Backend) -> None:
        self._dispatcher.queueing.decide()
        self._health_changed.set()

    def _note_models(self, backend: Backend) -> None:
        self.metrics.note_models(backend.settings.entry, backend.models)

    async def _publish_health(self) -> None:
        while True:
            self._health_changed.clear()
            self._grpc_health.set_serving(not await self.why_unready())
            await self._health_changed.wait()


def _tracer(settings: Tracing) -> "Tracer":
    try:
        from laneway.telemetry.tracing import Tracer
    except ImportError:
        raise SetupError("tracing: it needs Laneway's `otel` extra") from None
    return Tracer(settings)
