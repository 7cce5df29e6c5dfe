"""Builds a gateway from its configuration, runs it, and takes it down in the right order."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from typing import TYPE_CHECKING

from laneway.config.schema import Address, Config, Coordination, Tracing
from laneway.core.errors import SetupError
from laneway.doors.admin import AdminDoor
from laneway.doors.tls import Certificates, CertificateStore
from laneway.fleet.adapters import MakeAdapter, installed_adapter
from laneway.fleet.backend import Backend
from laneway.fleet.reconciler import Reconciler
from laneway.fleet.registry import Fleet
from laneway.fleet.thermal import ThermalMonitor
from laneway.gateway.listening import open_doors
from laneway.gateway.sizer import Sizer
from laneway.gateway.status import Survey
from laneway.jobs.service import Jobs
from laneway.jobs.store.database import Database
from laneway.policy.tenants import Tenants
from laneway.scheduling.scheduler import Scheduler
from laneway.serving.admission import Admission
from laneway.serving.allowance import Allowance
from laneway.serving.attempts import Commons
from laneway.serving.dispatcher import Dispatcher
from laneway.serving.intake import Intake
from laneway.serving.shedding import LoadShedder
from laneway.serving.watchdog import Watchdog
from laneway.telemetry.gauges import Gauges
from laneway.telemetry.history import History
from laneway.telemetry.metrics import Metrics
from laneway.telemetry.record import Recorder
from laneway.telemetry.request_log import RequestLog
from laneway.telemetry.snapshot import Snapshot

if TYPE_CHECKING:
    from laneway.replicas.link import Link
    from laneway.telemetry.tracing import Tracer

RETRIES_IN_RESERVE = 20
HEDGES_IN_RESERVE = 10

log = logging.getLogger(__name__)


class Gateway:
    def __init__(self, config: Config, make_adapter: MakeAdapter = installed_adapter) -> None:
        #: Where each door listens, once running.
        self.addresses: dict[str, Address] = {}
        self.config, self.config_is_current = config, True
        self.fleet, self.scheduler, self.metrics = Fleet(), Scheduler(()), Metrics()
        # First, so that the scheduler knows a backend is down before any other listener acts.
        self.fleet.listeners.append(self._on_backend_change)
        self.shedder = LoadShedder(config.classes)
        self._keyring = CertificateStore(config.tls) if config.tls else None
        self._intake = Intake(config, self.fleet)
        self._admission = admission = Admission(self.scheduler)
        self._thermal = ThermalMonitor(self.fleet, self.scheduler)
        watchdog = Watchdog(config.failover, self.fleet, admission)
        self._commons = Commons(
            config.failover,
            self.fleet,
            admission,
            watchdog,
            Allowance(config.failover.retry_share, RETRIES_IN_RESERVE),
            Allowance(config.failover.hedge_share, HEDGES_IN_RESERVE),
        )
        request_log = RequestLog(config.request_log) if config.request_log else None
        tracer = _tracer(config.tracing) if config.tracing else None
        self._history = History(time.monotonic)
        self.recorder = Recorder(self.metrics, request_log, tracer, [self._history.note])
        self._dispatcher = Dispatcher(self._intake, self._commons, self.shedder, self.recorder)
        self.jobs = Jobs(config.jobs, Database(config.state), self._dispatcher, self.metrics)
        self._sizer = Sizer(self.fleet, self.scheduler, self.jobs.worker.backlogs)
        self.recorder.listeners.append(self._sizer.note)
        self._link = self._join(config.coordination) if config.coordination else None
        self._survey = Survey(
            self.fleet,
            self.scheduler,
            self._thermal,
            self._intake.spending,
            self.jobs.worker,
            self._sizer,
            self._link,
        )
        self._draining = False
        self._health_changed = asyncio.Event()
        self.fleet.on_new_version = admission.requeue
        self._apply(config, self._intake.tenants, None)
        self._reconciler = Reconciler(
            config, make_adapter, self.fleet, self.scheduler, self._on_fleet_change
        )
        self.metrics.registry.register(Gauges(self.snapshot))

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Opens the doors at once, and starts the backends behind them.

        If a backend cannot start, the block is cancelled and its `SetupError` is raised.
        """
        try:
            async with AsyncExitStack() as stack:
                if self.recorder.request_log:
                    stack.enter_context(self.recorder.request_log)
                if self.recorder.tracer:
                    stack.push_async_callback(self.recorder.tracer.close)
                stack.push_async_callback(self._reconciler.close)
                stack.push_async_callback(self.jobs.database.close)
                group = await stack.enter_async_context(asyncio.TaskGroup())
                if self._link:  # What has been spent must be known before anything more is.
                    stack.callback(group.create_task(self._link.run()).cancel)
                    await self._link.tried.wait()
                admin = AdminDoor(self.metrics, self.why_unready, self.snapshot, self._history)
                self._doors = await open_doors(
                    stack, self.config, self._keyring, self._dispatcher, self.jobs, admin
                )
                self.addresses = self._doors.addresses
                log.info("listening", extra={door: str(at) for door, at in self.addresses.items()})
                await self._reconciler.start()
                for duty in (
                    self._publish_health(),
                    self._reconciler.confirm_start(),
                    self._reconciler.follow_pools(),
                    self._commons.watchdog.run(),
                    self._thermal.run(),
                    self.shedder.run(self.metrics.loop_lag.observe),
                    self.jobs.worker.run(),
                    self.jobs.loader.run(),
                ):
                    stack.callback(group.create_task(duty).cancel)
                stack.push_async_callback(self._dispatcher.drain, 0)
                stack.callback(self.jobs.worker.leave)
                yield
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None

    async def reload(self, config: Config) -> None:
        """Applies all of it between two passes of the event loop, or raises and applies none."""
        if fixed := _needs_restart(self.config, config):
            raise SetupError(f"a change of `{fixed}` needs a restart")
        tenants = Tenants(config.tenants)
        certificates = Certificates.read(config.tls) if config.tls else None
        await self._reconciler.change(config, lambda: self._apply(config, tenants, certificates))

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
        await self._dispatcher.drain(self.config.shutdown_grace_s)

    def why_unready(self, needs_backend: bool = True) -> str:
        if self._draining:
            return "the gateway is shutting down"
        if not needs_backend or any(backend.up for backend in self.fleet):
            return ""
        return self.fleet.down_reasons(backend.name for backend in self.fleet)

    def snapshot(self) -> Snapshot:
        return self._survey.take(self.config, self.config_is_current)

    def _apply(self, config: Config, tenants: Tenants, certificates: Certificates | None) -> None:
        """Nothing here may fail or wait."""
        self.config, commons = config, self._commons
        self.metrics.configure(config)
        self.shedder.configure(config.classes)
        self.jobs.settings = config.jobs
        self.jobs.worker.tuner.configure(config.trainers)
        self._intake.configure(config, tenants)
        commons.settings = commons.watchdog.settings = config.failover
        commons.retries.share = config.failover.retry_share
        commons.hedges.share = config.failover.hedge_share
        if self._keyring and certificates:
            self._keyring.current = certificates

    def _join(self, settings: Coordination) -> "Link":
        from laneway.replicas.link import Link
        from laneway.replicas.member import Member

        spending, sizer = self._intake.spending, self._sizer
        member = Member(self.scheduler, spending, settings.assumed_replicas, sizer.add_work)
        sizer.on_work = member.note_work
        return Link(settings, member, self._admission.decide)

    def _on_fleet_change(self) -> None:
        self._sizer.configure(self.config)
        self._health_changed.set()

    def _on_backend_change(self, backend: Backend) -> None:
        scheduler, status = self.scheduler, backend.status
        self.metrics.note_models(backend.settings.entry, backend.models)
        if backend.up and scheduler.ledgers[backend.name].down_reason:
            scheduler.ramp_up(backend.name, time.monotonic())
        scheduler.set_health(backend.name, backend.down_reason, status.slots if status else None)
        if backend.up and status and status.load:
            scheduler.scraped(backend.name, status.load, time.monotonic())
        self._admission.decide()
        self._health_changed.set()

    async def _publish_health(self) -> None:
        published = False
        while await self._health_changed.wait():
            self._health_changed.clear()
            if published != (ready := not self.why_unready()):
                published = ready
                await self._doors.grpc.set_serving(ready)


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
