"""Builds a gateway from its configuration, runs it, and takes it down in the right order."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from typing import TYPE_CHECKING

from laneway.admin.controls import Controls
from laneway.admin.ledger import Ledger
from laneway.admin.recent import RecentRequests
from laneway.config.schema import Address, Config, Coordination, Tracing
from laneway.core.errors import SetupError
from laneway.core.supervise import supervise
from laneway.doors.admin import AdminDoor
from laneway.doors.api.door import ApiDoor
from laneway.doors.grpc.admin import AdminService
from laneway.doors.tls import Certificates, CertificateStore
from laneway.fleet.adapters import MakeAdapter, installed_adapter
from laneway.fleet.backend import DRAINED, PAUSED, Backend
from laneway.fleet.reconciler import Reconciler
from laneway.fleet.registry import Fleet, down_reasons
from laneway.fleet.thermal import ThermalMonitor
from laneway.gateway.host import memory_limit_bytes, open_file_limit
from laneway.gateway.listening import open_doors
from laneway.gateway.sizer import Sizer
from laneway.gateway.spending import SpendingKeeper
from laneway.gateway.status import StatusReader
from laneway.jobs.service import Jobs
from laneway.policy.tenants import IssuedKeys, Tenants
from laneway.replicas.budget_sync import BudgetSync
from laneway.scheduling.scheduler import Scheduler
from laneway.serving.admission import Admission
from laneway.serving.dispatcher import Dispatcher
from laneway.serving.gate import Gate
from laneway.serving.resolver import Resolver
from laneway.serving.retry import RetryLimits
from laneway.serving.shedding import LoadShedder
from laneway.serving.tenant_budgets import TenantBudgets
from laneway.serving.watchdog import Watchdog
from laneway.state.database import Database
from laneway.state.responses import ResponseStore
from laneway.telemetry.access_log import AccessLog
from laneway.telemetry.gauges import Gauges
from laneway.telemetry.history import History
from laneway.telemetry.metrics import Metrics
from laneway.telemetry.observers import Observers, observe
from laneway.telemetry.request_log import RequestLog
from laneway.telemetry.request_metrics import RequestMetrics
from laneway.telemetry.snapshot import Snapshot

if TYPE_CHECKING:
    from laneway.replicas.link import Link
    from laneway.telemetry.tracing import Tracer

log = logging.getLogger(__name__)


class Gateway:
    def __init__(self, config: Config, make_adapter: MakeAdapter = installed_adapter) -> None:
        #: Where each door listens, once running.
        self.addresses: dict[str, Address] = {}
        self.config, self.config_is_current = config, True
        self.scheduler, self.metrics, self.observers = Scheduler(), Metrics(), Observers()
        admission, budgets = Admission(self.scheduler), TenantBudgets()
        self._issued_keys = IssuedKeys()
        tenants = Tenants(config.tenants, config.admin, self._issued_keys)
        self.gate = Gate(tenants, budgets, memory_limit_bytes(), open_file_limit())
        self.shedder = LoadShedder(config.classes, self.gate)
        self.fleet = Fleet(self.scheduler, admission.requeue)
        self._dispatcher = dispatcher = Dispatcher(
            self.gate,
            Resolver(config, self.fleet, self.gate),
            self.shedder,
            budgets,
            RetryLimits(config.failover),
            self.fleet,
            admission,
            self.observers,
        )
        self.fleet.listeners += self._on_backend_change, self._note_models
        self._database = Database(config.state)
        self.jobs = Jobs(config.jobs, self._database, dispatcher, self.metrics)
        self._responses = ResponseStore(config.responses, self._database)
        self.api = ApiDoor(dispatcher, self.jobs, self._responses)
        self._certificates = CertificateStore(config.tls) if config.tls else None
        self._thermal = ThermalMonitor(self.fleet, self.scheduler)
        self._sizer = Sizer(self.fleet, self.jobs.worker.backlogs)
        self._history = History(time.monotonic)
        self._recent = RecentRequests(self.fleet)
        self._ledger = Ledger(self._database, self.fleet, self.metrics.usage_dropped.inc)
        self._controls = Controls(
            self._database, self._issued_keys, self.gate, self.fleet, self._has_peers
        )
        self._request_log = RequestLog(config.request_log) if config.request_log else None
        self._tracer = _tracer(config.tracing) if config.tracing else None
        self.observers.add([RequestMetrics(self.metrics), AccessLog(), self._request_log])
        self.observers.add([self._tracer, self._history, self._sizer, self._recent, self._ledger])
        self._link = self._join(config.coordination) if config.coordination else None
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
            self._link,
            self.gate,
            self._spending.health,
            (self._ledger.health, self._controls.health),
        )
        self._draining = False
        self._health_changed = asyncio.Event()
        self._apply(config, dispatcher.tenants, None)
        self._reconciler = Reconciler(config, make_adapter, self.fleet, self._on_fleet_change)
        self.metrics.registry.register(Gauges(self.snapshot))

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Opens the doors at once, and starts the backends behind them.

        If a backend cannot start, the block is cancelled and its `SetupError` is raised.
        """
        try:
            async with AsyncExitStack() as stack:
                if self._request_log:
                    stack.enter_context(self._request_log)
                if self._tracer:
                    stack.push_async_callback(self._tracer.close)
                stack.push_async_callback(self._reconciler.close)
                stack.push_async_callback(self._database.close)
                stack.push_async_callback(self._responses.flush)
                await asyncio.gather(self._spending.sync(), self._controls.refresh())
                stack.push_async_callback(self._ledger.write)
                stack.push_async_callback(self._spending.sync)
                group = await stack.enter_async_context(asyncio.TaskGroup())
                if self._link:  # What has been spent must be known before anything more is.
                    stack.callback(
                        group.create_task(supervise("coordination", self._link.run)).cancel
                    )
                    await self._link.tried.wait()
                admin = AdminDoor(
                    self.metrics, self.why_unready, self.snapshot, self._history, self._recent
                )
                self._doors = await open_doors(
                    stack,
                    self.config,
                    self._certificates,
                    self._dispatcher,
                    self.jobs,
                    self.api,
                    admin,
                    AdminService(self.gate, self._ledger, self._controls, self._recent),
                )
                self.addresses = self._doors.addresses
                log.info("listening", extra={door: str(at) for door, at in self.addresses.items()})
                await self._reconciler.start()
                stack.callback(group.create_task(self._reconciler.confirm_start()).cancel)
                for name, run in self._background_tasks().items():
                    stack.callback(group.create_task(supervise(name, run)).cancel)
                stack.push_async_callback(self._dispatcher.open_calls.drain, 0)
                stack.callback(self.jobs.worker.leave)
                yield
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None

    async def reload(self, config: Config) -> None:
        """Applies all of it between two passes of the event loop, or raises and applies none."""
        if fixed := _needs_restart(self.config, config):
            raise SetupError(f"a change of `{fixed}` needs a restart")
        tenants = Tenants(config.tenants, config.admin, self._issued_keys)
        certificates = Certificates.read(config.tls) if config.tls else None
        await self._reconciler.change(config, lambda: self._apply(config, tenants, certificates))
        await asyncio.gather(self._spending.sync(), self._controls.refresh())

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
        await self._doors.drain(self.config.shutdown_delay_s)
        await self._dispatcher.open_calls.drain(self.config.shutdown_grace_s)

    def why_unready(self, needs_backend: bool = True) -> str:
        if self._draining:
            return "the gateway is shutting down"
        # With every backend drained it must still be reached, to resume one.
        if not needs_backend or any(
            each.down_reason in ("", PAUSED, DRAINED) for each in self.fleet
        ):
            return ""
        return down_reasons(self.fleet)

    def snapshot(self) -> Snapshot:
        return self._status.snapshot(self.config, self.config_is_current)

    def _background_tasks(self) -> dict[str, Callable[[], Awaitable[None]]]:
        dispatcher = self._dispatcher
        return {
            "readiness": self._publish_health,
            "discovery": self._reconciler.follow_pools,
            "watchdog": Watchdog(dispatcher.retry_limits, self.fleet, dispatcher.admission).run,
            "GPU telemetry": self._thermal.run,
            "load shedding": partial(self.shedder.run, self.metrics.loop_lag.observe),
            "job worker": self.jobs.worker.run,
            "LoRA loader": self.jobs.loader.run,
            "spending": self._spending.run,
            "usage": self._ledger.run,
            "keys and drains": self._controls.run,
            "response retention": self._responses.keep_purging,
        }

    def _apply(self, config: Config, tenants: Tenants, certificates: Certificates | None) -> None:
        """Gives every part the new configuration. Nothing here may fail or wait."""
        self.config, dispatcher = config, self._dispatcher
        observe(self.metrics.configure, config)
        self.shedder.configure(config.classes)
        self.jobs.settings, self._responses.settings = config.jobs, config.responses
        self.api.cors, self._ledger.settings = config.cors, config.admin
        self.jobs.worker.tuner.configure(config.trainers)
        self.gate.configure(tenants)
        dispatcher.resolver.configure(config)
        dispatcher.budgets.configure(config.tenants)
        dispatcher.retry_limits.configure(config.failover)
        if self._certificates and certificates:
            self._certificates.current = certificates

    def _join(self, settings: Coordination) -> "Link":
        from laneway.replicas.link import Link
        from laneway.replicas.member import Member

        budgets, sizer = self._dispatcher.budgets, self._sizer
        member = Member(self.scheduler, budgets, settings.assumed_replicas, sizer.add_work)
        sizer.on_work = member.note_work
        member.queries.answer = self._recent.answer_peer
        self._recent.ask_peers = partial(member.queries.ask, peers=member.peers)
        return Link(settings, member, self._dispatcher.admission.decide)

    def _has_peers(self) -> bool:
        return bool(self._link) or "://" in self.config.state

    def _on_fleet_change(self) -> None:
        self._health_changed.set()
        self._sizer.configure(self.config)

    def _on_backend_change(self, _: Backend) -> None:
        self._dispatcher.admission.decide()
        self._health_changed.set()

    def _note_models(self, backend: Backend) -> None:
        self.metrics.note_models(backend.settings.entry, backend.models)

    async def _publish_health(self) -> None:
        published = None
        while True:
            self._health_changed.clear()
            if published != (ready := not self.why_unready()):
                await self._doors.grpc.set_serving(published := ready)
            await self._health_changed.wait()


def _needs_restart(old: Config, new: Config) -> str:
    def fixed(config: Config) -> dict[str, object]:
        tls = config.tls
        keys = ("listen", "state", "coordination", "request_log", "tracing")
        return {key: getattr(config, key) for key in keys} | {
            "connection_age": config.connection_age_s,
            "tls": tls and (tls.doors, bool(tls.client_ca)),
        }

    return next((key for key, value in fixed(old).items() if value != fixed(new)[key]), "")


def _tracer(settings: Tracing) -> "Tracer":
    try:
        from laneway.telemetry.tracing import Tracer
    except ImportError:
        raise SetupError("tracing: it needs Laneway's `otel` extra") from None
    return Tracer(settings)
