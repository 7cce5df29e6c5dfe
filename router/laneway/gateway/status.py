"""Reads how the gateway stands from the parts that know."""

import time
from dataclasses import dataclass
from itertools import islice
from typing import TYPE_CHECKING

from laneway.config.schema import Config
from laneway.fleet.backend import Backend
from laneway.fleet.registry import Fleet
from laneway.fleet.thermal import ThermalMonitor
from laneway.gateway.sizer import Sizer
from laneway.jobs.worker import Worker
from laneway.scheduling.scheduler import Scheduler
from laneway.serving.tenant_budgets import Spending
from laneway.telemetry.snapshot import BackendView, ClassView, Snapshot

if TYPE_CHECKING:
    from laneway.replicas.link import Link

MODELS_SHOWN = 3


@dataclass(slots=True)
class Survey:
    fleet: Fleet
    scheduler: Scheduler
    thermal: ThermalMonitor
    spending: Spending
    worker: Worker
    sizer: Sizer
    link: "Link | None"

    def take(self, config: Config, config_is_current: bool) -> Snapshot:
        scheduler, link, now = self.scheduler, self.link, time.monotonic()
        return Snapshot(
            backends=[
                self._view(backend, now)
                for name, backend in self.fleet.backends.items()
                if not backend.removed or scheduler.inflight(name)
            ],
            classes=[
                ClassView(
                    name=name,
                    priority=each.priority,
                    ttft_s=each.ttft_s,
                    tpot_s=each.tpot_s,
                    queued=scheduler.queued(name),
                )
                for name, each in config.classes.items()
            ],
            jobs=self.worker.view(),
            tenant_budgets={
                name: budget.least_share_left(now) or 0.0
                for name, budget in self.spending.budgets.items()
            },
            config_is_current=config_is_current,
            backends_wanted=self.sizer.wanted(),
            replicas=(0 if link.error_message else len(link.member.peers) + 1) if link else None,
        )

    def _view(self, backend: Backend, now: float) -> BackendView:
        settings, models = backend.settings, backend.models
        ledger = self.scheduler.ledgers[backend.name]
        gpus = self.thermal.states.get(backend.name)
        is_vacancy = settings.pool and not settings.address()
        return BackendView(
            name=backend.name,
            hardware=settings.hardware,
            hosted="hosted" in settings.tags,
            models=list(islice(models, MODELS_SHOWN)),
            model_count=len(models),
            down_reason=backend.down_reason,
            draining=backend.removed or backend.lent or not settings.enabled,
            inflight=len(ledger.charges),
            dollars_per_hour=0.0 if is_vacancy else settings.price.per_hour,
            metered=settings.price.metered,
            prediction_error=ledger.predictor.error,
            budget_left=ledger.budget.least_share_left(now),
            celsius=gpus.reading.celsius if gpus and gpus.reading else None,
            heat=gpus.heat if gpus and (gpus.reading or gpus.heat) else None,
            energy_joules=gpus.energy_joules if gpus else None,
            joules_per_token=gpus.joules_per_token if gpus else None,
        )
