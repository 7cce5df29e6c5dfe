"""How the gateway stands at one moment, for its gauges and its status page. It has no secrets."""

from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace


class BackendView(Struct, kw_only=True):
    name: str
    hardware: str
    hosted: bool
    #: Its first few, by their public names, and how many it has.
    models: list[str]
    model_count: int
    #: Why it is down. Empty while it is up.
    down_reason: str
    #: `up`, `down`, or why it takes no new request by design.
    state: str
    inflight: int
    dollars_per_hour: float
    #: It is paid for by the token.
    metered: bool
    #: The mean error of its TTFT predictions, as a share of each.
    prediction_error: float
    #: Of its emptiest rate limit or cap, if it has any.
    budget_left: float | None
    #: The name of that limit's setting. Empty if the limit is its provider's.
    tightest_limit: str = ""
    #: `prefill`, `decode` or `both`, if it takes part in disaggregated requests.
    role: str = ""
    #: The size of its KV memory, if that is known; the sessions it is kept for, and their tokens.
    kv_tokens: int | None
    resident_sessions: int
    resident_tokens: int
    #: Its data-parallel ranks, and those of them that are given requests.
    ranks: int = 1
    ranks_up: int = 1
    #: The size of its cache in host memory, if it has one and that is known.
    host_tokens: int | None = None
    #: Its own counts, if it gives them: all prompt tokens, and the cached ones by tier.
    prompt_tokens: int | None = None
    cached_tokens: dict[str, int] = {}
    #: The KV events that have been read, if it publishes any.
    kv_events: int | None = None
    #: These are None without a working DCGM exporter.
    celsius: float | None
    heat: float | None
    energy_joules: float | None
    joules_per_token: float | None


class ClassView(Struct, kw_only=True):
    name: str
    priority: int
    ttft_s: float | None
    ttft_s_per_1k_tokens: float = 0.0
    tpot_s: float | None
    queued: int
    #: Those of them that wait for KV memory.
    waiting_sessions: int


class CapView(Struct, kw_only=True):
    tenant: str
    #: The name of its setting, such as `dollars_per_month`.
    limit: str
    size: float
    left: float


class JobsView(Struct, kw_only=True):
    #: Jobs that have not ended, by state, over all replicas.
    by_state: dict[str, int]
    lines_left: int
    at_risk: int
    storage_up: bool


class Snapshot(Struct, kw_only=True):
    backends: list[BackendView]
    classes: list[ClassView]
    jobs: JobsView
    #: For each tenant that has limits, the share left of the emptiest.
    tenant_budgets: dict[str, float]
    tenant_caps: list[CapView] = []
    tenant_rate_limits: list[CapView] = []
    #: Whether the issuer of tokens gave its keys when it was last asked, if there is one to ask.
    issuer_up: bool | None = None
    #: False while the file on disk is not the one in use.
    config_is_current: bool
    #: Of the memory that calls may take.
    memory_share: float = 0.0
    spending_is_stored: bool = True
    admin_storage_up: bool = True
    #: How many backends each pool should have.
    backends_wanted: dict[str, int] = {}
    #: With `coordination`: the replicas that this one hears, itself included; 0 without the store.
    replicas: int | None = None
    workers: int = 1
    #: The standard `process_` series, less that prefix.
    process: dict[str, float] = {}


def merged(snapshots: Sequence[Snapshot], spent_cpu_s: float) -> Snapshot:
    """Returns how workers stand together. `spent_cpu_s` is that of those that have ended."""
    backends: dict[str, BackendView] = {}
    for view in (view for each in snapshots for view in each.backends):
        if other := backends.get(view.name):
            worse = view if view.down_reason else other
            view = replace(worse, inflight=view.inflight + other.inflight)
        backends[view.name] = view
    classes: dict[str, ClassView] = {}
    for own in (own for each in snapshots for own in each.classes):
        if rest := classes.get(own.name):
            waiting = own.waiting_sessions + rest.waiting_sessions
            own = replace(own, queued=own.queued + rest.queued, waiting_sessions=waiting)
        classes[own.name] = own
    first = snapshots[0]
    process = {
        name: (min if name == "start_time_seconds" else sum)(s.process[name] for s in snapshots)
        + (spent_cpu_s if name == "cpu_seconds_total" else 0)
        for name in first.process
    }
    return replace(
        first,
        backends=list(backends.values()),
        classes=list(classes.values()),
        jobs=replace(
            first.jobs,
            at_risk=max(each.jobs.at_risk for each in snapshots),
            storage_up=all(each.jobs.storage_up for each in snapshots),
        ),
        memory_share=max(each.memory_share for each in snapshots),
        spending_is_stored=all(each.spending_is_stored for each in snapshots),
        admin_storage_up=all(each.admin_storage_up for each in snapshots),
        issuer_up=first.issuer_up and all(each.issuer_up for each in snapshots),
        backends_wanted={
            pool: max(each.backends_wanted.get(pool, 0) for each in snapshots)
            for pool in first.backends_wanted
        },
        replicas=first.replicas and min(each.replicas or 0 for each in snapshots),
        process=process,
    )
