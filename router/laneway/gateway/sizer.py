"""Computes how many backends each pool will need by the time that a new one could have started."""

import math
import time
from collections import defaultdict
from collections.abc import Callable

from laneway.config.schema import Config
from laneway.core.pools import Pool, entry_of
from laneway.core.settings import BackendSettings
from laneway.fleet.registry import Fleet
from laneway.gateway.sizing import Trend, backend_seconds
from laneway.jobs.backlog import Backlogs
from laneway.policy.tiers import find_tiers
from laneway.scheduling.state.backend import BackendState, Deployment, Listing, Role
from laneway.scheduling.state.queued import Lease, QueuedRequest
from laneway.scheduling.state.tokens import ReplyLength
from laneway.telemetry.observers import Observer
from laneway.telemetry.record import RequestRecord

#: A pool is wanted for this long after anything last asked for it.
LINGER_S = 300.0
#: A job is to be done within this share of the time that it has left.
WINDOW_SHARE = 0.8
MIN_HORIZON_S = 60.0


class Sizer(Observer):
    def __init__(self, fleet: Fleet, backlogs: Backlogs) -> None:
        #: Called with a pool, and the seconds of a backend that a request here has asked of it.
        self.on_work: Callable[[str, float], None] = self.add_work
        self._fleet, self._backlogs = fleet, backlogs
        self._pools: dict[str, Pool] = {}
        self._trends: dict[str, Trend] = {}
        self._asked_at: dict[str, float] = {}
        # For each pool, the deployment last used. It outlasts a pool that is emptied.
        self._samples: dict[str, Deployment] = {}

    def configure(self, config: Config) -> None:
        self._config, now = config, time.monotonic()
        self._pools = {entry.name: entry.pool for entry in config.backends if entry.pool}
        self._backlogs.are_needed = bool(self._pools)
        self._trends = {pool: self._trends.get(pool) or Trend(now) for pool in self._pools}
        for entry in config.backends:
            if entry.pool and entry.name not in self._samples:  # It goes by its hardware's prior.
                self._samples[entry.name] = Deployment(BackendState(entry), "", ReplyLength())
                self._samples[entry.name].configure(Listing(), {})

    def request_ended(self, record: RequestRecord) -> None:
        if not (self._pools and (queued := record.queued)) or record.outcome == "invalid":
            return
        lease, target = record.lease, queued.latency_class
        for each in filter(None, (lease, lease and lease.prefill)):
            if (settings := each.deployment.backend.settings).pool:
                self._samples[settings.entry] = each.deployment
        pools = _parts_by_pool(queued, lease)
        for pool in pools.keys() & self._pools.keys():
            sample, usage, seconds = self._samples[pool], record.usage, 0.0
            if target.ttft_s:  # Other work takes all that it is given, so its rate says nothing.
                prompt = usage.prompt_tokens if usage else queued.rough_tokens
                reply = usage.completion_tokens if usage else sample.reply_length.tokens
                prompt -= max(0, usage.cached_tokens) if usage else 0
                seconds = backend_seconds(sample, pools[pool], prompt, reply, target.tpot_s)
            self.on_work(pool, seconds)

    def add_work(self, pool: str, seconds: float) -> None:
        if trend := self._trends.get(pool):
            self._asked_at[pool] = now = time.monotonic()
            trend.add(seconds, now)

    def wanted(self) -> dict[str, int]:
        if not self._pools:
            return {}
        now, for_jobs, in_use = time.monotonic(), self._for_jobs(), self._in_use()
        wanted = {}
        for name, pool in self._pools.items():
            live = self._trends[name].rate(pool.cold_start_s, now)
            # Jobs can have the room that is kept free for bursts.
            needed = max(live / pool.utilization, live + for_jobs[name])
            asked = now - self._asked_at.get(name, -math.inf) < LINGER_S
            least = asked or name in in_use or for_jobs[name] > 0
            wanted[name] = max(int(least), math.ceil(needed - 0.01))
        return wanted

    def _in_use(self) -> set[str]:
        scheduler = self._fleet.scheduler
        backends = {
            backend for name, backend in scheduler.backends.items() if scheduler.leases.on[name]
        }
        for queue in scheduler.queue.by_priority():
            eligible = queue.key.eligible
            backends.update(each.backend for each in eligible.preferred or eligible.spill)
        return {backend.settings.entry for backend in backends}

    def _for_jobs(self) -> dict[str, float]:
        """Returns the backends that jobs need of each pool. A job is spread over all it can use."""
        needed: dict[str, float] = defaultdict(float)
        for job in self._backlogs:
            roles = self._entries_for(job.model, job.require)
            for name in self._pools.keys() & roles.keys():
                pool, sample = self._pools[name], self._samples[name]
                reply = min(job.reply_tokens or sample.reply_length.tokens, job.max_tokens)
                horizon_s = min(pool.finish_jobs_in_s, WINDOW_SHARE * job.time_left_s)
                per_s = job.lines / max(MIN_HORIZON_S, horizon_s - pool.cold_start_s)
                each_s = backend_seconds(sample, roles[name], job.prompt_tokens, reply, None)
                sharers = sum(
                    (r is Role.PREFILL) == (roles[name] is Role.PREFILL) for r in roles.values()
                )
                needed[name] += min(per_s, job.max_per_s) * each_s / sharers
        return needed

    def _entries_for(self, model: str, require: frozenset[str]) -> dict[str, Role]:
        listing = {backend.settings.entry for backend in self._fleet.serving(model)}
        unlisted = {backend.settings.entry for backend in self._fleet.unlisted}

        def may_serve(entry: BackendSettings) -> bool:
            return not model or entry.name in (listing or unlisted)

        batch = self._config.classes["batch"]
        entries = list(filter(may_serve, self._config.backends))
        tiers = find_tiers(batch, require.union(batch.require), entries)
        return {entry.name: _usual_role(entry) for entry in tiers.preferred or tiers.spill}


def _parts_by_pool(queued: QueuedRequest, lease: Lease | None) -> dict[str, Role]:
    """Returns the part of a request that counts for each entry in the file that it ran on.

    If it spilled, was paid for by the token, or never ran, it also counts for the pool that it
    would have preferred. A prompt that was not split counts for a pool of prefill engines too,
    since that may have been too busy for it.
    """
    parts: dict[str, Role] = {}
    if not lease or lease.deployment.price.metered or lease.candidate.spill:
        first_tier = (
            e.backend.settings for e in queued.eligible.preferred or queued.eligible.spill
        )
        if first := next((e for e in first_tier if e.pool and e.role != "prefill"), None):
            parts[first.entry] = _usual_role(first)
    if lease:
        parts[entry_of(lease.backend)] = lease.leg.role
    if lease and lease.prefill:
        entry = entry_of(lease.prefill.backend)
        parts[entry] = Role.WHOLE if entry in parts else Role.PREFILL
    else:
        prefillers = (leg.deployment.backend.settings for leg in queued.eligible.prefill_legs)
        if first := next((e for e in prefillers if e.pool and e.role == "prefill"), None):
            parts[first.entry] = Role.PREFILL
    return parts


def _usual_role(entry: BackendSettings) -> Role:
    return {"prefill": Role.PREFILL, "decode": Role.DECODE}.get(entry.role or "", Role.WHOLE)
