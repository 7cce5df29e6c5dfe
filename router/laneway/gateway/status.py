"""Takes a snapshot of the gateway's status, from the parts that own each figure."""

import math
import time
from dataclasses import dataclass
from itertools import islice

from prometheus_client import ProcessCollector

from laneway.cluster.link import Link
from laneway.config.schema import Config
from laneway.core.settings import is_metered
from laneway.core.slices import gather_in_slices
from laneway.fleet.backend import Backend
from laneway.fleet.registry import Fleet
from laneway.fleet.thermal import ThermalMonitor
from laneway.gateway.sizer import Sizer
from laneway.jobs.worker import Worker
from laneway.policy.signing_keys import IssuerKeys
from laneway.scheduling import tuning
from laneway.scheduling.state.budget import LIMIT_NAMES, Budget
from laneway.serving.permits import Permits
from laneway.serving.tenant_budgets import TenantBudgets
from laneway.state.health import StorageHealth
from laneway.telemetry.snapshot import BackendView, CapView, ClassView, Snapshot

MODELS_SHOWN = 3

_PROCESS = ProcessCollector(registry=None)


@dataclass(slots=True)
class StatusReader:
    fleet: Fleet
    thermal: ThermalMonitor
    tenant_budgets: TenantBudgets
    worker: Worker
    sizer: Sizer
    link: Link | None
    permits: Permits
    spending: StorageHealth
    admin: tuple[StorageHealth, ...]
    issuer_keys: IssuerKeys

    async def snapshot(self, config: Config, config_is_current: bool) -> Snapshot:
        scheduler, link, now = self.fleet.scheduler, self.link, time.monotonic()
        shown = (
            self._view(backend, now)
            for name, backend in list(self.fleet.backends.items())
            if name in scheduler.backends and (not backend.removed or scheduler.leases.on[name])
        )
        scheduler.tidy_all(now)
        return Snapshot(
            backends=await gather_in_slices(shown),
            classes=[
                ClassView(
                    name=name,
                    priority=each.priority,
                    ttft_s=each.ttft_s,
                    ttft_s_per_1k_tokens=each.ttft_s_per_1k_tokens,
                    tpot_s=each.tpot_s,
                    queued=scheduler.queue.count[name],
                    waiting_sessions=scheduler.queue.waiting_for_memory[name],
                )
                for name, each in config.classes.items()
            ],
            jobs=self.worker.view(),
            tenant_budgets={
                name: budget.least_left(now) or 0.0
                for name, budget in self.tenant_budgets.of_tenants.items()
            },
            tenant_caps=[
                CapView(tenant=name, limit=LIMIT_NAMES[key], size=cap.size, left=cap.unspent(now))
                for name, budget in self.tenant_budgets.of_tenants.items()
                for key, cap in budget.caps.items()
            ],
            tenant_rate_limits=[
                CapView(tenant=name, limit=LIMIT_NAMES[key], size=each.size, left=each.level(now))
                for name, budget in self.tenant_budgets.of_tenants.items()
                for key, each in budget.buckets.items()
            ],
            issuer_up=not self.issuer_keys.problem if self.issuer_keys.issuer else None,
            config_is_current=config_is_current,
            memory_share=self.permits.memory.used / self.permits.memory.size,
            spending_is_stored=self.spending.is_up,
            admin_storage_up=all(each.is_up for each in self.admin),
            backends_wanted=self.sizer.wanted(),
            replicas=(0 if link.error_message else len(link.member.peers) + 1) if link else None,
            process={
                sample.name.removeprefix("process_"): sample.value
                for family in _PROCESS.collect()
                for sample in family.samples
            },
        )

    def _view(self, backend: Backend, now: float) -> BackendView:
        settings, models = backend.settings, backend.models
        state = self.fleet.scheduler.backends[backend.name]
        deployments = state.deployments.values()
        endpoints = state.endpoints
        errors = [s.error for each in endpoints for s in each.speeds.values() if s.samples]
        kv_tokens = sum(each.memory.size for each in endpoints)
        host_tokens = sum(each.memory.host.size for each in endpoints)
        events = [each.events.count for each in endpoints if each.events]
        counts = [each.prompt_tokens for each in endpoints if each.prompt_tokens]
        tiers = ("device", "host") if counts else ()
        budgets = [state.budget, *(each.budget for each in deployments)]
        shares = [left for each in budgets if (left := each.least_left(now)) is not None]
        gpus = self.thermal.states.get(backend.name)
        return BackendView(
            name=backend.name,
            hardware=settings.hardware,
            hosted="hosted" in settings.tags,
            models=list(islice(models, MODELS_SHOWN)),
            model_count=len(models),
            down_reason=backend.down_reason,
            state=backend.state,
            inflight=sum(each.requests for each in endpoints),
            dollars_per_hour=backend.dollars_per_hour,
            metered=is_metered(settings),
            prediction_error=max(errors, default=tuning.NOISE_SHARE),
            budget_left=min(shares, default=None),
            tightest_limit=_tightest_limit(budgets, min(shares), now) if shares else "",
            role=settings.role or "",
            kv_tokens=round(kv_tokens) if kv_tokens < math.inf else None,
            resident_sessions=sum(len(each.working_set) for each in endpoints),
            resident_tokens=sum(each.working_set.tokens for each in endpoints),
            ranks=len(endpoints),
            ranks_up=sum(not each.down_reason for each in endpoints),
            host_tokens=round(host_tokens) if 0 < host_tokens < math.inf else None,
            prompt_tokens=sum(each.total for each in counts) if counts else None,
            cached_tokens={tier: sum(getattr(each, tier) for each in counts) for tier in tiers},
            kv_events=sum(events) if events else None,
            celsius=gpus.reading.celsius if gpus and gpus.reading else None,
            heat=gpus.heat if gpus and (gpus.reading or gpus.heat) else None,
            energy_joules=gpus.energy_joules if gpus else None,
            joules_per_token=gpus.joules_per_token if gpus else None,
        )


def _tightest_limit(budgets: list[Budget], share_left: float, now: float) -> str:
    """Names the setting of which only `share_left` is left, or none if it is a provider's."""
    for budget in budgets:
        shares = {key: each.level(now) / each.size for key, each in budget.buckets.items()}
        shares |= {key: cap.share_left(now) for key, cap in budget.caps.items()}
        for key, share in shares.items():
            if share <= share_left:
                return LIMIT_NAMES[key]
    return ""
