"""How many backends each pool should have, by the time that a new one could have started."""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterable

from laneway.config.schema import Config
from laneway.core.lane import Lane
from laneway.core.settings import BackendSettings, Pool
from laneway.fleet.registry import Fleet
from laneway.jobs.job import JobBacklog
from laneway.policy.lanes import find_lane
from laneway.scheduling.ledger import Ledger
from laneway.scheduling.scheduler import Scheduler
from laneway.scheduling.sizing import Trend, backend_seconds
from laneway.telemetry.record import Record

#: A pool is wanted for this long after anything last asked for it.
LINGER_S = 300.0
#: A job is to be done within this share of the time that it has left.
WINDOW_SHARE = 0.8
MIN_HORIZON_S = 60.0


class Sizer:
    def __init__(
        self, fleet: Fleet, scheduler: Scheduler, backlogs: Callable[[], Iterable[JobBacklog]]
    ) -> None:
        #: Called with a pool, and the seconds of a backend that a request here has asked of it.
        self.on_work: Callable[[str, float], None] = self.add_work
        self._fleet, self._scheduler, self._backlogs = fleet, scheduler, backlogs
        self._pools: dict[str, Pool] = {}
        self._trends: dict[str, Trend] = {}
        self._asked_at: dict[str, float] = {}
        # For each pool, the ledger of the member last used. It outlasts a pool that is emptied.
        self._samples: dict[str, Ledger] = {}
        self._first_choices: dict[Lane, str] = {}

    def configure(self, config: Config) -> None:
        self._config, now = config, time.monotonic()
        self._pools = {entry.name: entry.pool for entry in config.backends if entry.pool}
        self._trends = {pool: self._trends.get(pool) or Trend(now) for pool in self._pools}
        self._first_choices.clear()
        for backend in self._fleet:
            if backend.settings.pool:
                ledger = self._scheduler.ledgers[backend.name]
                self._samples.setdefault(backend.settings.entry, ledger)

    def note(self, record: Record, outcome: str) -> None:
        """A request counts where it ran. If it had to spill, or was paid for by the token, or never
        ran, it also counts for the pool that it would have preferred."""
        if not (self._pools and (ticket := record.ticket)) or outcome == "invalid":
            return
        name, target, pools = record.route.backend, ticket.latency_class, set()
        ran_on = self._fleet.backends[name].settings if name else None
        if ran_on and ran_on.pool:
            self._samples[ran_on.entry] = self._scheduler.ledgers[name]
            pools.add(ran_on.entry)
        if not ran_on or ran_on.price.metered or name in ticket.lane.spill:
            pools.add(self._first_choice(ticket.lane))
        for pool in pools.intersection(self._pools):
            ledger, usage, seconds = self._samples[pool], record.usage, 0.0
            if target.ttft_s:  # Other work takes all that it is given, so its rate says nothing.
                prompt = usage.prompt_tokens if usage else ticket.prompt_bytes / 4
                reply = usage.completion_tokens if usage else ledger.predictor.reply_tokens
                prompt -= max(0, usage.cached_tokens) if usage else 0
                seconds = backend_seconds(ledger, prompt, reply, target.tpot_s)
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
        scheduler = self._scheduler
        names = {backend.name for backend in self._fleet if scheduler.inflight(backend.name)}
        for line in scheduler.queue.lines():
            names.update(line.key.lane.preferred or line.key.lane.spill)
        return {self._fleet.backends[name].settings.entry for name in names}

    def _for_jobs(self) -> dict[str, float]:
        """Each job is shared evenly by the entries that it can use, pools or not."""
        needed: dict[str, float] = defaultdict(float)
        for job in self._backlogs():
            entries = self._entries_for(job.model)
            for name in self._pools.keys() & entries:
                pool, ledger = self._pools[name], self._samples[name]
                reply = min(job.reply_tokens or ledger.predictor.reply_tokens, job.max_tokens)
                horizon_s = min(pool.finish_jobs_in_s, WINDOW_SHARE * job.time_left_s)
                per_s = job.lines / max(MIN_HORIZON_S, horizon_s - pool.cold_start_s)
                each_s = backend_seconds(ledger, job.prompt_tokens, reply, None)
                needed[name] += min(per_s, job.max_per_s) * each_s / len(entries)
        return needed

    def _entries_for(self, model: str) -> set[str]:
        listing = {backend.settings.entry for backend in self._fleet.serving(model)}
        unlisted = {b.settings.entry for b in self._fleet if not b.models}

        def may_serve(entry: BackendSettings) -> bool:
            return not model or entry.name in (listing or unlisted)

        batch = self._config.classes["batch"]
        lane = find_lane(batch, batch.require, list(filter(may_serve, self._config.backends)))
        return set(lane.preferred or lane.spill)

    def _first_choice(self, lane: Lane) -> str:
        if lane not in self._first_choices:
            backends = self._fleet.backends
            able = (backends[name].settings for name in lane.preferred if name in backends)
            self._first_choices[lane] = next((each.entry for each in able if each.pool), "")
        return self._first_choices[lane]
